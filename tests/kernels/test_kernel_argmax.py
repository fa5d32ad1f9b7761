"""The kernel of greedy sampling, against torch."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from support.helpers import dtypes, needs_kernels, seeds

from qmoe.kernels import ops

pytestmark = needs_kernels


@given(seeds, st.sampled_from([1, 7, 16, 1024, 1025, 5003]), dtypes)
def test_it_finds_the_first_peak_or_refuses_the_row(seed, width, dtype):
    torch.manual_seed(seed)
    x = torch.randn(9, width)
    x[1], x[2], x[3], x[4, -1] = x[1].round(), -1 - x[2].abs(), -torch.inf, 9
    x[range(5, 9), torch.randint(width, (4,))] = torch.tensor([1, -1, 0, 0]) * torch.inf
    x[8] = -x[8]  # the other sign of NaN
    ops.argmax(found := torch.empty(9, dtype=torch.int64), x := x.to(dtype))
    peaks, best = x.max(-1)
    assert torch.equal(found, best.where(peaks.isfinite(), -1))
