"""Tensors that config.json does not announce: a head of its own, and the biases of smoothing."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from support.families import reference_model
from support.fixtures import ATTENTION, EXPERTS
from support.helpers import (
    FIXTURES,
    assert_same_model,
    edit_config,
    edit_tensors,
    needs_kernels,
    relative_error,
)
from torch import nn

import qmoe
from qmoe.layers import RMSNorm

HEAD, TABLE = "lm_head.weight", "model.embed_tokens.weight"
M4, NORM = FIXTURES / "msmodelslim-m4", "model.layers.0.input_layernorm"


@pytest.fixture
def tied(copy):
    edit_config(folder := copy("gptq-v1"), lambda c: c.update(tie_word_embeddings=True))
    return folder


@pytest.mark.parametrize("overrides", [None, {"lm_head": "w8a8"}])
def test_a_tied_config_with_a_head_of_its_own(tied, overrides, tmp_path):
    model = qmoe.load(tied, overrides=overrides)
    assert_same_model(model, qmoe.load(FIXTURES / "gptq-v1", overrides=overrides))
    qmoe.save(model, tmp_path / "saved")
    assert json.loads((tmp_path / "saved/config.json").read_text())["tie_word_embeddings"] is False
    assert_same_model(qmoe.load(tmp_path / "saved"), model)


def test_a_tied_config_with_a_quantized_head(tied, tmp_path):
    tensors = load_file(FIXTURES / "gptq-v1/model.safetensors")
    prefix = f"{ATTENTION}.k_proj"  # which has the head's shape
    head = {n.replace(prefix, "lm_head"): t for n, t in tensors.items() if n.startswith(prefix)}
    edit_tensors(tied, head | {HEAD: None})
    model = qmoe.load(tied)
    expected = model.layers[0].self_attn.k_proj.quant_weight.dequantize()
    assert model.lm_head.quant_weight.dequantize().equal(expected)
    qmoe.save(model, tmp_path / "saved")
    assert_same_model(qmoe.load(tmp_path / "saved"), model)


@pytest.mark.parametrize("kept", [[HEAD, TABLE], [HEAD], [TABLE]])
def test_an_equal_head_stays_tied_whichever_copies_are_stored(tied, kept):
    table = load_file(FIXTURES / "gptq-v1/model.safetensors")[TABLE]
    edit_tensors(tied, {HEAD: None, TABLE: None} | {name: table.clone() for name in kept})
    model = qmoe.load(tied)
    assert model.lm_head is None
    assert model.embed_tokens.weight.equal(table)


def test_a_head_that_differs_in_its_last_weight_is_its_own(tied):
    head = load_file(FIXTURES / "gptq-v1/model.safetensors")[TABLE].float()
    head[-1, -1] *= 1 + 2**-20  # which the embedding's float16 would not show
    edit_tensors(tied, {HEAD: head})
    assert qmoe.load(tied).lm_head.weight.equal(head)


@pytest.mark.parametrize("name", ["msmodelslim-m4", "msmodelslim-shifted"])
def test_a_smoothed_norm_gives_the_producers_output(name, backend):
    model, x = qmoe.load(FIXTURES / name), torch.randn(64, 4, generator=torch.manual_seed(64)).T
    expected = load_file(FIXTURES / name / "expected.safetensors")[f"{NORM}.output"]
    assert relative_error(model.layers[0].input_layernorm(x), expected) < 1e-6
    # Norms whose bias is zero have none.
    attention = [f"layers.0.self_attn.{part}_proj" for part in "qkv"]
    assert {*model.config.added_biases} == {"layers.0.input_layernorm", *attention}


@pytest.mark.parametrize("name", ["msmodelslim-m4", "msmodelslim-shifted"])
def test_the_biases_undo_the_smoothing(name):
    """Both were made from the float model that ct-w8a16 was."""
    x, layers = torch.randn(1, 40, 64), []
    for folder in (name, "ct-w8a16"):
        layers.append(qmoe.load(FIXTURES / folder, activations="float").layers[0])
    assert layers[0].input_layernorm.bias.abs().max() > 0.3
    found, expected = (layer.self_attn.q_proj(layer.input_layernorm(x)) for layer in layers)
    assert relative_error(found, expected) < 0.02


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen2_moe", "deepseek_v3"])
def test_a_bias_on_any_norm_or_projection_is_added(family, tmp_path):
    theirs, biases = reference_model(family, num_hidden_layers=2), {}
    theirs.save_pretrained(tmp_path)
    for name, layer in theirs.named_modules():
        plain = isinstance(layer, nn.Linear) and layer.bias is None and "kv_b_proj" not in name
        if plain or name.endswith("norm"):
            bias = biases[f"{name}.bias"] = torch.randn(len(layer.weight)) / 4
            layer.register_forward_hook(lambda layer, x, y, bias=bias: y + bias)
    norm = {"weight": theirs.model.norm.weight, "bias": biases["model.norm.bias"]}
    copies = {f"model.norm.module.{part}": tensor.clone() for part, tensor in norm.items()}
    edit_tensors(tmp_path, biases | copies)
    (tmp_path / "quant_model_description.json").write_text("{}")
    model, ids = qmoe.load(tmp_path), torch.randint(32, (2, 9))
    assert relative_error(model(ids), theirs(ids).logits) < 1e-5
    with pytest.raises(ValueError, match="a float checkpoint cannot hold its added_biases"):
        qmoe.save(model, tmp_path / "saved")


@pytest.mark.parametrize("part", ["weight", "bias"])
def test_a_smoothed_norm_beside_the_original_is_refused(part, copy):
    folder, plain = copy("msmodelslim-w8a8"), qmoe.load(FIXTURES / "msmodelslim-w8a8")
    same = {"weight": plain.layers[0].input_layernorm.weight.data, "bias": torch.zeros(64)}
    edit_tensors(folder, {f"{NORM}.module.{name}": tensor for name, tensor in same.items()})
    assert_same_model(qmoe.load(folder), plain)
    edit_tensors(folder, {f"{NORM}.module.{part}": same[part] + 0.5})
    with pytest.raises(ValueError, match=f"{NORM}.module.{part}: is smoothed, and"):
        qmoe.load(folder)


@needs_kernels
@pytest.mark.parametrize("batch", [1, 2])
def test_steps_with_a_norms_bias_are_replayed(batch):
    model, cache = qmoe.load(M4, activations="float"), qmoe.KVCache()
    captured, plain, ids = qmoe.capture(model), qmoe.KVCache(), torch.randint(32, (batch, 5))
    for token in ids.split(1, dim=1):
        model.layers[0].input_layernorm.bias.add_(0.1)
        expected = model._logits(token, plain, False, None)
        assert relative_error(captured(token, cache), expected) < 1e-5
    assert captured.status.how == "replayed"


def test_added_biases_are_saved_where_only_qmoe_reads_them(tmp_path):
    """Its schemes alone would fit compressed-tensors, whose readers would drop the biases."""
    model = qmoe.load(M4, activations="float", dtype=torch.bfloat16)
    with pytest.warns(UserWarning, match="input_layernorm has a bias .* only qmoe will read it"):
        qmoe.save(model, tmp_path)
    assert_same_model(again := qmoe.load(tmp_path), model)
    assert again.config == model.config


@pytest.mark.parametrize(
    ("name", "tensor", "size"),
    [
        ("awq", f"{NORM}.bias", 64),
        ("msmodelslim-m4", f"{EXPERTS}.0.up_proj.bias", 32),
        ("msmodelslim-m4", "model.layers.0.mlp.gate.bias", 3),
    ],
)
def test_other_biases_are_refused_unless_they_are_zero(name, tensor, size, copy):
    edit_tensors(folder := copy(name), {tensor: torch.ones(size)})
    with pytest.raises(ValueError, match=f"{tensor}: in the checkpoint but not in the model"):
        qmoe.load(folder)
    edit_tensors(folder, {tensor: torch.zeros(size)})
    assert_same_model(qmoe.load(folder), qmoe.load(FIXTURES / name))


@pytest.mark.parametrize("name", ["layers.0.mlp", "layers.1.input_layernorm", "embed_tokens"])
def test_added_biases_must_name_norms_or_linear_layers(name):
    with pytest.raises(ValueError, match=f"added_biases: '{name}' is no norm"):
        qmoe.models.Decoder(replace(qmoe.load(M4).config, added_biases=(name,)))


def test_a_norms_bias_learns_and_resets(backend):
    norm, x = RMSNorm(8, bias=True), torch.randn(2, 3, 8)
    norm.bias.data.normal_()
    torch.testing.assert_close(y := norm(x), RMSNorm(8)(x) + norm.bias)
    y.sum().backward()
    assert norm.bias.grad.tolist() == [6] * 8
    norm.reset_parameters()
    assert not norm.bias.any()
