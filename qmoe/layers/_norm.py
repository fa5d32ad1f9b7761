"""RMS normalization."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from qmoe import functional
from qmoe._runtime.checks import check_positive, check_rank
from qmoe._runtime.memory import Device
from qmoe.layers._base import copy_of
from qmoe.layers._members import parameter


class RMSNorm(nn.Module):
    """Root-mean-square normalization: ``x / sqrt(mean(x^2) + eps) * weight``, computed in fp32."""

    weight: nn.Parameter = parameter()

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_positive(hidden_size=hidden_size)
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(hidden_size, device=device, dtype=dtype))

    def reset_parameters(self) -> None:
        """Set the weight to one."""
        nn.init.ones_(self.weight)

    @classmethod
    def from_float(cls, weight: Tensor, eps: float = 1e-6) -> RMSNorm:
        """A norm with a copy of `weight`, ``[H]``."""
        layer = cls(check_rank("weight", weight, "H")[0], eps, device="meta")
        layer.weight = nn.Parameter(copy_of(weight))
        return layer

    def forward(self, x: Tensor) -> Tensor:
        """``[..., H]`` -> ``[..., H]``."""
        return functional.rms_norm(x, self.weight, self.eps)

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.eps}"
