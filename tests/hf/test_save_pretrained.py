"""Saving transformers' models that are on qmoe's layers."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file
from support import families
from support.helpers import FIXTURES, relative_error
from support.tiny import reference_model
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedModel

import qmoe
from qmoe.hf import QmoeConfig, from_pretrained

IDS = torch.arange(3, 27).view(2, 12)


def assert_comes_back(model, folder):
    kinds = "attn_implementation", "experts_implementation"
    again = from_pretrained(folder, **{kind: getattr(model.config, f"_{kind}") for kind in kinds})
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert torch.equal(again(IDS).logits, model(IDS).logits)


@pytest.fixture
def model():
    qmoe.quantize(model := reference_model(), "w4a16")
    return model


@pytest.mark.filterwarnings("ignore:.*only qmoe will read it")
@pytest.mark.parametrize(
    ("case", "scheme", "skip"),
    [
        ("mixtral", "w4a16-asym", ()),
        ("mixtral", "hif8", "*.0.mlp.experts"),
        ("gpt_oss", "mxfp4", ()),
        ("deepseek_v3", "nvfp4", "*.q_a_proj"),
    ],
)
def test_both_loaders_open_it(case, scheme, skip, tmp_path):
    qmoe.quantize(model := families.reference_model(case), scheme, skip=skip)
    model.save_pretrained(tmp_path)
    assert_comes_back(model, tmp_path)
    assert relative_error(qmoe.load(tmp_path)(IDS), model(IDS).logits) < 1e-5


@pytest.mark.filterwarnings("ignore:.*only qmoe will read it")
@pytest.mark.parametrize("name", ["gptq-actorder", "msmodelslim-shifted", "gpt-oss-mxfp4"])
def test_a_packed_checkpoint_is_saved_without_loss(name, tmp_path):
    (model := from_pretrained(FIXTURES / name)).save_pretrained(tmp_path)
    assert_comes_back(model, tmp_path)


@pytest.mark.parametrize("case", ["granitemoe", "mixtral"])
def test_it_writes_the_tensors_that_qmoe_save_does(case, tmp_path):
    model = reference_model() if case == "granitemoe" else families.reference_model(case)
    model.save_pretrained(source := tmp_path / "float")
    qmoe.save(qmoe.load(source, "w4a8"), tmp_path / "decoder")
    model = AutoModelForCausalLM.from_pretrained(source, quantization_config=QmoeConfig("w4a8"))
    model.save_pretrained(tmp_path / "ours")
    ours, theirs = (load_file(tmp_path / n / "model.safetensors") for n in ("ours", "decoder"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_a_call_like_trainers(model, tmp_path):
    (tmp_path / "optimizer.pt").write_text("mine")
    model.save_pretrained(tmp_path / "other rank", is_main_process=False)
    model.generation_config.max_new_tokens = 7
    model.save_pretrained(tmp_path)
    other = copy.deepcopy(model)
    for tensor in other.model.norm.weight, other.lm_head.antiquant_scale:
        tensor.data *= 2
    model.save_pretrained(tmp_path, state_dict=other.state_dict(), safe_serialization=True)
    assert_comes_back(other, tmp_path)
    names = {"optimizer.pt", "config.json", "generation_config.json", "model.safetensors"}
    assert {path.name for path in tmp_path.iterdir()} == names
    assert from_pretrained(tmp_path).generation_config.max_new_tokens == 7
    assert json.loads((tmp_path / "config.json").read_text())["qmoe"]["format_version"] == 1


@pytest.mark.parametrize("loaded", [False, True])
def test_saving_the_config_as_well_keeps_the_folder_readable(loaded, model, tmp_path):
    model.save_pretrained(tmp_path)
    model = from_pretrained(tmp_path) if loaded else model
    before = json.loads((tmp_path / "config.json").read_text())
    model.config.use_cache = False
    model.config.save_pretrained(tmp_path)
    after = json.loads((tmp_path / "config.json").read_text())
    for key in "qmoe", "quantization_config", "experts_implementation":
        assert after[key] == before[key]
    assert after["use_cache"] is False
    assert_comes_back(model, tmp_path)
    (floats := reference_model()).save_pretrained(tmp_path)
    assert_comes_back(floats, tmp_path)


def test_a_model_of_which_a_part_was_quantized(tmp_path):
    qmoe.quantize((model := reference_model()).model.layers[1], "w8a8")
    model.save_pretrained(tmp_path)
    assert_comes_back(model, tmp_path)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda m: qmoe.add_lora(m, 2), {}, "has adapters"),
        (lambda m: m.model.add_module("extra", nn.Linear(2, 2)), {}, "model.extra.weight"),
        (lambda m: m.model.layers.pop(1), {}, "not as model.config describes"),
        (lambda m: m.model.norm.weight.data.fill_(torch.nan), {}, "norm.weight: holds NaN"),
        (lambda m: None, {"state_dict": {}}, "state_dict: expected the model's own"),
        (lambda m: None, {"variant": "a"}, "variant: is not supported"),
    ],
)
def test_what_would_not_load_is_not_saved(change, options, message, model, tmp_path):
    change(model)
    with pytest.raises(ValueError, match=message):
        model.save_pretrained(tmp_path, **options)
    assert not list(tmp_path.iterdir())


def test_a_float_checkpoint_is_not_overwritten(model, tmp_path):
    reference_model().save_pretrained(tmp_path)
    with pytest.raises(FileExistsError, match="qmoe did not write"):
        model.save_pretrained(tmp_path)


def test_transformers_own_method_writes_no_codes(model, tmp_path):
    """As in a process that has unpickled the model, and has not imported `qmoe.hf`."""
    with pytest.raises(ValueError, match=r"Import qmoe\.hf first"):
        PreTrainedModel.save_pretrained.__wrapped__(model, tmp_path)
    assert not list(tmp_path.glob("*.safetensors"))
