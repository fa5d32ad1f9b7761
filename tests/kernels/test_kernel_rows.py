"""The compiled row-wise ops against their PyTorch definitions."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.helpers import (
    TABLES,
    assert_near,
    dtypes,
    kernel_and_definition,
    needs_kernels,
    random_weight,
    seeds,
    token_counts,
    weight_kinds,
    widths,
)

from qmoe import functional
from qmoe.formats import unpack_int4
from qmoe.functional._residual import add_scaled
from qmoe.kernels import ACTIVATIONS

pytestmark = needs_kernels


@given(seeds, token_counts, widths, dtypes, dtypes)
def test_rms_norm(seed, m, width, dtype, weight_dtype):
    torch.manual_seed(seed)
    x, weight = torch.randn(m, width).to(dtype), torch.randn(width).to(weight_dtype)
    x[1::3] = 0
    assert_near(*kernel_and_definition(functional.rms_norm, x, weight, 1e-5))
    wider, form = x.repeat(1, 4)[:, width:], {"zero_centered": True, "num_groups": 3}
    weight = torch.randn(3 * width).to(weight_dtype)
    assert_near(*kernel_and_definition(functional.rms_norm, wider, weight, **form))


@given(seeds, token_counts, widths, dtypes, dtypes)
def test_add_scaled(seed, m, width, dtype, other):
    torch.manual_seed(seed)
    x, y = torch.randn(m, width).to(dtype), torch.randn(m, width).to(other)
    assert_near(*kernel_and_definition(add_scaled, x, y, 0.22))
    assert_near(*kernel_and_definition(add_scaled, None, y, 0.22))


@given(seeds, token_counts, widths, weight_kinds, dtypes)
def test_embedding(seed, m, width, kind, dtype):
    torch.manual_seed(seed)
    ids, table = torch.randint(11, (2, m)), random_weight((11, width), kind)
    assert torch.equal(*kernel_and_definition(functional.embedding, ids, table, dtype=dtype))


@given(
    seeds,
    st.integers(1, 70),
    widths,
    st.sampled_from(["w8a8", "w4a8", "w8a16-g7-fp16", "w4a16-g20-fp32", "w4a8-channel-fp16"])
    | st.sampled_from(TABLES),
    st.sampled_from([1, 1e-7, 1e-41]),
    dtypes,
)
def test_quantize_weight(seed, n, k, scheme, size, dtype):
    torch.manual_seed(seed)
    weight = (torch.randn(2, n, k) * size).to(dtype)
    weight[:, 1::3] = 0

    def quantize(weight):
        result = functional.quantize_weight(weight, scheme)
        return result.codes, result.scale, result.dequantize()

    actual, expected = kernel_and_definition(quantize, weight)
    if "w8" in scheme:
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    # Where two tries of the search tie, summation order decides; the error is the same.
    errors = [(r[2].double() - weight.double()).norm() for r in (actual, expected)]
    assert abs(errors[0] - errors[1]) <= 1e-3 * weight.double().norm()


@given(seeds, token_counts, widths, st.integers(1, 40), st.booleans(), dtypes)
def test_route(seed, m, hidden, count, renormalize, dtype):
    torch.manual_seed(seed)
    # Small multiples of a quarter: the logits are exact, and ties are common.
    x = torch.randint(-2, 3, (m, hidden)).to(dtype)
    weight = torch.randint(-2, 3, (count, hidden)).to(dtype) / 4
    actual, expected = kernel_and_definition(
        functional.route, x, weight, 1 + seed % count, renormalize=renormalize
    )
    assert torch.equal(actual[0], expected[0])
    assert_near(actual[1], expected[1])


@given(seeds, token_counts, st.integers(1, 6), st.integers(1, 7), st.booleans(), st.booleans())
def test_route_by_sigmoid_in_groups(seed, m, groups, size, renormalize, corrected):
    torch.manual_seed(seed)
    count, top_groups = groups * size, 1 + seed % groups
    x, weight = torch.randn(m, 20), torch.randn(count, 20) / 4
    options = {"scoring": "sigmoid", "num_groups": groups, "top_groups": top_groups, "scale": 2.5}
    options |= {
        "eps": seed % 3 / 4,
        "bias": torch.randn(count),
        "correction_bias": torch.randn(count) if corrected else None,
    }
    actual, expected = kernel_and_definition(
        functional.route,
        x,
        weight,
        1 + seed % (top_groups * size),
        renormalize=renormalize,
        **options,
    )
    assert torch.equal(actual[0], expected[0])
    assert_near(actual[1], expected[1])


@given(seeds, token_counts, widths, st.booleans(), dtypes)
def test_gate(seed, m, width, per_row, dtype):
    torch.manual_seed(seed)
    x, by = torch.randn(m, width).to(dtype), 5 * torch.randn(m, 1 if per_row else width).to(dtype)
    activation = ACTIVATIONS[seed % len(ACTIVATIONS)]
    assert_near(*kernel_and_definition(functional.gate, x, by, activation))
    assert_near(*kernel_and_definition(functional.gate, None, by, activation))
    assert_near(*kernel_and_definition(functional.gate, *x.repeat(1, 2).chunk(2, 1), activation))


def test_route_passes_nan_on_with_valid_ids(backend):
    x, weight = torch.ones(2, 4), torch.eye(4)
    x[0, 2] = torch.nan
    ids, mixing = functional.route(x, weight, 2)
    assert ids.tolist() == [[0, 1], [0, 1]]
    assert mixing[0].isnan().all()
    assert mixing[1].tolist() == [0.5, 0.5]


@given(seeds, token_counts, widths, st.booleans(), dtypes)
def test_quantize_activations(seed, m, width, per_token, dtype):
    torch.manual_seed(seed)
    x = torch.randn(2, m, width).to(dtype)
    x[:, 1::3] = 0
    results = kernel_and_definition(functional.quantize_activations, x, per_token=per_token)
    torch.testing.assert_close(*results, rtol=0, atol=0)


@given(
    seeds,
    st.lists(token_counts, min_size=1, max_size=4),
    widths,
    st.fixed_dictionaries(
        {
            "dynamic": st.booleans(),
            "bits": st.sampled_from([8, 4]),
            "gate": st.sampled_from(["first", "second", "even"]),
            "clamp": st.sampled_from([None, functional.SwiGLUClamp(2.0, 1.7, 0.5)]),
        }
    ),
    dtypes | st.just(torch.int32),
)
def test_swiglu_quant(seed, counts, inner, form, dtype):
    torch.manual_seed(seed)
    rows, groups, ends = sum(counts) + seed % 3, len(counts), torch.tensor(counts).cumsum(0)
    x, sums = 3 * torch.randn(rows, 2 * inner), {}
    if dtype == torch.int32:
        x, bias = x * 2**24, torch.randn(groups, 2 * inner)
        sums = {"weight_scale": torch.randn(groups, 2 * inner) / 2**24, "x_scale": torch.rand(rows)}
        sums["bias"] = [None, bias, (bias * 2**24).int()][seed // 3 % 3]
    x[1::3] = 0
    smooth = torch.randn(groups, inner) * 10
    offsets = None if form["dynamic"] else torch.randn(groups, inner)
    (codes, scale), (expected_codes, expected_scale) = kernel_and_definition(
        functional.swiglu_quant, x.to(dtype), ends, smooth, offsets, **form, **sums
    )
    torch.testing.assert_close(scale, expected_scale, rtol=1e-6, atol=0)
    if form["bits"] == 4:
        codes, expected_codes = (unpack_int4(t, inner) for t in (codes, expected_codes))
    # The two exponentials differ in the last bit, which can tip a value on a rounding boundary.
    wrong = (codes.int() - expected_codes.int()).abs()
    assert (wrong <= 1).all()
    assert wrong.sum() <= 1 + 1e-4 * codes.numel()


@given(seeds, token_counts, widths, dtypes, st.sampled_from(["first", "second", "even"]))
def test_swiglu(seed, m, inner, dtype, gate):
    torch.manual_seed(seed)
    x, clamp = (3 * torch.randn(m, 2 * inner)).to(dtype), [None, functional.SwiGLUClamp(2.0)]
    form = {"gate": gate, "clamp": clamp[seed % 2], "bits": 32 if seed % 3 else 16}
    assert_near(*kernel_and_definition(functional.swiglu_fused, x, **form))


@given(
    seeds,
    token_counts,
    widths,
    dtypes,
    st.sampled_from([(8, 3, -6, 448.0), (8, 2, -14, 57344.0), (4, 1, 0, 6.0), (4, 2, 0, 1.75)]),
    st.fixed_dictionaries(
        {
            "block_size": st.sampled_from([32, 96]),
            "round_mode": st.sampled_from(["rint", "round", "floor"]),
            "fit_under": st.sampled_from([None, 6.0, 448.0]),
            "least_amax": st.sampled_from([0.0, 0.1]),
        }
    ),
)
def test_microscale(seed, m, width, dtype, form, options):
    torch.manual_seed(seed)
    x = torch.randn(m, width) * 2.0 ** torch.randint(-140, 128, (m, 1))
    x[1::3], x[2::5, -1] = torch.randint(-64, 64, (width,)), torch.nan
    form, packed = functional.Minifloat(*form), form[0] == 4 and width % 2 == 0
    results = kernel_and_definition(
        functional.microscale, x.to(dtype), form, packed=packed, **options
    )
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("dynamic", [True, False])
def test_swiglu_quant_on_degenerate_rows(dynamic, backend):
    x = torch.tensor(
        [
            [0, 0, 0, 0],
            [1e-20, 0, 1e-20, 0],
            [torch.nan, 1, 1, 1],
            [1, 1, torch.inf, 1],
            [-1e30, 200, 1, 0.635],
        ]
    )
    codes, scale = functional.swiglu_quant(x, dynamic=dynamic)
    assert codes.tolist() == [[0, 0]] * 4 + [[0, 127]]
    torch.testing.assert_close(scale, torch.tensor([1, 1, torch.nan, torch.nan, 1]), equal_nan=True)
