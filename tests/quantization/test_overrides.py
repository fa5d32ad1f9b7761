"""Schemes for single modules."""

import json

import pytest
from compressed_tensors.utils.match import match_name
from safetensors.torch import load_file
from support import families
from support.helpers import assert_same_model
from transformers import AutoModelForCausalLM

import qmoe
from qmoe.hf import QmoeConfig

MIXED = {
    "*.self_attn": "w4a16-asym",
    "*.o_proj": "fp8",
    "layers.1.mlp": None,
    "layers.2.*.experts": "w8a8-token",
    "layers.2.*.experts.down_proj": "w4a8",
    "embed_tokens": "float",
}


def schemes(model):
    return {name: str(m.scheme) for name, m in model.named_modules() if hasattr(m, "scheme")}


def test_the_last_match_wins_and_routers_stay(tiny_folder):
    overrides = {"layers.0": "w4a16", "*.o_proj": "fp8", "layers.1.self_attn": None}
    report = qmoe.quantize(model := qmoe.load(tiny_folder), "w4a8", overrides=overrides)
    assert {name: str(scheme) for name, scheme in report.converted.items()} == {
        "embed_tokens": "w8a8",
        **{f"layers.0.self_attn.{part}_proj": "w4a16" for part in "qkv"},
        "layers.0.self_attn.o_proj": "fp8",
        "layers.0.mlp.experts": "w4a16",
        "layers.1.mlp.experts": "w4a8",
    }
    assert report.skipped["layers.1.self_attn.o_proj"] == "skipped on request"
    assert_same_model(qmoe.load(tiny_folder, "w4a8", overrides=overrides), model)


def test_without_a_scheme_the_rest_stays_in_float(tiny_folder):
    model = qmoe.load(tiny_folder, overrides={"layers.1.*.q_proj": "w8a8"})
    assert schemes(model) == {"layers.1.self_attn.q_proj": "w8a8"}


def test_float_cannot_be_had_from_a_quantized_checkpoint(tiny_folder, tmp_path):
    qmoe.save(qmoe.load(tiny_folder, "w8a8"), tmp_path)
    with pytest.raises(ValueError, match=r"float was asked for, but .*q_proj is already quantized"):
        qmoe.load(tmp_path, "w8a8", overrides={"*.q_proj": None})


def test_skip_outranks_overrides(tiny_folder):
    model = qmoe.load(tiny_folder)
    qmoe.quantize(model, None, skip="layers.0", overrides={"*.q_proj": "w8a8"})
    assert list(schemes(model)) == ["layers.1.self_attn.q_proj"]


@pytest.mark.parametrize("case", [case for case in families.CASES if " " not in case])
def test_they_survive_saving(case, tmp_path):
    families.reference_model(case).save_pretrained(tmp_path / "float")
    model = qmoe.load(tmp_path / "float", "w4a8", overrides=MIXED)
    qmoe.save(model, tmp_path / "mixed")
    qmoe.save_weights(model, tmp_path / "file")
    qmoe.load_weights(from_file := qmoe.models.Decoder(model.config), tmp_path / "file")
    for again in (qmoe.load(tmp_path / "mixed"), from_file):
        assert schemes(again) == schemes(model)
        assert_same_model(again, model)

    # By compressed-tensors' rules, a module has one group if it has scales, and otherwise none.
    config = json.loads((tmp_path / "mixed" / "config.json").read_text())["quantization_config"]
    tensors = load_file(tmp_path / "mixed" / "model.safetensors")
    for module in {name.rpartition(".")[0] for name in tensors}:
        groups = [g["targets"] for g in config["config_groups"].values()]
        count = sum(any(match_name(module, target) for target in targets) for targets in groups)
        assert count == (f"{module}.weight_scale" in tensors), module


def test_inside_transformers(tiny_folder):
    config = QmoeConfig("w4a8", overrides={"*.self_attn": "w8a16", "*.o_proj": "fp8"})
    config = QmoeConfig.from_dict(json.loads(config.to_json_string(use_diff=False)))
    found = schemes(AutoModelForCausalLM.from_pretrained(tiny_folder, quantization_config=config))
    assert [found[f"model.layers.0.self_attn.{p}_proj"] for p in "qo"] == ["w8a16", "fp8"]


@pytest.mark.parametrize(
    ("overrides", "error", "message"),
    [
        ({"attention": "w8a8"}, ValueError, r"there are embed_tokens, layers.\*.self_attn.q_proj"),
        ({"attention": None}, ValueError, "'attention' matches no layer"),
        ({"*.router": "w8a8"}, ValueError, "matches no layer that can be quantized"),
        ({"*.down_proj": "w8a8"}, ValueError, r"layers.\*.mlp.experts"),
        ({"*.experts.up_proj": "w8a8"}, ValueError, r"layers.\*.mlp.experts.gate_up_proj"),
        ({"*.experts.down_proj": None}, ValueError, r"leave layers.0.mlp.experts.down_proj in f"),
        ({"lm_head": "w4a8"}, ValueError, "matches no layer"),
        ({"*": None}, ValueError, "leave every layer in float"),
        ({"*.experts": "w3"}, ValueError, "unknown scheme 'w3'"),
        (["*.experts=w8a8"], TypeError, "overrides: expected a dict"),
    ],
)
def test_mistakes_are_named(overrides, error, message, tiny_folder):
    with pytest.raises(error, match=message):
        qmoe.load(tiny_folder, "w4a8", overrides=overrides)
