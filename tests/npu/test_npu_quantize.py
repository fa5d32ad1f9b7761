"""Ascend's quantizers against their formulas. Case B is that of its own test suite."""

import pytest
import torch
from support.helpers import assert_loose, pack_words
from torch.nn.functional import silu

from qmoe import npu
from qmoe.layers import QuantGroupedLinear, SwiGLUQuant

T = torch.tensor
COUNTS, GROUP = T([3, 0, 7]), T([0] * 3 + [2] * 7)


def assert_codes(codes, exact, top=127):
    """Each code is the nearest to its fp64 value, or that value lies on a rounding boundary."""
    assert codes.dtype == torch.int8
    assert ((codes - exact.clamp(-top - 1, top)).abs() <= 0.5001).all()


def nibbles(codes):
    return torch.stack([codes << 4 >> 4, codes >> 4], -1).flatten(-2)


@pytest.mark.parametrize("rows", [64, pytest.param(576, marks=pytest.mark.slow)])
def test_case_b(rows, backend):
    x, (smooth, offsets) = torch.randn(8 * rows, 2048), torch.randn(2, 8, 1024)
    ends = (rows * torch.arange(1, 9)).int()
    codes, scale = npu.npu_swiglu_quant(
        x, smooth_scales=smooth, offsets=offsets, group_index=ends, quant_mode=1
    )
    t = x[:, :1024] * silu(x[:, 1024:]) * smooth.repeat_interleave(rows, 0)
    multiplier = 127 / t.abs().amax(1)
    assert_loose(scale, multiplier, 1e-4)
    assert_loose(codes, (t * multiplier[:, None]).round().char(), 1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize("dynamic", [0, 1])
@pytest.mark.parametrize("top", [127, 7])
@pytest.mark.parametrize("shape", [(3, 10), (3,)])
def test_swiglu_quant(dtype, left, dynamic, top, shape, backend):
    x, (smooth, offsets) = (2 * torch.randn(2, 6, 20)).to(dtype), top / 3 * torch.randn(2, *shape)
    codes, scale = npu.npu_swiglu_quant(
        x,
        smooth_scales=smooth,
        offsets=offsets,
        group_index=COUNTS.int(),
        group_list_type=1,
        activate_left=left,
        quant_mode=dynamic,
        dst_type=torch.int8 if top == 127 else torch.quint4x2,
    )
    a, b = x.double().view(12, 20).chunk(2, 1)
    t = silu(a) * b if left else a * silu(b)
    t[:10] = t[:10] * smooth.view(3, -1)[GROUP] + (0 if dynamic else offsets.view(3, -1)[GROUP])
    multiplier = top / t.abs().amax(1)
    torch.testing.assert_close(scale, (multiplier.float() * dynamic).view(2, 6))
    t = t * multiplier[:, None] if dynamic else t
    assert_codes(codes if top == 127 else nibbles(codes), t.view(2, 6, 10), top)


def test_swiglu_quant_without_groups_and_on_degenerate_rows(backend):
    x = T([[0, 0, 0, 0], [torch.nan, 1, 1, 1], [1, -0.25, 50, 50]])
    codes, scale = npu.npu_swiglu_quant(x, smooth_scales=T([1.0, 8.0]), quant_mode=1)
    assert codes.tolist() == [[0, 0], [0, 0], [64, -127]]
    torch.testing.assert_close(scale, T([1, torch.nan, 1.27]), equal_nan=True)
    codes, scale = npu.npu_swiglu_quant(x)
    assert codes.tolist() == [[0, 0], [0, 0], [50, -12]]
    torch.testing.assert_close(scale, T([0, torch.nan, 0]), equal_nan=True)


@pytest.mark.parametrize("mode", [0, 1, 2])
@pytest.mark.parametrize("dynamic", [0, 1])
@pytest.mark.parametrize("kind", ["int bias", "float bias", "float x"])
def test_dequant_swiglu_quant(mode, dynamic, kind, backend):
    x, weight_scale, token_scale = (
        torch.randint(-999, 999, (10, 20)).int(),
        torch.rand(3, 20) / 50,
        torch.rand(10, 1),
    )
    bias, quant_scale, quant_offset = torch.randn(20), 0.1 + torch.rand(3, 10), torch.randn(3, 10)
    factor = weight_scale[GROUP].double() * token_scale
    if kind == "int bias":
        bias = (100 * bias).int()
    z = (x + bias) * factor if kind == "int bias" else x * factor + bias
    if kind == "float x":
        x, z = z.half(), z.half().double()
    codes, scale = npu.npu_dequant_swiglu_quant(
        x,
        weight_scale=weight_scale,
        activation_scale=token_scale,
        bias=bias,
        quant_scale=quant_scale,
        quant_offset=quant_offset,
        group_index=COUNTS,
        activate_left=True,
        quant_mode=dynamic,
        swiglu_mode=mode,
        clamp_limit=3.0,
        glu_alpha=1.5,
        glu_bias=0.5,
    )
    u, v = (z[:, ::2], z[:, 1::2]) if mode == 1 else z.chunk(2, 1)
    h = (
        u.clamp(max=3) * (1.5 * u.clamp(max=3)).sigmoid() * (v.clamp(-3, 3) + 0.5)
        if mode
        else silu(u) * v
    )
    if dynamic:
        step = (h * quant_scale[GROUP]).abs().amax(1) / 127
        torch.testing.assert_close(scale, step.float())
        assert_codes(codes, h * quant_scale[GROUP] / step[:, None])
    else:
        assert_codes(codes, h / quant_scale[GROUP] + quant_offset[GROUP])


def test_dynamic_quant(backend):
    x, smooth = torch.randn(10, 16).half(), torch.randn(3, 16).half()
    options = {"smooth_scales": smooth, "group_index": COUNTS.cumsum(0).int()}
    for t, given in (
        (x, {}),
        (x.double() * smooth[0], {"smooth_scales": smooth[0]}),
        (x.double() * smooth[GROUP], options),
    ):
        codes, scale = npu.npu_dynamic_quant(x, **given)
        torch.testing.assert_close(scale, t.abs().amax(1).float() / 127)
        assert_codes(codes, t.double() / scale[:, None])
    words, scale = npu.npu_dynamic_quant(x, dst_type=torch.quint4x2)
    assert torch.equal(words, pack_words((x / scale[:, None]).round()))


@pytest.mark.parametrize("bits", [8, 4])
def test_the_layer_feeds_a_grouped_linear_with_a_dequant_scale(bits, backend):
    x, smooth, weight = torch.randn(10, 66), 0.5 + torch.rand(3, 33), torch.randn(3, 8, 33)
    codes, scale = SwiGLUQuant.from_float(smooth, bits=bits, gate="second")(x, COUNTS.cumsum(0))
    y = QuantGroupedLinear.from_float(weight / smooth[:, None])(codes, COUNTS.cumsum(0), scale)
    expected = torch.einsum("mi,mni->mn", x[:, :33] * silu(x[:, 33:]), weight[GROUP])
    assert (y - expected).norm() < (0.02 if bits == 8 else 0.25) * expected.norm()


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (npu.npu_swiglu_quant, {"group_index": T([3, 2])}, "group_index: "),
        (npu.npu_swiglu_quant, {"group_index": T([3, -1]), "group_list_type": 1}, "group_index: "),
        (npu.npu_swiglu_quant, {"smooth_scales": torch.ones(2, 3)}, "group_index: expected shape"),
        (npu.npu_swiglu_quant, {"smooth_scales": torch.ones(4)}, "smooth_scales: "),
        (npu.npu_swiglu_quant, {"dst_type": torch.quint4x2}, "dst_type: .* multiple of 2"),
        (npu.npu_swiglu_quant, {"quant_mode": 2}, "quant_mode: "),
        (npu.npu_dequant_swiglu_quant, {"group_index": T([3, 2])}, "group_index: "),
        (npu.npu_dequant_swiglu_quant, {"quant_scale": torch.ones(4)}, "quant_scale: "),
        (npu.npu_dequant_swiglu_quant, {"dst_type": torch.float16}, "dst_type: "),
        (npu.npu_dequant_swiglu_quant, {"swiglu_mode": 1, "clamp_limit": -1.0}, "clamp_limit: "),
        (npu.npu_dynamic_quant, {"group_index": T([5])}, "group_index: "),
    ],
)
def test_refusals(function, options, message):
    with pytest.raises(ValueError, match=f"^{message}"):
        function(torch.ones(4, 6), **options)
