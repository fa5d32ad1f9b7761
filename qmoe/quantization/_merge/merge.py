"""Merging a whole model's adapters."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from dataclasses import astuple, replace
from typing import Any

import torch
from torch import nn

from qmoe._runtime.aliases import Progress
from qmoe._runtime.checks import check_callback, check_choice, prefixed
from qmoe._runtime.memory import outside_inference_mode
from qmoe._runtime.modules import evaluating, uncompiled
from qmoe.layers import pretrained_models
from qmoe.quantization._calibration.data import Calibration
from qmoe.quantization._calibration.passes import counter
from qmoe.quantization._merge.adapters import Adapted, find_adapters, idle_adapters
from qmoe.quantization._merge.data import count_tokens, groups_of, read_batches, with_records
from qmoe.quantization._merge.fold import LayerMerge, Tally
from qmoe.quantization._merge.journal import Journal, all_or_nothing
from qmoe.quantization._merge.measure import Reference
from qmoe.quantization._merge.report import MergeReport
from qmoe.text import Text

_SEED = 0x10FA  # not a usual one, or the draws could be those that made the weights


def merge_lora(
    module: nn.Module,
    *,
    calibration: Calibration | Text | None = None,
    held_out: Calibration | Text | None = None,
    rounding: str = "compensated",
    progress: Progress | None = None,
) -> MergeReport:
    """Fold the adapters inside `module`, qmoe's or PEFT's, into its weights, and take them off.

    Every layer keeps its scheme. A warning says if less than 80% was kept. If anything fails,
    nothing is changed.

    Args:
        calibration: data like that which the adapters were trained on, to fit the rounding to; see
            `Calibration`. If the merge without it measures better, that one is kept.
        held_out: other data, to compare the outputs on. By default a little of `calibration` is
            kept back for that.
        rounding: "nearest" is plain rounding, for comparison. It loses most of a small update.
        progress: called with the steps done so far, and their total.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module: expected an nn.Module, got {type(module).__name__}")
    check_choice("rounding", rounding, ("compensated", "nearest"))
    check_callback("progress", progress)
    if rounding == "nearest" and calibration is not None:
        raise ValueError("calibration: rounding='nearest' uses none; held_out measures the result")
    outer: Any = uncompiled(module)
    root = uncompiled(outer.get_base_model()) if _is_peft_model(outer) else outer
    layers = find_adapters(root)
    fitted, unseen = read_batches(root, calibration, held_out)
    step = counter(progress, len(groups_of(layers, fitted)) * len(fitted) + len(layers))
    untied = _losing_their_tie(root, layers)
    if idle := idle_adapters(layers):
        warnings.warn(f"module: the adapters {idle} are not active, and are dropped", stacklevel=2)

    with outside_inference_mode(), evaluating(root), all_or_nothing() as journal:
        if unseen:
            reference = Reference(root, unseen, journal)
            with _without_adapters(layers):
                base_distance = reference.distance()

        def attempt(batches: list[Any], done: Callable[[], None] = lambda: None) -> MergeReport:
            journal.undo()
            report = _merge(root, layers, batches, rounding, journal, done)
            if not unseen:
                return report
            return replace(
                report,
                held_out_tokens=count_tokens(unseen),
                metric=reference.metric,
                base_distance=base_distance,
                merged_distance=reference.distance(),
            )

        # Fitting leaves less noise, but it may round part of a tiny update away.
        to_beat = attempt([]).merged_distance if fitted and unseen else None
        report = attempt(fitted, step)
        if to_beat is not None and to_beat < (report.merged_distance or 0):
            report = attempt([])
        if shortfall := report._shortfall():  # in here, since a filter may make it an error
            warnings.warn(f"merge_lora: {shortfall}", stacklevel=2)

    for model in untied:
        _untie(model)
    _forget_peft(outer)
    return report


def _merge(
    root: nn.Module,
    layers: list[Adapted],
    batches: list[Any],
    rounding: str,
    journal: Journal,
    done: Callable[[], None],
) -> MergeReport:
    """Fold every layer, fitted to `batches` if there are any. The outputs are not measured."""
    random = None if rounding == "nearest" else torch.Generator().manual_seed(_SEED)
    tallies = {}
    for layer, record in with_records(root, layers, batches, done):
        with prefixed(f"{layer.name}: "):
            tallies[layer.name] = LayerMerge(layer, journal, record, random).run()
        done()
    total = Tally(*map(sum, zip(*map(astuple, tallies.values()), strict=True)))
    return MergeReport(
        layers={name: tally.kept for name, tally in tallies.items()},
        weights_kept=total.kept,
        weights_error=(total.error / total.size) ** 0.5 if total.size else 0.0,
        tokens=count_tokens(batches),
    )


@contextlib.contextmanager
def _without_adapters(layers: list[Adapted]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for layer in layers:
            stack.callback(layer.put, layer.wrapper)
            layer.put(layer.base)
        yield


def _is_peft_model(module: nn.Module) -> bool:
    return hasattr(type(module), "get_base_model")


def _losing_their_tie(root: nn.Module, layers: list[Adapted]) -> list[Any]:
    """The transformers models whose head is tied to the embedding, with an adapter on either."""
    wrappers = {layer.wrapper for layer in layers}
    models: list[Any] = pretrained_models(root)
    heads = [m for m in models if getattr(m.config, "tie_word_embeddings", False)]
    return [
        model
        for model in heads
        if (head := model.get_output_embeddings()) is not None
        and not wrappers.isdisjoint([head, model.get_input_embeddings()])
    ]


def _untie(model: Any) -> None:
    """Or transformers would save only one of the two, and tie them again."""
    for config in model.config, model.config.get_text_config():
        config.tie_word_embeddings = False
    model.all_tied_weights_keys = model.get_expanded_tied_weights_keys(all_submodels=True)


def _forget_peft(module: nn.Module) -> None:
    """So that `save_pretrained` writes the merged model, and not an adapter that has no tensors."""
    part: Any
    for part in module.modules():
        if _is_peft_model(part):
            if save := getattr(part.get_base_model(), "save_pretrained", None):
                part.save_pretrained = save
        elif not type(part).__module__.startswith("peft."):
            vars(part).pop("peft_config", None)
            vars(part).pop("_hf_peft_config_loaded", None)
