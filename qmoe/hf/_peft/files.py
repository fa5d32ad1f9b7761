"""Keeping an adapter's tensors what they are for the float model, as they are saved and loaded."""

import warnings
from typing import Any

from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from qmoe._runtime.checks import first_few
from qmoe.checkpoint import PEFT_PREFIX
from qmoe.hf._peft.stand_ins import PackedExperts, packed_layers


def without_experts_biases(model: nn.Module, biases: dict[str, Tensor]) -> dict[str, Tensor]:
    """``bias="all"`` means the names that end in ".bias", which those of float experts do not."""
    layers = packed_layers(model).items()
    experts = tuple(f"{name}." for name, layer in layers if isinstance(layer, PackedExperts))
    return {key: bias for key, bias in biases.items() if not key.startswith(experts)}


def check_not_packed(key: str) -> None:
    """The float model would read the codes that go with a scale as its weights."""
    if key.endswith(".antiquant_scale"):
        raise ValueError(
            f"{key.rpartition('.')[0]}: is packed by qmoe, so it cannot be saved with an adapter; "
            "pass save_embedding_layers=False"
        )


def check_fit(model: nn.Module, adapter_name: str, tensors: dict[str, Tensor]) -> None:
    """PEFT alone would drop a tensor that has no place without a word."""
    given = {key.removeprefix(PEFT_PREFIX) for key in tensors}
    places = {key.removeprefix(PEFT_PREFIX) for key in model.state_dict()}
    if strays := first_few(sorted(given - places)):
        raise ValueError(f"adapter {adapter_name!r}: the model has no place for {strays}")
    if missing := first_few([name for name in _factors(model, adapter_name) if name not in given]):
        warnings.warn(f"adapter {adapter_name!r}: has no values for {missing}", stacklevel=2)


def without_base_weights(model: nn.Module, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """PEFT saves a frozen embedding or head with an adapter on it, and would load it over codes."""
    keys = {key.removeprefix(PEFT_PREFIX): key for key in tensors}
    layers: dict[str, Any] = packed_layers(model)
    copies = {}
    for path, layer in layers.items():
        if key := keys.get(name := f"{path.removeprefix(PEFT_PREFIX)}.weight"):
            if (shape := tensors[key].shape) != (own := layer.quant_weight.shape):
                raise ValueError(f"{name}: expected shape {list(own)}, got {list(shape)}")
            copies[key] = name
    if copies:
        warnings.warn(
            f"The adapter's float copy of {first_few([*copies.values()])} is not loaded, since "
            "the model keeps its packed weights",
            stacklevel=2,
        )
    return {key: tensor for key, tensor in tensors.items() if key not in copies}


def _factors(model: nn.Module, adapter_name: str) -> list[str]:
    return [
        f"{path.removeprefix(PEFT_PREFIX)}.{name}"
        for path, layer in model.named_modules()
        if isinstance(layer, BaseTunerLayer)
        for name, _ in layer.named_parameters()
        if name.startswith("lora_") and name.split(".")[1] == adapter_name
    ]
