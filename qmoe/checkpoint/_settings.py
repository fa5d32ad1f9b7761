"""The settings that give a layer's tensors their meaning, but cannot be seen from their shapes."""

from collections.abc import Mapping

from torch import nn

from qmoe._runtime.aliases import Json
from qmoe.functional import HIFLOAT8
from qmoe.layers import Experts, LinearWeightQuant, LoRA, RotaryAttention, SwiGLUMLP, SwiGLUQuant

# These go unrecorded, so that readers which know no others still open the file.
_USUAL: dict[type, Json] = {
    Experts: {"activation": "silu", "gated": True},
    SwiGLUMLP: {"activation": "silu"},
    RotaryAttention: {"v_norm": False},
}


def _usual(layer: nn.Module | None) -> Json:
    return next((usual for kind, usual in _USUAL.items() if isinstance(layer, kind)), {})


def settings_of(layer: nn.Module | None) -> Json:
    """A layer's settings, as a file records them. Most layers have none."""
    if isinstance(layer, LinearWeightQuant) and layer.scheme is None:
        return {
            "in_features": layer.in_features,
            "out_features": layer.out_features,
            "antiquant_group_size": layer.antiquant_group_size,
            "hifloat8": layer.weight_dtype == HIFLOAT8,
        }
    if isinstance(layer, SwiGLUQuant):
        return {"bits": layer.bits, "gate": layer.gate, "clamp": layer.clamp and list(layer.clamp)}
    if isinstance(layer, Experts):
        return {"activation": layer.activation, "gated": layer.gated}
    if isinstance(layer, SwiGLUMLP):
        return {"activation": layer._activation}
    if isinstance(layer, RotaryAttention):
        return {"v_norm": layer._v_norm_eps is not None}
    return {"alpha": layer.alpha} if isinstance(layer, LoRA) else {}


def record_settings(modules: Mapping[str, nn.Module]) -> dict[str, Json]:
    """By name, the settings that a file must state."""
    found = {name: settings_of(layer) for name, layer in modules.items()}
    return {name: own for name, own in found.items() if own != _usual(modules[name])}


def check_settings(name: str, layer: nn.Module | None, stored: Json | None) -> None:
    """Refuse a layer whose settings are not those in the file. None is for one without a record."""
    found = settings_of(layer)
    for key, value in (stored or _usual(layer)).items():
        if key not in found or found[key] != value:
            raise ValueError(
                f"{name or 'module'}: the file has {key} = {value}, and the model has "
                f"{found.get(key, 'another kind of layer')}"
            )
