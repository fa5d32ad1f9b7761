"""What a decoder's checkpoint holds, under the names and in the forms of its family."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from qmoe.checkpoint._tensors import name_some
from qmoe.checkpoint._whole_stacks import whole_stack
from qmoe.formats import QuantWeight, restacked
from qmoe.functional import Weight
from qmoe.layers import (
    Experts,
    GroupedExperts,
    Linear,
    LinearWeightQuant,
    QuantEmbedding,
    QuantGroupedExperts,
    QuantGroupedLinear,
    QuantModule,
    plain_class,
)
from qmoe.models import Decoder, Family, family_of

Contents = dict[str, Weight]  # float tensors by their names, quantized ones by their modules'

_FLOAT_FORMS: dict[type, type] = {
    nn.Linear: Linear,
    LinearWeightQuant: Linear,
    QuantEmbedding: nn.Embedding,
    QuantGroupedExperts: GroupedExperts,
}
# Attributes that change results, and that the files hold only as the config.
_SETTINGS = (
    *("top_k", "renormalize", "scoring", "num_groups", "top_groups", "scale", "clamp"),
    *("rope_theta", "yarn", "window", "qk_norm", "clip_qkv", "config", "eps", "residual_scale"),
    *("activation", "gated", "rotary_dim", "rope_scaling", "output_norms", "output_scale"),
    *("_activation", "_expert_scales", "_v_norm_eps", "_output_gate", "_zero_centered"),
    *("_num_groups", "dt_limit", "num_key_heads", "key_head_dim", "value_head_dim", "state_size"),
    "_eps",
)


def contents_of(model: Decoder, mappable: bool = False) -> Contents:
    """What `save` writes. It refuses a model that its config does not describe.

    Args:
        mappable: keep the stacks of experts whole.
    """
    family, weights = family_of(model.config.model_type), _weights_of(model)
    with torch.device("meta"):
        blank = Decoder(model.config)
    found, expected = _structure(model, weights), _structure(blank, _weights_of(blank))
    if changed := {name for name, _ in found.items() ^ expected.items()}:
        outermost = {name for name in changed if name.rpartition(".")[0] not in changed}
        raise ValueError(
            f"{name_some(outermost)}: not as model.config describes, so the "
            "folder would load as another model; save a changed model with qmoe.save_weights"
        )
    if model.config.added_biases and all(isinstance(w, Tensor) for w in weights.values()):
        raise ValueError(
            "model.config: a float checkpoint cannot hold its added_biases, which other libraries "
            "would leave out; save it with qmoe.save_weights"
        )

    contents: Contents = {}
    for name, value in weights.items():
        path, _, attribute = name.rpartition(".")
        if not isinstance(layer := model.get_submodule(path), Experts):
            contents[family.disk_names(name if isinstance(value, Tensor) else path)[0]] = value
        elif attribute == layer.projections[0]:
            contents |= (_whole_stacks if mappable else _experts)(family, path, layer)
    return contents


def _weights_of(model: Decoder) -> Contents:
    """The state_dict that the model would have in float, with quantized weights in their places."""
    weights: Contents = dict(model.state_dict())
    for name, layer in model.named_modules(remove_duplicate=False):
        if isinstance(layer, QuantModule) and layer.scheme is not None:
            for part in QuantModule._exact:
                weights.pop(f"{name}.{part}", None)
            stack = isinstance(layer, QuantGroupedLinear)
            weights[name if stack else f"{name}.weight"] = layer.quant_weight
            if stack and f"{name}.bias" in weights:
                weights[f"{name}_bias"] = weights.pop(f"{name}.bias")
    return weights


def _structure(model: Decoder, weights: Contents) -> dict[str, object]:
    found: dict[str, object] = {name: tuple(value.shape) for name, value in weights.items()}
    for path, layer in model.named_modules(remove_duplicate=False):
        if path and type(layer) is not QuantGroupedLinear:
            found[path] = _FLOAT_FORMS.get(kind := plain_class(layer), kind)
            found |= {
                f"{path}.{key}": getattr(layer, key) for key in _SETTINGS if hasattr(layer, key)
            }
    return found


def expert_names(family: Family, path: str, layer: Experts, parts: Sequence[str]) -> list[str]:
    """The modules of these projections, where experts are stored one by one."""
    module = family.disk_names(path)[0]
    return [f"{module}.{e}.{part}" for e in range(layer.num_experts) for part in parts]


def _whole_stacks(family: Family, path: str, layer: Experts) -> Contents:
    contents: Contents = {}
    for matrix, stack, bias in zip(
        layer.projections, layer._weights(), layer._biases(), strict=True
    ):
        contents |= whole_stack(f"{family.disk_names(path)[0]}.{matrix}", stack, bias)
    return contents


def _experts(family: Family, path: str, layer: Experts) -> Contents:
    contents: Contents = {}
    spellings = family.projections[:-1], family.projections[-1:]
    for matrix, stack, bias, parts in zip(
        layer.projections, layer._weights(), layer._biases(), spellings, strict=True
    ):
        if isinstance(stack, Tensor) and family.fused:
            name = family.disk_names(f"{path}.{matrix}")[0]
            if family.interleaved and len(parts) == 2:
                stack, bias = alternating(stack), None if bias is None else alternating(bias)
            contents[name] = stack.mT if family.transposed else stack
            contents |= {} if bias is None else {f"{name}_bias": bias}
            continue
        names = expert_names(family, path, layer, parts)
        if isinstance(stack, QuantWeight):
            matrices = restacked(stack, len(names))
            contents |= {name: matrices.select(i) for i, name in enumerate(names)}
        else:
            pieces = stack.reshape(len(names), -1, stack.shape[-1])
            contents |= {f"{name}.weight": t for name, t in zip(names, pieces, strict=True)}
        if bias is not None:
            pieces = bias.reshape(len(names), -1)
            contents |= {f"{name}.bias": t for name, t in zip(names, pieces, strict=True)}
    return contents


def alternating(stack: Tensor) -> Tensor:
    """``[E, 2I, ...]`` with the gate first -> with the rows of gate and up in turn."""
    return stack.detach().unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
