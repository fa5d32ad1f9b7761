"""Quantized experts with steps that the fused pass does not have."""

from typing import Any

from torch import Tensor, nn

from qmoe import functional
from qmoe.formats import Scheme
from qmoe.layers._experts import Adapter
from qmoe.layers._grouped_linear import QuantGroupedLinear
from qmoe.layers._hooks import has_hooks


class QuantStepwiseExperts(nn.Module):
    """Two grouped linear maps, with any gate or activation between them and a norm after them.

    Args:
        steps: a module with transformers' experts interface. It need not have its matrices.
        projections: `gate_up_proj` or `up_proj`, and `down_proj`, which become attributes.
    """

    def __init__(self, steps: nn.Module, **projections: QuantGroupedLinear) -> None:
        super().__init__()
        for name, projection in projections.items():
            self.add_module(name, projection)
        self.steps: Any = steps
        self.num_experts = projections["down_proj"].num_groups

    @property
    def scheme(self) -> Scheme:
        """That of `down_proj`."""
        down: Any = self.down_proj
        return down.scheme

    @property
    def projections(self) -> tuple[str, str]:
        """The names of the two projections: "gate_up_proj" or "up_proj", and "down_proj"."""
        return "gate_up_proj" if self.steps.has_gate else "up_proj", "down_proj"

    def _project(self, name: str, rows: Tensor, ends: Tensor) -> Tensor:
        return getattr(self, name)(rows, ends)

    def forward(
        self,
        x: Tensor,
        expert_ids: Tensor,
        expert_weights: Tensor,
        *,
        adapter: Adapter | None = None,
    ) -> Tensor:
        """``[T, H]``, ``[T, k]``, ``[T, k]`` -> ``[T, H]``. An id of `E` or more means "skip".

        Args:
            adapter: as for `Experts.forward`.
        """
        steps, count = self.steps, self.num_experts
        if has_hooks(steps):
            raise ValueError(
                "steps: is never called, so its hooks or its replaced forward would be lost; put "
                "them on the experts, their projections or their act_fn"
            )

        def project(name: str, rows: Tensor, ends: Tensor) -> Tensor:
            y = self._project(name, rows, ends)
            return y if adapter is None else adapter(name, rows.float(), ends, y.float()).type_as(y)

        def network(rows: Tensor, ends: Tensor) -> Tensor:
            if steps.has_gate:
                rows = steps._apply_gate(project("gate_up_proj", rows, ends))
            else:
                rows = steps.act_fn(project("up_proj", rows, ends))
            rows = project("down_proj", rows, ends)
            if getattr(steps, "has_post_expert_norm", False):
                ids = expert_ids.flatten().sort().values
                rows = steps._apply_post_expert_norm(rows, ids.clamp(max=count - 1))
            return rows

        return functional.stepwise_experts(x, expert_ids, expert_weights, count, network)
