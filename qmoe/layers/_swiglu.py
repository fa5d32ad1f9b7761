"""SwiGLU that hands integer codes to the next matmul."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from qmoe import functional
from qmoe._runtime.checks import FLOATS, check, check_choice, check_positive, check_rank
from qmoe._runtime.memory import Device
from qmoe.functional import SwiGLUClamp, check_form
from qmoe.layers._base import ExactModule, copy_of, frozen


class SwiGLUQuant(ExactModule):
    """SwiGLU whose result is integer codes for the next matmul; see `functional.swiglu_quant`.

    The codes stand for ``silu(gate) * up * smooth_scales[g]``, so the weight that follows should be
    divided by the same scales.

    Args:
        num_groups: how many groups of rows, usually experts, have scales of their own.
        dynamic: find a scale for each row. If False, `smooth_scales` and `offsets` alone map
            values to codes.
        bits: 8, or 4 for packed codes.
        gate, clamp: the form of SwiGLU, as for `functional.swiglu`.
        dequantize: the input is a matmul's int32 sums, which `weight_scale` restores.
        bias: with `dequantize`, whether a float bias follows the scales.

    Attributes:
        smooth_scales: fp32 ``[G, I]``, ones at first.
        offsets: fp32 ``[G, I]``, or None when dynamic.
        weight_scale, bias: fp32 ``[G, 2I]``, or None.
    """

    _exact = ("smooth_scales", "offsets", "weight_scale", "bias")

    smooth_scales: nn.Parameter
    offsets: nn.Parameter | None
    weight_scale: nn.Parameter | None
    bias: nn.Parameter | None

    def __init__(
        self,
        intermediate_size: int,
        num_groups: int = 1,
        *,
        dynamic: bool = True,
        bits: int = 8,
        gate: str = "first",
        clamp: SwiGLUClamp | None = None,
        dequantize: bool = False,
        bias: bool = False,
        device: Device = None,
    ) -> None:
        super().__init__()
        check_positive(intermediate_size=intermediate_size, num_groups=num_groups)
        check_choice("bits", bits, (8, 4))
        check_form(gate, clamp)
        if bias and not dequantize:
            raise ValueError("bias: expected only when dequantizing")
        self.intermediate_size, self.num_groups = intermediate_size, num_groups
        self.dynamic, self.bits, self.gate, self.clamp = dynamic, bits, gate, clamp
        for name, wanted, halves in (
            ("smooth_scales", True, 1),
            ("offsets", not dynamic, 1),
            ("weight_scale", dequantize, 2),
            ("bias", bias, 2),
        ):
            shape = num_groups, halves * intermediate_size
            tensor = torch.empty(shape, dtype=torch.float32, device=device)
            self.register_parameter(name, frozen(tensor if wanted else None))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Set the scales to one, and the offsets and the bias to zero."""
        for name, tensor in self._exact_parameters().items():
            nn.init.constant_(tensor, 1 if "scale" in name else 0)

    @classmethod
    def from_float(
        cls,
        smooth_scales: Tensor,
        offsets: Tensor | None = None,
        *,
        weight_scale: Tensor | None = None,
        bias: Tensor | None = None,
        bits: int = 8,
        gate: str = "first",
        clamp: SwiGLUClamp | None = None,
    ) -> SwiGLUQuant:
        """A layer with copies of these tensors. With offsets it is static."""
        groups, inner = check_rank("smooth_scales", smooth_scales, "G", "I")
        layer = cls(
            inner,
            groups,
            dynamic=offsets is None,
            bits=bits,
            gate=gate,
            clamp=clamp,
            dequantize=weight_scale is not None,
            bias=bias is not None,
            device="meta",
        )
        for name, tensor in zip(
            cls._exact, (smooth_scales, offsets, weight_scale, bias), strict=True
        ):
            if tensor is not None:
                shape = layer.get_parameter(name).shape
                check(name, tensor, shape, (*FLOATS, torch.float64), smooth_scales.device)
                layer.register_parameter(name, frozen(copy_of(tensor, torch.float32)))
        return layer

    def forward(
        self, x: Tensor, group_list: Tensor | None = None, x_scale: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """``[M, 2I]`` and the groups' ends -> codes and dequant scales ``[M]``.

        `x_scale`, ``[M]``, is the dequant scale of the activations behind int32 sums.
        """
        if not x.ndim or x.shape[-1] != 2 * self.intermediate_size:
            raise ValueError(
                f"x: expected shape [..., {2 * self.intermediate_size}], gate and up, "
                f"got {list(x.shape)}"
            )
        return functional.swiglu_quant(
            x,
            group_list,
            self.smooth_scales,
            self.offsets,
            dynamic=self.dynamic,
            bits=self.bits,
            gate=self.gate,
            clamp=self.clamp,
            weight_scale=self.weight_scale,
            x_scale=x_scale,
            bias=self.bias,
        )

    def extra_repr(self) -> str:
        return (
            f"{self.intermediate_size}, num_groups={self.num_groups}, dynamic={self.dynamic}, "
            f"bits={self.bits}, gate={self.gate!r}"
            + ("" if self.clamp is None else f", clamp={self.clamp}")
            + ("" if self.weight_scale is None else ", dequantize=True")
        )
