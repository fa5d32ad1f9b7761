"""The matmuls on Ascend's layouts and on exact sums, and those of the backward pass."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from support.helpers import (
    FLOAT_SCHEMES,
    assert_near,
    dtypes,
    hifloat8_table,
    kernel_and_definition,
    needs_kernels,
    pack_words,
    random_weight,
    seeds,
    threads,
    token_counts,
    weight_kinds,
    widths,
)

import qmoe
from qmoe import functional
from qmoe.formats import QuantWeight, unpack_int4
from qmoe.functional._sliced import sliced_linear
from qmoe.functional._weights import as_float

pytestmark = needs_kernels

groups = st.lists(token_counts, min_size=1, max_size=3)
ACTIVATIONS = [None, "relu", "gelu", "gelu_tanh", "fast_gelu", "silu"]


def stored_k_first(weight):
    if isinstance(weight, QuantWeight):
        return weight._replace(codes=stored_k_first(weight.codes))
    return weight.mT.contiguous().mT


def in_place_and_definition(op, *args, **kwargs):
    """As kernel_and_definition, but the strides stay, since they choose the loop."""
    with threads(1):
        result = op(*args, **kwargs)
    with threads(2):
        torch.testing.assert_close(op(*args, **kwargs), result, rtol=0, atol=0, equal_nan=True)
    with qmoe.use_backend("torch"):
        return result, op(*args, **kwargs)


@given(seeds, groups, widths, widths, weight_kinds, dtypes, st.sampled_from(ACTIVATIONS))
@example(0, [1, 1100], 1300, 290, "w8a16-g64-asym-bf16", torch.float16, None)
def test_weights_stored_k_first(seed, counts, n, k, kind, dtype, activation):
    torch.manual_seed(seed)
    x, ends = torch.randn(sum(counts) + 1, k).to(dtype), torch.tensor(counts).cumsum(0)
    weight = stored_k_first(random_weight((len(counts), n, k), kind))
    options = {"activation": activation, "round_weight": seed % 2 == 0 and "a8" not in str(kind)}
    arguments = x, weight, ends, torch.randn(len(counts), n)
    assert_near(*in_place_and_definition(functional.grouped_linear, *arguments, **options))


@pytest.mark.parametrize("kind", [torch.bfloat16, "w8a16-asym", "w4a16-g20-asym", "nvfp4", "w3a16"])
def test_a_tall_batch_gives_the_bits_of_short_ones(kind):
    """It takes another loop. The thread count decides which batches are tall."""
    x, weight = torch.randn(1030, 288), random_weight((270, 288), kind)
    for stored in (weight, stored_k_first(weight)):
        with threads(1):
            parts = [functional.linear(part, stored) for part in x[:1024].split(128)]
            y = functional.linear(x, stored)
        assert torch.equal(y[:1024], torch.cat(parts))
        assert_near(y, x @ as_float(weight).T)


@given(
    seeds,
    token_counts,
    st.integers(1, 40),
    st.integers(1, 40),
    st.sampled_from(["w4a16-g20-asym", "w4a16-channel", "w4a8", "mxfp4"]),
    st.booleans(),
)
def test_words_packed_along_either_dimension(seed, m, n, k, scheme, along_n):
    torch.manual_seed(seed)
    x, weight = torch.randn(m, 8 * k), random_weight((8 * n, 8 * k), scheme)
    values = unpack_int4(weight.codes, 8 * k) + (8 if scheme == "mxfp4" else 0)
    words = pack_words(values.T).T if along_n and scheme != "w4a8" else pack_words(values)
    actual, expected = kernel_and_definition(functional.linear, x, weight._replace(codes=words))
    assert_near(actual, expected)
    assert_near(actual, functional.linear(x, weight))


@given(seeds, groups, widths, widths, st.booleans(), dtypes | st.just(torch.int8))
@example(0, [3, 40], 600, 5001, True, torch.float32)
@example(0, [1, 2, 4, 5, 6, 7, 8], 77, 1027, True, torch.float32)
@example(0, [3, 40], 20, 5001, False, torch.float32)
def test_integer_sums_are_exact(seed, counts, n, k, k_first, dtype):
    torch.manual_seed(seed)
    m, weight = sum(counts) + 1, random_weight((len(counts), n, k), "w8a8")
    x = torch.randint(-128, 128, (m, k), dtype=torch.int8)
    x[0] = weight.codes[0, 0] = -128  # far past the 2^24 that fp32 holds exactly
    bias = torch.randint(-(2**31), 2**31, (len(counts), n), dtype=torch.int32) >> 8 * (seed % 4)
    arguments = x, stored_k_first(weight) if k_first else weight, torch.tensor(counts).cumsum(0)
    options = {"x_scale": torch.rand(m), "out_dtype": dtype, "bias": bias if seed % 3 else None}
    assert torch.equal(*in_place_and_definition(functional.grouped_linear, *arguments, **options))


@pytest.mark.parametrize("k", [2**17 - 1, 2**17 + 32])
@pytest.mark.parametrize("layout", [lambda weight: weight, stored_k_first])
def test_the_deepest_sums_do_not_wrap(k, layout):
    weight = QuantWeight.zeros((1, 2, k), "w8a8")
    x = weight.codes.fill_(-128)[0].clone()
    y = functional.grouped_linear(x, layout(weight), torch.tensor([2]), x_scale=torch.ones(2))
    assert y.unique().tolist() == [k * 2**14]


@pytest.mark.parametrize("scheme", FLOAT_SCHEMES)
def test_every_code_and_scale_is_decoded(scheme):
    weight = QuantWeight.zeros((256, 2), scheme)
    weight.codes.view(torch.uint8)[:] = torch.arange(256)[:, None]
    if scheme == "mxfp4":
        weight.scale[:, 0] = torch.arange(256).flip(0)
    results = kernel_and_definition(functional.embedding, torch.arange(256), weight)
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)
    if scheme == "hif8":
        torch.testing.assert_close(
            results[0][:, 0], hifloat8_table(), rtol=0, atol=0, equal_nan=True
        )


@given(seeds, groups, widths, widths, weight_kinds, st.booleans(), st.booleans(), dtypes)
@example(0, [2, 20], 300, 2100, "w4a8-g96-asym-fp32", True, False, torch.float32)
def test_sliced_linear(seed, counts, n, k, kind, transposed, k_first, dtype):
    torch.manual_seed(seed)
    weight = random_weight((len(counts), n, k), kind)
    weight = stored_k_first(weight) if k_first else weight
    rows = (0, n) if seed % 2 else (n // 3, n - n // 2)
    x = torch.randn(sum(counts) + 1, rows[1] if transposed else k).to(dtype)
    arguments = x, weight, torch.tensor(counts).cumsum(0), rows
    assert_near(*in_place_and_definition(sliced_linear, *arguments, transposed=transposed))


@given(seeds, groups, widths, widths, dtypes, dtypes)
@example(1, [0, 577, 5], 1061, 301, torch.float16, torch.float32)  # several blocks and parts
@example(1, [1200], 7, 2100, torch.bfloat16, torch.float16)
def test_grouped_outer(seed, counts, n, k, dtype, other):
    torch.manual_seed(seed)
    m, ends = sum(counts) + seed % 2, torch.tensor(counts).cumsum(0)
    a, b = torch.randn(m, n).to(dtype), torch.randn(m, k).to(other)
    assert_near(*kernel_and_definition(functional.grouped_outer, a, b, ends))

    old = torch.randn(len(counts), n, k)
    expected = old + functional.grouped_outer(a, b, ends, out_dtype=torch.float32)
    for out in (old.clone(), stored_k_first(old.clone()), old.repeat(1, 1, 2)[..., :k]):
        functional.add_grouped_outer_(out, a, b, ends)
        assert_near(out, expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("scale_dtype", ["fp16", "fp32"])
@pytest.mark.parametrize("size", [1e-6, 1e-3, 1, 300])
def test_w_is_rounded_bit_for_bit(dtype, scale_dtype, size):
    """Sizes reach fp16's subnormals and its overflow, and tiny offsets straddle powers of two."""
    weight = random_weight((2048, 256), f"w8a16-asym-{scale_dtype}")
    weight.scale.copy_(size * (1 + torch.rand(2048, 1)))
    weight.offset.copy_(torch.randn(2048, 1) * 10.0 ** torch.randint(-4, 2, (2048, 1)))
    expected = as_float(weight, dtype).T
    finite = expected.isfinite().all(0)
    for stored in (weight, stored_k_first(weight)):
        x = torch.eye(256, dtype=dtype)
        y = functional.linear(x, stored, out_dtype=torch.float32, round_weight=True)
        assert torch.equal(y[:, finite], expected[:, finite])
        assert not y[:, ~finite].isfinite().any()
