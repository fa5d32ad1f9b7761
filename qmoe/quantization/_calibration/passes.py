"""Running data through a model to calibrate it.

Every layer is fitted to the inputs that it meets in the float model, so each runs only once.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping

from torch import nn

from qmoe._runtime.aliases import Progress
from qmoe._runtime.memory import Keep, lasting_copy, release_holes
from qmoe._runtime.modules import evaluating
from qmoe.formats import Scheme
from qmoe.layers import LatentAttention
from qmoe.models import Decoder, Relay, part_of
from qmoe.quantization._calibration.data import Calibration, call, module_batches, token_windows
from qmoe.quantization._calibration.fit import Fit, fit_layers
from qmoe.quantization._calibration.inputs import recording
from qmoe.quantization._calibration.links import Link, find_links
from qmoe.quantization._matrices import matrices
from qmoe.quantization._plan import convertible, planned_layers
from qmoe.quantization._report import CalibrationReport

Schemes = Mapping[str, Scheme]


def fit_module(
    root: nn.Module, schemes: Schemes, options: Calibration, progress: Progress | None
) -> Fit:
    """Any module, as a whole."""
    data, layers = module_batches(options), fittable(root, schemes)
    step, links = counter(progress, len(data) + len(layers)), _links(root, options)
    with evaluating(root), recording(layers.items()) as records:
        for batch in data:
            call(root, batch)
            step()
    return fit_layers(layers, schemes, records, links, CalibrationReport(), step)


def fit_decoder(
    model: Decoder,
    schemes: Schemes,
    options: Calibration,
    progress: Progress | None,
    fill: Callable[[str], None] = lambda prefix: None,
    keep: Keep = lasting_copy,
) -> Iterator[tuple[str, Fit]]:
    """One part after another, by the prefix of its names: each layer, and last "" for the rest.

    Args:
        fill: called with that prefix before a part's values are needed.
        keep: for each window's hidden states, between two layers.
    """
    (windows, tokens), count = token_windows(model, options), len(model.layers)
    report, step = CalibrationReport(tokens=tokens), counter(progress, 2 * count + 2)
    fill("")
    with evaluating(model):
        states = [keep(model._embed(ids.to(model.norm.weight.device))) for ids in windows]
    relays = [Relay(model.config) for _ in windows]

    for i in range(count + 1):
        if prefix := f"layers.{i}." if i < count else "":
            fill(prefix)
        layers = {n: m for n, m in fittable(model, schemes).items() if part_of(n) == prefix}
        part = model.layers[i] if prefix else model.norm
        links = _links(model, options, part)
        with evaluating(part), recording(layers.items()) as records:
            for w, x in enumerate(states):
                states[w] = keep(relays[w].call(i, part, x) if prefix else part(x))
                if model.lm_head in records:
                    records[model.lm_head].add(states[w])  # uncalled: its logits are of no use
        release_holes()
        step()
        fit = fit_layers(layers, schemes, records, links, report)
        release_holes()
        step()
        yield prefix, fit


def _links(
    root: nn.Module, options: Calibration, within: nn.Module | None = None
) -> list[Link] | None:
    inside = set((root if within is None else within).modules())
    return [link for link in find_links(root) if link.source in inside] if options.smooth else None


def fittable(root: nn.Module, schemes: Schemes) -> dict[str, nn.Module]:
    """The planned layers whose weights meet only the inputs that they are called with."""
    modules = dict(root.named_modules(remove_duplicate=False))
    owners = Counter(p for module in root.modules() for p in module.parameters(recurse=False))
    indirect = {m.kv_b_proj for m in modules.values() if isinstance(m, LatentAttention)}
    return {
        name: layer
        for name in planned_layers(schemes)
        if convertible(layer := modules[name])
        and not isinstance(layer, nn.Embedding)
        and layer not in indirect
        and all(owners[getattr(layer, matrix)] == 1 for matrix in matrices(layer))
    }


def counter(progress: Progress | None, total: int) -> Callable[[], None]:
    counts = itertools.count(1)
    return lambda: progress(next(counts), total) if progress else None
