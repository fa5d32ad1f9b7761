"""The kernels that place picks, fill their rows and mix them, against their definitions."""

import pytest
import torch
from hypothesis import given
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

pytestmark = needs_kernels

top_ks, index_dtypes = st.integers(0, 9), st.sampled_from([torch.int32, torch.int64])


@given(seeds, token_counts, top_ks, index_dtypes, st.integers(0, 3), st.sampled_from([0, 1, 5]))
def test_place_picks(seed, m, k, dtype, first, capacity):
    torch.manual_seed(seed)
    ids = torch.randint(-1, 10, (m, k), dtype=dtype)
    results = kernel_and_definition(functional.place_picks, ids, first, 5, 9, capacity)
    torch.testing.assert_close(*results, rtol=0, atol=0)


@given(seeds, token_counts, top_ks, widths, dtypes | st.just(torch.int8), index_dtypes)
def test_spread_tokens(seed, m, k, width, dtype, index_dtype):
    torch.manual_seed(seed)
    x, places = (30 * torch.randn(m, width)).to(dtype), torch.randperm(m * k + 6)[6:] - 3
    for tokens, size in ((x, m * k), (x[:, 0], m + 2)):
        arguments = tokens, places.view(m, k).to(index_dtype), size
        assert torch.equal(*kernel_and_definition(functional.spread_tokens, *arguments))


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
