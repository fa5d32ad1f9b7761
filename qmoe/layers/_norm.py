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
    """Root-mean-square normalization: ``x / sqrt(mean(x^2) + eps) * weight``, computed in fp32.

    Args:
        bias: whether a bias is then added, as some smoothed checkpoints need.
    """

    weight: nn.Parameter = parameter()
    bias: nn.Parameter  # absent without one, as in torch's, so a subclass may have its own
    _biased = False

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
        if bias:
            self._add_bias()

    def _add_bias(self) -> None:
        self.bias, self._biased = nn.Parameter(torch.zeros_like(self.weight)), True

    def reset_parameters(self) -> None:
        """Set the weight to one, and any bias to zero."""
        nn.init.ones_(self.weight)
        if self._biased:
            nn.init.zeros_(self.bias)

    @classmethod
    def from_float(cls, weight: Tensor, eps: float = 1e-6) -> RMSNorm:
        """A norm with a copy of `weight`, ``[H]``."""
        layer = cls(check_rank("weight", weight, "H")[0], eps, device="meta")
        layer.weight = nn.Parameter(copy_of(weight))
        return layer

    def forward(self, x: Tensor) -> Tensor:
        """``[..., H]`` -> ``[..., H]``."""
        y = functional.rms_norm(x, self.weight, self.eps)
        return functional.add_scaled(y, self.bias.expand_as(y), 1.0) if self._biased else y

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.eps}" + ", bias=True" * self._biased
