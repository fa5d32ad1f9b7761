"""Gradients against the dense float formulas, main_grad, and LoRA."""

import copy

import pytest
import torch
from functional.test_functional import dense_experts, expert_inputs
from safetensors.torch import load_file
from support.helpers import as_float, assert_near, gradients, random_weight, relative_error
from support.tiny import token_ids
from torch import nn
from torch.nn.functional import cross_entropy, gelu

import qmoe
from qmoe import functional
from qmoe.formats import _weight
from qmoe.layers import (
    GroupedExperts,
    LinearWeightQuant,
    LoRAExperts,
    LoRALinear,
    QuantGroupedExperts,
)

ENDS, GROUP_OF_ROW = torch.tensor([2, 2, 11]), torch.tensor([0] * 2 + [2] * 9)
SCHEMES = ["w8a8", "w4a16", "w4a8-g96-asym", "fp8", "hif8", "mxfp4", "nvfp4a8", "w3a8"]


def assert_all_near(actual, expected):
    for pair in zip(actual, expected, strict=True):
        assert_near(*pair)


def dense_grouped(x, weight, bias):
    y = torch.einsum("mk,mnk->mn", x[:11], weight[GROUP_OF_ROW]) + bias[GROUP_OF_ROW]
    return torch.cat([y, y.new_zeros(len(x) - 11, y.shape[1])])


@pytest.mark.parametrize("k_first", [False, True])
def test_float_matmuls(k_first, backend):
    x, weight, bias = torch.randn(12, 40), torch.randn(3, 7, 40), torch.randn(3, 7)
    weight = weight.mT.contiguous().mT if k_first else weight
    assert_all_near(
        gradients(
            lambda x, w, b: functional.grouped_linear(x, w, ENDS, b, activation="gelu"),
            x,
            weight,
            bias,
        ),
        gradients(lambda *inputs: gelu(dense_grouped(*inputs)), x, weight, bias),
    )
    inputs = x.view(3, 4, 40), weight[0], bias[0]
    assert_all_near(gradients(functional.linear, *inputs), gradients(nn.functional.linear, *inputs))


def test_mixing_adds_up_the_gradients_of_a_row_that_is_picked_twice():
    places, inputs = torch.tensor([[3, 3], [0, 3], [5, 1]]), (torch.randn(6, 9), torch.randn(3, 2))
    assert_all_near(
        gradients(lambda rows, w: functional.unsort_and_mix(rows, places, w), *inputs),
        gradients(lambda rows, w: torch.einsum("tkh,tk->th", rows[places], w), *inputs),
    )


def test_a_backward_pass_runs_under_hooks_that_offload_activations():
    inputs, packed = (torch.randn(3, 40), torch.randn(40)), []
    expected = gradients(functional.rms_norm, *inputs)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: packed.append(t) or t, lambda t: t):
        assert_all_near(gradients(functional.rms_norm, *inputs), expected)
        packed.clear()
        torch.ones(2, requires_grad=True).exp()
    assert len(packed) == 1


def test_float_experts(backend):
    inputs = expert_inputs()
    assert_all_near(gradients(functional.experts, *inputs), gradients(dense_experts, *inputs))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_gradients_pass_through_a_quantized_weight(scheme, backend):
    x, weight, bias = torch.randn(12, 200), random_weight((3, 7, 200), scheme), torch.randn(3, 7)
    assert_all_near(
        gradients(lambda x, b: functional.grouped_linear(x, weight, ENDS, b), x, bias),
        gradients(lambda x, b: dense_grouped(x, weight.dequantize(), b), x, bias),
    )
    assert_all_near(
        gradients(lambda x: functional.linear(x, weight.select(0)), x),
        gradients(lambda x: x @ weight.dequantize()[0].T, x),
    )


@pytest.mark.parametrize("scheme", SCHEMES)
def test_gradients_pass_through_quantized_experts(scheme, backend):
    x, ids, mixing, *weights = expert_inputs(30)
    weights = [functional.quantize_weight(w, scheme) for w in weights]
    skipping = torch.where(ids == 3, 9, ids)
    actual = gradients(lambda x, m: functional.experts(x, skipping, m, *weights), x, mixing)
    expected = gradients(
        lambda x, m: dense_experts(x, ids, m * (ids != 3), *map(as_float, weights)), x, mixing
    )
    for pair in zip(actual, expected, strict=True):
        assert relative_error(*pair) < (0.02 if "a8" in scheme else 1e-5)


def test_a_scale_can_be_trained(backend):
    x, weight = torch.randn(3, 40), random_weight((7, 40), "w8a16")
    assert_all_near(
        gradients(lambda x, s: functional.linear(x, weight._replace(scale=s)), x, weight.scale),
        gradients(lambda x, s: x @ (weight.codes * s).T, x, weight.scale),
    )


def test_experts_without_tokens_have_empty_gradients():
    x, ids, mixing, gate_up, down = expert_inputs(0)
    found = gradients(functional.experts, x, ids, mixing, gate_up, down)
    assert [g.shape for g in found] == [t.shape for t in (x, mixing, gate_up, down)]
    assert not any(g.any() for g in found)


def test_main_grad_accumulates_unrounded(backend):
    x, weight = (torch.randn(s).bfloat16().requires_grad_() for s in ((12, 40), (3, 7, 40)))
    dy, main_grad = torch.randn(12, 7).bfloat16(), torch.ones(3, 7, 40)
    for _ in range(2):
        functional.grouped_linear(x, weight, ENDS, main_grad=main_grad).backward(dy)
    exact = [t.detach().float().requires_grad_() for t in (x, weight)]
    dense_grouped(*exact, torch.zeros(3, 7)).backward(dy.float())
    assert_near(main_grad, 1 + 2 * exact[1].grad)
    assert_near(x.grad, 2 * exact[0].grad.bfloat16())
    assert weight.grad is None


def randomized(parameters):
    for parameter in parameters:
        parameter.data.normal_(std=0.1)


def test_lora_linear_is_the_merged_weight(backend):
    layer = LoRALinear(LinearWeightQuant.from_float(nn.Linear(40, 7), "w4a16"), rank=3, alpha=5)
    x = torch.randn(2, 5, 40)
    assert torch.equal(layer(x), layer.base(x))
    randomized(factors := [layer.lora_A, layer.lora_B])
    merged = layer.base.quant_weight.dequantize() + 5 / 3 * layer.lora_B @ layer.lora_A
    results = layer(x), x @ merged.T + layer.base.bias
    assert_near(*results)
    assert_all_near(*(torch.autograd.grad(y.square().sum(), factors) for y in results))


@pytest.mark.parametrize("quantized", [True, False])
def test_lora_experts_are_the_merged_weights(quantized, backend):
    x, ids, mixing, gate_up, down = expert_inputs()
    base = GroupedExperts.from_float(gate_up, down)
    if quantized:
        base = QuantGroupedExperts.from_float(gate_up, down, "w4a16")
        gate_up, down = (p.quant_weight.dequantize() for p in (base.gate_up_proj, base.down_proj))
    layer = LoRAExperts(base, rank=3)
    assert_near(layer(x, ids, mixing), base(x, ids, mixing))
    randomized(factors := list(layer.parameters(recurse=False)))
    merged = gate_up + 2 * layer.gate_up_B @ layer.gate_up_A, down + 2 * layer.down_B @ layer.down_A
    inputs = [x.requires_grad_(), mixing.requires_grad_(), *factors]
    results = layer(x, ids, mixing), dense_experts(x, ids, mixing, *merged)
    assert_near(*results)
    assert_all_near(*(torch.autograd.grad(y.square().sum(), inputs) for y in results))


def test_lora_trains_a_quantized_model_whose_weights_stay_packed(tiny_folder, monkeypatch):
    model, ids = qmoe.load(tiny_folder, "w4a8"), token_ids(2, 12)
    before = copy.deepcopy(model.state_dict())
    optimizer = torch.optim.Adam(parameters := qmoe.add_lora(model, rank=4), lr=0.02)
    assert set(parameters) == {p for p in model.parameters() if p.requires_grad}
    if qmoe.get_backend() != "torch":
        monkeypatch.setattr(_weight, "byte_codes", lambda *_: pytest.fail("a weight was expanded"))
    losses = []
    for _ in range(15):
        loss = cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] - 0.3

    steps = torch.stack(list(qmoe.generate(model, ids, 5, stop_tokens=())), 1)
    assert torch.equal(model(torch.cat([ids, steps[:, :-1]], 1))[:, -5:].argmax(-1), steps)
    qmoe.remove_lora(model)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.fixture
def adapted(tiny_folder, tmp_path):
    model = qmoe.load(tiny_folder, "w8a8")
    randomized(qmoe.add_lora(model, 2, 3, targets=["*.q_proj", "*.1.mlp.experts"]))
    qmoe.save_lora(model, tmp_path / "lora.safetensors")
    return model, tmp_path / "lora.safetensors"


def test_adapters_reload(adapted, tiny_folder):
    (model, path), ids = adapted, token_ids(1, 9)
    assert len(load_file(path)) == 8
    fresh = qmoe.load(tiny_folder, "w8a8")
    assert not torch.equal(fresh(ids), model(ids))
    qmoe.load_lora(fresh, path)
    assert torch.equal(fresh(ids), model(ids))

    parameters = [p for p in fresh.parameters() if p.requires_grad]
    randomized(parameters)
    qmoe.load_lora(fresh, path)
    assert torch.equal(fresh(ids), model(ids))
    assert set(parameters) == {p for p in fresh.parameters() if p.requires_grad}


def test_adapters_that_do_not_fit_change_nothing(adapted, tiny_folder):
    _, path = adapted
    model = qmoe.load(tiny_folder)
    model.layers[1].mlp.experts = GroupedExperts(5, 64, 32)
    before = repr(model)
    with pytest.raises(ValueError, match=r"experts.gate_up_B: expected shape \[5, 64, 2\]"):
        qmoe.load_lora(model, path)
    with pytest.raises(ValueError, match="not layers that the model can adapt"):
        qmoe.load_lora(model.layers, path)
    with pytest.raises(ValueError, match=r"not written by qmoe\.save_lora"):
        qmoe.load_lora(model, tiny_folder / "model.safetensors")
    with pytest.raises(ValueError, match=r"targets: .* '\*.router'"):
        qmoe.add_lora(model, targets=["*.q_proj", "*.router"])
    assert repr(model) == before
    qmoe.add_lora(model, targets="*.k_proj")
    with pytest.raises(ValueError, match=r"k_proj: adapted in the model but not in the file"):
        qmoe.load_lora(model, path)


def test_adapters_neither_replace_nor_enter_a_checkpoint(adapted, tmp_path):
    model, _ = adapted
    qmoe.save_weights(model, tmp_path / "model.safetensors")
    with pytest.raises(FileExistsError, match="something other than adapters"):
        qmoe.save_lora(model, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="save_lora"):
        qmoe.save(model, tmp_path / "folder")


def test_main_grad_follows_autograd_s_rules():
    x, weight, main_grad, ends = (
        torch.randn(12, 4),
        torch.randn(3, 7, 4),
        torch.zeros(3, 7, 4),
        ENDS.clone(),
    )
    functional.grouped_linear(
        x.clone().requires_grad_(), weight, ends, main_grad=main_grad
    ).sum().backward()
    y = functional.grouped_linear(x, weight.requires_grad_(), ends, main_grad=main_grad)
    ends[0] = 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
    assert not main_grad.any()


def test_derivatives_that_would_be_wrong_raise(backend):
    x, weight = (torch.randn(3, 4, requires_grad=True) for _ in range(2))
    y = functional.linear(x, weight).sum()
    (first,) = torch.autograd.grad(y, x, create_graph=True)
    assert_near(first, weight.sum(0).expand(3, 4))
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(y + first.square().sum(), weight)
    with pytest.raises(RuntimeError, match="no forward-mode"):
        torch.func.jvp(
            lambda x: functional.linear(x, weight.detach()), (x.detach(),), (x.detach(),)
        )


def test_autocast_changes_nothing(backend):
    inputs = [torch.randn(1, 5, 2, 8), torch.randn(1, 5, 8), torch.zeros(1, 5, 3).int()]

    def results():
        found = gradients(lambda q, k, i: functional.sparse_attention(q, k, k, i, 0.3).out, *inputs)
        return *found, functional.grouped_outer(inputs[1][0], inputs[1][0], None)

    with torch.autocast("cpu", torch.bfloat16):
        actual = results()
    torch.testing.assert_close(actual, results(), rtol=0, atol=0)


def test_lora_experts_refuse_the_routing_of_other_tokens():
    layer, ids = LoRAExperts(QuantGroupedExperts(3, 32, 8)), torch.zeros(3, 2, 2).long()
    with pytest.raises(ValueError, match=r"expert_ids: expected shape \[2, 3, 2\]"):
        layer(torch.ones(2, 3, 32), ids, ids.float())


def test_adapters_pass_between_compiled_and_inference_models(adapted, tiny_folder):
    (model, path), ids = adapted, token_ids(1, 9)
    qmoe.save_lora(torch.compile(model), path)
    fresh = qmoe.load(tiny_folder, "w8a8")
    with torch.inference_mode():
        qmoe.load_lora(fresh, path)
    fresh(ids).sum().backward()
    assert torch.equal(fresh(ids), model(ids))
