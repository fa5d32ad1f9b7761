"""npu_grouped_matmul, npu_quant_matmul and the fused SwiGLU against loops in float64."""

from typing import NamedTuple

import pytest
import torch
from support.helpers import assert_near, hifloat8_table, pack_words
from torch.nn.functional import gelu, pad, silu

from qmoe import npu

T = torch.tensor
G, M, K, N = 4, 13, 160, 24
COUNTS = [3, 0, 7, 1]  # an idle expert, and two rows after the last group
ENDS = T(COUNTS).cumsum(0)
GROUP = torch.arange(G).repeat_interleave(T(COUNTS)).tolist()
GROUPED = {"group_list": ENDS, "group_type": 0, "split_item": 2}
FP32, E4M3, E5M2 = torch.float32, torch.float8_e4m3fn, torch.float8_e5m2
E2M1 = T([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6]).double()
E1M2 = torch.cat([torch.arange(8), -torch.arange(8)]).double() / 4


class Codes(NamedTuple):
    stored: torch.Tensor
    values: torch.Tensor
    dtype: int | None = None


def codes(kind, *shape):
    """Random codes, packed along the last dimension."""
    if kind in ("int8", "int4"):
        top = 128 if kind == "int8" else 8
        q = torch.randint(-top, top, shape, dtype=torch.int8)
        return Codes(q if kind == "int8" else pack_words(q), q.double())
    if kind == "hif8":
        q = torch.randint(8, 32, shape, dtype=torch.uint8) + 128 * torch.randint(2, shape).byte()
        return Codes(q, hifloat8_table().double()[q.long()], npu.hifloat8)
    if kind in (E4M3, E5M2):
        q = torch.randn(shape).to(kind)
        return Codes(q, q.double())
    q = torch.randint(16, shape)
    packed = (q[..., ::2] + 16 * q[..., 1::2]).byte()
    if kind == "fp4 words":
        return Codes(packed.view(FP32), E2M1[q])
    if kind == "e1m2":
        return Codes(packed, E1M2[q], npu.float4_e1m2fn_x2)
    return Codes(packed, E2M1[q], npu.float4_e2m1fn_x2)


def weights(kind, layout, *shape):
    """``[..., K, N]``, either as it stands or as the view of ``[..., N, K]``."""
    if layout == "KN":
        return codes(kind, *shape)
    stored, values, dtype = codes(kind, *shape[:-2], shape[-1], shape[-2])
    return Codes(stored.mT, values.mT, dtype)


def mx_scales(*rows):
    """``[..., ceil(K / 64), 2]``, and the factor of each of the K values."""
    exponents = torch.randint(123, 130, (*rows, 5), dtype=torch.uint8)
    factors = (2 ** (exponents.double() - 127)).repeat_interleave(32, -1)
    return pad(exponents, (0, 1), value=255).unflatten(-1, (3, 2)), factors


def words(scale):
    return scale.view(torch.int32).long()


def product(x, weight, bias=None):
    y = torch.zeros(M, weight.shape[-1], dtype=torch.float64)
    for row, group in enumerate(GROUP):
        y[row] = x[row].double() @ weight[group].double() + (0 if bias is None else bias[group])
    return y


def assert_matches(y, exact):
    assert_near(y, exact.to(y.dtype))


def grouped(x, weight, apart=False, **options):
    """Tensors are wrapped in lists. With `apart`, those of the weight get one for each group."""
    for name, value in options.items():
        if isinstance(value, torch.Tensor) and name != "group_list":
            options[name] = list(value) if apart and name != "per_token_scale" else [value]
    (y,) = npu.npu_grouped_matmul([x], list(weight) if apart else [weight], **GROUPED | options)
    return y


layouts = pytest.mark.parametrize("layout", ["KN", "NK"])
stacks_and_lists = pytest.mark.parametrize("apart", [False, True], ids=["stack", "list"])


@stacks_and_lists
@pytest.mark.parametrize(
    "groups",
    [
        {},
        {"group_list": ENDS.int(), "split_item": 3},
        {"group_list": T(COUNTS), "group_list_type": 1},
        {"group_list": T([[0, 3], [2, 7], [3, 1], [0, 0]]), "group_list_type": 2},
        {"group_list": ENDS.tolist(), "group_type": None, "group_list_type": None},
    ],
)
def test_floats_with_every_kind_of_group_list(groups, apart):
    x, weight, bias = (
        torch.randn(M, K).bfloat16(),
        torch.randn(G, K, N).bfloat16(),
        torch.randn(G, N),
    )
    y = grouped(x, weight, apart, bias=bias, **groups)
    assert y.dtype == torch.bfloat16
    assert_matches(y, product(x, weight, bias))
    assert not y[11:].any()


@pytest.mark.parametrize("split_item", [0, 1, 2, 3])
def test_lists_in_and_out(split_item):
    x, weight = torch.randn(M, K), torch.randn(G, K, N)
    expected = product(x, weight)[:11]
    expected = expected.split(COUNTS) if split_item < 2 else [expected]
    parts, whole = list(x[:11].split(COUNTS)), [x if split_item < 2 else x[:11]]
    for rows, matrices, options in (
        (parts, list(weight), {"group_type": -1}),
        (parts, list(weight), {"group_type": 0, "group_list": ENDS}),
        (whole, list(weight), {"group_list": ENDS.tolist()}),
        (whole, list(weight), {"group_type": -1, "group_list": ENDS.tolist()}),
        (parts, list(weight), {"group_list": []}),
        (whole, [weight], {"group_type": 0, "group_list": ENDS}),
    ):
        results = npu.npu_grouped_matmul(rows, matrices, split_item=split_item, **options)
        for y, wanted in zip(results, expected, strict=True):
            torch.testing.assert_close(y, wanted.float(), rtol=1e-4, atol=1e-4)


def test_unrelated_products_and_their_gradients():
    xs = [torch.randn(2, 3, 5, requires_grad=True), torch.randn(4, 7, requires_grad=True)]
    ws = [torch.randn(5, 6, requires_grad=True), torch.randn(7, 2, requires_grad=True)]
    for y, x, w in zip(npu.npu_grouped_matmul(xs, ws, group_type=-1), xs, ws, strict=True):
        torch.testing.assert_close(y, x @ w)
        torch.testing.assert_close(*(torch.autograd.grad(z.sum(), (x, w)) for z in (y, x @ w)))


def test_groups_along_k():
    x, weight = torch.randn(M, 5), torch.randn(M, N)
    parts = x[:11].double().split(COUNTS), weight[:11].split(COUNTS)
    expected = torch.stack([a.T @ b.double() for a, b in zip(*parts, strict=True)])
    assert_matches(grouped(x.T, weight, group_type=2), expected)
    apart = npu.npu_grouped_matmul([x.T], parts[1], group_list=ENDS, group_type=2)
    assert_matches(torch.stack(apart), expected)


@stacks_and_lists
@pytest.mark.parametrize(("act_type", "act"), [(0, torch.clone), (3, gelu), (5, silu)])
def test_int8(act_type, act, apart):
    x, weight = codes("int8", M, K), codes("int8", G, K, N)
    scale, tokens, bias = torch.rand(G, N) / 1e4, torch.rand(M), torch.randint(9999, (G, N)).int()
    expected = product(x.values, weight.values * scale[:, None], bias * scale) * tokens[:, None]
    options = {"scale": scale, "per_token_scale": tokens, "bias": bias, "act_type": act_type}
    y = grouped(x.stored, weight.stored, apart, output_dtype=npu.float32, **options)
    assert_matches(y, act(expected))


def test_int8_with_one_scale_for_each_group():
    x, weight, a, b = codes("int8", M, K), codes("int8", G, K, N), torch.rand(G), torch.rand(G)
    y = grouped(x.stored, weight.stored, scale=a, per_token_scale=b, output_dtype=FP32)
    assert_matches(y, product(x.values, weight.values * (a * b)[:, None, None]))


@stacks_and_lists
def test_int8_with_one_scale_for_all_rows(apart):
    x, weight, scale = codes("int8", M, K), codes("int8", G, K, N), torch.rand(G, N)
    options = {"scale": scale, "per_token_scale": T([0.25]), "output_dtype": FP32}
    y = grouped(x.stored, weight.stored, apart, **options)
    assert_matches(y, product(x.values / 4, weight.values * scale[:, None]))


def test_packed_scales_may_be_negative_and_hold_offsets():
    x, weight, scale = codes("int8", M, K), codes("int8", G, K, N), torch.randn(G, N).bfloat16()
    packed = npu.npu_trans_quant_param(scale, torch.full((G, N), -3.0))
    y = grouped(x.stored, weight.stored, scale=packed, output_dtype=FP32)
    assert_matches(y, product(x.values, weight.values * scale[:, None]))


def test_int8_result_with_packed_offsets():
    x, weight, offset = codes("int8", M, K), codes("int8", G, K, N), torch.randint(-9, 9, (G, N))
    packed = npu.npu_trans_quant_param(torch.full((G, N), 2.0**-10), offset.float())
    expected = product(x.values, weight.values / 1024, offset).round().clamp(-128, 127)
    assert torch.equal(grouped(x.stored, weight.stored, scale=packed), expected.to(torch.int8))


@layouts
def test_int32_sums_are_exact(layout, backend):
    x, weight = (
        torch.randint(90, 128, (M, 2001)).char(),
        torch.randint(90, 128, (G, N, 2001)).char(),
    )
    weight, bias = weight.mT.contiguous() if layout == "KN" else weight.mT, torch.randint(9, (G, N))
    y = grouped(x, weight, bias=bias.int(), output_dtype=torch.int32)
    assert y.dtype == torch.int32
    assert y[:11].min() > 2**24
    assert torch.equal(y.double(), product(x, weight, bias))


@layouts
@stacks_and_lists
@pytest.mark.parametrize(
    ("kind", "runs"), [("int8", 1), ("int4", 5), (E4M3, 1), (E5M2, 2), ("hif8", 1)]
)
def test_weight_only(kind, runs, layout, apart):
    x, weight, scale = torch.randn(M, K), weights(kind, layout, G, K, N), torch.rand(G, runs, N)
    offset, values = torch.randn_like(scale) if kind in ("int8", "int4") else None, weight.values
    values = values if offset is None else values + offset.repeat_interleave(K // runs, 1)
    options = {"antiquant_scale": scale, "antiquant_offset": offset, "weight_dtype": weight.dtype}
    y = grouped(x, weight.stored, apart, **options)
    assert_matches(y, product(x, values * scale.repeat_interleave(K // runs, 1)))


@layouts
@pytest.mark.parametrize(("kind", "n"), [("fp4 words", N), ("fp4", N), ("fp4", 6)])
def test_weight_only_mx(kind, n, layout):
    x, weight = torch.randn(M, K).bfloat16(), weights(kind, layout, G, K, n)
    scale, factors = mx_scales(G, n)
    flat = scale.flatten(2)[..., :5].mT
    y = grouped(x, weight.stored, antiquant_scale=flat, weight_dtype=weight.dtype)
    assert_matches(y, product(x, weight.values * factors.mT))


@layouts
@stacks_and_lists
@pytest.mark.parametrize(("kind", "runs"), [("int8", 1), ("int8", 5), ("int4", 1), ("int4", 2)])
def test_int4_weights(kind, runs, layout, apart):
    x, weight = codes(kind, M, K), weights("int4", layout, G, K, N)
    scale, tokens = torch.rand(G, runs, N), torch.rand(M)
    values = weight.values * scale.repeat_interleave(K // runs, 1)
    expected = product(x.values * tokens[:, None], values)
    tokens[-1] = torch.nan  # of a row in no group
    assist = 8 * values.sum(1).float() if kind == "int8" else None
    options = {"scale": words(scale), "per_token_scale": tokens, "bias": assist}
    assert_matches(grouped(x.stored, weight.stored, apart, output_dtype=FP32, **options), expected)


def test_the_correction_of_int4_weights_is_used_as_given():
    x, weight, assist = codes("int8", M, K), codes("int4", G, K, N), 99 * torch.randn(G, N)
    y = grouped(x.stored, weight.stored, scale=torch.ones(G, N), bias=assist, output_dtype=FP32)
    assert_matches(y, product(x.values - 8, weight.values, assist))


@layouts
@pytest.mark.parametrize("kind", [E4M3, E5M2, "hif8", "int8"])
@pytest.mark.parametrize("blocks", [False, True])
def test_8_bit_codes_with_float_scales(kind, blocks, layout):
    x, weight = codes(kind, M, K), weights(kind, layout, G, K, 136)
    a, b = (
        (torch.rand(M, 2), torch.rand(G, 2, 2)) if blocks else (torch.rand(M), torch.rand(G, 136))
    )
    runs, outputs = torch.arange(K) // 128, torch.arange(136) // 128
    left, right = (a[:, runs], b[:, runs][..., outputs]) if blocks else (a[:, None], b[:, None])
    dtypes = {"x_dtype": x.dtype, "weight_dtype": weight.dtype, "output_dtype": FP32}
    y = grouped(x.stored, weight.stored, scale=b, per_token_scale=a, **dtypes)
    assert_matches(y, product(x.values * left, weight.values * right))


@layouts
@stacks_and_lists
@pytest.mark.parametrize(
    "kinds", [(E4M3, E4M3), (E4M3, E5M2), (E4M3, "fp4"), ("fp4", "fp4"), ("e1m2", "e1m2")], ids=str
)
def test_mx(kinds, layout, apart):
    x, weight, bias = codes(kinds[0], M, K), weights(kinds[1], layout, G, K, N), torch.randn(G, N)
    (a, left), (b, right) = mx_scales(M), mx_scales(G, N)
    name = "antiquant_scale" if kinds == (E4M3, "fp4") else "scale"
    y = grouped(
        x.stored,
        weight.stored,
        apart,
        **{name: b.transpose(1, 2)},
        per_token_scale=a.view(torch.float8_e8m0fnu),
        bias=bias,
        x_dtype=x.dtype,
        weight_dtype=weight.dtype,
        scale_dtype=npu.float8_e8m0fnu,
        output_dtype=FP32,
    )
    assert_matches(y, product(x.values * left, weight.values * right.mT, bias))


@stacks_and_lists
@pytest.mark.parametrize("kind", ["int8", "int4", E4M3, "fp4"])
def test_no_rows(kind, apart):
    x, weight, none = codes(kind, 1, K), codes(kind, G, K, N), torch.zeros(G).long()
    a, b = torch.ones(0), torch.ones(G, N)
    if kind == "fp4":
        a, b = mx_scales(0)[0], mx_scales(G, N)[0].transpose(1, 2)
    dtypes, rows = {"x_dtype": x.dtype, "weight_dtype": weight.dtype}, x.stored[:0]
    options = {"scale": b, "per_token_scale": a, "group_list": none, "output_dtype": FP32}
    assert grouped(rows, weight.stored, apart, **options, **dtypes).shape == (0, N)
    q, _ = npu.npu_grouped_matmul_swiglu_quant_v2(rows, [weight.stored], [b], a, none, **dtypes)
    assert q.shape == (0, N // 2)
    dtypes = {"x1_dtype": x.dtype, "x2_dtype": weight.dtype, "output_dtype": FP32}
    y = npu.npu_quant_matmul(rows, weight.stored[0], b[0], pertoken_scale=a, **dtypes)
    assert y.shape == (0, N)


def hidden_of(x, weight):
    gate, up = product(x, weight).chunk(2, -1)
    return silu(gate) * up


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_swiglu_quant(kind):
    x, weight = codes("int8", M, K), codes(kind, G, K, N)
    scale, tokens = torch.rand(G, N) / 99, torch.rand(M) / 99
    values = weight.values * scale[:, None]
    assist = 8 * values.sum(1).float() if kind == "int4" else None
    q, steps, offset = npu.npu_grouped_matmul_swiglu_quant(
        x.stored, weight.stored, ENDS, scale, tokens, bias=assist
    )
    hidden = hidden_of(x.values * tokens[:, None], values)
    assert (q.dtype, offset.shape, offset.item()) == (torch.int8, (), 0)
    assert_matches(steps[:11], hidden[:11].abs().amax(1) / 127)
    assert (q - hidden / steps[:, None]).abs().max() <= 0.501


@pytest.mark.parametrize("shape", [(G,), (G, N // 2)])
def test_swiglu_quant_with_smoothing_and_lists(shape):
    x, weight, smooth = codes("int4", M, K), codes("int4", G, K, N), torch.rand(shape) + 0.5
    scale, tokens = torch.rand(G, N) / 9, torch.rand(M) / 9
    q, steps = npu.npu_grouped_matmul_swiglu_quant_v2(
        x.stored,
        list(weight.stored),
        list(scale),
        tokens,
        T(COUNTS),
        smooth_scale=smooth,
        group_list_type=1,
    )
    hidden = hidden_of(x.values * tokens[:, None], weight.values * scale[:, None])
    hidden[:11] *= smooth.view(G, -1)[GROUP]
    assert (q - hidden / steps[:, None]).abs().max() <= 0.501


def test_swiglu_quant_to_fp8():
    x, weight, scale, tokens = (
        codes(E4M3, M, K),
        codes(E4M3, G, K, N),
        torch.rand(G, N),
        torch.rand(M),
    )
    q, steps = npu.npu_grouped_matmul_swiglu_quant_v2(
        x.stored, [weight.stored], [scale], tokens, ENDS, quant_dtype=E4M3, dequant_dtype=FP32
    )
    hidden = hidden_of(x.values * tokens[:, None], weight.values * scale[:, None])
    assert_matches(steps[:11], hidden[:11].abs().amax(1) / 448)
    torch.testing.assert_close(q.double(), hidden / steps[:, None], rtol=2**-4, atol=2**-10)


@pytest.mark.parametrize(("kind", "top", "error"), [(E4M3, 8, 1 / 4), ("fp4", 2, 1 / 2)])
def test_swiglu_quant_to_mx(kind, top, error):
    """The largest error is that of a peak which saturates: 512 to 448, or 8 to 6."""
    x, weight = codes(kind, M, K), weights(kind, "NK", G, K, 128)
    (a, left), (b, right) = mx_scales(M), mx_scales(G, 128)
    q, exponents = npu.npu_grouped_matmul_swiglu_quant_v2(
        x.stored,
        [weight.stored],
        [b.transpose(1, 2)],
        a,
        ENDS,
        dequant_mode=2,
        quant_mode=2,
        quant_dtype=x.dtype or kind,
        x_dtype=x.dtype,
        weight_dtype=weight.dtype,
    )
    hidden = hidden_of(x.values * left, weight.values * right.mT).view(M, 2, 32)
    assert (exponents.dtype, exponents.shape) == (torch.float8_e8m0fnu, (M, 1, 2))
    steps = exponents.double().mT
    assert torch.equal(steps[:11].log2(), hidden[:11].abs().amax(2, True).log2().floor() - top)
    data = q.view(torch.uint8).long()
    values = q.double() if kind == E4M3 else E2M1[torch.stack([data % 16, data // 16], -1)]
    assert ((values.view(M, 2, 32) * steps - hidden).abs() <= error * 2**top * steps).all()


@pytest.mark.parametrize(
    ("left", "right", "bias_shape"),
    [((), (), (N,)), ((2, 3), (), (N,)), ((2, 1), (3,), (N,)), ((3,), (), (3, 1, N))],
)
@pytest.mark.parametrize("kind", ["int8", "int4", E4M3])
@pytest.mark.parametrize("bias_dtype", [torch.int32, FP32])
def test_quant_matmul(kind, left, right, bias_shape, bias_dtype):
    x, weight = codes(kind, *left, M, K), codes(kind, *right, K, N)
    bias = torch.randint(-999, 999, bias_shape).to(FP32 if kind == E4M3 else bias_dtype)
    scale, sums = torch.rand(N), x.values @ weight.values
    for tokens in (torch.rand(M), torch.rand(1), torch.rand(*left, M)):
        y = npu.npu_quant_matmul(
            x.stored, weight.stored, scale, pertoken_scale=tokens, bias=bias, output_dtype=FP32
        )
        factors, first = scale * tokens[..., None], kind == E4M3 or bias_dtype == torch.int32
        assert_matches(y, (sums + bias) * factors if first else sums * factors + bias)


def test_quant_matmul_to_integers():
    x, weight, scale, offset = codes("int8", M, K), codes("int8", K, N), T([2.0**-10]), T([-3.0])
    both, sums = (x.stored, weight.stored), x.values @ weight.values
    assert torch.equal(npu.npu_quant_matmul(*both, scale, output_dtype=npu.int32), sums.int())
    expected = (sums / 1024 - 3).round().clamp(-128, 127).to(torch.int8)
    assert torch.equal(npu.npu_quant_matmul(*both, scale, offset=offset), expected)
    assert torch.equal(
        npu.npu_quant_matmul(*both, npu.npu_trans_quant_param(scale, offset)), expected
    )


@layouts
def test_quant_matmul_with_4_bit_weights_in_groups(layout):
    weight, scale, tokens = weights("int4", layout, K, N), torch.rand(5, N), torch.rand(M, 1)
    factors, zeros = scale.repeat_interleave(32, 0), torch.randint(-3, 3, (5, N)).half()
    options = {"output_dtype": FP32, "group_sizes": [0, 0, 32]}
    for x, offset, values in (
        (codes("int4", M, K), zeros, weight.values - zeros.repeat_interleave(32, 0)),
        (codes("int8", M, K), 8 * (weight.values * factors).sum(0).float(), weight.values),
    ):
        y = npu.npu_quant_matmul(
            x.stored, weight.stored, scale, offset=offset, pertoken_scale=tokens, **options
        )
        assert_matches(y, x.values @ (values * factors) * tokens)

    x, weight, last = codes(E4M3, M, K), weights("fp4 words", layout, K, N), torch.rand(1, N)
    y = npu.npu_quant_matmul(x.stored, weight.stored, scale, y_scale=words(last), **options)
    assert_matches(y, x.values @ (weight.values * factors) * last)


@pytest.mark.parametrize("rows", [1, 128])
def test_quant_matmul_in_blocks(rows):
    x, weight, of_row = codes(E4M3, 2, 130, K), codes(E4M3, K, 136), torch.arange(130) // rows
    a, b, runs = torch.rand(2, of_row[-1] + 1, 2), torch.rand(2, 2), torch.arange(K) // 128
    y = npu.npu_quant_matmul(x.stored, weight.stored, b, pertoken_scale=a, output_dtype=FP32)
    right = weight.values * b[runs][:, torch.arange(136) // 128]
    assert_matches(y, x.values * a[:, of_row][..., runs] @ right)


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize("kind", [E4M3, "fp4"])
def test_quant_matmul_mx(kind, batch):
    x, weight, bias = codes(kind, *batch, M, K), weights(kind, "NK", *batch, K, N), torch.randn(N)
    (a, left), (b, right) = mx_scales(*batch, M), mx_scales(*batch, N)
    y = npu.npu_quant_matmul(
        x.stored,
        weight.stored,
        b.transpose(-2, -3),
        pertoken_scale=a,
        bias=bias,
        x1_dtype=x.dtype,
        x2_dtype=weight.dtype,
        group_sizes=[1, 1, 32],
        output_dtype=FP32,
    )
    assert_matches(y, (x.values * left) @ (weight.values * right.mT) + bias)


def test_the_older_operators_take_dtype_numbers():
    x, weight, scale = codes("int8", M, K), codes("int8", G, K, N), torch.rand(G, N)
    y = npu.npu_quant_gmm(x.stored, weight.stored, scale, group_list=ENDS, output_dtype=npu.float32)
    assert_matches(y, product(x.values, weight.values * scale[:, None]))
    weight, x = codes("int4", K, N), torch.randn(M, K)
    y = npu.npu_weight_quant_batchmatmul(x, weight.stored, scale[0], weight_dtype=npu.int4)
    assert_matches(y, x.double() @ weight.values * scale[0])
    for number, dtype in ((npu.int4, torch.int32), (npu.float4_e2m1fn_x2, FP32), (292, E4M3)):
        assert npu.LinearWeightQuant(32, 8, weight_dtype=number).weight.dtype == dtype


def refusals():
    x, w, s, t = (
        codes("int8", M, K).stored,
        codes("int8", G, K, N).stored,
        torch.rand(G, N),
        torch.rand(M),
    )
    w4, mx, f = codes("int4", G, K, N).stored, mx_scales(G, N)[0].transpose(1, 2), x.float()

    def int8(x=x, w=w, **options):
        return lambda: grouped(x, w, **{"scale": s, "output_dtype": FP32} | options)

    def lists(x, w, **options):
        return lambda: npu.npu_grouped_matmul(x, w, **{"group_type": -1} | options)

    def dense(x=x, w=w[0], s=s[0], **options):
        return lambda: npu.npu_quant_matmul(x, w, s, **{"output_dtype": FP32} | options)

    def fused(x=x, w=w, s=s, t=t, **options):
        return lambda: npu.npu_grouped_matmul_swiglu_quant_v2(x, [w], [s], t, ENDS, **options)

    return [
        ("group_list", int8(group_list=T([3, 2, 7, 9]))),
        ("group_list", int8(group_list=T([3, 3, 7, 14]), apart=True)),
        ("group_list", int8(group_list=ENDS[:3])),
        ("group_list", int8(group_list=None)),
        ("group_list", int8(group_list=T([[4, 1]]), group_list_type=2)),
        ("group_list", int8(group_list=T([[-1, 1]]), group_list_type=2)),
        ("group_list: .*not supported", int8(group_list=T([[2, 1], [1, 1]]), group_list_type=2)),
        ("group_list", lists([f, f], list(w[:2].float()), group_type=0, group_list=T([12, 26]))),
        ("group_type", int8(group_type=None)),
        ("group_type", int8(group_type=1)),
        ("group_type: .*not supported", int8(group_type=2)),
        ("split_item", int8(split_item=4)),
        ("act_type", int8(act_type=6)),
        ("offset: not supported", int8(offset=s)),
        ("activation_input: not supported", int8(activation_input=s)),
        ("x", lists([], [])),
        ("x", lists([f], list(w.float()))),
        ("x", int8(x=x.byte())),
        ("x_dtype", int8(x_dtype=999)),
        ("weight", int8(w=w[:, 1:])),
        ("weight: .*not supported", int8(w=w.view(G, 1, 10, 16, N))),
        ("weight", lists([f, f], [w[0].float(), w[0, :, 1:].float()], split_item=2)),
        ("scale", int8(scale=None)),
        ("scale", int8(scale=s[:, 1:])),
        ("scale", int8(scale=s[..., None])),
        ("scale", int8(scale=torch.rand(G, 7, N))),
        ("scale", int8(scale=s, scale_dtype=npu.float8_e8m0fnu)),
        ("scale", int8(x=x.to(E4M3), w=w.to(E4M3), scale=mx[:, :2])),
        ("scale", int8(w=w[..., :2], scale=s[:, :2, None])),  # the shape of blocks too
        ("scale: .*not supported", int8(w=w4, bias=s, scale=words(s).bfloat16())),
        ("scale: not supported", int8(x=f)),
        ("scale: not supported", int8(output_dtype=torch.int32)),
        ("antiquant_scale", int8(x=f, scale=None)),
        ("antiquant_offset", int8(x=f, scale=None, antiquant_scale=s, antiquant_offset=s[1:])),
        ("antiquant_offset", int8(antiquant_offset=s)),
        ("per_token_scale", int8(per_token_scale=t[1:])),
        ("per_token_scale", int8(per_token_scale=torch.rand(M + 1), apart=True)),
        ("bias", int8(bias=s[1:])),
        ("bias", int8(w=w4)),
        ("bias: not supported", int8(x=x.to(E4M3), w=w.to(E4M3), bias=s)),
        ("output_dtype", int8(output_dtype=torch.int64)),
        ("output_dtype: .*not supported", int8(x=x.to(E4M3), w=w.to(E4M3), output_dtype=None)),
        ("x1", dense(x=f)),
        ("x2", dense(w=w[0, 1:])),
        ("x2", dense(x=x.expand(3, M, K), w=w)),
        ("scale", dense(s=s[0, 1:])),
        ("scale", dense(s=torch.rand(5, N), group_sizes=[1, 1, 64])),
        ("pertoken_scale", dense(pertoken_scale=t[1:])),
        ("pertoken_scale: not supported", dense(pertoken_scale=t, output_dtype=torch.int32)),
        ("offset: not supported", dense(offset=s[0])),
        ("offset", dense(w=w4[0])),
        ("bias", dense(bias=s)),
        ("group_sizes", dense(group_sizes=[1, 1])),
        ("y_scale: not supported", dense(y_scale=s[0])),
        ("bias: not supported", fused(bias=s)),
        ("quant_mode: .*not supported", fused(quant_mode=1)),
        ("quant_dtype", fused(quant_mode=2)),
        ("dequant_mode", fused(dequant_mode=2)),
        ("weight_assist_matrix", fused(w=w4)),
        ("weight_assist_matrix: not supported", fused(weight_assist_matrix=[s])),
        ("weight", fused(w=w[..., 1:], s=s[:, 1:])),
        ("weight_scale", fused(s=s[1:])),
        ("x_scale", fused(t=t[1:])),
        ("smooth_scale", fused(smooth_scale=s)),
        ("bias", lambda: npu.npu_grouped_matmul_swiglu_quant(x, w4, ENDS, s, t)),
    ]


@pytest.mark.parametrize(("message", "call"), refusals())
def test_refusals(message, call):
    with pytest.raises(ValueError, match=f"^{message}" if ":" in message else f"^{message}:"):
        call()


def test_what_is_not_a_list_of_tensors():
    x, weight = torch.randn(M, K), torch.randn(G, K, N)
    with pytest.raises(TypeError, match=r"^x: expected a list"):
        npu.npu_grouped_matmul(x, [weight], **GROUPED)
    with pytest.raises(TypeError, match=r"^bias: expected a list"):
        npu.npu_grouped_matmul([x], [weight], bias=[None], **GROUPED)
    with pytest.raises(TypeError, match=r"^act_type: expected an int"):
        npu.npu_grouped_matmul([x], [weight], act_type=2.0, **GROUPED)
    with pytest.raises(ValueError, match=r"^x: expected shape"):
        npu.npu_grouped_matmul([x, x[0, 0]], list(weight[:2]), group_list=[M, M])
    with pytest.raises(TypeError, match=r"^group_sizes: expected a list"):
        npu.npu_quant_matmul(x.char(), weight.char(), x[0, :1], group_sizes=32)
    with pytest.raises(TypeError, match=r"^x2: expected a tensor"):
        npu.npu_quant_matmul(x.char(), [weight], x[0])
    with pytest.raises(TypeError, match=r"^bias: expected a tensor"):
        npu.npu_quant_matmul(x.char(), weight.char(), x[0, :N], bias=[1.0])
