"""Experts that stay in the host's memory while the rest of their model is on a card."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint

from qmoe import functional
from qmoe._runtime.devices import capturing, on_gpu
from qmoe._runtime.link import link_to
from qmoe._runtime.transfers import on_host, refuse_replay
from qmoe.functional import Weight
from qmoe.layers._experts import GroupedExperts, Operands, QuantGroupedExperts
from qmoe.layers._grouped_linear import can_fuse
from qmoe.layers._hooks import has_global_hooks
from qmoe.layers._stepwise_experts import QuantStepwiseExperts
from qmoe.layers._threshold import measured_threshold

_Convert = Callable[[Tensor], Tensor]


class OffloadedExperts(nn.Module):
    """Experts whose weights stay on the CPU, for inputs that are on a GPU.

    A short call runs on the CPU's kernels. For a long one the weights are sent to the card, which
    lets them go afterwards. ``.to(device)`` leaves them where they are. Adapters and their
    arithmetic belong to the card.

    The result is also an instance of the class of `experts`, with the same parameters under the
    same names. `qmoe.offload_experts` converts those of a whole model.

    Args:
        experts: `QuantGroupedExperts` or `GroupedExperts`. Their weights move to the CPU.
        threshold: the picks, tokens times `top_k`, from which a call sends the weights. By default
            it follows the speeds of the CPU and of the link, which the first long call measures.
    """

    projections: tuple[str, str]
    num_experts: int

    def __new__(cls, experts: nn.Module | None = None, **_: Any) -> Any:
        return super().__new__(offloaded_class(experts) if cls is OffloadedExperts else cls)

    def __init__(self, experts: nn.Module, *, threshold: float | None = None) -> None:
        check_threshold(threshold)
        vars(self).update({name: copy.copy(value) for name, value in vars(experts).items()})
        self._settle(input_device(experts), threshold)

    @property
    def device(self) -> torch.device:
        """Where the rest of the model is, as ``.to`` last said. New adapters are made there."""
        return self._like.device

    def _settle(self, device: torch.device, threshold: float | None) -> None:
        # As a tensor it follows `map_location`, but `.to` could not take it off the meta device.
        self._like = torch.empty(0, device="cpu" if device.type == "meta" else device)
        self.threshold = threshold
        self._apply_to_weights(lambda tensor: tensor if tensor.is_meta else tensor.cpu())

    def _apply_to_weights(self, convert: _Convert) -> None:
        for name, child in self.named_children():
            if name in self.projections:
                child._apply(convert)
        nn.Module._apply(self, convert, recurse=False)

    def _apply(self, fn: _Convert, recurse: bool = True) -> Any:
        self._like = fn(self._like)
        self._apply_to_weights(functools.partial(_staying, fn))
        for name, child in self.named_children():
            if recurse and name not in self.projections:
                child._apply(fn)
        return self

    def _fused(self, operands: Operands, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        plain: Any = super()
        if not _is_elsewhere(x):
            return plain._fused(operands, x, ids, weights)
        return self._run(plain._fused, operands, ids.numel(), x, ids, weights)

    def _project(self, name: str, rows: Tensor, ends: Tensor) -> Tensor:
        plain: Any = super()
        if not _is_elsewhere(rows):
            return plain._project(name, rows, ends)
        if isinstance(part := getattr(self, name), Tensor):
            operands = part, getattr(self, f"{name}_bias")
        elif can_fuse(part) and not has_global_hooks():
            operands = part.quant_weight, part.bias
        else:  # a user's code must see the layer's own weights
            refuse_replay("a projection of experts on the CPU is not qmoe's own")
            return on_host(part, rows, ends)
        return self._run(_grouped_linear, operands, len(rows), rows, ends)

    def _run(
        self, op: Callable[..., Tensor], operands: Sequence[Any], picks: int, *inputs: Tensor
    ) -> Tensor:
        """``op(operands, *inputs)``, on the host or on the card."""
        if capturing():
            raise RuntimeError(
                "experts on the CPU cannot be part of a CUDA graph; qmoe.capture makes graphs of "
                "all that lies between them"
            )
        if self._sends(operands, picks, inputs[0]):
            sending = functools.partial(_with_copies, op, operands)
            with contextlib.suppress(torch.OutOfMemoryError):  # the CPU needs no room there
                if not (torch.is_grad_enabled() and any(t.requires_grad for t in inputs)):
                    return sending(*inputs)
                # Or autograd would keep every layer's copy until the backward pass.
                return checkpoint(sending, *inputs, use_reentrant=False, preserve_rng_state=False)
        return on_host(functools.partial(op, operands), *inputs)

    def _sends(self, operands: Sequence[Any], picks: int, x: Tensor) -> bool:
        if torch.compiler.is_compiling() or not on_gpu(x.device):
            return False
        if torch.is_grad_enabled() and any(p.requires_grad for p in self.parameters()):
            return False  # a gradient belongs beside its weight
        if self.threshold is not None:
            return picks >= self.threshold
        # With fewer, the CPU does little more than read some weights, and sending reads them all.
        return picks > 2 * self.num_experts and picks >= measured_threshold(operands[0], x)

    def extra_repr(self) -> str:
        threshold = [] if self.threshold is None else [f"threshold={self.threshold}"]
        return ", ".join(filter(None, [super().extra_repr(), *threshold]))


class OffloadedGroupedExperts(OffloadedExperts, GroupedExperts):
    pass


class OffloadedQuantGroupedExperts(OffloadedExperts, QuantGroupedExperts):
    pass


class OffloadedStepwiseExperts(OffloadedExperts, QuantStepwiseExperts):
    pass


_OFFLOADED: dict[type, type[OffloadedExperts]] = {
    GroupedExperts: OffloadedGroupedExperts,
    QuantGroupedExperts: OffloadedQuantGroupedExperts,
    QuantStepwiseExperts: OffloadedStepwiseExperts,
}
_PLAIN: dict[type, type] = {offloaded: plain for plain, offloaded in _OFFLOADED.items()}


def plain_class(layer: object) -> type:
    """Its class, or the one that it had before it was offloaded."""
    return _PLAIN.get(type(layer), type(layer))


def offloaded_class(experts: object) -> type[OffloadedExperts]:
    if (kind := plain_class(experts)) not in _OFFLOADED:
        raise TypeError(
            f"experts: expected GroupedExperts or QuantGroupedExperts itself, got {kind.__name__}"
        )
    return _OFFLOADED[kind]


def offload(experts: Any, device: torch.device, threshold: float | None) -> None:
    """In place, so that hooks, adapters and all else that holds the layer stay as they are."""
    experts.__class__ = offloaded_class(experts)
    experts._settle(device, threshold)


def restore(experts: OffloadedExperts) -> None:
    """The reverse of `offload`. The weights stay where they are until the next ``.to``."""
    del experts._like, experts.threshold
    experts.__class__ = plain_class(experts)


def input_device(layer: nn.Module) -> torch.device:
    """Where a layer's inputs are expected."""
    return layer.device if isinstance(layer, OffloadedExperts) else next(layer.parameters()).device


def check_threshold(threshold: object) -> None:
    if threshold is not None and not (isinstance(threshold, int | float) and threshold >= 0):
        raise ValueError(f"threshold: expected a number of picks or None, got {threshold!r}")


def _is_elsewhere(x: Tensor) -> bool:
    return isinstance(x, Tensor) and (on_gpu(x.device) or not x.is_cpu)


def _staying(convert: _Convert, tensor: Tensor) -> Tensor:
    """What `convert` does to a tensor, short of taking it off the CPU."""
    probe = convert(tensor.new_empty(0))
    if probe.device == tensor.device or probe.is_cpu:
        return convert(tensor)
    if tensor.is_meta:  # only `to_empty` leads from there
        return torch.empty_like(tensor, device="cpu")
    return tensor.to(probe.dtype)


def _grouped_linear(operands: tuple[Weight, Tensor | None], rows: Tensor, ends: Tensor) -> Tensor:
    return functional.grouped_linear(rows, operands[0], ends, operands[1])


def _with_copies(op: Callable[..., Tensor], operands: Sequence[Any], *inputs: Tensor) -> Tensor:
    tensors = [leaf for leaf in tree_leaves(operands) if isinstance(leaf, Tensor)]
    copies = iter(link_to(inputs[0].device).send(tensors))
    return op(tree_map_only(Tensor, lambda _: next(copies), operands), *inputs)
