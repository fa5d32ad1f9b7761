"""The elementwise kernel, which must give the very bits of the torch ops that it stands in for."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.helpers import dtypes, needs_kernels, seeds

from qmoe.capture._substitutes import _elementwise_parts
from qmoe.capture._trace import Tracer
from qmoe.kernels import ops

pytestmark = needs_kernels

ALWAYS = [
    *(torch.add, torch.sub, torch.mul, torch.div),
    lambda x, y: -x,
    lambda x, y: x.to(y.dtype, copy=True),
    lambda x, y: x.clone(memory_format=torch.contiguous_format),
    lambda x, y: x * y[..., :1],
    lambda x, y: y[:1, :, :1] / x,
    lambda x, y: torch.cat([x[..., 1:], y], -1),
]
IN_FP32 = [lambda x, y: x + 1e-6, lambda x, y: x / 3, lambda x, y: x**2, lambda x, y: x.rsqrt()]
NEVER = [
    lambda x, y: torch.add(x, y, alpha=2),
    lambda x, y: torch.div(x, y, rounding_mode="floor"),
    lambda x, y: x.add_(y),
    lambda x, y: x**3,
    lambda x, y: x * (2**60 + 2**36 + 1),
    lambda x, y: x.long(),
    lambda x, y: x.mT * y.mT.contiguous(),
    lambda x, y: torch.zeros(3),
]


def substituted(function, x, y):
    """Whether the kernel takes the function's last op. If it does, it must give torch's result."""
    with Tracer(x.device, (), {}) as tracer:
        expected = function(x, y)
    call = tracer.calls[-1]
    out = torch.full_like(expected, 7)
    parts = _elementwise_parts(call, out) if call.results else []
    if taken := bool(parts) and all(ops.elementwise(*part) for part in parts):
        torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(out.nan_to_num().signbit(), expected.nan_to_num().signbit())
    return taken


@given(seeds, st.sampled_from([3, 7, 64, 1030]), dtypes, dtypes)
def test_it_gives_the_bits_of_torch(seed, width, dtype, other):
    torch.manual_seed(seed)
    x = (torch.randn(3, 2, 2, width + 3) * torch.randn(width + 3).mul(4).exp()).to(dtype)
    x[0, 0, :, 0], x[1, 0, :, 0] = torch.tensor([0.0, -0.0]), torch.tensor([torch.inf, torch.nan])
    x, y = x[..., :width].transpose(0, 1), torch.randn(2, 3, 2, width).to(other)
    assert all(substituted(function, x, y) for function in ALWAYS)
    assert {substituted(function, x, y) for function in IN_FP32} == {dtype == torch.float32}
    substituted(lambda x, y: x * y, x, torch.tensor(1.2345))


@pytest.mark.parametrize("function", NEVER)
def test_other_ops_are_left_to_torch(function):
    assert not substituted(function, torch.randn(3, 4), torch.randn(3, 4))
