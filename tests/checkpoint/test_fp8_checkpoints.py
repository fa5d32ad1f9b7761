"""FP8 activations in whole models: asking for them, running them, and saving them."""

import json

import pytest
import torch
from support.fixtures import schemes, version
from support.helpers import FIXTURES, assert_same_model, edit_config, needs_kernels, relative_error
from support.tiny import token_ids

import qmoe
from qmoe.cli import main


@pytest.mark.parametrize("name", ["fp8-block", "fp8-fused", "ct-fp8-block", "ct-fp8-tensor"])
def test_published_files_get_them_only_on_request(name, tmp_path):
    plain, model = qmoe.load(FIXTURES / name), qmoe.load(FIXTURES / name, activations="fp8")
    assert {scheme.partition("-")[0] for scheme in schemes(plain)} == {"fp8"}
    assert schemes(model) == {scheme.replace("fp8", "fp8a8") for scheme in schemes(plain)}
    x = torch.randn(1, 20, model.config.hidden_size)
    assert 0 < relative_error(model.layers[0].mlp(x), plain.layers[0].mlp(x)) < 0.1

    qmoe.load_weights(own := qmoe.models.Decoder(model.config), FIXTURES / name, activations="fp8")
    assert schemes(own) == schemes(model)
    qmoe.save(model, tmp_path)
    assert_same_model(qmoe.load(tmp_path), model)
    assert_same_model(qmoe.load(tmp_path, activations="float"), plain)


@pytest.mark.parametrize("record", [{}, {"qmoe": {"format_version": 1}}])
def test_the_same_config_from_another_library_stays_in_float(record, tiny_folder, tmp_path):
    """One that started from a float folder of qmoe's passes its record on."""
    qmoe.save(qmoe.load(tiny_folder, "fp8a8"), tmp_path)
    edit_config(tmp_path, lambda config: (config.pop("qmoe"), config.update(record)))
    assert schemes(qmoe.load(tmp_path)) == {"fp8"}


@pytest.mark.filterwarnings("ignore:.*only qmoe will read it")
@pytest.mark.parametrize(
    ("scheme", "other", "expected"),
    [("fp8a8", "fp8", 2), ("w4a8", "fp8a8-channel", 2), ("fp8a8", "hif8", 2), ("fp8", "w8a8", 1)],
)
def test_only_folders_that_need_it_get_version_2(scheme, other, expected, tiny_folder, tmp_path):
    model = qmoe.load(tiny_folder, scheme, overrides={"layers.1.self_attn": other})
    qmoe.save(model, tmp_path)
    assert version(tmp_path) == expected
    assert_same_model(qmoe.load(tmp_path), model)


def test_the_option_changes_only_fp8_weights(tiny_folder):
    overrides = {"*.q_proj": "w8a8-token", "*.k_proj": "w4a16", "*.v_proj": "hif8"}
    model = qmoe.load(tiny_folder, "fp8", overrides=overrides, activations="fp8")
    assert schemes(model) == {"fp8a8", *overrides.values()}
    assert_same_model(model, qmoe.load(tiny_folder, "fp8a8", overrides=overrides))


def test_what_cannot_have_them_is_refused(tiny_folder, tmp_path):
    for folder, found in ((tiny_folder, "float weights"), (FIXTURES / "ct-nvfp4", "nvfp4")):
        with pytest.raises(ValueError, match=f"activations: fp8 needs fp8 weights.* has {found}"):
            qmoe.load(folder, activations="fp8")
    qmoe.save(qmoe.load(tiny_folder, "fp8"), tmp_path)
    with pytest.raises(ValueError, match="load it with activations='fp8' and no scheme"):
        qmoe.load(tmp_path, "fp8a8")
    with pytest.raises(ValueError, match="activations: int8 needs integer weights"):
        qmoe.load(tmp_path, activations="int8")


def test_calibration_gives_the_weights_of_fp8(tiny_folder):
    data = qmoe.Calibration(token_ids(4, 64), tokens=256, window=64)
    model, plain = (qmoe.load(tiny_folder, name, calibration=data) for name in ("fp8a8", "fp8"))
    assert schemes(model) == {"fp8a8"}
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert_same_model(qmoe.load(tiny_folder, "fp8", calibration=data, activations="fp8"), model)


@needs_kernels
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_replayed_step_rounds_its_own_activations(dtype, tiny_folder):
    model, tokens = qmoe.load(tiny_folder, "fp8a8", dtype=dtype), token_ids(1, 6).split(1, dim=1)
    captured, cache, other = qmoe.capture(model), qmoe.KVCache(), qmoe.KVCache()
    for token in tokens:
        assert torch.equal(captured(token, cache), model._logits(token, other, False, None))
    assert captured.status.how == "replayed"


def test_adapters_start_as_the_model_and_learn(tiny_folder):
    model, ids = qmoe.load(tiny_folder, "fp8a8"), token_ids(2, 9)
    before, parameters = model(ids), qmoe.add_lora(model, 2)
    logits = model(ids)
    assert torch.equal(logits, before)
    logits.square().mean().backward()
    assert all(parameter.grad.isfinite().all() for parameter in parameters)
    assert all(p.grad.any() for name, p in model.named_parameters() if name.endswith("_B"))


def test_the_command(tiny_folder, tmp_path, capsys):
    assert main(["quantize", str(tiny_folder), str(tmp_path), "--scheme", "fp8a8"]) == 0
    capsys.readouterr()
    assert main(["inspect", str(tmp_path), "--json"]) == 0
    parts = json.loads(capsys.readouterr().out)["parts"]
    assert [parts[part]["formats"] for part in ("experts", "embedding")] == [["fp8a8"]] * 2
    options = ["--activations", "fp8", "--prompt-tokens", "4", "--new-tokens", "2"]
    assert main(["bench", str(FIXTURES / "fp8-block"), *options]) == 0
    assert main(["bench", str(tiny_folder), *options]) == 1
    assert "fp8 needs fp8 weights" in capsys.readouterr().err
