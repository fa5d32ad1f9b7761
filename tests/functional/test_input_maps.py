"""Ordered and static weights, biases and clamps, against formulas on dense floats."""

import pytest
import torch
from layers.test_indexer_attention import random_layer
from support.helpers import assert_near, gradients, random_weight, relative_error
from torch import nn

import qmoe
from qmoe import functional
from qmoe.layers import LinearWeightQuant, QuantEmbedding, QuantGroupedExperts, SwiGLUClamp

E, H, INNER = 3, 70, 40
CLAMP = SwiGLUClamp(1.0)


def rounded(x, weight, e, part):
    """As a static scheme has it, with the gradient passing straight through."""
    if weight.input_scale is None:
        return x
    scale, offset = weight.input_scale[e, part], weight.input_offset[e, part]
    return (
        x + ((torch.clamp((x / scale + offset).round(), -128, 127) - offset) * scale - x).detach()
    )


def dense(x, ids, mixing, first_bias, second_bias, first, second):
    y = torch.zeros_like(x)
    for e in range(E):
        halves = first.dequantize()[e].chunk(2)
        both = torch.cat([rounded(x, first, e, p) @ halves[p].T for p in range(2)], -1)
        h = functional.swiglu(both + first_bias[e], clamp=CLAMP)
        answer = rounded(h, second, e, 0) @ second.dequantize()[e].T + second_bias[e]
        y = y + answer * (mixing * (ids == e)).sum(-1, keepdim=True)
    return y


def random_experts(scheme):
    weights = (
        random_weight((E, 2 * INNER, H), scheme, parts=2),
        random_weight((E, H, INNER), scheme),
    )
    biases = torch.randn(E, 2 * INNER), torch.randn(E, H)
    options = {"gate_up_bias": biases[0], "down_bias": biases[1], "clamp": CLAMP}
    return QuantGroupedExperts.from_quant_weight(*weights, **options), weights, biases


@pytest.mark.parametrize(
    "scheme", ["w4a16", "w4a16-asym-ordered", "w8a8-static", "w8a8-g32-static-ordered"]
)
def test_experts_and_their_gradients(scheme, backend):
    _, weights, biases = random_experts(scheme)
    inputs = torch.randn(2, 5, H), torch.randint(E + 1, (2, 5, 2)), torch.rand(2, 5, 2), *biases

    def ours(x, ids, mixing, first, second):
        return functional.experts(
            x, ids, mixing, *weights, gate_up_bias=first, down_bias=second, clamp=CLAMP
        )

    def theirs(*inputs):
        return dense(*inputs, *weights)

    assert_near(ours(*inputs), theirs(*inputs))
    for found, expected in zip(gradients(ours, *inputs), gradients(theirs, *inputs), strict=True):
        assert_near(found, expected)
    assert ours(*(t[:0] for t in inputs[:3]), *biases).shape == (0, 5, H)
    with pytest.raises(ValueError, match="no negative id"):
        ours(inputs[0], -inputs[1], *inputs[2:])


@pytest.mark.parametrize("scheme", ["w4a16-ordered", "w8a8-static"])
def test_the_layer_compiles_takes_adapters_and_reloads(scheme):
    layer, inputs = (
        random_experts(scheme)[0],
        (torch.randn(6, H), torch.randint(E, (6, 2)), torch.rand(6, 2)),
    )
    expected = layer(*inputs)
    assert_near(
        torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")(*inputs), expected
    )
    assert_near(qmoe.layers.LoRAExperts(layer)(*inputs), expected)
    blank = QuantGroupedExperts(E, H, INNER, scheme, bias=True, clamp=CLAMP)
    blank.load_state_dict(layer.state_dict())
    assert torch.equal(blank(*inputs), expected)
    assert (
        layer.half()
        .down_proj.quant_weight.dequantize()
        .equal(blank.down_proj.quant_weight.dequantize())
    )


def test_latent_attention_reads_an_ordered_projection(backend):
    layer, x = random_layer(), torch.randn(1, 9, 96)
    weight = random_weight(tuple(layer.kv_b_proj.weight.shape), "w4a16-g8-ordered")
    layer.kv_b_proj.weight.data = weight.dequantize()
    expected = layer(x)
    layer.kv_b_proj = LinearWeightQuant.from_quant_weight(weight)
    assert relative_error(layer(x), expected) < 1e-5


def test_what_cannot_honour_a_map_says_so():
    weight = random_weight((E, 8, H), "w4a8-ordered")
    with pytest.raises(ValueError, match="needs calibration data"):
        qmoe.quantize(nn.Sequential(nn.Linear(4, 4)), "w8a8-static")
    with pytest.raises(ValueError, match="linear layers and experts only"):
        QuantEmbedding(4, H, scheme="w4a8-ordered")(torch.tensor([0]))
    with pytest.raises(ValueError, match="expected whole matrices"):
        weight.select((0, slice(4)))
    with pytest.raises(ValueError, match="weight order: expected shape"):
        functional.linear(torch.ones(H), weight.select(0)._replace(order=weight.order[:, 0]))
    with pytest.raises(ValueError, match="group_list: "):
        functional.grouped_linear(torch.ones(4, H), weight, torch.tensor([3, 2, 4]))
