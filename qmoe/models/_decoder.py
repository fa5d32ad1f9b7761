"""An MoE transformer decoder, assembled from `qmoe.layers`."""

import contextlib
import functools
import math
from typing import Any

import torch
from torch import Tensor, nn

from qmoe import functional
from qmoe._runtime.checks import INDICES, can_read, check, check_positive, check_rank
from qmoe._runtime.devices import on_gpu
from qmoe._runtime.modules import is_observed
from qmoe.cache import Cache, KVCache, PagedKVCache
from qmoe.capture import Replayer, is_ours
from qmoe.functional import Weight, add_scaled
from qmoe.layers import Linear, QuantEmbedding, RMSNorm, reset_submodules
from qmoe.models._config import DecoderConfig
from qmoe.models._layer import DecoderLayer, at_positions
from qmoe.models._layout import check_layout
from qmoe.models._relay import Relay

_WORTH_SKIPPING = 32  # tokens in a row; with fewer, asking whether it may would take as long
_LOOKUPS: dict[type, object] = {kind: kind.forward for kind in (nn.Embedding, QuantEmbedding)}
_LOOKUP_OPTIONS = {
    "padding_idx": None,
    "max_norm": None,
    "scale_grad_by_freq": False,
    "sparse": False,
}


def part_of(name: str) -> str:
    """The prefix of the layer that has this module or tensor, as in "layers.3.", or else ""."""
    return ".".join([*name.split(".")[:2], ""]) if name.startswith("layers.") else ""


def can_add_bias(name: str, layer: nn.Module | None) -> bool:
    """Whether `added_biases` may name this module. Of `kv_b_proj` only the weight is used."""
    lacks_one = isinstance(layer, RMSNorm | Linear) and getattr(layer, "bias", None) is None
    return lacks_one and "kv_b_proj" not in name


def _only_looks_up(embedding: nn.Module) -> bool:
    """Whether calling it would do nothing but return rows of its table."""
    return (
        type(embedding).forward is _LOOKUPS.get(type(embedding))
        and not is_observed(embedding)
        and all(vars(embedding).get(name, off) is off for name, off in _LOOKUP_OPTIONS.items())
    )


class Decoder(nn.Module):
    """Token ids to logits. It starts in float; `qmoe.load` and `qmoe.quantize` quantize it.

    Attributes:
        stop_tokens: where `qmoe.generate` ends a sequence, unless it is told otherwise.
        lm_head: None if the embedding serves as the head.
        calibration: the `CalibrationReport`, if this very object was calibrated, or else None.
    """

    embed_tokens: nn.Embedding | QuantEmbedding

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        check_positive(vocab_size=config.vocab_size, num_layers=config.num_layers)
        check_layout(config)
        if config.logits_cap is not None and not 0 < config.logits_cap < math.inf:
            raise ValueError(f"logits_cap: expected a positive number, got {config.logits_cap}")
        self.config = config
        self.stop_tokens: tuple[int, ...] = ()
        self.calibration: Any = None
        self._side_files: dict[str, bytes] = {}  # config and tokenizer, for `qmoe.save` to pass on

        hidden, vocab = config.hidden_size, config.vocab_size
        # nn.Embedding's own normal_() would import the compiler stack on the meta device.
        table = torch.empty(vocab, hidden).uniform_(-(hidden**-0.5), hidden**-0.5)
        self.embed_tokens = nn.Embedding.from_pretrained(table, freeze=False)
        self.layers = nn.ModuleList(DecoderLayer(config, i) for i in range(config.num_layers))
        self.norm = RMSNorm(hidden, config.norm_eps, zero_centered=config.zero_centered_norms)
        self.lm_head = None if config.tie_embeddings else Linear(hidden, vocab, bias=False)
        for name in config.added_biases:
            self._add_bias(name)

    def _add_bias(self, name: str) -> None:
        layer: Any = None
        with contextlib.suppress(AttributeError):
            layer = self.get_submodule(name)
        if not can_add_bias(name, layer):
            raise ValueError(f"added_biases: {name!r} is no norm or linear layer that can take one")
        if isinstance(layer, RMSNorm):
            layer._add_bias()
        else:
            layer.bias = nn.Parameter(layer.weight.new_zeros(len(layer.weight)))

    def reset_parameters(self) -> None:
        """Initialize all its parameters anew, as after ``to_empty``."""
        reset_submodules(self)
        if isinstance(self.embed_tokens, nn.Embedding):
            bound = self.config.hidden_size**-0.5
            nn.init.uniform_(self.embed_tokens.weight, -bound, bound)

    @property
    def dtype(self) -> torch.dtype:
        """Of the activations and logits. Weight matrices may be stored in another."""
        return self.norm.weight.dtype

    def forward(
        self,
        input_ids: Tensor,
        cache: KVCache | PagedKVCache | None = None,
        *,
        last_only: bool = False,
        logits_at: Tensor | None = None,
    ) -> Tensor:
        """Token ids ``[B, S]`` -> logits ``[B, S, V]``. A call that fails leaves `cache` as it was.

        Args:
            cache: the sequences that `input_ids` continues.
            last_only: return only the last position's logits, ``[B, 1, V]``.
            logits_at: ``[B]``, the one position of each row to return logits for, ``[B, 1, V]``.
        """
        batch, length = check_rank("input_ids", input_ids, "B", "S")
        if cache is not None and not isinstance(cache, Cache):
            raise TypeError(f"cache: expected a KVCache, got {type(cache).__name__}")
        if logits_at is not None:
            check("logits_at", logits_at, (batch,), INDICES, logits_at.device)
            if last_only or (
                can_read(logits_at) and ((logits_at < 0) | (logits_at >= length)).any()
            ):
                raise ValueError(f"logits_at: expected positions below {length}, and no last_only")
        if cache is None or torch.compiler.is_compiling():
            return self._logits(input_ids, cache, last_only, logits_at)
        if length == 1:  # whose one position is the last too
            last_only, logits_at = False, None
        whole, only_layers = self._replayers

        def with_other_ends() -> Tensor:
            """A user's head or hook there leaves the layers between fit for replay."""
            x = only_layers.call(
                self._run_layers, [self.layers, self.config], (self._embed(input_ids), cache), {}
            )
            return self._scaled(self._head(x))

        arguments = input_ids, cache, last_only, logits_at
        return whole.call(self._logits, self._parts(), arguments, {}, with_other_ends)

    def _parts(self) -> tuple[object, ...]:
        """All that `_logits` depends on."""
        return type(self), self.config, self.layers, self.embed_tokens, self.norm, self.lm_head

    @functools.cached_property
    def _replayers(self) -> tuple[Replayer, Replayer]:
        return Replayer(only_ours=True), Replayer(only_ours=True)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        vars(self).pop("_replayers", None)  # their recordings hold memory where the model was
        return super()._apply(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {name: kept for name, kept in super().__getstate__().items() if name != "_replayers"}

    def _logits(
        self, input_ids: Tensor, cache: Cache | None, last_only: bool, logits_at: Tensor | None
    ) -> Tensor:
        if (last_only or logits_at is not None) and self._may_skip_positions(input_ids):
            batch, length = input_ids.shape
            at = torch.full((batch,), length - 1, device="cpu") if logits_at is None else logits_at
            x = self._run_layers(self._embed(input_ids), cache, at.to("cpu", torch.int64))
            return self._scaled(self._head(x))
        x = self._run_layers(self._embed(input_ids), cache)
        if logits_at is not None:
            x = at_positions(x, logits_at.to(x.device, torch.int64))
        return self._scaled(self._head(x[:, -1:] if last_only else x))

    def _may_skip_positions(self, input_ids: Tensor) -> bool:
        """Whether the last layer can leave out those without logits, and nobody would notice."""
        if torch.compiler.is_compiling() or torch.is_grad_enabled() or not self.layers:
            return False
        if (
            input_ids.shape[1] < _WORTH_SKIPPING
            or type(last := self.layers[-1]) is not DecoderLayer
        ):
            return False
        plain = all(p.is_cpu and not on_gpu(p.device) for p in last.parameters())
        return plain and not any(map(is_observed, last.modules())) and is_ours(last)

    def _scaled(self, logits: Tensor) -> Tensor:
        """In place only where no module returned them, and so no hook can have kept them."""
        cap = self.config.logits_cap
        if (divisor := self.config.logits_divisor * (cap or 1)) == 1 and cap is None:
            return logits
        # A replay's own kernel divides only out of place.
        in_place = self.lm_head is None and logits.shape[1] != 1
        logits = logits.div_(divisor) if in_place else logits / divisor
        if cap is None:
            return logits
        # The gradient of tanh needs its result.
        return logits.tanh_() * cap if logits.requires_grad else logits.tanh_().mul_(cap)

    def _head(self, x: Tensor) -> Tensor:
        x = self.norm(x)
        return functional.linear(x, self._table()) if self.lm_head is None else self.lm_head(x)

    def _table(self) -> Weight:
        embed = self.embed_tokens
        return embed.quant_weight if isinstance(embed, QuantEmbedding) else embed.weight

    def _embed(self, input_ids: Tensor) -> Tensor:
        """The module would round to its own dtype, so it is called only if a user changed it."""
        scale = self.config.embedding_scale
        if not _only_looks_up(self.embed_tokens):
            return self.embed_tokens(input_ids).to(self.dtype) * scale
        x = functional.embedding(input_ids, self._table(), dtype=self.dtype)
        return x if scale == 1 else add_scaled(None, x, scale)

    def _run_layers(self, x: Tensor, cache: Cache | None, only_at: Tensor | None = None) -> Tensor:
        relay = Relay(self.config)
        layers: list[Any] = [*self.layers]
        if only_at is not None:
            layers[-1] = functools.partial(layers[-1]._forward_at, only_at)
        for i, layer in enumerate(layers):
            x = relay.call(i, layer, x, None if cache is None else cache[i])
        return x
