"""The definitions against independent formulas, and the ops as torch sees them."""

import pytest
import torch
from support.helpers import assert_near, random_weight, relative_error
from torch.nn.functional import scaled_dot_product_attention, silu

from qmoe import functional
from qmoe.functional import quantize_weight
from qmoe.functional._weights import flatten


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
        turned = torch.complex(x[..., :4], x[..., 4:]) * torch.polar(torch.ones(()), angles)
        return torch.cat([turned.real, turned.imag], -1).transpose(1, 2)

    expected = scaled_dot_product_attention(
        rotate(q), rotate(k), v.transpose(1, 2), is_causal=True, enable_gqa=True
    )
    assert_near(functional.rotary_attention(q, k, v, rope_theta=100), expected.transpose(1, 2))


def test_cached_attention_refuses_to_give_half_a_gradient():
    q = torch.randn(1, 2, 1, 4, requires_grad=True)
    y = q + functional.cached_rotary_attention(q, q, q, *torch.zeros(2, 1, 1, 2, 4), [0])
    with pytest.raises(RuntimeError, match="no gradient"):
        y.sum().backward()


def op_arguments():
    def leaf(*shape):
        return torch.randn(shape, requires_grad=True)

    stack, ends = random_weight((3, 16, 40), "w4a16-asym"), torch.tensor([1, 1, 6])
    matrix, ids = flatten(stack.select(0)), torch.randint(3, (6, 2))
    qkv = [torch.randn(2, 3, heads, 8) for heads in (4, 2, 2)]
    caches = torch.zeros(2, 2, 5, 8), torch.zeros(2, 2, 5, 8)
    pages, table, lengths = (
        torch.randn(4, 2, 8),
        torch.tensor([[2, 0], [1, 3]]),
        torch.tensor([4, 3]),
    )
    layout, chosen = (None, lengths, table, True), torch.tensor([1, 0, -1]).repeat(2, 3, 1)
    return {
        "linear": (leaf(6, 40), leaf(16), None, torch.float32, *matrix),
        "grouped_linear": (
            leaf(6, 40),
            ends,
            leaf(3, 16),
            None,
            40,
            "silu",
            None,
            torch.float32,
            *flatten(stack),
        ),
        "experts": (
            leaf(6, 40),
            ids,
            leaf(6, 2),
            *flatten(stack),
            *flatten(leaf(3, 40, 8)),
            leaf(3, 16),
            leaf(3, 40),
            1.0,
            1.7,
            1.0,
            *[None] * 6,
            "silu",
            True,
        ),
        "map_input": (leaf(6, 40), torch.randperm(40)[None].int(), *torch.rand(2, 1, 1)),
        "gate": (leaf(6, 40), leaf(6, 1), True),
        "swiglu_quant": (
            torch.randn(6, 40),
            torch.ones(3, 20),
            None,
            ends,
            *[None] * 3,
            "even",
            "dynamic",
            4,
            7.0,
            1.7,
            1.0,
        ),
        "window_product": (leaf(6, 9), ends, 40, 2, 9, True, torch.float32, *flatten(stack)),
        "grouped_outer": (leaf(6, 5), leaf(6, 7), ends, torch.float32),
        "add_grouped_outer_": (torch.ones(3, 5, 7), torch.randn(6, 5), torch.randn(6, 7), ends),
        "unsort_and_mix": (leaf(12, 5), torch.randperm(12).view(6, 2), leaf(6, 2)),
        "lightning_indexer": (qkv[0], pages, torch.randn(2, 3, 4), None, None, 3, False, *layout),
        "sparse_attention": (
            leaf(2, 3, 4, 8),
            None,
            leaf(4, 2, 8),
            None,
            leaf(4, 2, 5),
            chosen,
            leaf(4),
            0.3,
            1,
            *layout,
        ),
        "write_paged": ([pages.clone()], [torch.randn(2, 1, 8)], table, lengths - 1, None),
        "reserve_blocks": (torch.full((3, 4), -1).int(), table[0], lengths * 0, lengths, 4, 2),
        "quantize_activations": (torch.randn(6, 40), False),
        "route": (leaf(6, 40), leaf(4, 40), leaf(4), torch.randn(4), 2.5, 2, True, True, 2, 1),
        "sort_by_expert": (ids, 3),
        "rms_norm": (leaf(6, 40), leaf(40), 1e-6),
        "add_scaled": (leaf(6, 40), leaf(6, 40), 0.5),
        "embedding": (ids, 40, torch.float32, *flatten(leaf(3, 40))),
        "rotary_attention": (
            *(t.clone().requires_grad_() for t in qkv),
            *(100.0, None, None, 2, leaf(4), None, 1.0),
        ),
        "paged_rotary_attention": (
            *(*qkv, *caches, torch.tensor([[1], [0]]), torch.tensor([0, 2]), False),
            *(100.0, None, torch.rand(2), 2, None, 4, 1.1),
        ),
    }


def test_opcheck_covers_every_op():
    names = {name.removesuffix("_backward") for name in torch.ops.qmoe}
    assert names - {"name", "refuse_gradient"} == op_arguments().keys()


@pytest.mark.parametrize("name", op_arguments())
def test_opcheck(name):
    results = torch.library.opcheck(getattr(torch.ops.qmoe, name).default, op_arguments()[name])
    assert set(results.values()) == {"SUCCESS"}
