"""SwiGLU that hands int8 codes to the next matmul."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from qmoe import functional
from qmoe.formats._memory import Device
from qmoe.functional._checks import FLOATS, check, check_positive, check_rank
from qmoe.layers._base import ExactModule, copy_of, frozen


class SwiGLUQuant(ExactModule):
    """``silu(gate) * up * smooth_scales[g]`` as int8 codes; see `functional.swiglu_quant`.

    The codes stand for the *smoothed* values, so the weight that follows should be divided by the
    same scales.

    Args:
        num_groups: how many groups of rows, usually experts, have scales of their own.
        dynamic: find a scale for each row. If False, `smooth_scales` and `offsets` alone map
            values to codes.

    Attributes:
        smooth_scales: fp32 ``[G, I]``, ones at first.
        offsets: fp32 ``[G, I]``, or None when dynamic.
    """

    _exact = ("smooth_scales", "offsets")

    smooth_scales: nn.Parameter
    offsets: nn.Parameter | None

    def __init__(
        self,
        intermediate_size: int,
        num_groups: int = 1,
        *,
        dynamic: bool = True,
        device: Device = None,
    ) -> None:
        super().__init__()
        check_positive(intermediate_size=intermediate_size, num_groups=num_groups)
        self.intermediate_size, self.num_groups = intermediate_size, num_groups
        self.dynamic = dynamic
        ones = torch.ones(num_groups, intermediate_size, dtype=torch.float32, device=device)
        self.register_parameter("smooth_scales", frozen(ones))
        self.register_parameter("offsets", None if dynamic else frozen(torch.zeros_like(ones)))

    @classmethod
    def from_float(cls, smooth_scales: Tensor, offsets: Tensor | None = None) -> SwiGLUQuant:
        """A layer with copies of these ``[G, I]`` tensors. With offsets it is static."""
        groups, inner = check_rank("smooth_scales", smooth_scales, "G", "I")
        check("offsets", offsets, (groups, inner), FLOATS, smooth_scales.device)
        layer = cls(inner, groups, dynamic=offsets is None, device="meta")
        for name, tensor in zip(cls._exact, (smooth_scales, offsets), strict=True):
            if tensor is not None:
                layer.register_parameter(name, frozen(copy_of(tensor, torch.float32)))
        return layer

    def forward(self, x: Tensor, group_list: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """``[M, 2I]`` and the groups' ends -> int8 codes ``[M, I]`` and dequant scales ``[M]``."""
        if not x.ndim or x.shape[-1] != 2 * self.intermediate_size:
            raise ValueError(
                f"x: expected shape [..., {2 * self.intermediate_size}], gate then up, "
                f"got {list(x.shape)}"
            )
        return functional.swiglu_quant(
            x, group_list, self.smooth_scales, self.offsets, dynamic=self.dynamic
        )

    def extra_repr(self) -> str:
        return f"{self.intermediate_size}, num_groups={self.num_groups}, dynamic={self.dynamic}"
