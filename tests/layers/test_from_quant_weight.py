"""Layers made from weights that are quantized already."""

import pytest
import torch
from support.helpers import FLOAT_SCHEMES, SCHEMES, assert_near, pack_words, random_weight
from torch import nn

from qmoe import functional
from qmoe.formats import unpack_int4
from qmoe.layers import LinearWeightQuant, QuantEmbedding, QuantGroupedExperts, QuantGroupedLinear

MAPPED = ["w4a16-ordered", "w8a8-static"]


def addresses(*values):
    return {value.data_ptr() for value in values if isinstance(value, torch.Tensor)}


@pytest.mark.parametrize("scheme", SCHEMES + FLOAT_SCHEMES + MAPPED)
def test_layers_share_the_tensors_and_compute_with_them(scheme):
    x, ends = torch.randn(5, 64), torch.tensor([2, 2, 5])
    weight, bias = random_weight((24, 64), scheme), torch.randn(24)
    linear = LinearWeightQuant.from_quant_weight(weight, bias)
    assert addresses(*linear.parameters()) == addresses(*weight, bias)
    assert torch.equal(linear(x), functional.linear(x, weight, bias))
    fresh = LinearWeightQuant(64, 24, scheme=scheme)
    fresh.load_state_dict(linear.state_dict())
    assert torch.equal(fresh(x), linear(x))

    if scheme not in MAPPED:
        table = QuantEmbedding.from_quant_weight(weight, torch.bfloat16)
        assert addresses(*table.parameters()) == addresses(*weight)
        assert_near(table(ends), weight.dequantize(torch.bfloat16)[ends])

    first, bias = random_weight((3, 64, 64), scheme, parts=2), torch.randn(3, 64)
    grouped = QuantGroupedLinear.from_quant_weight(first, bias)
    assert addresses(*grouped.parameters()) == addresses(*first, bias)
    assert torch.equal(grouped(x, ends), functional.grouped_linear(x, first, ends, bias))

    down, picks = random_weight((3, 64, 32), "w8a16"), (torch.randint(4, (5, 2)), torch.rand(5, 2))
    experts = QuantGroupedExperts.from_quant_weight(first, down, down_bias=bias)
    assert addresses(*experts.parameters()) == addresses(*first, *down, bias)
    expected = functional.experts(x, *picks, first, down, down_bias=bias)
    assert torch.equal(experts(x, *picks), expected)
    assert not any(p.requires_grad for p in experts.parameters())


def test_parameters_stay_tied_and_from_float_still_copies():
    source = nn.Linear(32, 8)
    first = LinearWeightQuant.from_float(source)
    assert first.bias.data_ptr() != source.bias.data_ptr()
    second = LinearWeightQuant.from_quant_weight(first.quant_weight, source.bias)
    assert second.weight is first.weight
    assert second.bias is source.bias


def test_int4_may_come_in_words():
    weight, x = random_weight((8, 64), "w4a16"), torch.randn(3, 64)
    words = weight._replace(codes=pack_words(unpack_int4(weight.codes, 64)))
    assert_near(LinearWeightQuant.from_quant_weight(words)(x), x @ weight.dequantize().T)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: w.dequantize(), "weight: expected a QuantWeight, got Tensor"),
        (lambda w: w.select(0), r"weight: expected shape \[N, K\], got \[64\]"),
        (lambda w: w._replace(scheme="w4a8"), "weight.scheme: expected a Scheme"),
        (lambda w: w._replace(in_features=32), r"weight.codes: expected shape \[8, 16\]"),
        (lambda w: w._replace(in_features=0), "weight.in_features: expected a positive"),
        (lambda w: w._replace(codes=w.codes.char()), "weight.codes: expected dtype torch.uint8"),
        (lambda w: w._replace(scale=w.scale.T), r"weight.scale: expected shape \[8, 2\]"),
        (lambda w: w._replace(scale=w.scale.int()), "weight.scale: expected dtype"),
        (lambda w: w._replace(scale=w.scale.to("meta")), "weight.scale: expected on device cpu"),
        (lambda w: w._replace(scale=None), "weight.scale: expected a tensor"),
        (lambda w: w._replace(offset=w.scale), "weight.offset: expected None with the scheme w4a8"),
    ],
)
def test_a_weight_that_is_not_what_its_scheme_says(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        LinearWeightQuant.from_quant_weight(change(random_weight((8, 64), "w4a8")))


def test_arguments_that_do_not_fit_each_other():
    first, down = random_weight((3, 64, 40), "w8a8"), random_weight((3, 40, 32), "w8a8")
    experts, bias = QuantGroupedExperts.from_quant_weight, torch.zeros(3, 41)
    for make, message in [
        (lambda: experts(first, down, gated=False), r"gate_up: expected shape \[E, I, H\]"),
        (lambda: experts(first.select(slice(2)), down), r"gate_up: expected shape \[E, 2I, H\]"),
        (lambda: experts(first, down.select(0)), r"down: expected shape \[E, H, I\]"),
        (lambda: experts(first, down, down_bias=bias), r"down_bias: expected shape \[3, 40\]"),
        (lambda: experts(first, down, activation="tanh"), "activation: expected"),
        (lambda: QuantGroupedLinear.from_quant_weight(down, bias), "bias: expected shape"),
        (lambda: LinearWeightQuant.from_quant_weight(down.select(0), bias[0]), "bias: expected"),
        (lambda: QuantEmbedding.from_quant_weight(down.select(0), torch.int8), "dtype: expected"),
        (lambda: QuantEmbedding.from_quant_weight(random_weight((8, 32), MAPPED[0])), "serves"),
    ]:
        with pytest.raises(ValueError, match=message):
            make()
