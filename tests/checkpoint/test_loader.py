"""What the loader promises for every kind of file."""

import json
from copy import deepcopy

import pytest
import torch
from safetensors.torch import save_file
from samples.make import OwnModel
from torch import nn

import qmoe
from qmoe.checkpoint._tensors import TensorFiles
from qmoe.functional import quantize_weight
from qmoe.layers import LinearWeightQuant


def assert_same_state(found, expected):
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["weights", "checkpoint", "adapters"])
@pytest.mark.parametrize("built_as", [None, "w8a16"])
def test_an_interrupted_read_changes_nothing(kind, built_as, tmp_path, monkeypatch):
    saved, model, path = OwnModel(tied=False), OwnModel(tied=False), tmp_path / "file.safetensors"
    if built_as:
        qmoe.quantize(model, built_as)
    load, options = qmoe.load_weights, {}
    if kind == "weights":
        qmoe.quantize(saved, "w4a8")
        qmoe.save_weights(saved, path)
    elif kind == "checkpoint":
        save_file(saved.state_dict(), path)
        options = {"names": {}}
    else:
        qmoe.add_lora(saved := deepcopy(model), 2)
        qmoe.save_lora(saved, path)
        load = qmoe.load_lora
    before, read, reads = deepcopy(model), TensorFiles.read, []

    def interrupted(files, name, *checks):
        reads.append(name)
        if len(reads) == 8:
            raise KeyboardInterrupt
        return read(files, name, *checks)

    monkeypatch.setattr(TensorFiles, "read", interrupted)
    with pytest.raises(KeyboardInterrupt):
        load(model, path, **options)
    assert repr(model) == repr(before)
    assert_same_state(model, before)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_tied_head_gets_the_bias_that_is_stored_without_its_weight(device, tmp_path):
    weight, bias = quantize_weight(torch.randn(12, 32), "w8a16"), torch.randn(12)
    tensors = {"0.codes": weight.codes, "0.scale": weight.scale, "1.bias": bias}
    save_file(tensors, tmp_path / "model.safetensors")
    config = {"quantization_config": {"quant_method": "qmoe", "schemes": {"w8a16": ["re:0"]}}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = nn.Sequential(nn.Embedding(12, 32), nn.Linear(32, 12)).to(device)
    model[1].weight = model[0].weight
    qmoe.load_weights(model, tmp_path)
    assert_same_state(model[1], LinearWeightQuant.from_quant_weight(weight, bias))
    assert model[1].weight is model[0].weight


def test_a_subclass_of_a_quantized_layer_is_quantized_like_its_base(tmp_path):
    class Mine(LinearWeightQuant):
        pass

    saved, layer = nn.Linear(32, 4), Mine(32, 4, scheme="w8a8")
    save_file(saved.state_dict(), tmp_path / "f.safetensors")
    qmoe.load_weights(layer, tmp_path / "f.safetensors", {})
    assert_same_state(layer, LinearWeightQuant.from_float(saved, "w8a8"))
