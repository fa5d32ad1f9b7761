"""Replacing the float layers of a module by quantized ones."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from torch import Tensor, nn

from qmoe._runtime.aliases import Progress
from qmoe._runtime.checks import prefixed
from qmoe._runtime.modules import uncompiled
from qmoe.distributed import ParallelExperts
from qmoe.formats import QuantWeight, Scheme
from qmoe.layers import (
    LinearWeightQuant,
    LoRA,
    OffloadedExperts,
    QuantEmbedding,
    QuantModule,
    SwiGLUQuant,
    as_parameters,
    copy_bias,
    replace_modules,
)
from qmoe.models import Decoder
from qmoe.quantization._calibration.data import Calibration, as_calibration
from qmoe.quantization._calibration.fit import Fit
from qmoe.quantization._calibration.passes import fit_decoder, fit_module
from qmoe.quantization._experts import quantized_experts
from qmoe.quantization._hf_models import hand_over, is_from_transformers
from qmoe.quantization._matrices import laid_out, matrices, rounded
from qmoe.quantization._plan import (
    Overrides,
    Plan,
    check_roundable,
    make_plan,
    planned_layers,
    scheme_of,
)
from qmoe.quantization._report import QuantizeReport, parameter_bytes
from qmoe.quantization._smoothed import mark_smoothing, smoothing_of
from qmoe.text import Text


def quantize(
    module: nn.Module,
    scheme: str | Scheme | None,
    *,
    skip: str | Iterable[str] = (),
    overrides: Overrides | None = None,
    calibration: Calibration | Text | None = None,
    progress: Progress | None = None,
) -> QuantizeReport:
    """Quantize the linear layers, embeddings and experts inside `module`, in place.

    Experts are `GroupedExperts`, the fused experts of transformers, or a list of modules named
    `experts`. If there are any, a 4-bit scheme applies to them, and the rest gets int8. Routers and
    norms stay in float, and tied weights stay tied. If anything fails, nothing is changed.

    Args:
        scheme: may be None if there are `overrides`, and then the rest stays in float.
        skip: shell-style patterns, such as ``"*.o_proj"``, for modules to leave in float along
            with everything inside them.
        overrides: such patterns, each with a scheme of its own or None. The last match wins.
            One that ends as ``"*.experts.down_proj"`` does is for that projection of the experts.
        calibration: data to fit the rounding to; see `Calibration`.
        progress: called with the steps of calibration done so far, and their total.
    """
    plan = make_plan(module, scheme, skip, overrides)
    if factor := next((name for name in plan.schemes if ".lora_A." in name), None):
        raise ValueError(
            f"{factor}: is part of a PEFT adapter; quantize the model first and add the adapter "
            "afterwards, or use qmoe.merge_lora"
        )
    if calibration is None:
        return carry_out(module, plan)

    check_roundable(plan.schemes)
    if empty := [name for name, p in module.named_parameters() if p.is_meta]:
        raise ValueError(f"{empty[0]}: on the meta device, so there is nothing to calibrate")
    if uncompiled(module) is not module:
        raise ValueError("module: is compiled; calibrate it first, and compile it afterwards")
    if any(isinstance(layer, LoRA) for layer in module.modules()):
        raise ValueError("module: has adapters; calibrate it first, and add them afterwards")
    if any(isinstance(layer, ParallelExperts) for layer in module.modules()):
        raise ValueError("calibration: runs in one process; shard the module afterwards")
    if any(isinstance(layer, OffloadedExperts) for layer in module.modules()):
        raise ValueError("module: has offloaded experts; calibrate first, and offload afterwards")
    options = as_calibration(calibration)
    if not isinstance(module, Decoder):
        fit = fit_module(module, plan.schemes, options, progress)
    else:
        *others, fit = (part for _, part in fit_decoder(module, plan.schemes, options, progress))
        for other in others:
            fit.ready |= other.ready
            fit.values |= other.values
            fit.smoothing += other.smoothing
    fit.report._check_some_calibrated()
    report = carry_out_fit(module, plan, fit)
    if isinstance(module, Decoder):
        module.calibration = fit.report
    return report


def carry_out_fit(root: nn.Module, plan: Plan, fit: Fit) -> QuantizeReport:
    """As `carry_out`, with calibration's weights. A failure undoes the smoothing."""
    mark = Counter(smoothing_of(root))
    before = {parameter: parameter.data for parameter in fit.values}
    try:
        for parameter, value in fit.values.items():
            parameter.data = value
        report = carry_out(root, plan, fit.ready)
    except BaseException:
        for parameter, value in before.items():
            parameter.data = value
        raise
    mark_smoothing(root, dict(mark + fit.smoothing))
    return replace(report, calibration=fit.report)


def carry_out(
    root: nn.Module, plan: Plan, ready: Mapping[Tensor, QuantWeight] | None = None
) -> QuantizeReport:
    """Convert the layers of `plan`. `ready` is as for `converted`."""
    modules, before = dict(root.named_modules(remove_duplicate=False)), parameter_bytes(root)
    swap_modules(root, converted(modules, plan.schemes, rounded, ready))
    skipped = {
        name: plan.reasons.get(name, f"no quantized form of {type(child).__name__}")
        for name, child in modules.items()
        if name not in plan.schemes
        and not isinstance(child, QuantModule | SwiGLUQuant | LoRA)
        and any(p.ndim > 1 for p in child.parameters(recurse=False))
    }
    after = parameter_bytes(root)
    return QuantizeReport(
        converted=plan.schemes, skipped=skipped, bytes_before=before, bytes_after=after
    )


def quantized_layer(layer: nn.Module, *weights: QuantWeight) -> nn.Module:
    """The quantized counterpart of `layer`, made from the weights that `matrices` names."""
    result: nn.Module
    if isinstance(layer, nn.Linear):
        result = LinearWeightQuant.from_quant_weight(weights[0], copy_bias(layer.bias))
    elif isinstance(layer, nn.Embedding):
        result = QuantEmbedding.from_quant_weight(weights[0], layer.weight.dtype)
    else:
        result = quantized_experts(layer, *weights)
    return result.train(layer.training)


def converted(
    modules: dict[str, nn.Module],
    schemes: dict[str, Scheme],
    encode: Callable[[str, Tensor, Scheme], QuantWeight],
    ready: Mapping[Tensor, QuantWeight] | None = None,
) -> dict[str, nn.Module]:
    """Quantized layers for the names in `schemes`. Shared modules and weights stay shared.

    Args:
        ready: weights that are encoded already, by the parameter that each one replaces.
    """
    known = {(id(old), new.scheme): as_parameters(new) for old, new in (ready or {}).items()}

    def weight_for(layer: nn.Module, matrix: str, scheme: Scheme) -> QuantWeight:
        weight = getattr(layer, matrix)
        if (key := (id(weight), scheme)) not in known:
            encoded = encode(matrix, laid_out(layer, matrix, weight), scheme)
            known[key] = as_parameters(encoded)
        return known[key]

    @functools.cache
    def layer_for(layer: nn.Module, *own: tuple[str, Scheme]) -> nn.Module:
        return quantized_layer(layer, *(weight_for(layer, *pair) for pair in own))

    layers = {}
    for name in planned_layers(schemes):
        with prefixed(f"{name}: "):
            own = [(m, scheme_of(schemes, name, m)) for m in matrices(modules[name])]
            layers[name] = layer_for(modules[name], *own)
    return layers


def swap_modules(root: nn.Module, layers: Mapping[str, nn.Module]) -> None:
    """Put quantized layers in place, by name."""
    foreign = is_from_transformers(root)  # before its only foreign layer may be gone
    replace_modules(root, layers)
    if foreign:
        hand_over(root)
