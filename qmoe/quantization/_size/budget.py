"""Spending a budget of bytes where it lowers the estimated KL most."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import torch

from qmoe._runtime.sizes import ceil_div, format_bytes, parse_size
from qmoe.formats import Scheme
from qmoe.models import part_of

_MOST_COMBINATIONS = 1 << 14  # more are thinned out, and a close neighbour then stands in


class Choice(NamedTuple):
    """One way to store a matrix. Its `scheme` is None for float."""

    scheme: Scheme | None
    nbytes: int
    kl: float = 0.0


@dataclass(frozen=True, kw_only=True)
class SizePlan:
    """The schemes that `plan_size` chose. Printing it lists them.

    Attributes:
        size: the budget, in bytes.
    """

    size: int
    _choices: Mapping[str, list[Choice]] = field(repr=False)  # by the pattern of each matrix
    _fixed: int = field(repr=False)  # the bytes of all else

    def __post_init__(self) -> None:
        least = self._fixed + sum(min(c.nbytes for c in own) for own in self._choices.values())
        if self.size < least:
            enough = (
                f"{ceil_div(least, 10**5) / 10}MB"
                if least >= 10**7
                else f"{ceil_div(least, 1000)}kB"
            )
            raise ValueError(
                f"size: {format_bytes(self.size)} cannot be met; the least that these schemes and "
                f"overrides allow is {enough}"
            )

    def resized(self, size: int | str) -> SizePlan:
        """The plan for another budget, from the same measurements."""
        return replace(self, size=parse_size(size))

    @property
    def overrides(self) -> dict[str, str | None]:
        """Each matrix's scheme, or None for float, as `convert` and `load` take them."""
        return {name: c.scheme.name if c.scheme else None for name, c in self._chosen.items()}

    @property
    def nbytes(self) -> int:
        """The most that the weight files will take. It allows generously for their headers."""
        return self._fixed + sum(choice.nbytes for choice in self._chosen.values())

    @property
    def kl(self) -> float:
        """A rough estimate of the mean KL divergence that rounding adds, once it is calibrated."""
        return sum(choice.kl for choice in self._chosen.values())

    @cached_property
    def _chosen(self) -> dict[str, Choice]:
        best = _knapsack(list(self._choices.values()), self.size - self._fixed)
        return dict(zip(self._choices, best, strict=True))

    def __str__(self) -> str:
        kinds: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
        for name, choice in self._chosen.items():
            layers = kinds[name.removeprefix(prefix := part_of(name))][
                str(choice.scheme or "float")
            ]
            layers += [int(prefix.split(".")[1])] if prefix else []
        lines = [
            f"Chose schemes for {format_bytes(self.nbytes)} of the {format_bytes(self.size)} "
            f"allowed, with an estimated KL of {self.kl:.2g}"
        ]
        width = max(map(len, kinds))
        for kind, schemes in kinds.items():
            for i, (scheme, layers) in enumerate(sorted(schemes.items())):
                where = f" in {_runs(layers)}" if len(schemes) > 1 else ""
                lines.append(f"  {'' if i else kind:{width}}  {scheme}{where}")
        return "\n".join(lines)


def _knapsack(choices: list[list[Choice]], room: int) -> list[Choice]:
    """One from each list, with the least KL that fits.

    List by list, it keeps the combinations that no other beats in both bytes and KL.
    """
    with torch.device("cpu"):
        sizes, kls, trail = torch.zeros(1, dtype=torch.int64), torch.zeros(1).double(), []
        for own in choices:
            sizes = (sizes[:, None] + torch.tensor([c.nbytes for c in own])).flatten()
            kls = (kls[:, None] + kls.new_tensor([c.kl for c in own])).flatten()
            order = sizes.argsort(stable=True)
            order = order[sizes[order] <= room]
            order = order[kls[order] == kls[order].cummin(0).values]
            if len(order) > _MOST_COMBINATIONS:
                order = order[torch.linspace(0, len(order) - 1, _MOST_COMBINATIONS).long()]
            sizes, kls = sizes[order], kls[order]
            trail.append(order)
    index, chosen = int(kls.argmin()), []
    for own, order in zip(reversed(choices), reversed(trail), strict=True):
        index, which = divmod(int(order[index]), len(own))
        chosen.append(own[which])
    return chosen[::-1]


def _runs(layers: Iterable[int]) -> str:
    """As in "layers 0-3, 7"."""
    groups = itertools.groupby(enumerate(layers), lambda pair: pair[1] - pair[0])
    runs = [[layer for _, layer in group] for _, group in groups]
    text = ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
    return f"layer {text}" if text.isdecimal() else f"layers {text}"
