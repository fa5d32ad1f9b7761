"""Recording the inputs that layers meet."""

import contextlib
import inspect
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from qmoe import functional
from qmoe._runtime.checks import prefixed
from qmoe._runtime.memory import lasting_copy
from qmoe.formats import Moments
from qmoe.layers import LinearWeightQuant

_SAMPLE = 512  # rows that are kept whole
_GOLDEN = 0.5 * (5**0.5 - 1)  # its multiples stand in for random fractions
_STRIP = 256  # of the Hessian, so that little more than a triangle is computed
_LARGEST_ROW = 3  # times the median. A few tokens are a thousand times larger, and would be all.
# Added to the diagonal, as a share of a typical entry. GPTQ's usual 0.01 fits the text so closely
# that Granite's experts, calibrated on prose, do worse on code than without calibration.
_DAMPING = 0.5
# Every token attends to the first of its sequence, so an error there reaches them all. It counts
# for this share of the sequence, which takes a third off the KL of Granite's per-token attention.
_FIRST_TOKEN = 0.3


class Inputs:
    """What rounding needs to know of one matrix's inputs.

    Attributes:
        tokens: how many rows were added.
    """

    def __init__(self, width: int, device: torch.device) -> None:
        self.tokens = 0
        self._lower = torch.zeros(width, width, dtype=torch.float32, device=device)
        # Rows, the squares of their weights, and their priorities, highest first.
        self._kept = (
            self._lower.new_empty(0, width),
            self._lower.new_empty(0),
            self._lower.new_empty(0),
        )

    def add(self, x: Tensor, weights: Tensor | None = None) -> None:
        """`x` is ``[..., K]``. `weights`, one for each row, say how much its errors matter."""
        if not len(x := x.reshape(-1, x.shape[-1]).float()):
            return
        sizes = torch.linalg.vector_norm(x, dim=1)
        weights = torch.ones_like(sizes) if weights is None else weights.flatten()
        _check_finite(sizes)
        limit = _LARGEST_ROW * sizes[sizes > 0].median()
        x = x * torch.where(sizes > limit, limit / sizes, 1)[:, None]
        self._keep_some(x, weights.square())
        self.tokens += len(x)

        x *= weights[:, None]
        for first in range(0, x.shape[1], _STRIP):
            strip, left = x[:, first : first + _STRIP], x[:, : first + _STRIP]
            part = self._lower[first : first + _STRIP, : left.shape[1]]
            part += functional.grouped_outer(strip, left, None)[0]

    def _keep_some(self, x: Tensor, masses: Tensor) -> None:
        """Priority sampling (Duffield, Lund and Thorup, 2007): heavy rows are likelier to stay."""
        places = self.tokens + torch.arange(1, len(x) + 1, dtype=torch.float64, device="cpu")
        new = x, masses, masses / (1 - (places * _GOLDEN).frac()).to(masses)
        rows, masses, priorities = (torch.cat(pair) for pair in zip(self._kept, new, strict=True))
        best = priorities.argsort(descending=True, stable=True)[: _SAMPLE + 1]
        self._kept = rows[best], masses[best], priorities[best]

    @property
    def sample(self) -> Tensor:
        """Some rows, scaled so that the mean of a square over them estimates that over all."""
        rows, masses, priorities = self._kept
        if len(rows) > _SAMPLE:
            rows, masses = rows[:-1], masses[:-1].clamp(min=priorities[-1])
        return rows * (masses * len(rows) / self.tokens).sqrt()[:, None]

    @property
    def energy(self) -> Tensor:
        """Each channel's mean square."""
        return self._lower.diagonal() / max(self.tokens, 1)

    def moments(self, damping: float) -> Moments:
        """In any unit. `damping` is a share of a typical entry, and grows when tokens are few."""
        width, energy = len(self._lower), self._lower.diagonal()
        if not energy.any():
            return Moments(torch.zeros_like(self._lower), torch.ones_like(energy))
        lower = self._lower.tril() / energy.max()
        hessian = lower + lower.tril(-1).T
        added = damping * (1 + width / self.tokens) * typical(hessian.diagonal())
        # The second term outweighs fp32's errors in the sums, which could make it indefinite.
        return Moments(hessian, added + 1e-3 * hessian.diagonal())

    def hessian(self, smoothing: Tensor | None) -> Tensor:
        """Of the inputs divided by `smoothing`, damped."""
        hessian, damping = self.moments(_DAMPING)
        hessian.diagonal().add_(damping)
        if smoothing is None or not self.energy.any():
            return hessian
        return hessian / smoothing / smoothing[:, None]


def _check_finite(tensor: Tensor) -> None:
    if not tensor.isfinite().all():
        raise ValueError("its calibration inputs hold NaN or infinity")


def typical(energy: Tensor) -> Tensor:
    """The mean, but for the few channels that may hold most of it."""
    return energy.clamp(max=10 * energy[energy > 0].median()).mean()


class RoutedInputs:
    """The tokens of a layer of experts. Hessians for all of them at once could fill the memory."""

    def __init__(self) -> None:
        self._calls: list[tuple[Tensor, ...]] = []

    def add(self, *arguments: Tensor) -> None:
        """The tokens, their experts' ids, and their weights."""
        for tensor in arguments:
            _check_finite(tensor)
        self._calls.append(tuple(lasting_copy(t.reshape(-1, t.shape[-1])) for t in arguments))

    def of_expert(self, expert: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Its tokens in fp32 and their weights, some thousands at a time."""
        found: list[tuple[Tensor, Tensor]] = []
        for i, (x, ids, weights) in enumerate(self._calls, 1):
            token, pick = torch.where(ids == expert)
            found += [(x[token], weights[token, pick])] if len(token) else []
            if found and (i == len(self._calls) or sum(len(w) for _, w in found) >= 2048):
                rows, shares = (torch.cat(parts).float() for parts in zip(*found, strict=True))
                yield rows, shares
                found = []

    def of_all(self, width: int, device: torch.device) -> Inputs:
        inputs = Inputs(width, device)
        for x, _, weights in self._calls:
            inputs.add(x, weights.sum(1))
        return inputs


Record = Inputs | RoutedInputs


@contextlib.contextmanager
def recording(layers: Iterable[tuple[str, nn.Module]]) -> Iterator[dict[nn.Module, Record]]:
    """For linear layers and experts."""
    records: dict[nn.Module, Record] = {}
    with contextlib.ExitStack() as hooks:
        for name, layer in layers:
            if layer not in records:
                records[layer] = (
                    Inputs(layer.in_features, layer.weight.device)
                    if isinstance(layer, nn.Linear | LinearWeightQuant)
                    else RoutedInputs()
                )
                hook = _hook(name, records[layer])
                hooks.enter_context(layer.register_forward_hook(hook, with_kwargs=True))
        yield records


def _emphasis(x: Tensor) -> Tensor:
    """A weight for each row. An `x` of three dimensions is taken for ``[B, S, K]``."""
    weights = x.new_ones(x.shape[:-1], dtype=torch.float32)
    if x.ndim == 3:
        weights[:, :1] = (1 + _FIRST_TOKEN * x.shape[1]) ** 0.5
    return weights


def _hook(name: str, record: Record) -> Any:
    def hook(layer: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        if kwargs:
            args = inspect.signature(layer.forward).bind(*args, **kwargs).args
        with prefixed(f"{name}: "):
            emphasis = _emphasis(args[0])
            if isinstance(record, Inputs):
                record.add(args[0], emphasis)
            else:
                record.add(*args[:2], args[2] * emphasis[..., None])

    return hook
