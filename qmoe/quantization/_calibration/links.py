"""Where smoothing scales can be folded away, so that they cost nothing when the model runs."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from qmoe import layers
from qmoe._runtime.modules import is_hooked
from qmoe.models import Decoder, DecoderLayer, ParallelBlock

_KNOWN = nn.Linear, layers.Linear, layers.RMSNorm, layers.TopKRouter, layers.GroupedExperts
_LATENT = (
    layers.LatentAttention,
    layers.QuantIndexerAttention,
    layers.LeadingIndexerAttention,
    layers.SharedIndexerAttention,
)


class Link(NamedTuple):
    """Dividing the outputs of `source` and multiplying the inputs of all `readers` changes nothing.

    Attributes:
        tie: averages over the readers' channels that come from one output.
        outputs: picks a reader's channel for each output.
    """

    source: nn.Module
    readers: list[nn.Module]
    tie: Callable[[Tensor], Tensor] = lambda channels: channels
    outputs: Callable[[Tensor], Tensor] = lambda channels: channels


def find_links(root: nn.Module) -> list[Link]:
    """Only in qmoe's own modules, where it is known who reads what, and only if they are float."""
    uses = Counter(p for _, p in root.named_parameters(remove_duplicate=False))

    def is_free(part: nn.Module) -> bool:
        untied = all(uses[p] == 1 for p in part.parameters())
        return _is(part, *_KNOWN) and untied

    links = (link for module in root.modules() for link in _links_in(module))
    return [link for link in links if all(map(is_free, [link.source, *link.readers]))]


def _is(module: Any, *kinds: type) -> bool:
    return type(module) in kinds and not is_hooked(module)


def _links_in(m: Any) -> Iterator[Link]:
    if _is(m, Decoder) and m.lm_head is not None:
        yield Link(m.norm, [m.lm_head])
    elif _is(m, DecoderLayer):
        yield Link(m.input_layernorm, _readers(m.self_attn))
        if m.post_attention_layernorm is not None:
            yield Link(m.post_attention_layernorm, _readers(m.mlp))
    elif _is(m, ParallelBlock):
        yield Link(m.experts_input_norm, [m.experts])
        yield Link(m.shared_input_norm, _readers(m.shared_experts))
    elif _is(m, layers.SwiGLUMLP):
        yield Link(m.up_proj, [m.down_proj])
    elif _is(m, layers.RotaryAttention) and _passes_values_on(m):
        heads = m.num_kv_heads, -1, m.head_dim
        yield Link(
            m.v_proj,
            [m.o_proj],
            lambda c: c.view(heads).mean(1, keepdim=True).expand_as(c.view(heads)).flatten(),
            lambda c: c.view(heads)[:, 0].flatten(),
        )
    elif _is(m, *_LATENT) and m.config.q_lora_rank:
        indexer = [m.indexer.wq_b] if hasattr(m, "indexer") else []
        yield Link(m.q_a_layernorm, [m.q_b_proj, *indexer])


def _passes_values_on(m: layers.RotaryAttention) -> bool:
    """Whether `o_proj` gets mere mixtures of the results of a `v_proj`."""
    return m.v_proj is not None and m.clip_qkv is None and m._v_norm_eps is None


def _readers(m: Any) -> list[nn.Module]:
    """The innermost modules that read the input of `m`."""
    if _is(m, layers.RotaryAttention):
        return [p for p in (m.q_proj, m.k_proj, m.v_proj) if p is not None]
    if _is(m, *_LATENT):
        indexer = [m.indexer.wk, m.indexer.weights_proj] if hasattr(m, "indexer") else []
        return [m.q_a_proj if m.config.q_lora_rank else m.q_proj, m.kv_a_proj_with_mqa, *indexer]
    if _is(m, layers.SwiGLUMLP):
        return [m.gate_proj, m.up_proj]
    if _is(m, layers.MoEBlock):
        return [reader for part in m.children() for reader in _readers(part)]
    return [m]
