"""Ascend's float activations and narrow floats, against searches in each type's list of values."""

import math

import pytest
import torch
from torch.nn.functional import silu

from qmoe import npu
from qmoe.formats import decode_hifloat8

T = torch.tensor
NAN, INF = math.nan, math.inf
E2M1, E1M2, E4M3, E5M2 = 296, 297, torch.float8_e4m3fn, torch.float8_e5m2
BYTES = torch.arange(256).byte()
VALUES = {  # by code
    E2M1: (T([[1], [-1]]) * T([0, 0.5, 1, 1.5, 2, 3, 4, 6])).flatten(),
    E1M2: (T([[1], [-1]]) * (torch.arange(8) / 4)).flatten(),
    E4M3: BYTES.view(E4M3).float(),
    E5M2: BYTES.view(E5M2).float(),
    npu.hifloat8: decode_hifloat8(BYTES),
}
GRIDS = {dtype: values[values.isfinite()].unique().double() for dtype, values in VALUES.items()}
MODES = ["rint", "round", "floor", "ceil", "trunc"]


def values_of(codes, dtype):
    assert codes.dtype == (dtype if isinstance(dtype, torch.dtype) else torch.uint8)
    assert codes.is_contiguous()
    codes = codes.view(torch.uint8).long()
    if dtype in (E2M1, E1M2):
        codes = torch.stack([codes % 16, codes // 16], -1).flatten(-2)
    return VALUES[dtype][codes].double()


def rounded(x, dtype, mode="rint"):
    grid = GRIDS[dtype]
    x = x.double().clamp(grid[0], grid[-1]).contiguous()
    below = torch.bucketize(x, grid, right=True) - 1
    low, high = grid[below], grid[torch.bucketize(x, grid)]
    tie = (below - len(grid) // 2) % 2 == 1 if mode == "rint" else x > 0
    nearer = torch.where(x - low == high - x, tie, high - x < x - low)
    up = {"floor": x < x, "ceil": x == x, "trunc": x < 0}.get(mode, nearer)
    return torch.where(up, high, low)


def assert_rounds(codes, exact, dtype, mode="rint"):
    """Each code is the right one for a value within fp32's error of the exact one."""
    found, slack = values_of(codes, dtype), 1e-5 * exact.abs()
    assert (rounded(exact - slack, dtype, mode) <= found).all()
    assert (found <= rounded(exact + slack, dtype, mode)).all()


def assert_rounded_once(y, exact):
    bound = max(torch.finfo(y.dtype).eps / 2 * 1.01, 2e-6)
    torch.testing.assert_close(y.double(), exact, rtol=bound, atol=1e-7, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("dim", [-1, 0, 1])
def test_swiglu_and_its_gradient(dtype, dim, backend):
    x = (3 * torch.randn(38, 6, 4)).to(dtype).transpose(0, 2).requires_grad_()
    wide = x.detach().double().requires_grad_()
    a, b = wide.chunk(2, dim)
    y, exact = npu.npu_swiglu(x, dim), silu(a) * b
    assert y.dtype == dtype
    assert_rounded_once(y, exact)
    grad = torch.randn_like(y)
    y.backward(grad), exact.backward(grad.double())
    torch.testing.assert_close(x.grad, wide.grad.to(dtype))


def test_swiglu_on_extremes_and_on_no_rows(backend):
    a, b = torch.cartesian_prod(*[T([0, 1e-40, -200, 1e9, INF, -INF, NAN, 1])] * 2).T
    x = torch.cat([a, b])
    torch.testing.assert_close(npu.npu_swiglu(x), silu(a) * b, equal_nan=True)
    a, b = a.clamp(max=7), b.clamp(-7, 7)
    y = npu.npu_clipped_swiglu(x, interleaved=False)
    torch.testing.assert_close(y, a * (1.702 * a).sigmoid() * (b + 1), equal_nan=True)
    assert npu.npu_swiglu(torch.ones(0, 4)).shape == (0, 2)
    assert npu.npu_clipped_swiglu(torch.ones(0, 4), group_index=T([0])).shape == (0, 2)


@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.parametrize(("dim", "rows", "counts"), [(-1, 30, [7, 0, 9]), (1, 5, [3]), (0, 1, [])])
def test_clipped_swiglu(interleaved, dim, rows, counts, backend):
    x = (3 * torch.randn(4 if rows == 1 else 5, 6, 22)).bfloat16()
    x.view(rows, -1)[sum(counts) or rows :] = NAN  # what no group has may hold anything
    form = {"alpha": 0.7, "limit": 2.0, "bias": 1.25, "interleaved": interleaved}
    y = npu.npu_clipped_swiglu(x, group_index=T(counts) if counts else None, dim=dim, **form)
    flat = x.double().view(rows, -1)
    a, b = (flat[:, ::2], flat[:, 1::2]) if interleaved else flat.chunk(2, -1)
    a, b = a.clamp(max=2), b.clamp(-2, 2)
    exact = (a / (1 + (-0.7 * a).exp()) * (b + 1.25)).nan_to_num(0)
    assert y.dtype == x.dtype
    assert_rounded_once(y, exact.view(x.chunk(2, dim)[0].shape))


MX_ROUNDINGS = [(E4M3, "rint"), (E5M2, "rint"), *((t, m) for t in (E2M1, E1M2) for m in MODES[:3])]


@pytest.mark.parametrize(("dtype", "mode"), MX_ROUNDINGS)
def test_mx_on_and_around_every_value_and_tie(dtype, mode, backend):
    grid = GRIDS[dtype].float()
    points = torch.cat([grid, (grid[1:] + grid[:-1]) / 2])
    points = torch.cat([points, points.nextafter(T(INF)), points.nextafter(T(-INF))])
    x = torch.stack([points, grid[-1].expand_as(points)], -1)
    codes, scale = npu.npu_dynamic_mx_quant(x, dst_type=dtype, round_mode=mode)
    assert scale.tolist() == [[[127, 0]]] * len(x)
    assert torch.equal(values_of(codes, dtype), rounded(x, dtype, mode))


@pytest.mark.parametrize(("axis", "size"), [(-1, 32), (-1, 96), (0, 32), (-2, 32)])
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        *((dtype, {}) for dtype in (E2M1, E1M2, E4M3, E5M2)),
        (E4M3, {"scale_alg": 1}),
        (E5M2, {"scale_alg": 1, "max_low_bound": 3.0}),
        (E2M1, {"scale_alg": 2}),
        (E2M1, {"scale_alg": 2, "dst_type_max": 7.0}),
    ],
)
def test_mx_scales_and_their_layout(axis, size, dtype, options, backend):
    x = torch.randn(3, 4, 134) * 2.0 ** torch.randint(-20, 20, (3, 4, 1))
    x[0, 0] = GRIDS[dtype][-1]
    x = x.bfloat16().movedim(-1, axis)
    codes, scale = npu.npu_dynamic_mx_quant(
        x, axis=axis, dst_type=dtype, block_size=size, **options
    )
    top, axis = options.get("dst_type_max", GRIDS[dtype][-1].item()), axis % 3
    shape = [*x.shape[:axis], math.ceil(134 / size / 2), *x.shape[axis + 1 :], 2]
    expected = torch.zeros(shape, dtype=torch.uint8)
    blocks = (t.split(size, axis) for t in (x.double(), values_of(codes, dtype)))
    for i, (block, found) in enumerate(zip(*blocks, strict=True)):
        amax = block.abs().amax(axis, keepdim=True).clamp(min=options.get("max_low_bound", 0))
        power = (amax / top).log2().ceil() if options else amax.log2().floor() - int(math.log2(top))
        expected[..., i % 2].narrow(axis, i // 2, 1).copy_(power + 127)
        assert torch.equal(found, rounded(block / 2**power, dtype))
    torch.testing.assert_close(scale, expected, check_stride=True)


def test_mx_on_degenerate_blocks(backend):
    x = torch.zeros(6, 34)
    x[:, :2] = T([[0, 0], [NAN, 1], [1, -INF], [2**-127, -(2**-129)], [2**127, 2**125], [1, 1.0]])
    x[:, 33] = 1
    codes, scale = npu.npu_dynamic_mx_quant(x, dst_type=E1M2)
    assert scale[:, 0].tolist() == [[byte, 127] for byte in (0, 255, 255, 0, 254, 127)]
    assert codes[:, 0].tolist() == [0, 0, 0, 0x94, 0x14, 0x44]
    assert not codes[:, 1:16].any()
    assert (codes[:, 16] == 0x40).all()
    scale = npu.npu_dynamic_mx_quant(x, dst_type=E4M3, scale_alg=1, max_low_bound=448.0)[1]
    assert scale[:, 0, 0].tolist() == [0, 255, 255, 127, 246, 127]
    assert [t.shape for t in npu.npu_dynamic_mx_quant(x[:0])] == [(0, 17), (0, 1, 2)]


@pytest.mark.parametrize(
    ("dtype", "top"), [(E4M3, 0.0), (E5M2, 0.0), (npu.hifloat8, 0.0), (npu.hifloat8, 15.0)]
)
@pytest.mark.parametrize(("mode", "dim"), [("token", 2), ("channel", 1), ("tensor", (0, 1, 2))])
def test_dynamic_quant_to_floats(dtype, top, mode, dim, backend):
    x, smooth = torch.randn(2, 5, 24).half(), torch.randn(5 if mode == "channel" else 24).half()
    codes, scale = npu.npu_dynamic_quant(
        x, smooth_scales=smooth, dst_type=dtype, quant_mode=f"per{mode}", dst_type_max=top
    )
    t = x.double() * (smooth[:, None] if mode == "channel" else smooth)
    exact = t.abs().amax(dim, keepdim=True) / (top or GRIDS[dtype][-1])
    torch.testing.assert_close(scale, exact.squeeze(dim).float() * T([1.0]), rtol=1e-6, atol=0)
    assert_rounds(codes, t / exact, dtype)


@pytest.mark.parametrize("dtype", [npu.int8, npu.int4])
def test_integers_per_channel_and_per_tensor_are_those_of_a_row(dtype, backend):
    def unpacked(x, mode):
        codes, scale = npu.npu_dynamic_quant(x, dst_type=dtype, quant_mode=mode)
        if dtype == npu.int4:
            codes = torch.stack([codes << (28 - 4 * i) >> 28 for i in range(8)], -1).flatten(-2)
        return codes, scale

    x = torch.randn(2, 8, 16)
    codes, scale = unpacked(x.mT, "pertoken")
    torch.testing.assert_close(unpacked(x, "perchannel"), (codes.mT, scale), rtol=0, atol=0)
    codes, scale = unpacked(x.view(1, -1), "pertoken")
    torch.testing.assert_close(unpacked(x, "pertensor"), (codes.view_as(x), scale), rtol=0, atol=0)


@pytest.mark.parametrize("dynamic", [0, 1])
@pytest.mark.parametrize(
    ("dtype", "mode"),
    [(E4M3, 0), (E5M2, 0), (npu.hifloat8, 1), *((t, m) for t in (E2M1, E1M2) for m in range(5))],
)
def test_swiglu_quantizers_to_floats(dynamic, dtype, mode, backend):
    x, counts, group = torch.randint(-999, 999, (7, 44)).int(), T([3, 0, 4]), T([0] * 3 + [2] * 4)
    weight, smooth, offset = torch.rand(3, 44) / 200, 0.5 + torch.rand(3, 22), torch.randn(3, 22)
    shared = {"group_index": counts, "quant_mode": dynamic, "dst_type": dtype}
    floats = x * weight[group]
    h, top = floats[:, :22].double() * silu(floats[:, 22:].double()), GRIDS[dtype][-1]
    t = h * smooth[group]
    exact = t.abs().amax(-1) / top * dynamic

    codes, scale = npu.npu_dequant_swiglu_quant(
        x, weight_scale=weight, quant_scale=smooth, quant_offset=offset, round_mode=mode, **shared
    )
    expected = t / exact[:, None] if dynamic else h / smooth[group] + offset[group]
    torch.testing.assert_close(scale, exact.float(), rtol=1e-5, atol=0)
    assert_rounds(codes, expected, dtype, MODES[mode])

    codes, scale = npu.npu_swiglu_quant(
        floats, smooth_scales=smooth, offsets=offset, group_list_type=1, **shared
    )
    torch.testing.assert_close(scale, (1 / exact if dynamic else exact).float(), rtol=1e-5, atol=0)
    assert_rounds(codes, expected if dynamic else t + offset[group], dtype)


@pytest.mark.parametrize("dtype", VALUES)
@pytest.mark.parametrize(("dynamic", "neutral"), [(0, 0), (1, 1)])
def test_float_codes_of_degenerate_rows(dtype, dynamic, neutral, backend):
    x = T([[0, 0, 1, 1], [1e-44, 0, 1, 1], [NAN, 1, 1, 1], [1, INF, 1, 1]], requires_grad=True)
    codes, scale = npu.npu_dequant_swiglu_quant(x, dst_type=dtype, quant_mode=dynamic)
    assert not values_of(codes, dtype).any()
    torch.testing.assert_close(scale, T([neutral, neutral, NAN, NAN]), equal_nan=True)
    assert not scale.requires_grad


def test_fp4_weights_are_packed_and_multiplied(backend):
    words = npu.npu_convert_weight_to_int4pack(VALUES[E2M1][None])
    assert words.dtype == torch.float32
    assert words.view(torch.uint8).tolist() == [[0x10 + 0x22 * i for i in range(8)]]
    x, weight = torch.randint(-4, 4, (3, 32)).half(), VALUES[E2M1][torch.randint(16, (16, 32))].T
    words, scale = npu.npu_convert_weight_to_int4pack(weight), torch.full((1, 16), 126).byte()
    y = npu.npu_weight_quant_batchmatmul(x, words, scale, antiquant_group_size=32)
    assert torch.equal(y, (x.float() @ weight / 2).half())


def test_format_cast_returns_its_input():
    x, types = torch.ones(4, 6).byte().T, {"customize_dtype": E4M3, "input_dtype": E2M1}
    for layout in (29, npu.Format.FRACTAL_NZ, npu.Format.ND, x.T):
        assert npu.npu_format_cast(x, layout, **types) is x
    assert npu.npu_format_cast(x, 29, E4M3) is x  # as in Ascend's manual


@pytest.mark.parametrize(
    ("dtype", "numbers"),
    [(torch.int8, (1, 258)), (torch.quint4x2, (16, 285)), (E5M2, (23, 291)), (E4M3, (24, 292))],
)
def test_numbers_stand_for_dtypes(dtype, numbers):
    x = torch.randn(3, 16)
    for function in (npu.npu_dynamic_quant, npu.npu_swiglu_quant):
        for number in numbers:
            results = (function(x, dst_type=named) for named in (number, dtype))
            torch.testing.assert_close(*results, rtol=0, atol=0)


def test_the_indexer_takes_numbers_for_dtypes():
    query, key = torch.ones(1, 1, 1, 8).char(), T([1, 3, 2]).char().view(1, 3, 1, 1)
    tensors = query, key.repeat(1, 1, 1, 8), *torch.ones(2, 1, 1, 1), torch.ones(1, 3, 1)
    options = {"sparse_count": 2, "query_dtype": 1, "key_dtype": npu.int8}
    assert npu.npu_quant_lightning_indexer(*tensors, 0, 0, **options).flatten().tolist() == [1, 2]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("swiglu", {"dim": 2}, "dim: "),
        ("swiglu", {"dim": 0}, "input: expected an even size"),
        ("clipped_swiglu", {"limit": 0.0}, "limit: "),
        ("clipped_swiglu", {"group_index": T([2, 2])}, "group_index: "),
        ("clipped_swiglu", {"group_index": T([2, -1])}, "group_index: "),
        ("dynamic_mx_quant", {"axis": -3}, "axis: "),
        ("dynamic_mx_quant", {"block_size": 48}, "block_size: "),
        ("dynamic_mx_quant", {"block_size": 2**62}, "block_size: "),
        ("dynamic_mx_quant", {"dst_type": torch.int8}, "dst_type: "),
        ("dynamic_mx_quant", {"round_mode": "ceil"}, "round_mode: .*not supported"),
        ("dynamic_mx_quant", {"round_mode": "floor", "dst_type": E4M3}, "round_mode: .*not supp"),
        ("dynamic_mx_quant", {"scale_alg": 1}, "scale_alg: 1 is not supported"),
        ("dynamic_mx_quant", {"dst_type_max": 7.0}, "dst_type_max: .*not supported"),
        ("dynamic_mx_quant", {"scale_alg": 2, "dst_type_max": 5.0}, "dst_type_max: "),
        ("dynamic_mx_quant", {"max_low_bound": 1.0}, "max_low_bound: .*not supported"),
        ("dynamic_quant", {"quant_mode": "pergroup"}, "quant_mode: "),
        ("dynamic_quant", {"quant_mode": "pertensor", "group_index": T([3])}, "group_index: "),
        ("dynamic_quant", {"quant_mode": "perchannel", "smooth_scales": T([1.0] * 6)}, "smooth_"),
        ("dynamic_quant", {"dst_type_max": 15.0}, "dst_type_max: .*not supported"),
        ("dynamic_quant", {"dst_type_max": NAN, "dst_type": npu.hifloat8}, "dst_type_max: "),
        ("dynamic_quant", {"group_index": T([5]), "dst_type": E4M3}, "group_index: "),
        ("dequant_swiglu_quant", {"dst_type": E2M1}, "dst_type: fp4 needs .* multiple of 2"),
        ("dequant_swiglu_quant", {"round_mode": 2}, "round_mode: 2 is not supported"),
        ("dequant_swiglu_quant", {"activate_dim": 0}, "activate_dim: 0 is not supported"),
        ("dequant_swiglu_quant", {"group_index": T([[0, 3]])}, "group_index: .*not supported"),
        ("format_cast", {"acl_format": 28}, "acl_format: "),
    ],
)
def test_refusals(name, options, message):
    function = getattr(npu, f"npu_{name}")
    with pytest.raises(ValueError, match=f"^{message}"):
        function(torch.ones(3, 6), **options)
    with pytest.raises(TypeError, match=r"^(x|input): expected a tensor"):
        function([1.0], **options)


@pytest.mark.parametrize("value", [5.0, 7.0, 0.75, NAN, INF])
def test_a_weight_that_fp4_does_not_hold_is_refused(value):
    with pytest.raises(ValueError, match=f"^weight: expected fp4 values.* got {value}"):
        npu.npu_convert_weight_to_int4pack(T([[1.0] * 7 + [value]]))


@pytest.mark.parametrize(
    ("op", "changes"),
    [
        (npu.npu_swiglu, {"dim": None}),
        (npu.npu_clipped_swiglu, {"alpha": None}),
        (npu.npu_clipped_swiglu, {"group_index": [1, None]}),
        (npu.npu_dynamic_mx_quant, {"block_size": 32.0}),
        (npu.npu_dynamic_quant, {"dst_type_max": None, "dst_type": npu.hifloat8}),
        (npu.npu_dequant_swiglu_quant, {"clamp_limit": None, "swiglu_mode": 1}),
    ],
)
def test_an_argument_of_the_wrong_type_is_named(op, changes):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(changes))}: "):
        op(torch.ones(2, 8), **changes)


def test_a_type_error_has_the_callers_name_too():
    codes = torch.ones(8, 8, dtype=torch.int8)
    with pytest.raises(TypeError, match=r"^x2_dtype: "):
        npu.npu_quant_matmul(codes, codes, torch.ones(8), x2_dtype=[npu.int8])


def test_counts_do_not_wrap_around():
    pairs = torch.tensor([[0, 2**63 - 1], [0, 2**63 - 1], [0, 4]])
    options = {"group_type": 0, "group_list_type": 2, "split_item": 2}
    with pytest.raises(ValueError, match=r"^group_list: "):
        npu.npu_grouped_matmul(
            [torch.ones(2, 8)], [torch.ones(1, 8, 8)], group_list=pairs, **options
        )
