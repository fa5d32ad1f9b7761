"""Which rank holds which experts."""

from __future__ import annotations

import copy
import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from qmoe._runtime.checks import check_choice
from qmoe.distributed import _own_tokens
from qmoe.distributed._description import describe
from qmoe.distributed._experts import ParallelExperts
from qmoe.distributed._ranks import ParallelError, Ranks
from qmoe.layers import (
    Experts,
    GroupedExperts,
    LoRAExperts,
    QuantGroupedExperts,
    QuantGroupedLinear,
    has_hooks,
)

_PLAIN = GroupedExperts, QuantGroupedExperts, QuantGroupedLinear


class ExpertParallel:
    """Spreads experts over the processes of a group. All of them must make it, at the same point.

    Hand it to ``qmoe.load(..., parallel=)``, or `shard` a model of your own.

    Args:
        tokens: "shared" if every rank runs the model on the same tokens, or "own" if each has its
            own, in which case they end with `join`.
        group: a process group, which keeps its own timeout; by default all processes.
        timeout: the seconds that a layer waits for the other ranks, 60 by default. Loading waits
            as long as ``init_process_group`` was told to.
    """

    def __init__(
        self, tokens: str = "shared", *, group: Any = None, timeout: float | None = None
    ) -> None:
        check_choice("tokens", tokens, ("shared", "own"))
        if group is not None and timeout is not None:
            raise ValueError("timeout: expected None with a group; give it to new_group instead")
        timeout = 60 if timeout is None else timeout
        if not (isinstance(timeout, int | float) and 0 < timeout < math.inf):
            raise ValueError(f"timeout: expected a positive number of seconds, got {timeout!r}")
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError(
                "ExpertParallel: start the script with torchrun, and call "
                "torch.distributed.init_process_group first"
            )
        self._ranks = Ranks(group, timeout)
        self._tokens, self._max_hidden_size = tokens, 0
        self._layers: list[weakref.ref[ParallelExperts]] = []
        with self._ranks.agreeing() as facts:
            facts["tokens"] = repr(tokens)

    @property
    def tokens(self) -> str:
        """Whether the ranks' tokens are "shared" or their "own"."""
        return self._tokens

    @property
    def rank(self) -> int:
        """This process's place in the group."""
        return self._ranks.rank

    @property
    def world_size(self) -> int:
        """How many processes the group has."""
        return self._ranks.size

    def share(self, num_experts: int, rank: int | None = None) -> range:
        """The experts of a rank, by default this one. Shares differ in size by at most one."""
        rank, size = self.rank if rank is None else rank, self.world_size
        return range(num_experts * rank // size, num_experts * (rank + 1) // size)

    def shard(self, module: nn.Module) -> nn.Module:
        """Keep only this rank's share of all grouped experts in `module`, which is returned.

        It is changed in place, unless it is itself such a layer. The ranks first compare it.
        """
        with self._ranks.agreeing() as facts:
            if any(isinstance(m, ParallelExperts | LoRAExperts) for m in module.modules()):
                raise ValueError("module: expected experts without adapters, and not yet sharded")
            if not any(isinstance(m, Experts) for m in module.modules()):
                raise ValueError("module: has no GroupedExperts or QuantGroupedExperts")
            for name, layer in module.named_modules():
                if isinstance(layer, Experts):
                    _check_plain(name, layer)
            facts |= describe(module)
        return self._wrap(module, lambda layer: (layer.num_experts, self._local_share(layer)))

    @torch.inference_mode()
    def join(self) -> None:
        """With tokens of their own, ranks finish apart: serve the others until all have joined."""
        idle = [_own_tokens.Header(_own_tokens.IDLE)] * self.world_size
        while self.tokens == "own":
            step, received = _own_tokens.exchange_headers(self._ranks, idle)
            if step is None:
                return
            if (layer := self._layers[step.layer]()) is None:
                raise ParallelError(f"rank {self.rank} has dropped a model that others still run")
            layer._serve(step, received)

    def _local_share(self, layer: Experts) -> Experts:
        """Copies, so that the rest can be freed. Every tensor's first dimension counts experts."""
        share = self.share(layer.num_experts)

        def own(p: Tensor) -> nn.Parameter:
            return nn.Parameter(p.detach()[share.start : share.stop].clone(), p.requires_grad)

        return copy.deepcopy(layer, {id(p): own(p) for p in layer.parameters()})

    def _wrap(self, root: nn.Module, local: Callable[[Experts], tuple[int, Experts]]) -> nn.Module:
        """`local` gives a layer's whole count, and a layer that holds this rank's share."""
        made: dict[nn.Module, ParallelExperts] = {}  # a shared layer stays shared
        for name, layer in list(root.named_modules(remove_duplicate=False)):
            if not isinstance(layer, Experts):
                continue
            if layer not in made:
                count, own = local(layer)
                own.num_experts = len(self.share(count))
                for projection in own.modules():
                    if isinstance(projection, QuantGroupedLinear):
                        projection.num_groups = own.num_experts
                held = own if own.num_experts else None
                made[layer] = ParallelExperts(held, count, own.hidden_size, self).train(
                    own.training
                )
            if not name:
                return made[layer]
            root.set_submodule(name, made[layer])
        return root

    def _register(self, layer: ParallelExperts) -> int:
        """The number by which the ranks know it."""
        self._layers.append(weakref.ref(layer))
        self._max_hidden_size = max(self._max_hidden_size, layer.hidden_size)
        return len(self._layers) - 1

    def __getstate__(self) -> None:
        raise TypeError("a model with parallel experts cannot be copied or pickled; load it again")

    def __repr__(self) -> str:
        return f"ExpertParallel({self.tokens!r}, rank={self.rank}, world_size={self.world_size})"


def _check_plain(name: str, experts: Experts) -> None:
    for path, part in experts.named_modules(prefix=name):
        if type(part) not in _PLAIN or has_hooks(part):
            raise ValueError(
                f"{path or 'module'}: is hooked or of a subclass, whose extra steps would act on "
                "each rank's part and not on their sum"
            )
