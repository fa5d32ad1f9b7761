"""Files of experts that are not SwiGLU: weight files, adapters and packed checkpoints."""

import json
from copy import deepcopy

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from samples.make import INPUT_IDS, OwnModel
from support.fixtures import EXPERTS, NAMES
from support.helpers import FIXTURES, edit_config
from transformers import AutoConfig, AutoModelForCausalLM

import qmoe
from qmoe.layers import GroupedExperts, QuantGroupedExperts

KINDS = [("silu", True), ("gelu", True), ("gelu_tanh", True), ("silu", False), ("relu2", False)]


def model_with(activation, gated):
    model = OwnModel()
    model.moe.experts = GroupedExperts(3, 32, 8, bias=True, activation=activation, gated=gated)
    for parameter in model.moe.experts.parameters():
        parameter.data.normal_(std=0.2)
    return model


def record(path, key):
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()[key])


def assert_refused(load, path, kind):
    for other in set(KINDS) - {kind}:
        before = deepcopy(model := model_with(*other))
        key, index = ("activation", 0) if other[0] != kind[0] else ("gated", 1)
        message = f"moe.experts: the file has {key} = {kind[index]}, .* has {other[index]}"
        with pytest.raises(ValueError, match=message):
            load(model, path)
        torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("scheme", [None, "w4a8"])
@pytest.mark.parametrize("kind", KINDS)
def test_weights_load_into_experts_of_their_own_kind_alone(kind, scheme, tmp_path):
    model, path = model_with(*kind), tmp_path / "weights.safetensors"
    if scheme:
        qmoe.quantize(model, scheme)
    qmoe.save_weights(model, path)
    with torch.device("meta"):
        empty = model_with(*kind)
    for fresh in (empty, model_with(*kind)):
        qmoe.load_weights(fresh, path)
        assert torch.equal(fresh(INPUT_IDS), model(INPUT_IDS))
    assert_refused(qmoe.load_weights, path, kind)
    # The first release refuses settings that it does not know, and reads a file without any.
    assert bool(record(path, "qmoe")["settings"]) == (kind != KINDS[0])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", KINDS)
def test_adapters_load_onto_experts_of_their_own_kind_alone(kind, tmp_path):
    qmoe.quantize(model := model_with(*kind), "w8a16")
    fresh, path = deepcopy(model), tmp_path / "lora.safetensors"
    for parameter in qmoe.add_lora(model, 2):
        parameter.data.normal_(std=0.3)
    qmoe.save_lora(model, path)
    qmoe.load_lora(fresh, path)
    assert torch.equal(fresh(INPUT_IDS), model(INPUT_IDS))
    assert_refused(qmoe.load_lora, path, kind)
    assert record(path, "qmoe_lora")["format_version"] == (2 if kind == KINDS[0] else 3)


def test_a_plain_state_dict_says_nothing_of_the_activation(tmp_path):
    layer, fresh = (GroupedExperts(2, 8, 4, activation="gelu") for _ in range(2))
    save_file(layer.state_dict(), tmp_path / "state.safetensors")
    qmoe.load_weights(fresh, tmp_path / "state.safetensors")
    torch.testing.assert_close(fresh.state_dict(), layer.state_dict(), rtol=0, atol=0)


def test_a_transformers_model_takes_a_file_that_does_not_record_its_activation(tmp_path):
    """The first release wrote these, and ran such experts step by step."""
    sizes = {"hidden_size": 32, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 12}
    config = AutoConfig.for_model("mixtral", hidden_act="gelu", num_attention_heads=8, **sizes)
    model, fresh = (AutoModelForCausalLM.from_config(config).eval() for _ in range(2))
    qmoe.quantize(model, "w8a16")
    qmoe.save_weights(model, path := tmp_path / "weights.safetensors")
    save_file(load_file(path), path, {"qmoe": json.dumps(record(path, "qmoe") | {"settings": {}})})
    for _ in ("in float", "once it is quantized"):
        qmoe.load_weights(fresh, path)
        assert torch.equal(fresh(INPUT_IDS).logits, model(INPUT_IDS).logits)


@pytest.mark.parametrize("scheme", [None, "w8a8"])
@pytest.mark.parametrize("kind", KINDS[1:])
def test_a_folder_cannot_hold_them(kind, scheme, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 8, "num_layers": 1, "num_heads": 4}
    config = qmoe.models.DecoderConfig(vocab_size=12, num_experts=3, top_k=2, **sizes)
    model = qmoe.models.Decoder(config)
    model.layers[0].mlp.experts = GroupedExperts(3, 32, 8, activation=kind[0], gated=kind[1])
    if scheme:
        qmoe.quantize(model, scheme)
    with pytest.raises(ValueError, match=r"experts\.(activation|gated).* not as model\.config"):
        qmoe.save(model, tmp_path)
    assert not list(tmp_path.iterdir())


def remove_gates(tensors):
    """Of fused gate and up, the second half. What is stored once for both is kept."""
    for name, tensor in tensors.items():
        if ".experts.gate_up_proj" in name:
            if name.endswith("weight_shape"):
                tensor = tensor.view(len(tensor), -1)[:, -2:]
            elif tensor.ndim > 1 and tensor.shape[1] > 1:
                tensor = tensor.chunk(2, 1)[1]
            yield name.replace("gate_up", "up"), tensor.contiguous()
        elif not (".experts." in name and ".gate_proj." in name):
            yield name, tensor


@pytest.mark.parametrize("name", [name for name in NAMES if "gpt-oss" not in name])
@pytest.mark.filterwarnings("ignore:some 4-bit experts are held in 8 bits")
def test_ungated_experts_load_from_every_format(name, copy):
    gated, folder = qmoe.load(FIXTURES / name).layers[0].mlp.experts, copy(name)
    sizes = gated.num_experts, gated.hidden_size, gated.intermediate_size
    layer = GroupedExperts(*sizes, activation="relu2", gated=False)
    model, names = torch.nn.ModuleDict({"experts": layer}), {"experts": EXPERTS}
    with pytest.raises(ValueError, match=r"gate_proj.* not in the model|up_proj.weight: missing"):
        qmoe.load_weights(model, folder, names, ignore="*")

    for path in folder.glob("*model*.safetensors"):
        save_file(dict(remove_gates(load_file(path))), path)
    edit_config(folder, lambda config: config.update(model_type="ungated"))
    qmoe.load_weights(model, folder, names, ignore="*")
    assert isinstance(model.experts, QuantGroupedExperts)
    assert (model.experts.activation, model.experts.gated) == ("relu2", False)
    up = gated.gate_up_proj.quant_weight.dequantize().chunk(2, 1)[1]
    assert torch.equal(model.experts.up_proj.quant_weight.dequantize(), up)
    torch.testing.assert_close(model.experts.down_proj.state_dict(), gated.down_proj.state_dict())
