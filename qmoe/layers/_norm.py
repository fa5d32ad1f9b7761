"""RMS normalization."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from qmoe import functional
from qmoe._runtime.checks import check_positive, check_rank
from qmoe._runtime.memory import Device
from qmoe.layers._base import copy_of
from qmoe.layers._members import parameter


class RMSNorm(nn.Module):
    """Root-mean-square normalization: ``x / sqrt(mean(x^2) + eps) * weight``, computed in fp32.

    Args:
        bias: whether a bias is then added, as some smoothed checkpoints need.
    """

    weight: nn.Parameter = parameter()
    bias: nn.Parameter | None = parameter()

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        *,
        bias: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_positive(hidden_size=hidden_size)
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(hidden_size, device=device, dtype=dtype))
        self.register_parameter(
            "bias", nn.Parameter(torch.zeros_like(self.weight)) if bias else None
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        state["_parameters"].setdefault("bias", None)  # earlier releases' pickles have no entry
        super().__setstate__(state)

    def reset_parameters(self) -> None:
        """Set the weight to one, and any bias to zero."""
        nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    @classmethod
    def from_float(cls, weight: Tensor, eps: float = 1e-6) -> RMSNorm:
        """A norm with a copy of `weight`, ``[H]``."""
        layer = cls(check_rank("weight", weight, "H")[0], eps, device="meta")
        layer.weight = nn.Parameter(copy_of(weight))
        return layer

    def forward(self, x: Tensor) -> Tensor:
        """``[..., H]`` -> ``[..., H]``."""
        y, bias = functional.rms_norm(x, self.weight, self.eps), self.bias
        return y if bias is None else functional.add_scaled(y, bias.expand_as(y), 1.0)

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.eps}" + ", bias=True" * (self.bias is not None)
