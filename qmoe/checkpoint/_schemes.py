"""Reconciling the schemes that a checkpoint has with those that its user asks for."""

import warnings
from collections.abc import Collection
from dataclasses import replace

from qmoe._runtime.memory import Device
from qmoe.formats import BLOCK, QuantWeight, Scheme, map_tensors
from qmoe.layers import as_parameters
from qmoe.quantization import HEAD_WEIGHTS, ROUTER

ACTIVATIONS = (None, "int8", "fp8", "float")
_WEIGHTS_NEEDED = {
    "int8": f"integer weights in groups of a multiple of {BLOCK}, or others below 8 bits",
    "fp8": "fp8 weights",
}


def with_activations(scheme: Scheme, activations: str | None) -> Scheme:
    """The scheme with dynamic int8, FP8 or float activations, if its kernels have that choice."""
    if activations is None or activations not in scheme.coding.presets.values():
        return scheme
    if activations == "int8" and (
        scheme.per_token or not scheme.coding.meets_int8(scheme.group_size)
    ):
        return scheme
    return replace(scheme, activations=activations, per_token=False, static=False)


def check_activations(activations: str | None, schemes: Collection[Scheme]) -> None:
    """Refuse a request that none of a model's schemes, after `with_activations`, has met."""
    if activations in _WEIGHTS_NEEDED and all(s.activations != activations for s in schemes):
        found = ", ".join(sorted(map(str, set(schemes)))) or "float weights"
        raise ValueError(
            f"activations: {activations} needs {_WEIGHTS_NEEDED[activations]}, "
            f"and this checkpoint has {found}"
        )


def check_as_wanted(module: str, found: Scheme, wanted: Scheme | None) -> None:
    """Refuse to quantize a matrix a second time."""
    if wanted == found:
        return
    how = "without a scheme"
    if wanted and with_activations(found, wanted.activations) == wanted:
        how = f"with activations={wanted.activations!r} and no scheme"
    raise ValueError(
        f"scheme: {wanted or 'float'} was asked for, but {module} is already quantized "
        f"as {found}; load it {how}, or start from the float checkpoint"
    )


def warn_of_expansion(layer: object, reason: str | None) -> None:
    """For a float layer whose weight is stored quantized. Routers and their like are tiny."""
    if reason not in (ROUTER, HEAD_WEIGHTS):
        reason = reason or f"no quantized form of {type(layer).__name__}"
        warnings.warn(f"some quantized weights are expanded to float ({reason})", stacklevel=1)


def finished(weight: QuantWeight, activations: str | None, device: Device) -> QuantWeight:
    """A weight that was just read, as the parameters of a layer."""
    weight = weight._replace(scheme=with_activations(weight.scheme, activations))
    if not weight.scheme.static:
        weight = weight._replace(input_scale=None, input_offset=None)
    return as_parameters(map_tensors(weight, lambda tensor: tensor.to(device)))
