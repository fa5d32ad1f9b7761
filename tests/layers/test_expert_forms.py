"""Experts of each activation, gated or not: alone, quantized, calibrated and adapted."""

import copy
import itertools

import pytest
import torch
from support.helpers import as_float, assert_near, gradients, relative_error
from torch import nn
from torch.nn.functional import gelu, mse_loss, silu

import qmoe
from qmoe import functional
from qmoe.layers import (
    GroupedExperts,
    LoRAExperts,
    MoEBlock,
    QuantGroupedExperts,
    SwiGLUClamp,
    SwiGLUMLP,
    TopKRouter,
)
from qmoe.quantization._calibration import smoothing

ACTIVATIONS = {
    "silu": silu,
    "gelu": gelu,
    "gelu_tanh": lambda z: gelu(z, approximate="tanh"),
    "relu2": lambda z: z.relu() ** 2,
}


@pytest.fixture(params=itertools.product(ACTIVATIONS, [True, False]), ids=str)
def form(request):
    return dict(zip(("activation", "gated"), request.param, strict=True))


def dense(x, ids, weights, first, down, first_bias, down_bias, *, activation, gated):
    """Every expert on every token. An id of 4 means "skip"."""
    h, act = torch.einsum("th,enh->ten", x, first) + first_bias, ACTIVATIONS[activation]
    h = act(h.chunk(2, -1)[0]) * h.chunk(2, -1)[1] if gated else act(h)
    y = torch.einsum("tei,ehi->teh", h, down) + down_bias
    shares = (nn.functional.one_hot(ids, 5)[..., :4] * weights[..., None]).sum(1)
    return (y * shares[..., None]).sum(1)


def routed():
    return torch.randn(9, 64), torch.randint(5, (9, 2)), torch.rand(9, 2)


def biased_experts(form):
    layer = GroupedExperts(4, 64, 32, bias=True, **form)
    for name in layer.projections:
        nn.init.normal_(getattr(layer, f"{name}_bias"))
    return layer


def test_float_and_quantized_experts_compute_the_formula(form):
    layer, inputs = biased_experts(form), routed()
    names = ("gate_up_proj" if form["gated"] else "up_proj", "down_proj")
    assert layer.projections == names
    assert set(layer.state_dict()) == {name + end for name in names for end in ("", "_bias")}
    weights, biases = [[getattr(layer, name + end) for name in names] for end in ("", "_bias")]
    assert_near(layer(*inputs), dense(*inputs, *weights, *biases, **form))

    options = dict(zip(("gate_up_bias", "down_bias"), biases, strict=True)) | form
    assert torch.equal(GroupedExperts.from_float(*weights, **options)(*inputs), layer(*inputs))
    quantized = QuantGroupedExperts.from_float(*weights, "fp8", **options)
    rounded = [getattr(quantized, name).quant_weight.dequantize() for name in names]
    assert_near(quantized(*inputs), dense(*inputs, *rounded, *biases, **form))

    model = nn.ModuleDict({"experts": layer})
    report = qmoe.quantize(model, None, overrides={"experts": "fp8"})
    assert str(report).startswith("Quantized 1 to fp8")
    fresh = QuantGroupedExperts(4, 64, 32, "fp8", bias=True, **form)
    fresh.load_state_dict(model.experts.state_dict())
    assert repr(fresh) == repr(model.experts) == repr(quantized)
    assert torch.equal(fresh(*inputs), quantized(*inputs))


def test_the_options_are_checked_and_shown():
    assert "activation='relu2', gated=False" in repr(
        QuantGroupedExperts(2, 8, 8, activation="relu2", gated=False)
    )
    for kind in GroupedExperts, QuantGroupedExperts:
        with pytest.raises(ValueError, match="activation: expected 'silu' or"):
            kind(2, 8, 8, activation="swish")
        with pytest.raises(ValueError, match="clamp: expected only with gated silu"):
            kind(2, 8, 8, gated=False, clamp=SwiGLUClamp())
        with pytest.raises(ValueError, match=r"gate_up: expected shape \[E, 2I, H\]"):
            kind.from_float(torch.ones(2, 8, 8), torch.ones(2, 8, 8))


@pytest.mark.parametrize("scheme", [None, "w4a16"])
def test_adapters_act_as_their_sum_with_the_weights(form, scheme):
    model, (x, ids, weights) = nn.ModuleDict({"experts": biased_experts(form)}), routed()
    if scheme:
        qmoe.quantize(model, scheme)
    base = model.experts
    qmoe.add_lora(model, 2)
    factors = {name: 0.2 * torch.randn_like(p) for name, p in model.experts._parameters.items()}
    assert next(iter(factors)) == ("gate_up_A" if form["gated"] else "up_A")

    def adapted(x, *values):
        named = dict(zip(factors, values, strict=True))
        return torch.func.functional_call(model.experts, named, (x, ids, weights))

    def merged(x, a, b, down_a, down_b):
        first, down = map(as_float, base._weights())
        sums = first + 2 * b @ a, down + 2 * down_b @ down_a
        return dense(x, ids, weights, *sums, *base._biases(), **form)

    inputs = x, *factors.values()
    assert_near(adapted(*inputs), merged(*inputs))
    for pair in zip(gradients(adapted, *inputs), gradients(merged, *inputs), strict=True):
        assert_near(*pair)


def test_calibration_gains_and_smooths_only_where_that_is_exact(form):
    block = MoEBlock(TopKRouter(64, 4, 2), GroupedExperts(4, 64, 64, **form)).requires_grad_(False)
    first, down = block.experts._weights()
    first[:, -64::13] *= 6
    down[..., ::13] /= 6
    x = torch.randn(1500, 16) @ torch.randn(16, 64) / 4

    def error(**options):
        report = qmoe.quantize(model := copy.deepcopy(block), "w4a8-token", **options)
        return relative_error(model(x[1000:]), block(x[1000:])), report.calibration

    calibrated, report = error(calibration=x[:1000])
    assert calibrated < 0.8 * error()[0]
    assert bool(report.smooth_scales) == (form["gated"] or form["activation"] == "relu2")


def test_strong_smoothing_leaves_the_function_as_it_was(form, monkeypatch):
    monkeypatch.setattr(smoothing, "_POWERS", [1.0])
    monkeypatch.setattr(smoothing, "_LEAST_GAIN", torch.inf)
    block = MoEBlock(TopKRouter(64, 4, 2), GroupedExperts(4, 64, 32, **form)).requires_grad_(False)
    block.experts._weights()[0][:, -32::3] *= 2
    expected = block(x := torch.randn(400, 64))
    report = qmoe.quantize(block, "w8a16", calibration=x)
    assert all(s.max() / s.min() > 2 for s in report.calibration.smooth_scales.values())
    assert relative_error(block(x), expected) < 0.02  # int8's own error is about 0.01


@pytest.mark.parametrize("adapted", [False, True])
def test_they_compile_whole(adapted):
    experts = biased_experts({"activation": "relu2", "gated": False})
    block, x = MoEBlock(TopKRouter(64, 4, 2), experts, SwiGLUMLP(64, 32)), torch.randn(5, 64)
    qmoe.quantize(block, "w8a16")
    if adapted:
        block.experts = LoRAExperts(block.experts)
        nn.init.normal_(block.experts.up_B)
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x, return_logits=True), block(x, return_logits=True))
    block.router.weight = nn.Parameter(-block.router.weight.detach())
    torch.testing.assert_close(compiled(x, return_logits=True), block(x, return_logits=True))


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_a_block_returns_its_routing(scoring):
    router = TopKRouter(64, 4, 2, scoring=scoring)
    block = MoEBlock(router, GroupedExperts(4, 64, 32), SwiGLUMLP(64, 32), nn.Linear(64, 1))
    y, ids, logits = block(x := torch.randn(2, 5, 64), return_logits=True)
    assert torch.equal(y, block(x))
    torch.testing.assert_close(router(x, return_logits=True), (ids, router(x)[1], logits))
    torch.testing.assert_close(logits, x @ router.weight.T)


def test_the_router_losses_even_out_a_collapsed_router():
    start = MoEBlock(TopKRouter(16, 4, 1, renormalize=False), GroupedExperts(4, 16, 16))
    x = torch.randn(256, 16) + 1
    start.router.weight.data[0] += 0.4

    def trained(balance, z):
        block = copy.deepcopy(start)
        optimizer = torch.optim.Adam(block.parameters(), 0.02)
        for _ in range(60):
            y, ids, logits = block(x, return_logits=True)
            losses = functional.load_balancing_loss(logits, ids), functional.router_z_loss(logits)
            optimizer.zero_grad()
            ((error := mse_loss(y, x.roll(1, 1))) + balance * losses[0] + z * losses[1]).backward()
            optimizer.step()
        return ids.flatten().bincount().max() / len(x), losses[1], error

    (busiest, size, _), (even, _, error) = trained(0, 0), trained(1, 0)
    assert even < 0.35 < 0.9 < busiest
    assert error < 0.25 * mse_loss(start(x), x.roll(1, 1))
    assert trained(0, 0.1)[1] < 0.2 * size
