"""Ascend's matmuls against their formulas. Cases A, C and E are those of its own test suites."""

import pytest
import torch
from support.helpers import assert_loose, assert_near, gradients, hifloat8_table, pack_words
from torch.nn.functional import gelu, silu

from qmoe import npu

T = torch.tensor
COUNTS = T([1, 3, 5, 7, 9, 6, 7, 4])
GROUP = torch.arange(8).repeat_interleave(COUNTS)
slow = pytest.mark.slow


def codes(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def sums(x, weight):
    return torch.einsum("mk,mkn->mn", x.double(), weight[GROUP].double())


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")


@pytest.mark.parametrize("wrap", [lambda f: f, compiled], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    ("function", "groups"), [(npu.npu_quant_gmm, COUNTS.cumsum(0)), (npu.npu_quant_gmm_v2, COUNTS)]
)
def test_case_a(function, groups, wrap, backend):
    x, weight, scale, token_scale = (
        codes(42, 64),
        codes(8, 64, 32),
        torch.rand(8, 32),
        torch.rand(42),
    )
    y = wrap(function)(
        x, weight, scale, per_token_scale=token_scale, group_list=groups, output_dtype=torch.float16
    )
    expected = (sums(x, weight).float() * scale[GROUP] * token_scale[:, None]).half()
    assert expected.isinf().any()
    assert torch.equal(y, expected)


@pytest.mark.parametrize(
    ("act_type", "act"),
    list(
        enumerate(
            [
                lambda z: z,
                torch.relu,
                lambda z: gelu(z, approximate="tanh"),
                gelu,
                lambda z: z * (1.702 * z).sigmoid(),
                silu,
            ]
        )
    ),
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_quant_gmm_biases_and_activations(act_type, act, dtype, backend):
    x, weight, scale, token_scale = (
        codes(42, 70),
        codes(8, 70, 19),
        torch.rand(8, 19) / 1e4,
        torch.rand(42),
    )
    options = {
        "per_token_scale": token_scale,
        "group_list": COUNTS,
        "act_type": act_type,
        "output_dtype": dtype,
    }
    factor, bias = scale[GROUP] * token_scale[:, None], torch.randn(8, 19)
    y = npu.npu_quant_gmm_v2(x, weight, scale, bias=bias, **options)
    assert_near(y, act(sums(x, weight) * factor + bias[GROUP]).to(dtype))
    bias = (bias * 1e4).int()
    y = npu.npu_quant_gmm_v2(x, weight, scale, bias=bias, **options)
    assert_near(y, act((sums(x, weight) + bias[GROUP]) * factor).to(dtype))


def test_quant_gmm_output_types(backend):
    x, weight, scale = codes(43, 70), codes(8, 70, 19), torch.rand(8, 19).bfloat16().float() / 256

    def run(scale, **options):
        y = npu.npu_quant_gmm_v2(x, weight, scale, group_list=COUNTS, **options)
        assert not y[42].any()
        return y[:42]

    exact, offset = (
        sums(x[:42], weight).float() * scale[GROUP],
        torch.randint(-9, 9, (8, 19)).float(),
    )
    assert torch.equal(run(scale), exact.half())
    assert run(scale.bfloat16()).dtype == torch.bfloat16
    for given, shift in (
        (scale, 0),
        (npu.npu_trans_quant_param(scale), 0),
        (npu.npu_trans_quant_param(scale, offset), offset[GROUP]),
    ):
        assert torch.equal(
            run(given, output_dtype=torch.int8), (exact + shift).round().clamp(-128, 127).char()
        )


def rounded(values, scale, offset, dtype):
    """W as Ascend's oracles have it: fp16 is rounded after each step, and bf16 once."""
    if dtype == torch.float16:
        return ((values.half() + offset) * scale).float()
    return ((values.float() + offset) * scale.float()).to(dtype).float()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("bits", "runs"), [(8, 0), (4, 0), (4, 3)])
def test_weight_quant_gmm(dtype, bits, runs, backend):
    x, values, bias = (
        torch.randn(42, 96).to(dtype),
        codes(8, 96, 24) >> (8 - bits),
        torch.randn(8, 24),
    )
    scale, offset = torch.randn(2, 8, runs or 1, 24).to(dtype)
    weight = values if bits == 8 else npu.npu_convert_weight_to_int4pack(values.int())
    w = rounded(values, *(t.repeat_interleave(96 // t.shape[1], 1) for t in (scale, offset)), dtype)
    options = {"antiquant_offset": offset.squeeze(1), "bias": bias}
    y = npu.npu_weight_quant_gmm_v2(x, weight, scale.squeeze(1), group_list=COUNTS, **options)
    assert_near(y, (sums(x, w) + bias[GROUP]).to(dtype))
    ends = COUNTS.cumsum(0)
    assert torch.equal(
        npu.npu_weight_quant_gmm(x, weight, scale.squeeze(1), group_list=ends, **options), y
    )


@pytest.mark.parametrize(
    ("m", "n", "full_range"),
    [(64, 256, False), (1, 256, True), (20, 64, True), pytest.param(1024, 1664, False, marks=slow)],
)
def test_case_c1(m, n, full_range, backend):
    x, weight = (
        torch.randn(m, 11264).half(),
        codes(n, 11264) if full_range else torch.randn(n, 11264).char(),
    )
    scale, offset = torch.randn(2, n).half()
    layer = npu.LinearWeightQuant(11264, n, bias=False, antiquant_offset=True)
    layer.weight.data, layer.antiquant_scale.data, layer.antiquant_offset.data = (
        weight,
        scale,
        offset,
    )
    expected = (x.float() @ rounded(weight.T, scale, offset, torch.float16)).half()
    assert_loose(layer(x), expected, 1e-3)
    assert_loose(
        npu.npu_weight_quant_batchmatmul(x, weight.T.contiguous(), scale, offset), expected, 1e-3
    )


def test_case_c2(backend):
    table, x, scale = hifloat8_table(), torch.randn(2, 64).half(), torch.randn(128).half()
    usable = (table.abs() <= 256).nonzero()[:, 0]
    weight = usable[torch.randint(len(usable), (64, 128))].byte()
    layer = npu.LinearWeightQuant(
        64, 128, bias=False, antiquant_offset=True, weight_dtype=npu.hifloat8
    )
    layer.weight.data, layer.antiquant_scale.data = weight.T.view(torch.int8), scale
    layer.antiquant_offset = None
    expected = (x.float() @ (table[weight.long()].half() * scale).float()).half()
    assert_loose(layer(x), expected, 1e-3)
    assert_loose(
        npu.npu_weight_quant_batchmatmul(x, weight, scale, weight_dtype=290), expected, 1e-3
    )


def test_all_hifloat8_codes(backend):
    weight, one = torch.arange(256).byte()[None], torch.ones(1, 1).half()
    y = npu.npu_weight_quant_batchmatmul(one, weight, one, weight_dtype=npu.hifloat8)
    torch.testing.assert_close(y[0].float(), hifloat8_table(), rtol=0, atol=0, equal_nan=True)


def encoded(kind, k, n):
    """The values of a [K, N] weight, and each way to store it."""
    if kind in ("int8", "fp8"):
        weight = codes(k, n) if kind == "int8" else (50 * torch.randn(k, n)).to(torch.float8_e4m3fn)
        return weight.float(), [weight, weight.T.contiguous().T]
    nibbles = torch.randint(-8, 8, (k, n))
    forms = [pack_words(nibbles), pack_words(nibbles.T).T]
    if kind == "int4":
        return nibbles.float(), forms
    values = T([0, 0.5, 1, 1.5, 2, 3, 4, 6])[nibbles & 7] * (1 - 2 * (nibbles < 0))
    return values, [form.view(torch.float32) for form in forms]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("m", [1, 20])
@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        *(("int8", shape) for shape in [(1,), (1, 1), (24,), (1, 24), (3, 24)]),
        ("int4", (24,)),
        ("int4", (3, 24)),
        ("fp8", (24,)),
        ("fp4", (3, 24)),
    ],
)
def test_weight_encodings_and_scale_shapes(kind, shape, m, dtype, backend):
    x, (values, forms), bias = (
        torch.randn(m, 72).to(dtype),
        encoded(kind, 72, 24),
        torch.randn(1, 24),
    )
    given, offset = torch.randn(2, *shape).to(dtype)
    scale, group = given, 32 if shape == (3, 24) else 0
    if kind == "fp4":
        given = torch.randint(120, 130, shape).byte()
        scale = (2.0 ** (given.float() - 127)).to(dtype)
    shift, offset = (offset, offset) if "int" in kind else (0 * scale, None)
    spread = (t.repeat_interleave(32, 0)[:72] if group else t for t in (scale, shift))
    expected = (x.float() @ rounded(values, *spread, dtype) + bias).to(dtype)
    for weight in forms:
        arguments = x, weight, given, offset, None, None, bias, group
        assert_near(npu.npu_weight_quant_batchmatmul(*arguments), expected)

    layer = npu.LinearWeightQuant(
        72, 24, antiquant_offset=offset is not None, antiquant_group_size=group
    )
    layer.weight.data, layer.antiquant_scale.data, layer.bias.data = forms[1].T, given.t(), bias
    if offset is not None:
        layer.antiquant_offset.data = offset.t()
    assert_near(layer(x), expected)


def test_int8_output_and_packed_scales(backend):
    x, weight, scale = (
        torch.randint(-4, 5, (5, 32)).half(),
        codes(32, 8),
        torch.full((8,), 0.25).half(),
    )
    multiplier, offset = torch.rand(8).bfloat16().float() / 2, torch.randint(-30, 30, (8,)).float()
    expected = (
        (x.float() @ weight.float() / 4 * multiplier + offset).round().clamp(-128, 127).char()
    )
    packed = npu.npu_trans_quant_param(multiplier, offset)
    for arguments in (
        (scale, None, multiplier[None], offset),
        (scale, None, packed),
        (scale, None, packed, offset),  # applied once
        (npu.npu_trans_quant_param(scale), torch.zeros(8).int(), multiplier, offset),
    ):
        assert torch.equal(npu.npu_weight_quant_batchmatmul(x, weight, *arguments), expected)


def test_batch_dimensions_broadcast(backend):
    x, weight, scale = torch.randn(2, 1, 5, 32), codes(3, 32, 8), torch.rand(8)
    for a, b in ((x, weight), (x, weight[0]), (x[0, 0], weight)):
        assert_near(
            npu.npu_weight_quant_batchmatmul(a, b, scale, bias=scale), a @ (b * scale) + scale
        )
    assert_near(
        compiled(npu.npu_weight_quant_batchmatmul)(x, weight[0], scale), x @ (weight[0] * scale)
    )


def test_packing():
    word = npu.npu_convert_weight_to_int4pack(T([[1, 2, 3, 4, 5, 6, 7, -8]]).int())
    assert (word.dtype, word.item() & 0xFFFFFFFF) == (torch.int32, 0x87654321)
    scale = T([0x3F801FFF, -0x40800000]).int().view(torch.float32)
    words = npu.npu_trans_quant_param(scale, T([-1.2, 300.0]))
    assert words.tolist() == [1 << 46 | 0x1FF << 37 | 0x3F800000, 1 << 46 | 255 << 37 | 0xBF800000]
    assert npu.npu_trans_quant_param(scale, round_mode=1)[0] == 1 << 46 | 0x3F802000


def test_gmm_and_its_gradients(backend):
    x, weight, bias = torch.randn(42, 20), torch.randn(8, 20, 9), torch.randn(8, 9)
    y = npu.npu_gmm(x, weight, bias=bias, group_list=COUNTS.cumsum(0).tolist())
    assert_near(y, sums(x, weight).float() + bias[GROUP])
    torch.testing.assert_close(
        gradients(lambda x, w: npu.npu_gmm_v2(x, w, group_list=COUNTS), x, weight),
        gradients(lambda x, w: sums(x, w).float(), x, weight),
    )
    assert_near(npu.npu_gmm(x, weight[0], group_type=-1), x @ weight[0])
    y = npu.npu_gmm_v2(x, weight[0], group_list=T([4, 0, 16]), group_type=2)
    assert_near(
        y, torch.stack([x[:, s] @ weight[0, s] for s in (slice(4), slice(0), slice(4, 20))])
    )


@pytest.mark.parametrize("megatron", [False, True])
def test_gemm_fusion(megatron, backend):
    x, weight = (torch.randn(s).half().requires_grad_() for s in ((42, 20), (20, 72)))
    dy, weight.main_grad = torch.randn(42, 9).half(), torch.ones(20, 72)
    if megatron:
        weight.grad_added_to_main_grad = False
    options = {"group_list": COUNTS, "gemm_fusion": True, "original_weight": weight}
    npu.npu_gmm_v2(x, weight.view(8, 20, 9), **options).backward(dy)
    exact = [t.detach().double().requires_grad_() for t in (x, weight)]
    sums(exact[0], exact[1].view(8, 20, 9)).backward(dy.double())
    assert_near(weight.main_grad, 1 + exact[1].grad.float())
    assert_near(x.grad, exact[0].grad.half())
    if megatron:
        assert weight.grad_added_to_main_grad
        assert not weight.grad.any()
    else:
        assert weight.grad is None


def outer(x, dy, ends, dtype):
    runs = map(slice, [0, *ends], ends)
    return torch.cat([x[run].to(dtype).T @ dy[run].to(dtype) for run in runs])


@pytest.mark.parametrize(
    ("dtype", "ends", "k", "n"),
    [
        (torch.float16, [500, 1024], 512, 256),
        (torch.bfloat16, [1024, 2048, 4096, 8192], 256, 64),
        pytest.param(torch.float16, [500, 1024], 4096, 2048, marks=slow),
        pytest.param(torch.bfloat16, [1024, 2048, 4096, 8192], 8192, 2048, marks=slow),
    ],
)
def test_cases_e1_and_e2(dtype, ends, k, n):
    x, dy, grad = (
        torch.rand(ends[-1], k).to(dtype),
        torch.rand(ends[-1], n).to(dtype),
        torch.rand(len(ends) * k, n),
    )
    expected = grad + outer(x, dy, ends, torch.float32).to(dtype)
    assert npu.npu_groupmatmul_add_fp32(x, dy, T(ends), grad) is None
    assert torch.allclose(grad, expected, 5e-3, 5e-3)


def test_accumulation_is_fp32_and_in_place(backend):
    x, dy, old = (
        torch.randn(300, 20).bfloat16(),
        torch.randn(300, 9).bfloat16(),
        torch.randn(3, 20, 9),
    )
    expected = (old + outer(x, dy, [100, 100, 300], torch.float64).view(3, 20, 9)).float()
    grad = old.clone()
    assert_near(npu.npu_grouped_matmul_add(grad, x, dy, T([100, 100, 300])), expected)
    assert torch.equal(grad, old)
    assert npu.npu_grouped_matmul_add_(grad, x, dy, T([100, 0, 200]), group_list_type=1) is grad
    assert_near(grad, expected)
    assert torch.equal(grad[1], old[1])


def refusals():
    x, weight, scale = codes(42, 16), codes(8, 16, 8), torch.ones(8, 8)
    floats, grad, ends = x.half(), torch.zeros(8, 16, 16), COUNTS.cumsum(0)

    def gmm(**changes):
        return npu.npu_quant_gmm_v2(
            **{"x": x, "weight": weight, "scale": scale, "group_list": COUNTS} | changes
        )

    def matmul(*arguments, **options):
        return npu.npu_weight_quant_batchmatmul(floats, *arguments, **options)

    def layer_with(weight):
        layer = npu.LinearWeightQuant(16, 8)
        layer.weight.data = weight
        return layer(floats)

    leaf = floats.clone().requires_grad_()
    return [
        ("x: expected dtype", lambda: gmm(x=floats)),
        ("weight: expected dtype", lambda: gmm(weight=weight.int())),
        ("x: expected shape", lambda: gmm(weight=weight.mT, scale=torch.ones(8, 16))),
        ("scale: expected shape", lambda: gmm(scale=scale[0])),
        ("offset: ", lambda: gmm(offset=scale)),
        ("per_token_scale: ", lambda: gmm(per_token_scale=scale[0])),
        ("act_type: ", lambda: gmm(act_type=6)),
        ("output_dtype: ", lambda: gmm(output_dtype=torch.int64)),
        ("group_list: expected a tensor", lambda: gmm(group_list=None)),
        ("group_list: .* group 0", lambda: gmm(group_list=-COUNTS)),
        ("group_list: .* 42 rows", lambda: gmm(group_list=ends)),
        ("group_list: expected shape", lambda: gmm(group_list=COUNTS[1:])),
        ("weight: expected shape", lambda: matmul(weight[0].T, scale[0])),
        ("weight: .* weight_dtype=hifloat8", lambda: matmul(weight[0].byte(), scale[0])),
        ("antiquant_scale: expected dtype", lambda: matmul(weight[0].float(), scale[0])),
        ("antiquant_scale: expected shape", lambda: matmul(weight[0], scale[:2])),
        (
            "antiquant_scale: expected shape",
            lambda: matmul(weight[0], scale[0], antiquant_group_size=8),
        ),
        (
            "antiquant_offset: .* hif8",
            lambda: matmul(weight[0], scale[0], scale[0], weight_dtype=290),
        ),
        ("quant_offset: ", lambda: matmul(weight[0], scale[0], quant_offset=scale[0])),
        ("inner_precise: ", lambda: matmul(weight[0], scale[0], inner_precise=2)),
        ("weight: expected 8 rows", lambda: layer_with(weight[0])),
        ("weight: expected codes", lambda: layer_with(weight[0].T.float())),
        ("weight: expected the range", lambda: npu.npu_convert_weight_to_int4pack(weight.int())),
        ("group_type: ", lambda: npu.npu_gmm(floats, weight.half(), group_list=ends, group_type=1)),
        ("group_type: only 0", lambda: npu.npu_gmm(leaf, weight[0].half(), group_type=-1)),
        ("bias: ", lambda: npu.npu_gmm(floats, weight.half(), bias=leaf[:8, :8], group_list=ends)),
        ("grouplist: ", lambda: npu.npu_groupmatmul_add_fp32(floats, floats, COUNTS, grad)),
        (
            "grad: expected dtype",
            lambda: npu.npu_groupmatmul_add_fp32(floats, floats, ends, grad.half()),
        ),
        (
            "grad: expected shape",
            lambda: npu.npu_groupmatmul_add_fp32(floats, floats, ends, grad.view(16, 128)),
        ),
        ("dy: ", lambda: npu.npu_groupmatmul_add_fp32(floats, floats[1:], ends, grad)),
    ]


@pytest.mark.parametrize(("message", "call"), refusals())
def test_refusals(message, call):
    with pytest.raises(ValueError, match=f"^{message}"):
        call()


def test_the_layer_ignores_dtype():
    assert npu.LinearWeightQuant(4, 2, dtype=torch.int8).bias.dtype == torch.float32
