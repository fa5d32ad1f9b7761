"""Measuring how far a model's outputs are from those that it gave with its adapters."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from qmoe.models import Decoder
from qmoe.quantization._calibration.data import call
from qmoe.quantization._merge.journal import Journal

_ROWS = 64  # of logits at once, since they are widened to fp64


class Reference:
    """What `root` returns now for some batches. Logits are large, so they wait on disk.

    Attributes:
        metric: "KL divergence" if they are known to be logits, or else "squared error".
    """

    def __init__(self, root: nn.Module, batches: list[Any], journal: Journal) -> None:
        self._root, self._batches = root, batches
        self._outputs = [journal.set_aside(self._run(batch)) for batch in batches]

    def _run(self, batch: Any) -> Tensor:
        output = call(self._root, batch)
        logits = output if isinstance(self._root, Decoder) else getattr(output, "logits", None)
        self.metric = "squared error" if logits is None else "KL divergence"
        output = output if logits is None else logits
        while isinstance(output, Mapping | tuple | list) and output:
            output = next(iter(output.values() if isinstance(output, Mapping) else output))
        if not isinstance(output, Tensor) or not output.is_floating_point():
            raise TypeError(
                "module: expected it to return floats, alone or first, to measure the merge by"
            )
        return torch.atleast_2d(output).flatten(0, -2)

    def distance(self) -> float:
        """The mean over the rows of what it returns now."""
        total, count = 0.0, 0
        for batch, read in zip(self._batches, self._outputs, strict=True):
            for p, q in zip(read().split(_ROWS), self._run(batch).split(_ROWS), strict=True):
                total += float(self._terms(p.cpu().double(), q.cpu().double()).sum())
                count += len(p)
        if not math.isfinite(total):
            raise ValueError("module: its outputs hold NaN or infinity")
        return total / count

    def _terms(self, p: Tensor, q: Tensor) -> Tensor:
        if self.metric == "squared error":
            return (p - q).square().mean(1)
        p, q = p.log_softmax(1), q.log_softmax(1)
        return (p.exp() * (p - q)).masked_fill(p.isneginf(), 0).sum(1).clamp(min=0)
