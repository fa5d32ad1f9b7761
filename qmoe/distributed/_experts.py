"""A layer's experts, spread over the ranks."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from qmoe._runtime.checks import can_read, check
from qmoe.distributed import _own_tokens, _shared_tokens
from qmoe.functional import check_expert_ids, picks_as_rows, without_gradient

if TYPE_CHECKING:
    from qmoe.distributed._parallel import ExpertParallel

_NO_GRADIENT = "experts that are spread over ranks have no gradient"


class ParallelExperts(nn.Module):
    """A layer's experts, of which each rank holds a share.

    `ExpertParallel.shard` and `qmoe.load` put it where the experts stood.

    Attributes:
        share: the experts that this rank holds, of `num_experts`.
    """

    def __init__(
        self, local: nn.Module | None, num_experts: int, hidden_size: int, parallel: ExpertParallel
    ) -> None:
        super().__init__()
        self.num_experts, self.hidden_size, self._parallel = num_experts, hidden_size, parallel
        self._shares = [parallel.share(num_experts, r) for r in range(parallel.world_size)]
        self.share = self._shares[parallel.rank]
        # The name keeps a rank from loading another's state_dict.
        self.add_module(f"from_{self.share.start}_to_{self.share.stop}", local)
        self._number = parallel._register(self)

    @property
    def local(self) -> nn.Module | None:
        """This rank's experts, or None if there are more ranks than experts and it has none."""
        return next(iter(self._modules.values()))

    def forward(self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        """As `QuantGroupedExperts`. All ranks must call it, and their layers in one order."""
        ranks, width = self._parallel._ranks, self._parallel._max_hidden_size
        shared = self._parallel.tokens == "shared"
        try:
            routed = self._as_rows(x, expert_ids, expert_weights)
        except Exception:
            if shared:
                _shared_tokens.report_failure(ranks, width)
            else:
                _own_tokens.exchange_headers(
                    ranks, [_own_tokens.Header(_shared_tokens.FAILED)] * ranks.size
                )
            raise
        with torch.no_grad():
            if shared:
                y = _shared_tokens.sum_over_ranks(
                    ranks, self._number, width, self._compute, *routed
                )
            else:
                y = _own_tokens.dispatch_and_combine(
                    ranks, self._number, self._shares, self._compute, *routed
                )
        sources = x, expert_weights, *self.parameters()
        return without_gradient(y.to(x.dtype).reshape(x.shape), _NO_GRADIENT, *sources)

    def _as_rows(self, x: Tensor, ids: Tensor, weights: Tensor) -> list[Tensor]:
        rows = picks_as_rows(x, ids, weights)
        check("x", x, (*x.shape[:-1], self.hidden_size), (x.dtype,), x.device)
        if can_read(ids):
            check_expert_ids(ids)
        return [t.detach() for t in rows]

    def _compute(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        if (local := self.local) is None or not len(x):
            return x.new_zeros(x.shape)
        ids = (ids - self.share.start).where(ids >= self.share.start, len(self.share))
        device = next(local.parameters()).device
        return local(x.to(device), ids.to(device), weights.to(device)).to(x.device)

    def _serve(self, step: _own_tokens.Header, received: list[int]) -> None:
        """Take part in a step with no tokens of this rank's own."""
        ranks, rows = self._parallel._ranks, _own_tokens.no_rows(step, self.hidden_size)
        _own_tokens.serve(ranks, step, self._compute, rows, [0] * ranks.size, received)

    def extra_repr(self) -> str:
        return (
            f"num_experts={self.num_experts}, share={self.share}, tokens={self._parallel.tokens!r}"
        )
