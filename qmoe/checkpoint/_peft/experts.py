"""Gathering the updates of a layer's experts, however PEFT stored them, into one adapter."""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from qmoe.checkpoint._adapter_names import LayerNames
from qmoe.checkpoint._peft.options import Options
from qmoe.checkpoint._saved_adapters import SavedAdapter
from qmoe.functional import gate_first
from qmoe.layers import Experts, expert_projections
from qmoe.lora import SPELLINGS, experts_from_peft


class Update(NamedTuple):
    """A pair of factors in the file. `key` is A's name, and `module` that of the layer."""

    key: str
    module: str
    a: Tensor
    b: Tensor


class _Stack(NamedTuple):
    """The update of a whole parameter, such as `gate_up_proj`. The config calls it `target`."""

    name: str
    matrix: str
    target: str
    update: Update


class _Factors(NamedTuple):
    """``[E, r, K]`` and ``[E, N, r]``, whose product counts `scale` times."""

    a: Tensor
    b: Tensor
    scale: float


class ExpertUpdates:
    """The updates of all of a file's experts, which it takes by the model's own names."""

    def __init__(self, options: Options, names: LayerNames) -> None:
        self._options, self._names = options, names
        self._bases: dict[str, Experts] = {}
        self._wrappers: dict[str, dict[int, Update]] = defaultdict(dict)
        self._stacks: list[_Stack] = []
        self._singles: dict[tuple[str, str], dict[int, Update]] = defaultdict(dict)

    def add_wrapper(self, name: str, base: Experts, update: Update, depth: int) -> None:
        """One from `target_parameters`, whose key does not say which parameter it is for."""
        self._bases[name] = base
        _add_once(self._wrappers[name], depth, update)

    def add_module(
        self, name: str, base: Experts, update: Update, matrix: str, expert: str | None
    ) -> None:
        """One of a module that only transformers 4 has: an expert's matrix, or Granite's stack."""
        self._bases[name] = base
        held = SPELLINGS.get(matrix, set())
        if expert is None and matrix in base.projections:
            self._stacks.append(_Stack(name, matrix, f"{update.module}.weight", update))
        elif expert and len(held) == 1 and held <= set(expert_projections(base)):
            if int(expert) >= base.num_experts:
                raise ValueError(f"{update.key}: the model has only {base.num_experts} experts")
            _add_once(self._singles[name, min(held).removesuffix("_proj")], int(expert), update)
        else:
            raise ValueError(f"{update.key}: the model's experts have no such matrix")

    def adapters(self) -> dict[str, SavedAdapter]:
        """An adapter for each layer."""
        stacks = self._stacks + [s for name in self._wrappers for s in self._unwrapped(name)]
        parts: dict[str, dict[str, _Factors]] = defaultdict(dict)
        for (name, part), updates in self._singles.items():
            parts[name][part] = self._of_singles(self._bases[name], part, updates)
        swapped = self._are_swapped(stacks)
        for stack in stacks:
            part, others = stack.matrix.removesuffix("_proj"), parts[stack.name]
            if others.keys() & {part, *part.split("_")}:
                raise ValueError(f"{stack.update.key}: the file adapts these experts twice")
            others[part] = self._of_stack(stack, swapped)
        return {name: _joined(self._bases[name], own) for name, own in parts.items()}

    def _unwrapped(self, name: str) -> list[_Stack]:
        """The first parameter is wrapped first, so it is the one inside."""
        updates = [update for _, update in sorted(self._wrappers[name].items(), reverse=True)]
        module, both = updates[0].module, self._bases[name].projections
        named = [m for m in both if self._options.names_parameter(f"{module}.{m}")]
        if len(named) != len(updates):
            raise ValueError(
                f"{module}: has {len(updates)} adapters in the file, but the config's "
                f"target_parameters names {' and '.join(named) or 'none of its matrices'}"
            )
        return [_Stack(name, m, f"{module}.{m}", u) for m, u in zip(named, updates, strict=True)]

    def _are_swapped(self, stacks: list[_Stack]) -> bool:
        """Whether A is on the outputs' side. Only a matrix that is not square can show it.

        Up to 0.18, PEFT took every stack for ``[E, K, N]``, and 0.19.0 swapped those that are.
        """
        for stack in stacks:
            _, n, k = self._bases[stack.name]._shapes()[stack.matrix]
            if n != k:
                return (stack.update.a.shape[1], len(stack.update.b)) == (n, k)
        if (version := self._options.version) >= (0, 19, 1):
            return False
        family = self._names.family
        if stacks and not family and version != (0, 19, 0):
            raise ValueError(
                f"{stacks[0].update.key}: is from PEFT 0.18 or earlier, and for square matrices "
                "nothing shows which of its factors is on the inputs' side"
            )
        return version == (0, 19, 0) or not (family and family.transposed)

    def _of_stack(self, stack: _Stack, swapped: bool) -> _Factors:
        base = self._bases[stack.name]
        count, n, k = base._shapes()[stack.matrix]
        rank, alpha = self._options.rank_and_alpha(stack.target)
        _check_shapes(stack.update, count * rank, *((k, n) if swapped else (n, k)))
        a, b = experts_from_peft(stack.update.a, stack.update.b, count)
        a, b = (b.mT, a.mT) if swapped else (a, b)
        interleaved = self._names.interleaves(base, stack.matrix)
        return _Factors(a, gate_first(b) if interleaved else b, alpha / rank)

    def _of_singles(self, base: Experts, part: str, updates: dict[int, Update]) -> _Factors:
        """An expert that has no update, or one of a lower rank, gets zeros."""
        sizes = base.hidden_size, base.intermediate_size
        n, k = sizes if part == "down" else reversed(sizes)
        options = {i: self._options.rank_and_alpha(u.module) for i, u in updates.items()}
        for i, update in updates.items():
            _check_shapes(update, options[i][0], n, k)
        most, its_alpha = max(options.values(), key=lambda pair: (pair[1] != 0, pair[0]))
        scale, most = its_alpha / most or 1.0, max(rank for rank, _ in options.values())
        like = next(iter(updates.values())).a
        a, b = like.new_zeros(base.num_experts, most, k), like.new_zeros(base.num_experts, n, most)
        for i, (rank, alpha) in options.items():
            a[i, :rank], b[i, :, :rank] = updates[i].a, updates[i].b * (alpha / rank / scale)
        return _Factors(a, b, scale)


def _add_once(updates: dict[int, Update], place: int, update: Update) -> None:
    if (other := updates.setdefault(place, update)) is not update:
        raise ValueError(f"{update.key}: adapts the same matrix as {other.key}")


def _check_shapes(update: Update, rank: int, n: int, k: int) -> None:
    if (update.a.shape, update.b.shape) != ((rank, k), (n, rank)):
        raise ValueError(
            f"{update.key}: expected shape {[rank, k]} and a B of {[n, rank]}, by the model and "
            f"the config's rank, got {list(update.a.shape)} and {list(update.b.shape)}"
        )


def _joined(base: Experts, parts: dict[str, _Factors]) -> SavedAdapter:
    """With one rank and one scale, and one A for gate and up, as `LoRAExperts` has them."""
    scale = next((part.scale for part in parts.values() if part.scale), 1.0)
    pairs = {name: (a, b * (own / scale)) for name, (a, b, own) in parts.items()}
    if {"gate", "up"} <= pairs.keys():
        (gate_a, gate_b), (up_a, up_b) = pairs.pop("gate"), pairs.pop("up")
        diagonal = pad(gate_b, (0, up_a.shape[1])), pad(up_b, (gate_a.shape[1], 0))
        pairs["gate_up"] = torch.cat([gate_a, up_a], 1), torch.cat(diagonal, 1)
    rank = max(a.shape[1] for a, _ in pairs.values())
    factors: dict[str, Tensor] = {}
    for name, (a, b) in pairs.items():
        lack = rank - a.shape[1]
        factors |= {f"{name}_A": pad(a, (0, 0, 0, lack)), f"{name}_B": pad(b, (0, lack))}
    known, words = expert_projections(base), "_".join(pairs).split("_")
    targets = [name for name in known if name.removesuffix("_proj") in words]
    return SavedAdapter(
        rank, scale * rank, None if len(targets) == len(known) else targets, factors
    )
