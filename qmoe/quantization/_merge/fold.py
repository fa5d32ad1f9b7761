"""Adding one layer's adapters to its weights."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from qmoe import functional
from qmoe.formats import Moments, copy_into, map_tensors, with_update
from qmoe.layers import QuantModule, QuantStepwiseExperts
from qmoe.quantization._calibration.experts import function_of
from qmoe.quantization._calibration.inputs import Inputs, Record, RoutedInputs
from qmoe.quantization._experts import activation_of
from qmoe.quantization._merge.adapters import Adapted, Update, added_biases
from qmoe.quantization._merge.journal import Journal

_BATCH = 1 << 22  # weights of the experts that are rounded together, which shares Python's cost
# Less fits the sample more closely, and moves more codes, which costs on other kinds of text.
_DAMPING = 0.02


@dataclass
class Tally:
    """Sums over weights, of an update and the change that was made for it."""

    size: float = 0.0
    overlap: float = 0.0
    error: float = 0.0

    def add(self, update: Tensor, change: Tensor) -> None:
        self.size += float(update.square().sum())
        self.overlap += float((update * change).sum())
        self.error += float((change - update).square().sum())

    @property
    def kept(self) -> float:
        return self.overlap / self.size if self.size else 1.0


@dataclass
class LayerMerge:
    """Folds the adapters of one layer.

    Attributes:
        record: the inputs that the layer met, if there was data.
        random: for stochastic rounding, or None to take the nearest codes.
    """

    layer: Adapted
    journal: Journal
    record: Record | None
    random: torch.Generator | None
    tally: Tally = field(default_factory=Tally)

    def run(self) -> Tally:
        """Change the weights, and take the adapters off."""
        layer, base = self.layer, self.layer.base
        if layer.updates is None:
            base = self._fold_by_peft()
        else:
            for matrix in getattr(base, "projections", ["weight"]):
                if updates := [u for u in layer.updates if u.matrix == matrix]:
                    (self._fold_packed if layer.is_packed else self._fold_float)(matrix, updates)
            if biases := added_biases(layer):
                total = sum(biases, base.bias.float())
                self.journal.replace(base, "bias", total.type_as(base.bias))
        self.journal.on_failure(layer.put, layer.wrapper)
        layer.put(base)
        return self.tally

    def _sum(self, old: Tensor, update: Tensor) -> Tensor:
        """Rounded once, to the dtype of `old`."""
        new = (old.to(update.dtype) + update).to(old.dtype)
        if not new.isfinite().all():
            raise ValueError(f"the merged weight is not finite in {old.dtype}")
        self.tally.add(update, new.to(update.dtype) - old)
        return new

    def _fold_float(self, matrix: str, updates: list[Update]) -> None:
        old = getattr(self.layer.base, matrix)
        new, stack = torch.empty_like(old), old if old.ndim == 3 else old[None]
        for i, target in enumerate(new.view_as(stack)):
            update = _dense(updates, slice(i, i + 1), stack.shape)[0].to(old.device)
            target.copy_(self._sum(stack[i], update.to(_wide(old))))
        self.journal.replace(self.layer.base, matrix, new)

    def _fold_by_peft(self) -> nn.Module:
        """PEFT adds in place, here to wider copies, which shows what the rounding loses."""
        wrapper, base = self.layer.wrapper, self.layer.base
        parts = self.layer.nested()
        olds = dict(base.named_parameters(recurse=False)) if parts else {}
        for name, old in olds.items():
            if not old.is_floating_point() or old.itemsize < 2:
                raise ValueError(f"its {name} is {old.dtype}, but was not packed by qmoe")
            self.journal.replace(base, name, old.to(_wide(old), copy=True))
        for part in parts:
            self.journal.on_failure(setattr, part, "merged_adapters", list(part.merged_adapters))
        if hasattr(type(wrapper), "unload_and_optionally_merge_module"):
            result = wrapper.unload_and_optionally_merge_module(True, True, None)
        else:
            wrapper.merge(safe_merge=True)
            result = base
        for name, old in olds.items():
            merged = getattr(base, name)
            merged.data = self._sum(old, merged - old)
        return result

    def _fold_packed(self, matrix: str, updates: list[Update]) -> None:
        base = self.layer.base
        holder = base if isinstance(base, QuantModule) else getattr(base, matrix)
        new = map_tensors(holder.quant_weight, torch.clone)
        stack = map_tensors(new, lambda t: t[None]) if holder is base else new
        count, n, k = stack.shape
        step, parts = max(1, _BATCH // (k * max(n, k))), 2 if matrix == "gate_up_proj" else 1
        for start in range(0, count, step):
            batch = slice(start, start + step)
            weights = stack.select(batch)
            update = _dense(updates, batch, stack.shape).to(new.codes.device)
            if not (changed := [i for i in range(len(update)) if update[i].any()]):
                continue
            moments = self._moments(matrix, range(count)[batch])
            merged = with_update(weights, update, self.random, moments, parts=parts)
            for i in changed:
                before, after = weights.select(i), merged.select(i)
                self.tally.add(update[i], after.dequantize() - before.dequantize())
                copy_into(before, after)
        self.journal.replace(holder, "weight", new.codes)
        self.journal.replace(holder, "antiquant_scale", new.scale)
        if new.offset is not None:
            self.journal.replace(holder, "antiquant_offset", new.offset)

    def _moments(self, matrix: str, experts: range) -> Moments | None:
        if self.record is None:
            return None
        if isinstance(self.record, Inputs):
            found = [self.record.moments(_DAMPING)]
        else:
            found = [self._inputs(self.record, matrix, e).moments(_DAMPING) for e in experts]
        return Moments(*map(torch.stack, zip(*found, strict=True)))

    def _inputs(self, routed: RoutedInputs, matrix: str, expert: int) -> Inputs:
        """Those of `down_proj` are what the first projection gives now that it is merged."""
        holder = getattr(self.layer.base, matrix)
        inputs = Inputs(holder.in_features, device := holder.weight.device)
        first = _up_to_down(self.layer.base, expert) if matrix == "down_proj" else None
        for x, shares in routed.of_expert(expert):
            inputs.add(first(x.to(device)) if first else x.to(device), shares.to(device))
        return inputs


def _up_to_down(experts: Any, expert: int) -> Callable[[Tensor], Tensor]:
    """What one expert does before its `down_proj`."""
    first = getattr(experts, experts.projections[0])
    weight = first.quant_weight.select(expert).dequantize()
    bias = None if first.bias is None else first.bias[expert].float()
    if isinstance(experts, QuantStepwiseExperts):
        between = function_of(experts.steps, None)
    else:
        between = function_of(experts, activation_of(experts))
    return lambda x: between(functional.linear(x, weight, bias))


def _wide(weight: Tensor) -> torch.dtype:
    return torch.promote_types(weight.dtype, torch.float32)


def _dense(updates: list[Update], batch: slice, shape: tuple[int, ...]) -> Tensor:
    """Their sum in fp32, for some matrices of a stack of this shape."""
    count, n, k = shape
    total = updates[0].a.new_zeros((len(range(count)[batch]), n, k), dtype=torch.float32)
    for _, a, b, scaling, start in updates:
        a, b = (factor.reshape(count, *factor.shape[-2:])[batch].float() for factor in (a, b))
        total[:, start : start + b.shape[1]].baddbmm_(b, a, alpha=scaling)
    return total
