"""Recording the inputs that layers meet."""

import contextlib
import inspect
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from qmoe import functional

_SAMPLE = 512  # rows that are kept whole
_STRIP = 256  # of the Hessian, so that little more than a triangle is computed
_LARGEST_ROW = 3  # times the median. A few tokens are a thousand times larger, and would be all.
# Added to the diagonal, as a share of a typical entry. GPTQ's usual 0.01 fits the text so closely
# that Granite's experts, calibrated on prose, do worse on code than without calibration.
_DAMPING = 0.5


class Inputs:
    """What rounding needs to know of one matrix's inputs.

    Attributes:
        tokens: how many rows were added.
        sample: some of them, evenly spread.
    """

    def __init__(self, width: int, device: torch.device) -> None:
        self.tokens, self._stride = 0, 1
        self.sample = torch.empty(0, width, dtype=torch.float32, device=device)
        self._lower = self.sample.new_zeros(width, width)

    def add(self, x: Tensor, weights: Tensor | None = None) -> None:
        """`weights`, ``[T]``, scale each row's share of the output."""
        if not len(x := x.reshape(-1, x.shape[-1]).float()):
            return
        sizes = torch.linalg.vector_norm(x, dim=1)
        if not sizes.isfinite().all():
            raise ValueError("its calibration inputs hold NaN or infinity")
        limit = _LARGEST_ROW * sizes[sizes > 0].median()
        factors = torch.where(sizes > limit, limit / sizes, 1)
        x = x * (factors if weights is None else factors * weights)[:, None]
        for first in range(0, x.shape[1], _STRIP):
            end = first + _STRIP
            self._lower[first:end, :end] += functional.grouped_outer(
                x[:, first:end], x[:, :end], None
            )[0]

        self.sample = torch.cat([self.sample, x[-self.tokens % self._stride :: self._stride]])
        self.tokens += len(x)
        while len(self.sample) > _SAMPLE:
            self.sample, self._stride = self.sample[::2].contiguous(), 2 * self._stride

    @property
    def energy(self) -> Tensor:
        """Each channel's mean square."""
        return self._lower.diagonal() / max(self.tokens, 1)

    def hessian(self, smoothing: Tensor | None) -> Tensor:
        """Of the inputs divided by `smoothing`, in any unit. Fewer tokens are trusted less."""
        width, energy = len(self._lower), self._lower.diagonal()
        if not energy.any():
            return torch.eye(width, dtype=energy.dtype, device=energy.device)
        lower = self._lower.tril() / energy.max()
        hessian = lower + lower.tril(-1).T
        damping = _DAMPING * (1 + width / self.tokens) * typical(hessian.diagonal())
        # The second term outweighs fp32's errors in the sums, which could make it indefinite.
        hessian.diagonal().add_(damping + 1e-3 * hessian.diagonal())
        return hessian if smoothing is None else hessian / smoothing / smoothing[:, None]


def typical(energy: Tensor) -> Tensor:
    """The mean, but for the few channels that may hold most of it."""
    return energy.clamp(max=10 * energy[energy > 0].median()).mean()


class RoutedInputs:
    """The tokens of a layer of experts. Hessians for all of them at once could fill the memory."""

    def __init__(self) -> None:
        self._calls: list[tuple[Tensor, ...]] = []

    def add(self, *arguments: Tensor) -> None:
        """The tokens, their experts' ids, and their weights."""
        self._calls.append(tuple(t.reshape(-1, t.shape[-1]).clone() for t in arguments))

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
        for x, *_ in self._calls:
            inputs.add(x[::4])  # enough for the channels' sizes
        return inputs


Record = Inputs | RoutedInputs


@contextlib.contextmanager
def recording(layers: Iterable[tuple[str, nn.Module]]) -> Iterator[dict[nn.Module, Record]]:
    """For linear layers and experts."""
    records: dict[nn.Module, Record] = {}
    with contextlib.ExitStack() as hooks:
        for name, layer in layers:
            if layer not in records:
                dense = isinstance(layer, nn.Linear)
                records[layer] = inputs_of(layer) if dense else RoutedInputs()
                hook = _hook(name, records[layer], 1 if dense else 3)
                hooks.enter_context(layer.register_forward_hook(hook, with_kwargs=True))
        yield records


def inputs_of(linear: Any) -> Inputs:
    return Inputs(linear.in_features, linear.weight.device)


def _hook(name: str, record: Record, count: int) -> Any:
    def hook(layer: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        if kwargs:
            args = inspect.signature(layer.forward).bind(*args, **kwargs).args
        with naming(name):
            record.add(*args[:count])

    return hook


@contextlib.contextmanager
def naming(layer: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{layer}: {error}") from error
