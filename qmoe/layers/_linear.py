"""Dense linear layers."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from qmoe import functional
from qmoe._runtime.checks import check_choice, check_flag, check_positive
from qmoe._runtime.memory import Device
from qmoe.formats import QuantWeight, Scheme
from qmoe.functional import ascend, ascend_dtypes, quantize_weight
from qmoe.layers._ascend_linear import scheme_of, zero_weight
from qmoe.layers._base import (
    QuantModule,
    check_bias,
    check_quant_weight,
    copy_bias,
    copy_of,
    frozen,
)
from qmoe.layers._hooks import warn_if_customized
from qmoe.layers._members import parameter


class Linear(nn.Linear):
    """An `nn.Linear` on qmoe's kernels, so its weight may be narrower than its input."""

    weight: nn.Parameter = parameter()
    bias: nn.Parameter = parameter()

    def forward(self, input: Tensor) -> Tensor:
        return functional.linear(input, self.weight, self.bias)


class LinearWeightQuant(QuantModule):
    """A linear layer whose weight is quantized.

    ``y = x @ W.T + bias``, with ``W = (weight + antiquant_offset) * antiquant_scale``.

    Give it a `scheme`, or use `from_float` or `from_quant_weight`. Without a scheme it is Ascend's
    layer of this name: parameters may be replaced through ``.data``, the dtype of `weight` says how
    it is coded, and W is rounded to the dtype of `x` before the product.

    Args:
        dtype: of the bias. Without a scheme it is ignored, as on Ascend, and the bias is fp32.
        antiquant_offset: without a scheme, whether W has offsets.
        quant_scale, quant_offset: whether the output is int8,
            ``clamp(round(y * quant_scale + quant_offset))``.
        antiquant_group_size: without a scheme, the input channels that share a scale; 0 for all.
        inner_precise: 0 or 1. Ascend's switch for a less exact kernel, which changes nothing here.
        weight_dtype: without a scheme, how `weight` starts: int8 by default, ``torch.int32`` for
            int4, ``torch.float8_e4m3fn``, ``torch.float32`` for MX fp4, or `qmoe.npu.hifloat8`.
    """

    _exact = (*QuantModule._exact, "quant_scale", "quant_offset")

    bias: nn.Parameter | None
    quant_scale: nn.Parameter | None
    quant_offset: nn.Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        antiquant_offset: bool = False,
        quant_scale: bool = False,
        quant_offset: bool = False,
        antiquant_group_size: int = 0,
        inner_precise: int = 0,
        weight_dtype: torch.dtype | int | None = None,
        *,
        scheme: str | Scheme | None = None,
    ) -> None:
        super().__init__()
        check_positive(in_features=in_features, out_features=out_features)
        check_flag("bias", bias)
        check_choice("inner_precise", inner_precise, (0, 1))
        weight_dtype = ascend_dtypes.dtype_named("weight_dtype", weight_dtype, list(ascend.STORAGE))
        if quant_offset and not quant_scale:
            raise ValueError("quant_offset: expected only together with quant_scale")
        if scheme is not None and (antiquant_offset or antiquant_group_size or weight_dtype):
            raise ValueError(
                "scheme: expected without antiquant_offset, antiquant_group_size and weight_dtype, "
                "which it sets itself, as in 'w4a16-g128-asym'"
            )

        self.in_features, self.out_features = in_features, out_features
        self.antiquant_group_size, self.weight_dtype = antiquant_group_size, weight_dtype
        self._ascend = scheme is None
        if scheme is None:
            form = weight_dtype, antiquant_group_size, antiquant_offset
            self._set_weight(zero_weight(out_features, in_features, *form, device))
        else:
            self._set_weight(QuantWeight.zeros((out_features, in_features), scheme, device))
        for name, wanted, value, its_dtype in (
            ("bias", bias, 0.0, torch.float32 if self._ascend else dtype),
            ("quant_scale", quant_scale, 1.0, torch.float32),
            ("quant_offset", quant_offset, 0.0, torch.float32),
        ):
            tensor = torch.full((out_features,), value, dtype=its_dtype, device=device)
            self.register_parameter(name, frozen(tensor if wanted else None))

    def reset_parameters(self) -> None:
        """Make the weight and the bias zero, and `quant_scale` one, as they are in a new layer."""
        super().reset_parameters()
        for tensor, value in ((self.quant_scale, 1), (self.quant_offset, 0)):
            if tensor is not None:
                nn.init.constant_(tensor, value)

    @classmethod
    def from_float(cls, linear: nn.Linear, scheme: str | Scheme = "w8a16") -> LinearWeightQuant:
        """A quantized copy of `linear`."""
        if not isinstance(linear, nn.Linear):
            raise TypeError(f"linear: expected an nn.Linear, got {type(linear).__name__}")
        warn_if_customized("linear", linear, nn.Linear, Linear)
        return cls.from_quant_weight(quantize_weight(linear.weight, scheme), copy_bias(linear.bias))

    @classmethod
    def from_quant_weight(
        cls, weight: QuantWeight, bias: Tensor | None = None
    ) -> LinearWeightQuant:
        """A layer that shares the tensors of `weight`, ``[N, K]``, and `bias`, ``[N]``.

        Tensors that are parameters already stay the same objects, so they stay tied.
        """
        n, k = check_quant_weight("weight", weight, "N", "K")
        check_bias("bias", bias, weight.codes, (n, k))
        layer = cls(k, n, bias=False, device="meta", scheme=weight.scheme)
        layer._set_weight(weight)
        layer.bias = frozen(bias)
        return layer

    @property
    def scheme(self) -> Scheme | None:
        """None for a layer that was built without one."""
        return None if self._ascend else self._scheme

    @property
    def quant_weight(self) -> QuantWeight:
        """The parameters, not copies of them, as `qmoe.functional` takes them."""
        weight = self._stored_weight()
        codes, k = weight.codes, self._width
        if codes.ndim != 2 or codes.shape[0] != self.out_features:
            raise ValueError(
                f"weight: expected {self.out_features} rows, one per output, "
                f"got shape {list(codes.shape)}"
            )
        scheme = self._scheme
        if self._ascend:
            scheme = scheme_of(codes.dtype, self.weight_dtype, self.antiquant_group_size)
        if codes.itemsize == 4 and 8 * codes.shape[1] != k:
            raise ValueError(
                f"weight: expected codes; as {codes.dtype} that is eight to a word, in shape "
                f"[{self.out_features}, {k} / 8], got {list(codes.shape)}"
            )
        if self._ascend or weight.scale.ndim != 2:
            return ascend.as_quant_weight(codes, weight.scale, weight.offset, scheme, k, False)
        return weight

    def forward(self, x: Tensor) -> Tensor:
        """``[..., in_features]`` -> ``[..., out_features]``."""
        own = self._parameters
        bias = own["bias"]
        if (
            self._ascend
            or own["quant_scale"] is not None
            or own["quant_offset"] is not None
            or (bias is not None and bias.shape != (self.out_features,))
        ):
            return self._ascend_forward(x)
        return functional.linear(x, self.quant_weight, bias)

    def _ascend_forward(self, x: Tensor) -> Tensor:
        """With what only Ascend's layer has: its rounding, broadcast tensors and int8 output."""
        own = self._parameters
        bias = ascend.per_output("bias", own["bias"], self.out_features)
        dtype = None if own["quant_scale"] is None else torch.float32
        y = functional.linear(
            x, self.quant_weight, bias, out_dtype=dtype, round_weight=self._ascend
        )
        return ascend.requantize(y, own["quant_scale"], own["quant_offset"])

    def extra_repr(self) -> str:
        coding = f"scheme={self.scheme}"
        if self._ascend:
            codes = "hifloat8" if self.weight_dtype == ascend.HIFLOAT8 else self.weight.dtype
            coding = (
                f"weight_dtype={codes}, "
                f"antiquant_offset={self.antiquant_offset is not None}, "
                f"antiquant_group_size={self.antiquant_group_size}"
            )
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, {coding}"
            + ("" if self.quant_scale is None else ", output=int8")
        )


def make_linear(
    in_features: int,
    out_features: int,
    bias: bool,
    scheme: str | Scheme | None,
    device: Device,
    dtype: torch.dtype | None,
) -> nn.Module:
    """A projection inside a larger layer: quantized if there is a scheme."""
    if scheme is None:
        return Linear(in_features, out_features, bias, device, dtype)
    return LinearWeightQuant(in_features, out_features, bias, device, dtype, scheme=scheme)


def copy_projections(
    layer: nn.Module, sources: dict[str, nn.Linear], scheme: str | Scheme | None
) -> None:
    """Replace the named float projections of `layer` by copies of `sources`."""
    for name, source in sources.items():
        n, k = layer.get_parameter(f"{name}.weight").shape
        if source.weight.shape != (n, k):
            raise ValueError(f"{name}: expected shape {[n, k]}, got {list(source.weight.shape)}")
        copy: nn.Module
        if scheme is None:
            warn_if_customized(name, source, nn.Linear, Linear)
            copy = Linear(k, n, source.bias is not None, "meta")
            copy.load_state_dict(
                {p: copy_of(t) for p, t in source.state_dict().items()}, assign=True
            )
        else:
            copy = LinearWeightQuant.from_float(source, scheme)
        layer.add_module(name, copy)
