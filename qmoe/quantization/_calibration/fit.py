"""Turning what was recorded into quantized weights. The model itself is not changed."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from qmoe._runtime.checks import prefixed
from qmoe._runtime.memory import release_holes
from qmoe.formats import QuantWeight, Scheme, compensate
from qmoe.quantization._calibration.data import FEWEST_TOKENS
from qmoe.quantization._calibration.experts import fit_experts
from qmoe.quantization._calibration.inputs import Inputs, Record, RoutedInputs
from qmoe.quantization._calibration.links import Link, is_zero_centered
from qmoe.quantization._calibration.smoothing import smoothing_scales
from qmoe.quantization._matrices import matrices, rounded
from qmoe.quantization._plan import scheme_of
from qmoe.quantization._report import CalibrationReport
from qmoe.quantization._smoothed import checksum


@dataclass
class Fit:
    """The result of calibration, not yet applied to the model.

    Attributes:
        ready: quantized weights, by the parameter that each replaces.
        values: what the float parameters that smoothing passes through must become.
        smoothing: what it adds to the model's mark of smoothing.
    """

    report: CalibrationReport
    ready: dict[Tensor, QuantWeight] = field(default_factory=dict)
    values: dict[Tensor, Tensor] = field(default_factory=dict)
    smoothing: Counter[str] = field(default_factory=Counter)


@torch.no_grad()
def fit_layers(
    layers: Mapping[str, nn.Module],
    schemes: Mapping[str, Scheme],
    records: dict[nn.Module, Record],
    links: list[Link] | None,
    report: CalibrationReport,
    done: Callable[[], None] = lambda: None,
) -> Fit:
    """Smooth and round `layers`. This empties `records`, and adds to `report`.

    Args:
        links: None for no smoothing at all.
    """
    fit, planned = Fit(report), {layer: schemes[name] for name, layer in layers.items()}
    columns: dict[nn.Module, Tensor] = {}
    rows: dict[nn.Module, Tensor] = {}
    for link in links or ():
        if (scales := _scales_for(link, planned, records)) is not None:
            columns |= dict.fromkeys(link.readers, scales)
            rows[link.source] = link.outputs(scales)
    fit.smoothing["others"] = checksum(rows.values())

    def smoothed(layer: Any) -> Tensor:
        if is_zero_centered(layer):  # (1 + w) / s - 1, but exact where s is 1
            return (layer.weight.float() + (1 - rows[layer])) / rows[layer]
        weight = _first_matrix(layer).to(torch.float32, copy=True).mul_(columns.get(layer, 1))
        weight.movedim(0, -1).div_(rows.get(layer, 1))  # in place, since a head may be gigabytes
        return weight.contiguous()

    part: Any
    for part in [*columns, *rows]:
        if part not in planned:
            fit.values[_first_matrix(part)] = smoothed(part).to(_first_matrix(part))
        if part in rows and getattr(part, "bias", None) is not None:
            fit.values[part.bias] = (part.bias / rows[part]).to(part.bias.dtype)

    for name, layer in layers.items():
        release_holes()
        with prefixed(f"{name}: "):
            record = records.pop(layer, None)
            if isinstance(record, RoutedInputs):
                smooth = links is not None
                own = [scheme_of(schemes, name, matrix) for matrix in matrices(layer)]
                found = fit_experts(layer, own, record, columns.get(layer), smooth)
                for matrix, result in zip(matrices(layer), found.weights, strict=True):
                    fit.ready[getattr(layer, matrix)] = result
                counts = {f"{name}.{e}": n for e, n in enumerate(found.tokens)}
                if found.smooth_scales is not None:
                    report.smooth_scales[name] = found.smooth_scales
                    fit.smoothing["experts"] += checksum([found.smooth_scales])
            elif record is not None:
                weight, counts = smoothed(layer)[None], {name: record.tokens}
                result = rounded("weight", weight, planned[layer])
                if record.tokens >= FEWEST_TOKENS:
                    compensate(result, weight, record.hessian(columns.get(layer))[None])
                fit.ready[_first_matrix(layer)] = result.select(0)
            else:  # a second name of one layer
                counts = {}
        for label, count in counts.items():
            (report.calibrated if count >= FEWEST_TOKENS else report.starved)[label] = count
        done()
    return fit


def _first_matrix(layer: nn.Module) -> Tensor:
    return getattr(layer, matrices(layer)[0])


def _scales_for(
    link: Link, planned: Mapping[nn.Module, Scheme], records: Mapping[nn.Module, Record]
) -> Tensor | None:
    readers = [(_first_matrix(layer), planned[layer]) for layer in link.readers if layer in planned]
    found = [records[layer] for layer in link.readers if layer in planned]
    if not found:
        return None
    inputs = next((record for record in found if isinstance(record, Inputs)), found[0])
    if isinstance(inputs, RoutedInputs):
        inputs = inputs.of_all(readers[0][0].shape[-1], readers[0][0].device)
    if inputs.tokens < FEWEST_TOKENS:
        return None
    return smoothing_scales(inputs, readers, foldable=link.foldable, tie=link.tie)
