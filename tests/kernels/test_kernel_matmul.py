"""The compiled matmuls against their PyTorch definitions."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from support.helpers import (
    FP4_ON_INT8,
    PRESETS,
    SCHEMES,
    assert_near,
    dtypes,
    kernel_and_definition,
    needs_kernels,
    random_weight,
    requantization_slack,
    seeds,
    token_counts,
    weight_kinds,
    widths,
)

from qmoe import functional
from qmoe._runtime.memory import allocate
from qmoe.formats import QuantWeight, pack_int4
from qmoe.formats._weight import map_tensors
from qmoe.functional import quantize_weight

pytestmark = needs_kernels


@given(seeds, token_counts, widths, widths, weight_kinds, dtypes, st.booleans())
@example(0, 1100, 19, 70, "w4a8", torch.float32, True)  # more tokens than one pass takes
@example(0, 3, 130, 2880, "w4a8", torch.float32, False)  # whole spans, and then whole blocks
@example(0, 2, 67, 1279, "w4a8-fp16", torch.float32, False)
@example(0, 5, 67, 1279, "nvfp4", torch.float32, False)
@example(0, 1, 2500, 1000, "w8a8", torch.float32, False)
def test_linear(seed, m, n, k, kind, dtype, biased):
    torch.manual_seed(seed)
    x, bias = torch.randn(m, k).to(dtype), torch.randn(n).to(dtype) if biased else None
    x[1::3] = 0
    assert_near(*kernel_and_definition(functional.linear, x, random_weight((n, k), kind), bias))


@given(
    seeds,
    st.integers(1, 9),
    widths,
    st.sampled_from(["w8a16", "w4a16-g20-asym", "fp8", "mxfp4"]),
    dtypes,
)
@example(0, 2, 2500, "w4a16-g20-asym", torch.float16)  # a row of several segments
def test_linear_with_rounded_weights(seed, m, k, scheme, dtype):
    torch.manual_seed(seed)
    x, weight = torch.randn(m, k).to(dtype), random_weight((21, k), scheme)
    options = {"round_weight": True, "out_dtype": torch.float32}
    assert_near(*kernel_and_definition(functional.linear, x, weight, **options))


@given(seeds, st.lists(token_counts, min_size=1, max_size=5), widths, widths, weight_kinds, dtypes)
@example(0, [700, 0, 500], 17, 40, "w8a8", torch.float32)  # a group that spans two passes
def test_grouped_linear(seed, counts, n, k, kind, dtype):
    torch.manual_seed(seed)
    ends = torch.tensor(counts).cumsum(0).to(torch.int32 if seed % 2 else torch.int64)
    x = torch.randn(sum(counts) + seed % 3, k).to(dtype)
    weight, bias = random_weight((len(counts), n, k), kind), torch.randn(len(counts), n)
    actual, expected = kernel_and_definition(functional.grouped_linear, x, weight, ends, bias)
    assert_near(actual, expected)
    assert not actual[sum(counts) :].any()


@given(seeds, token_counts, widths, st.sampled_from(SCHEMES[:-1]), dtypes)
def test_grouped_linear_on_codes(seed, m, k, scheme, dtype):
    torch.manual_seed(seed)
    codes = torch.randint(-128, 128, (m, k), dtype=torch.int8)
    arguments = codes, random_weight((2, 19, k), scheme), torch.tensor([m // 3, m])
    if seed % 3 == 0:
        arguments = pack_int4(codes >> 4), *arguments[1:]
    options = {"x_scale": torch.rand(m) / 64, "out_dtype": dtype}
    assert_near(*kernel_and_definition(functional.grouped_linear, *arguments, **options))


@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize("transposed", [False, True])
def test_raw_sums_keep_every_bit(transposed, tokens):
    codes = torch.randint(100, 128, (tokens + 1, 1501), dtype=torch.int8)
    weight, bias = random_weight((2, 19, 1501), "w8a8"), torch.randint(-99, 99, (2, 19)).int()
    weight.codes.random_(-128, -110)
    if transposed:
        weight = weight._replace(codes=weight.codes.mT.contiguous().mT)
    sums, ends = codes[:-1].long() @ weight.codes[1].long().T, torch.tensor([0, tokens])
    for added, expected in ((None, sums), (bias, sums + bias[1])):
        y = functional.grouped_linear(codes, weight, ends, added, out_dtype=torch.int32)
        assert y.tolist() == [*expected.tolist(), [0] * 19]
    with pytest.raises(ValueError, match=r"^out_dtype"):
        functional.grouped_linear(codes, weight, ends, bias.float(), out_dtype=torch.int32)


@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize("x", [-128, 127])
@pytest.mark.parametrize(
    ("scheme", "byte", "w"),
    [("w8a8", 128, -128), ("w8a8", 127, 127), ("w4a8", 0, -8), ("w4a8", 255, 7)],
)
def test_extreme_codes_do_not_saturate(scheme, byte, w, x, tokens):
    weight = QuantWeight.zeros((1, 3, 512), scheme)
    weight.codes.view(torch.uint8).fill_(byte)
    codes, ends = torch.full((tokens, 512), x, dtype=torch.int8), torch.tensor([tokens])
    y = functional.grouped_linear(codes, weight, ends, x_scale=torch.ones(tokens))
    assert y.unique().tolist() == [512 * w * x]


@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize("scheme", ["w8a8", "w8a8-g32"])
def test_every_pair_of_int8_codes(scheme, tokens):
    """Each twice in a row, since x86 first adds neighbouring products in 16 bits."""
    every = torch.arange(-128, 128).to(torch.int8)
    weight = QuantWeight.zeros((1, 256, 64), scheme)
    weight.codes[0, :, 34:36] = every[:, None]
    for some in every.split(tokens):
        codes = some[:, None].repeat(1, 64)
        ends, ones = torch.tensor([len(some)]), torch.ones(len(some))
        y = functional.grouped_linear(codes, weight, ends, x_scale=ones)
        assert torch.equal(y, 2 * some[:, None].float() * every.float())


@pytest.mark.parametrize("tokens", [1, 12])
@pytest.mark.parametrize("k", [96, 256, 2880])
@pytest.mark.parametrize("scheme", ["w4a8", "w4a8-fp16", "w8a8", "w4a16", "fp8"])
def test_a_bad_scale_stays_in_its_column(scheme, k, tokens):
    x, weight = torch.randn(tokens, k), random_weight((70, k), scheme)
    clean = functional.linear(x, weight)
    weight.scale[33, 0] = torch.nan
    y, others = functional.linear(x, weight), torch.arange(70) != 33
    assert y[:, 33].isnan().all()
    assert torch.equal(y[:, others], clean[:, others])


@pytest.mark.parametrize("tokens", [3, 12])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("scheme", SCHEMES + FP4_ON_INT8)
def test_a_bad_row_shows_and_stays_in_its_row(scheme, poison, tokens, backend):
    x, weight = torch.randn(tokens, 70), random_weight((5, 70), scheme)
    clean = functional.linear(x, weight)
    x[1, 40] = poison
    y, others = functional.linear(x, weight), torch.arange(tokens) != 1
    assert not y[1].isfinite().any()
    assert torch.equal(y[others], clean[others])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrowing_matches_torch(dtype):
    special = torch.tensor([7e4, -7e4, 3.4e38, 1.00390625, 1.01171875, 1e-7, torch.inf, torch.nan])
    x = torch.cat([special, torch.randn(999)])[:, None]
    y = functional.linear(x, torch.ones(1, 1), out_dtype=dtype)
    torch.testing.assert_close(y, x.to(dtype), rtol=0, atol=0, equal_nan=True)


@given(
    seeds,
    token_counts,
    widths,
    widths,
    st.sampled_from(["w4a16-asym", "mxfp4", "nvfp4"]) | dtypes,
    dtypes,
)
def test_experts_with_biases_and_a_clamp(seed, m, hidden, inner, kind, dtype):
    torch.manual_seed(seed)
    routed = torch.randn(m, hidden), torch.randint(4, (m, 2)), torch.rand(m, 2)  # 3 means skip
    weights = random_weight((3, 2 * inner, hidden), kind), random_weight((3, hidden, inner), kind)
    options = {
        "gate_up_bias": torch.randn(3, 2 * inner).to(dtype),
        "down_bias": torch.randn(3, hidden).to(dtype) if seed % 3 else None,
        "clamp": functional.SwiGLUClamp(1.0) if seed % 2 else None,
    }
    assert_near(*kernel_and_definition(functional.experts, *routed, *weights, **options))


@pytest.mark.parametrize("tokens", [1, 20])
@pytest.mark.parametrize(
    "scheme", ["w8a8", "w4a8", "w4a16-asym", "fp8", "nvfp4", "nvfp4a8", "w3a8", "w2a16"]
)
def test_a_stack_of_more_than_2_to_the_32_weights(scheme, tokens):
    """Only the last expert's pages are ever touched."""
    count, last = 2**15 + 2, [random_weight((1, n, 256), scheme) for n in (512, 256)]

    def far_end(tensor):
        stack = allocate((count, *tensor.shape[1:]), tensor.dtype, "cpu")
        stack[-1:] = tensor
        return stack

    x, mixing, first = (
        torch.randn(tokens, 256),
        torch.rand(tokens, 1),
        torch.zeros(tokens, 1).long(),
    )
    y = functional.experts(x, first + count - 1, mixing, *(map_tensors(w, far_end) for w in last))
    assert torch.equal(y, functional.experts(x, first, mixing, *last))


@given(
    seeds,
    token_counts,
    widths,
    widths,
    st.sampled_from(["w4a16-asym-ordered", "w8a16-g20-ordered"]),
    st.integers(1, 2),
)
@example(0, 600, 40, 24, "w4a16-ordered", 2)  # more tokens than one pass takes
def test_ordered_experts(seed, m, hidden, inner, scheme, parts):
    torch.manual_seed(seed)
    routed = torch.randn(m, hidden), torch.randint(4, (m, 2)), torch.rand(m, 2)
    weights = (
        random_weight((3, 2 * inner, hidden), scheme, parts),
        random_weight((3, hidden, inner), scheme),
    )
    assert_near(*kernel_and_definition(functional.experts, *routed, *weights))


@given(
    seeds,
    token_counts,
    widths,
    st.sampled_from(["w4a8-ordered", "w8a8-static", "w4a8-asym-static-ordered"]),
    dtypes,
)
def test_linear_with_an_input_map(seed, m, k, scheme, dtype):
    torch.manual_seed(seed)
    x, weight = torch.randn(m, k).to(dtype), random_weight((19, k), scheme)
    assert_near(*kernel_and_definition(functional.linear, x, weight))


@pytest.mark.parametrize("channel", [-1, 64, 2**31 - 1])
def test_an_order_out_of_range_is_refused(channel):
    gate_up, down = (random_weight((2, n, 64), "w4a8-ordered") for n in (128, 64))
    down.order[1, 0, 5] = channel
    routed = torch.randn(300, 64), torch.ones(300, 1).long(), torch.ones(300, 1)
    with pytest.raises(ValueError, match="weight order: expected channels from 0 to 63"):
        functional.experts(*routed, gate_up, down)
    with pytest.raises(ValueError, match="weight order: expected channels from 0 to 63"):
        functional.linear(routed[0], down.select(1))


@given(
    seeds,
    token_counts,
    widths,
    widths,
    st.integers(0, 4),
    st.sampled_from(["random", "one expert", "some skipped", "all skipped"]),
    weight_kinds,
    dtypes,
    st.fixed_dictionaries(
        {"activation": st.sampled_from(functional.EXPERT_ACTIVATIONS), "gated": st.booleans()}
    ),
)
@example(0, 1100, 40, 24, 2, "random", "w4a8", torch.float32, {"gated": True})
@example(0, 2, 1100, 600, 2, "random", "w4a8", torch.float32, {"gated": True})
def test_experts(seed, tokens, hidden, inner, top_k, routing, kind, dtype, form):
    torch.manual_seed(seed)
    count = 5
    low, high = {
        "random": (0, 5),
        "one expert": (3, 4),
        "some skipped": (2, 8),
        "all skipped": (5, 99),
    }[routing]
    ids = torch.randint(low, high, (tokens, top_k), dtype=torch.int32 if seed % 2 else torch.int64)
    x, mixing = torch.randn(tokens, hidden).to(dtype), torch.rand(tokens, top_k).to(dtype)
    x[1::3] = 0
    weights = (
        random_weight((count, (1 + form["gated"]) * inner, hidden), kind),
        random_weight((count, hidden, inner), kind),
    )
    actual, expected = kernel_and_definition(functional.experts, x, ids, mixing, *weights, **form)
    assert_near(actual, expected, requantization_slack(x, ids, mixing, *weights, **form))


@pytest.mark.parametrize("tokens", [1, 20])
@pytest.mark.parametrize("scheme", [*PRESETS, "w4a8-asym-fp16", "mxfp4a8", "nvfp4a8", "w2a8"])
def test_zero_weights_give_zeros(scheme, tokens, backend):
    weights = [quantize_weight(torch.zeros(2, n, k), scheme) for n, k in ((66, 50), (50, 33))]
    ids = torch.zeros(tokens, 1, dtype=torch.int64)
    y = functional.experts(torch.randn(tokens, 50), ids, torch.ones(tokens, 1), *weights)
    assert torch.equal(y, torch.zeros(tokens, 50))
