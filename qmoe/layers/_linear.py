"""Dense linear layers."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from qmoe import functional
from qmoe.formats._memory import Device
from qmoe.formats._scheme import Scheme
from qmoe.formats._weight import QuantWeight, layout
from qmoe.functional._checks import FLOATS, check_dtype, check_positive
from qmoe.functional._round import quantize_weight
from qmoe.layers._base import QuantModule, copy_of, frozen


class Linear(nn.Linear):
    """An `nn.Linear` on qmoe's kernels, so its weight may be narrower than its input."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.linear(input, self.weight, self.bias)


class LinearWeightQuant(QuantModule):
    """``y = x @ W.T + bias``, with ``W = (weight + antiquant_offset) * antiquant_scale``.

    Give it a `scheme`, or use `from_float`. Without a scheme it is Ascend's layer of this name:
    int8 weights, parameters that may be replaced through ``.data``, and W rounded to the dtype of
    `x` before the product.

    Args:
        dtype: of the bias.
        antiquant_offset: without a scheme, whether W has offsets.
        quant_scale, quant_offset: whether the output is int8,
            ``clamp(round(y * quant_scale + quant_offset))``.
        antiquant_group_size: without a scheme, the input channels that share a scale; 0 for all.
        inner_precise: 0 or 1. Ascend's switch for a less exact kernel, which changes nothing here.
        weight_dtype: without a scheme, None or ``torch.int8``.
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
        if inner_precise not in (0, 1):
            raise ValueError(f"inner_precise: expected 0 or 1, got {inner_precise!r}")
        if quant_offset and not quant_scale:
            raise ValueError("quant_offset: expected only together with quant_scale")
        if scheme is not None and (antiquant_offset or antiquant_group_size or weight_dtype):
            raise ValueError(
                "scheme: expected without antiquant_offset, antiquant_group_size and weight_dtype, "
                "which it sets itself, as in 'w4a16-g128-asym'"
            )
        if weight_dtype not in (None, torch.int8):
            raise ValueError(f"weight_dtype: expected None or torch.int8, got {weight_dtype!r}")

        self.in_features, self.out_features = in_features, out_features
        self._ascend = scheme is None
        if scheme is None:
            scheme = Scheme(group_size=antiquant_group_size, offsets=bool(antiquant_offset))
        weight = QuantWeight.zeros((out_features, in_features), scheme, device)
        if self._ascend and not antiquant_group_size:
            offset = None if weight.offset is None else weight.offset[:, 0]
            weight = weight._replace(scale=weight.scale[:, 0], offset=offset)
        self._set_weight(weight)
        for name, wanted, value, its_dtype in (
            ("bias", bias, 0.0, dtype),
            ("quant_scale", quant_scale, 1.0, torch.float32),
            ("quant_offset", quant_offset, 0.0, torch.float32),
        ):
            tensor = torch.full((out_features,), value, dtype=its_dtype, device=device)
            self.register_parameter(name, frozen(tensor if wanted else None))

    @classmethod
    def from_float(cls, linear: nn.Linear, scheme: str | Scheme = "w8a16") -> LinearWeightQuant:
        """A quantized copy of `linear`."""
        if not isinstance(linear, nn.Linear):
            raise TypeError(f"linear: expected an nn.Linear, got {type(linear).__name__}")
        return cls._around(quantize_weight(linear.weight, scheme), linear.bias)

    @classmethod
    def _around(cls, weight: QuantWeight, bias: Tensor | None) -> LinearWeightQuant:
        n, k = weight.shape
        layer = cls(k, n, bias=False, device="meta", scheme=weight.scheme)
        layer._set_weight(weight)
        layer.bias = None if bias is None else frozen(copy_of(bias))
        return layer

    @property
    def scheme(self) -> Scheme | None:
        """None for a layer that was built without one."""
        return None if self._ascend else self._scheme

    @property
    def quant_weight(self) -> QuantWeight:
        weight = self._stored_weight()
        if weight.scale.ndim == 2 and not self._ascend:
            return weight
        groups = layout(weight.scheme, self.in_features)[2]
        scale, offset = (self._per_output(t, groups) for t in weight[1:3])
        assert scale is not None
        return QuantWeight(weight.codes, scale, offset, weight.scheme, self.in_features)

    def _per_output(self, values: Tensor | None, groups: int) -> Tensor | None:
        """Ascend's other spellings of ``[N, G]``: one value for the tensor, or a plain ``[N]``."""
        if values is not None and values.numel() == 1:
            return values.reshape(1, 1).expand(self.out_features, groups)
        return values[:, None] if values is not None and values.ndim == 1 else values

    def forward(self, x: Tensor) -> Tensor:
        """``[..., in_features]`` -> ``[..., out_features]``."""
        weight = self.quant_weight
        if weight.codes.shape[0] != self.out_features:
            raise ValueError(
                f"weight: expected {self.out_features} rows, one per output, "
                f"got shape {list(weight.codes.shape)}"
            )
        bias, multiplier = self._vector("bias"), self._vector("quant_scale")
        if multiplier is None:
            return functional.linear(x, weight, bias, round_weight=self._ascend)
        y = functional.linear(x, weight, bias, out_dtype=torch.float32, round_weight=self._ascend)
        offset = self._vector("quant_offset")
        y = y * multiplier if offset is None else y * multiplier + offset
        return y.round().clamp(-128, 127).to(torch.int8)

    def _vector(self, name: str) -> Tensor | None:
        """A parameter of shape ``[N]``, ``[1, N]`` or ``[1]``, as ``[N]``."""
        values, n = self._parameters[name], self.out_features
        if values is None:
            return None
        check_dtype(name, values.dtype, FLOATS)
        if values.shape == (n,):
            return values
        if values.shape not in ((1,), (1, 1), (1, n)):
            raise ValueError(
                f"{name}: expected shape [{n}], [1, {n}] or [1], got {list(values.shape)}"
            )
        return values.flatten().expand(n)

    def extra_repr(self) -> str:
        coding = f"scheme={self.scheme}"
        if self._ascend:
            coding = (
                f"antiquant_offset={self.antiquant_offset is not None}, "
                f"antiquant_group_size={self._scheme.group_size}"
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
            copy = Linear(k, n, source.bias is not None, "meta")
            copy.load_state_dict(
                {p: copy_of(t) for p, t in source.state_dict().items()}, assign=True
            )
        else:
            copy = LinearWeightQuant.from_float(source, scheme)
        layer.add_module(name, copy)
