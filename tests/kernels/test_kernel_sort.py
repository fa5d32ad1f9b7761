"""The kernels that pick experts, place the picks, fill their rows and mix them."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.helpers import (
    assert_near,
    dtypes,
    kernel_and_definition,
    needs_kernels,
    seeds,
    token_counts,
    widths,
)

from qmoe import functional
from qmoe.kernels import SCORINGS

pytestmark = needs_kernels

top_ks, index_dtypes = st.integers(0, 9), st.sampled_from([torch.int32, torch.int64])


@settings(max_examples=30)
@given(seeds, token_counts, st.integers(1, 19), dtypes, st.sampled_from(SCORINGS), st.booleans())
def test_pick_experts(seed, m, size, dtype, scoring, flag):
    torch.manual_seed(seed)
    # Few distinct values give many ties, and no near ones.
    x = torch.randint(-3, 4, (m, 4 * size)).to(dtype) * 0.7
    bias = 9 * torch.randint(3, (4 * size,)).to(dtype) if scoring != "softmax" and flag else None
    x[:, 0] = 30 if flag else -torch.inf
    rule = functional.PickRule(seed % (2 * size + 1), scoring, 4, 2 + seed % 3, 1, flag, 0.1, 2.5)
    actual, expected = kernel_and_definition(functional.pick_experts, x, bias, rule)
    assert_near(actual[0], expected[0])
    assert_near(actual[2], expected[2])
    assert torch.equal(actual[1], expected[1])


@pytest.mark.parametrize("scoring", SCORINGS)
def test_nan_reaches_the_weights(backend, scoring):
    x = torch.randn(4, 4).fill_diagonal_(torch.nan)
    weights, ids, _ = functional.pick_experts(x, None, functional.PickRule(1, scoring, 2, 1, 2))
    assert weights.isnan().all()
    assert ids.flatten().tolist() == ([0] * 4 if scoring == "softmax" else [0, 1, 2, 3])


@settings(max_examples=30)
@given(seeds, token_counts, top_ks, index_dtypes, st.integers(0, 3), st.sampled_from([0, 1, 5]))
def test_place_picks(seed, m, k, dtype, first, capacity):
    torch.manual_seed(seed)
    ids = torch.randint(-1, 10, (m, k), dtype=dtype)
    results = kernel_and_definition(functional.place_picks, ids, first, 5, 9, capacity)
    torch.testing.assert_close(*results, rtol=0, atol=0)


@settings(max_examples=30)
@given(seeds, token_counts, top_ks, widths, dtypes | st.just(torch.int8), index_dtypes)
def test_spread_tokens(seed, m, k, width, dtype, index_dtype):
    torch.manual_seed(seed)
    x, places = (30 * torch.randn(m, width)).to(dtype), torch.randperm(m * k + 6)[6:] - 3
    for tokens, size in ((x, m * k), (x[:, 0], m + 2)):
        arguments = tokens, places.view(m, k).to(index_dtype), size
        assert torch.equal(*kernel_and_definition(functional.spread_tokens, *arguments))


@settings(max_examples=30)
@given(seeds, token_counts, top_ks, widths, dtypes, dtypes, index_dtypes)
def test_mixing(seed, m, k, width, dtype, other, index_dtype):
    torch.manual_seed(seed)
    rows, weights = torch.randn(m * k, width).to(dtype), torch.randn(m, k).to(other)
    places = torch.randperm(m * k, dtype=index_dtype).view(m, k)
    assert_near(*kernel_and_definition(functional.unsort_and_mix, rows, places, weights))

    unused = torch.rand(m, k) < 0.4
    rows[places[unused]] = torch.nan
    places[::2][unused[::2]], weights[::2][unused[::2]] = -1, torch.nan
    weights[1::2][unused[1::2]] = 0
    kept = rows[: m * k * 3 // 4]
    assert_near(*kernel_and_definition(functional.mix_rows, kept, places, weights, other))


def test_a_weight_of_zero_hides_nothing_in_unsort_and_mix(backend):
    rows, places = torch.tensor([[1.0], [torch.nan]]), torch.tensor([[0, 1]])
    assert functional.unsort_and_mix(rows, places, torch.tensor([[1.0, 0.0]])).isnan().all()
    with pytest.raises(ValueError, match=r"^places: .* 0 to 1, got -1"):
        functional.unsort_and_mix(rows, places - 1, torch.zeros(1, 2))
