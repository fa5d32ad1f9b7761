"""Experts whose two projections have different schemes."""

import pytest
import torch
from support import tiny
from support.helpers import assert_same_model, relative_error

import qmoe
import qmoe.hf
from qmoe.cli import main

DOWN = {"*.experts.down_proj": "w8a16"}
MIXED = [("w4a8", "w8a16")] * 2


def pairs(model):
    found = [m for m in model.modules() if isinstance(m, qmoe.layers.QuantGroupedExperts)]
    return [(str(m.scheme), str(m.down_proj.scheme)) for m in found]


@pytest.fixture
def model(tiny_folder):
    return qmoe.load(tiny_folder, "w4a8", overrides=DOWN)


def test_each_is_rounded_as_with_its_scheme_alone(model, tiny_folder):
    for matrix, scheme in (("gate_up_proj", "w4a8"), ("down_proj", "w8a16")):
        name = f"layers.1.mlp.experts.{matrix}"
        both = model, qmoe.load(tiny_folder, scheme)
        assert torch.equal(*(m.get_submodule(name).quant_weight.dequantize() for m in both))
    report = qmoe.quantize(in_place := qmoe.load(tiny_folder), "w4a8", overrides=DOWN)
    assert str(report.converted["layers.0.mlp.experts.down_proj"]) == "w8a16"
    assert_same_model(in_place, model)


def test_the_last_match_wins(tiny_folder):
    overrides = {**DOWN, "layers.0": "fp8", "layers.1.mlp.experts.gate_up_proj": "mxfp4"}
    found = pairs(qmoe.load(tiny_folder, "w4a8", overrides=overrides))
    assert found == [("fp8", "fp8"), ("mxfp4", "w8a16")]


def test_a_pattern_that_does_not_name_the_experts_is_for_linear_layers(tiny_folder):
    found = pairs(qmoe.load(tiny_folder, "w4a8", overrides={"*_proj": "fp8"}))
    assert found == [("w4a8", "w4a8")] * 2


def test_calibration(tiny_folder):
    options = {"overrides": DOWN, "calibration": tiny.token_ids(512)}
    qmoe.quantize(in_place := qmoe.load(tiny_folder), "w4a8", **options)
    assert pairs(in_place) == MIXED
    assert_same_model(qmoe.load(tiny_folder, "w4a8", **options), in_place)


def test_adapters_train_and_merge(model):
    qmoe.add_lora(model, 2)
    model(ids := tiny.token_ids(1, 16)).square().mean().backward()
    experts = model.layers[0].mlp.experts
    with torch.no_grad():
        before = model(ids)
        for factor in (experts.gate_up_B, experts.down_B):
            assert factor.grad.any()
            factor.normal_(std=0.5)
        adapted = model(ids)
        qmoe.merge_lora(model)
        assert relative_error(model(ids), adapted) < relative_error(before, adapted) / 2
    assert pairs(model) == MIXED


def test_a_saved_folder_takes_its_own_overrides_and_no_others(model, tmp_path, capsys):
    qmoe.save(model, tmp_path)
    assert_same_model(qmoe.load(tmp_path, "w4a8", overrides=DOWN), model)
    with pytest.raises(ValueError, match=r"w4a8 was asked for, but .* already quantized as w8a16"):
        qmoe.load(tmp_path, "w4a8")
    main(["inspect", str(tmp_path)])
    assert "w4a8, w8a16" in capsys.readouterr().out


def test_a_float_checkpoint_keeps_the_schemes_of_the_layers_that_it_fills(model, tiny_folder):
    qmoe.load_weights(model, tiny_folder)
    assert pairs(model) == MIXED


def test_inside_transformers(model, tiny_folder, tmp_path):
    theirs, ids = qmoe.hf.from_pretrained(tiny_folder, "w4a8", overrides=DOWN), tiny.token_ids(1, 8)
    theirs.save_pretrained(tmp_path)
    again = qmoe.hf.from_pretrained(tmp_path, "w4a8", overrides=DOWN)
    assert pairs(theirs) == pairs(again) == MIXED
    assert again(ids).logits.equal(theirs(ids).logits)
    assert_same_model(qmoe.load(tmp_path), model)


def test_vllm_is_refused_them(tiny_folder, tmp_path):
    message = "vLLM joins .*experts.0.up_proj, which is w4a16, and down_proj, which is w8a16"
    overrides = {"*.experts.down_proj": "w8a16-g32"}
    with pytest.raises(ValueError, match=message):
        qmoe.save(qmoe.load(tiny_folder, "w4a16", overrides=overrides), tmp_path, target="vllm")
    config = qmoe.checkpoint.read_config(tiny_folder)
    with pytest.raises(ValueError, match=message):
        qmoe.checkpoint.overrides_for_target("vllm", config, "w4a16", overrides)
