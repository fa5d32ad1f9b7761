"""int8 activations for published weights, MXFP4 and NVFP4 among them: asking, running, saving."""

import json

import pytest
import torch
from support.fixtures import schemes, version
from support.helpers import FIXTURES, assert_same_model, edit_config, relative_error
from support.tiny import token_ids

import qmoe
from qmoe.cli import main

FP4 = {
    "gpt-oss-mxfp4": "mxfp4",
    "ct-mxfp4": "mxfp4",
    "auto-round-mx": "mxfp4",
    "ct-nvfp4": "nvfp4",
    "modelopt-nvfp4": "nvfp4",
    "llmcompressor-fused-nvfp4": "nvfp4",
}


@pytest.mark.filterwarnings("ignore:.*only qmoe will read it")
@pytest.mark.parametrize("name", FP4)
def test_fp4_files_get_them_only_on_request(name, tmp_path):
    plain, model = qmoe.load(FIXTURES / name), qmoe.load(FIXTURES / name, activations="int8")
    assert FP4[name] in schemes(plain)
    assert schemes(model) == {scheme.replace("fp4", "fp4a8") for scheme in schemes(plain)}
    x = torch.randn(1, 20, model.config.hidden_size)
    assert 0 < relative_error(model.layers[0].mlp(x), plain.layers[0].mlp(x)) < 0.03

    qmoe.save(model, tmp_path)
    assert version(tmp_path) == 2
    assert_same_model(qmoe.load(tmp_path), model)
    assert_same_model(qmoe.load(tmp_path, activations="float"), plain)


@pytest.mark.parametrize("coding", ["mxfp4", "nvfp4"])
def test_the_presets_have_the_weights_of_the_float_ones(coding, tiny_folder):
    model = qmoe.load(tiny_folder, f"{coding}a8")
    assert schemes(model) == {f"{coding}a8", "w8a8"}
    assert_same_model(qmoe.load(tiny_folder, coding, activations="int8"), model)


def test_a_scale_per_token_is_saved_and_kept(tiny_folder, tmp_path):
    qmoe.save(model := qmoe.load(tiny_folder, "nvfp4a8-token"), tmp_path)
    assert schemes(model) == {"nvfp4a8-token", "w8a8-token"}
    assert_same_model(qmoe.load(tmp_path, activations="int8"), model)


def test_what_fp4_cannot_have_is_refused(tiny_folder, tmp_path):
    for scheme, error in ("mxfp4a8-static", "static"), ("nvfp4a8-g32", "group_size"):
        with pytest.raises(ValueError, match=f"{error}: expected"):
            qmoe.Scheme.parse(scheme)
    with pytest.raises(ValueError, match="load it with activations='int8' and no scheme"):
        qmoe.load(FIXTURES / "gpt-oss-mxfp4", "mxfp4a8")

    def make_static(config):
        for group in config["quantization_config"]["config_groups"].values():
            group["input_activations"] |= {"dynamic": False, "strategy": "tensor"}

    qmoe.save(qmoe.load(tiny_folder, "mxfp4a8"), tmp_path)
    edit_config(tmp_path, make_static)
    with pytest.raises(ValueError, match="mxfp4 weights with static int8 activations"):
        qmoe.load(tmp_path)


def test_steps_are_replayed_and_compiled(tiny_folder):
    overrides = {"layers.0.mlp": "nvfp4a8", "embed_tokens": "nvfp4a8", "*.o_proj": "mxfp4a8"}
    model, ids = qmoe.load(tiny_folder, "mxfp4a8", overrides=overrides), token_ids(1, 5)
    captured, cache, other = qmoe.capture(model), qmoe.KVCache(), qmoe.KVCache()
    for token in ids.split(1, dim=1):
        assert torch.equal(captured(token, cache), model._logits(token, other, False, None))
    block, x = model.layers[0].mlp, torch.randn(3, 64)
    assert torch.equal(torch.compile(block, backend="aot_eager", fullgraph=True)(x), block(x))


def test_inspect_names_the_commands_that_take_the_flag(tmp_path, capsys):
    source = str(FIXTURES / "ct-mxfp4")
    assert main(["inspect", source]) == 0
    assert "--activations int8, given to generate, chat, eval or bench," in capsys.readouterr().err
    assert main(["quantize", source, str(tmp_path), "--activations", "int8"]) == 0
    capsys.readouterr()
    assert main(["inspect", str(tmp_path), "--json"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["parts"]["experts"]["formats"] == ["mxfp4a8"]
    assert not err
