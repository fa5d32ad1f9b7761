"""The definitions against independent formulas, and the ops as torch sees them."""

import pytest
import torch
from support.helpers import assert_near, relative_error
from torch.nn.functional import scaled_dot_product_attention, silu

from qmoe import functional
from qmoe.functional import quantize_weight


def dense_experts(x, ids, mixing, gate_up, down):
    gate, up = torch.einsum("th,tknh->tkn", x, gate_up[ids]).chunk(2, -1)
    return torch.einsum("tki,tkhi,tk->th", silu(gate) * up, down[ids], mixing)


def expert_inputs(tokens=9):
    shapes = (tokens, 64), (tokens, 2), (4, 96, 64), (4, 64, 48)
    x, mixing, gate_up, down = (torch.randn(shape) / 4 for shape in shapes)
    return x, torch.randint(4, (tokens, 2)), mixing, gate_up, down


def test_quantize_activations():
    x = torch.tensor([[2.54, -1.0, 0.01, 0.03] + [0.0] * 28 + [-0.5]])
    codes, scale = functional.quantize_activations(x)
    assert codes[0, [0, 1, 2, 3, 32]].tolist() == [127, -50, 0, 2, -25]  # halves go to even
    torch.testing.assert_close(scale, torch.tensor([0.02]))
    codes, scale = functional.quantize_activations(x, per_token=False)
    assert codes[0, 32] == -127
    torch.testing.assert_close(scale, torch.tensor([[0.02, 0.5 / 127]]))


@pytest.mark.parametrize(
    ("scheme", "bound"), [("w8a16", 0.015), ("w8a8", 0.02), ("w4a16", 0.17), ("w4a8", 0.17)]
)
def test_experts_stay_near_the_float_formula(scheme, bound, backend):
    *routed, gate_up, down = inputs = expert_inputs(50)
    expected = dense_experts(*inputs)
    assert_near(functional.experts(*inputs), expected)
    weights = quantize_weight(gate_up, scheme), quantize_weight(down, scheme)
    assert relative_error(functional.experts(*routed, *weights), expected) < bound


def test_the_steps_one_by_one_give_the_fused_pass(backend):
    x, ids, mixing, gate_up, down = expert_inputs()
    ids[0, 0] = 7  # skipped
    gate_up, down = quantize_weight(gate_up, "w8a8-token"), quantize_weight(down, "w8a8-token")
    rows, ends, places = functional.sort_by_expert(x, ids, 4)
    codes, scale = functional.swiglu_quant(functional.grouped_linear(rows, gate_up, ends), ends)
    rows = functional.grouped_linear(codes, down, ends, x_scale=scale)
    y = functional.unsort_and_mix(rows, places, mixing)
    assert_near(y, functional.experts(x, ids, mixing, gate_up, down))


def test_attention_is_sdpa_on_complex_rotations(backend):
    q, k, v = (torch.randn(2, 11, heads, 8) for heads in (6, 2, 2))
    angles = torch.arange(11.0)[:, None, None] * 100 ** -(torch.arange(4) / 4)

    def rotate(x):
        rotated = torch.complex(x[..., :4], x[..., 4:]) * torch.polar(torch.ones(()), angles)
        return torch.cat([rotated.real, rotated.imag], -1).transpose(1, 2)

    expected = scaled_dot_product_attention(
        rotate(q), rotate(k), v.transpose(1, 2), is_causal=True, enable_gqa=True
    )
    assert_near(functional.rotary_attention(q, k, v, rope_theta=100), expected.transpose(1, 2))


def test_cached_attention_refuses_to_give_half_a_gradient():
    q = torch.randn(1, 2, 1, 4, requires_grad=True)
    y = q + functional.cached_rotary_attention(q, q, q, *torch.zeros(2, 1, 1, 2, 4), [0])
    with pytest.raises(RuntimeError, match="no gradient"):
        y.sum().backward()
