"""The mark of a model whose channels calibration has rescaled, which adapters must match.

It is a checksum of the scales, under "experts" for those inside routed experts and under "others"
for the rest. It stays with the model through saving and loading. An empty one means no smoothing.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from qmoe._runtime.aliases import Json

_ATTRIBUTE = "_qmoe_smoothing"


def checksum(scales: Iterable[Tensor]) -> int:
    """It is 0 if all are ones, and adds up over the parts of a model."""
    bits = (each[each != 1].float().view(torch.int32).long() for each in scales)
    return sum(int((each % 65521 + 1).sum()) for each in bits)


def stored_smoothing(record: object) -> Json:
    """The mark in what a file has under its key "qmoe"."""
    mark = record.get("smoothing") if isinstance(record, dict) else None
    return mark if isinstance(mark, dict) else {}


def smoothing_of(module: nn.Module, experts: bool = True) -> Json:
    """The mark of `module`, or without `experts` the part of it that bears on its other layers."""
    marks = [vars(part)[_ATTRIBUTE] for part in module.modules() if _ATTRIBUTE in vars(part)]
    # transformers keeps the key in its config, whoever has read the weights.
    marks = marks or [stored_smoothing(getattr(getattr(module, "config", None), "qmoe", None))]
    return {kind: n for kind, n in max(marks, key=bool).items() if experts or kind != "experts"}


def mark_smoothing(module: nn.Module, mark: Json) -> None:
    """Every part gets it, since any may be given an adapter or be saved alone."""
    if mark or smoothing_of(module):
        for part in module.modules():
            vars(part)[_ATTRIBUTE] = mark
