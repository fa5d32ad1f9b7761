"""A stack of quantized linear maps, one for each group of rows."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from qmoe import functional
from qmoe._runtime.checks import FLOATS, check, check_flag, check_positive, check_rank
from qmoe._runtime.memory import Device
from qmoe.formats import QuantWeight, Scheme
from qmoe.functional import quantize_weight
from qmoe.layers._base import QuantModule, check_bias, check_quant_weight, copy_bias, frozen
from qmoe.layers._hooks import has_hooks
from qmoe.layers._members import parameter


class QuantGroupedLinear(QuantModule):
    """A quantized linear map for each group of rows: ``y[m] = x[m] @ W[g].T + bias[g]``.

    The rows are sorted by group, and W is ``[G, N, K]``.

    Args:
        dtype: of the bias.
    """

    bias: nn.Parameter | None = parameter()

    def __init__(
        self,
        num_groups: int,
        in_features: int,
        out_features: int,
        bias: bool = False,
        *,
        scheme: str | Scheme = "w8a8",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_positive(num_groups=num_groups, in_features=in_features, out_features=out_features)
        check_flag("bias", bias)
        self.num_groups, self.in_features, self.out_features = num_groups, in_features, out_features
        self._set_weight(QuantWeight.zeros((num_groups, out_features, in_features), scheme, device))
        zeros = torch.zeros(num_groups, out_features, device=device, dtype=dtype) if bias else None
        self.register_parameter("bias", frozen(zeros))

    @classmethod
    def from_float(
        cls, weight: Tensor, bias: Tensor | None = None, *, scheme: str | Scheme = "w8a8"
    ) -> QuantGroupedLinear:
        """A quantized copy of `weight`, ``[G, N, K]``, with an optional ``[G, N]`` bias."""
        groups, n, k = check_rank("weight", weight, "G", "N", "K")
        check("bias", bias, (groups, n), FLOATS, weight.device)
        check_positive(num_groups=groups, in_features=k, out_features=n)
        return cls.from_quant_weight(quantize_weight(weight, scheme), copy_bias(bias))

    @classmethod
    def from_quant_weight(
        cls, weight: QuantWeight, bias: Tensor | None = None
    ) -> QuantGroupedLinear:
        """A layer that shares the tensors of `weight`, ``[G, N, K]``, and `bias`, ``[G, N]``."""
        groups, n, k = check_quant_weight("weight", weight, "G", "N", "K", max_parts=2)
        check_bias("bias", bias, weight.codes, (groups, n, k))
        layer = cls(groups, k, n, scheme=weight.scheme, device="meta")
        layer._set_weight(weight)
        layer.bias = frozen(bias)
        return layer

    def forward(
        self,
        x: Tensor,
        group_list: Tensor,
        x_scale: Tensor | None = None,
        *,
        activation: str | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        """``[M, K]`` -> ``[M, N]``. `x` is floats, or `SwiGLUQuant`'s codes and `x_scale`."""
        return functional.grouped_linear(
            x,
            self.quant_weight,
            group_list,
            self.bias,
            x_scale=x_scale,
            activation=activation,
            out_dtype=out_dtype,
        )

    def extra_repr(self) -> str:
        return (
            f"num_groups={self.num_groups}, in_features={self.in_features}, "
            f"out_features={self.out_features}, bias={self.bias is not None}, scheme={self.scheme}"
        )


_FORWARD = QuantGroupedLinear.forward


def can_fuse(projection: nn.Module) -> bool:
    """Whether reading its weight and bias gives all that calling it would."""
    return (
        type(projection) is QuantGroupedLinear
        and QuantGroupedLinear.forward is _FORWARD
        and not has_hooks(projection)
    )
