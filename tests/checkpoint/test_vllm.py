"""`save(target="vllm")`. test_in_vllm.py checks these facts against vLLM itself."""

import re

import pytest
import torch
from every_family import write_float
from safetensors.torch import load_file
from support import families, hybrids
from support.tiny import token_ids

import qmoe
import qmoe.hf
from qmoe.checkpoint import overrides_for_target, read_config
from qmoe.layers import QuantEmbedding

pytestmark = pytest.mark.filterwarnings("ignore:this folder is for vLLM")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    root = tmp_path_factory.mktemp("float")
    return lambda case: root / case if (root / case).exists() else write_float(case, root / case)


def saved(model, folder):
    qmoe.save(model, folder, target="vllm")
    return read_config(folder), load_file(folder / "model.safetensors")


def schemes_of(model):
    return {name: m.scheme for name, m in model.named_modules() if getattr(m, "scheme", None)}


@pytest.mark.parametrize(
    ("case", "scheme"),
    [
        ("granitemoe", "w4a16"),
        ("mixtral", "w8a8-token"),
        ("mixtral", "fp8a8"),
        ("minimax_m2", "w4a16-g128-asym"),
        ("lfm2_moe", "nvfp4"),
        ("deepseek_v32", "w8a16"),
        ("gpt_oss", "mxfp4"),
    ],
)
def test_a_folder_that_was_planned_for_it_opens_as_the_same_model(source, tmp_path, case, scheme):
    overrides = overrides_for_target("vllm", read_config(source(case)), scheme)
    model = qmoe.load(source(case), scheme, overrides=overrides)
    saved(model, tmp_path)
    again, tokens = qmoe.load(tmp_path), token_ids(2, 9)
    assert schemes_of(again) == schemes_of(model)
    assert again(tokens).equal(model(tokens))


def test_what_vllm_wants_in_float_keeps_its_values(source, tmp_path):
    model = qmoe.load(source("deepseek_v32"), "w4a16")
    _, tensors = saved(model, tmp_path)
    assert isinstance(model.embed_tokens, QuantEmbedding)
    for name in "model.embed_tokens", "lm_head", "model.layers.1.self_attn.indexer.wk":
        layer = model.get_submodule(name.removeprefix("model."))
        assert tensors[f"{name}.weight"].equal(layer.quant_weight.dequantize())


def test_the_config_has_the_keys_that_transformers_takes_for_granted(source, tmp_path):
    assert "scoring_func" not in read_config(source("deepseek_v32"))
    config, _ = saved(qmoe.load(source("deepseek_v32")), tmp_path)
    assert (config["scoring_func"], config["topk_method"]) == ("sigmoid", "noaux_tc")
    assert "quantization_config" not in config


def test_int8_for_int8_activations_is_not_packed(source, tmp_path):
    config, tensors = saved(qmoe.load(source("mixtral"), "w8a8-token"), tmp_path)
    assert config["quantization_config"]["format"] == "int-quantized"
    assert tensors["model.layers.0.block_sparse_moe.experts.0.w1.weight"].dtype == torch.int8


def test_minimax_experts_are_targeted_under_both_names(source, tmp_path):
    config, _ = saved(qmoe.load(source("minimax_m2"), "w4a16"), tmp_path)
    groups = config["quantization_config"]["config_groups"].values()
    (targets,) = (group["targets"] for group in groups if group["weights"]["num_bits"] == 4)
    for block in "mlp", "block_sparse_moe":
        assert any(re.match(t[3:], f"model.layers.2.{block}.experts.0.w3") for t in targets)


def test_nvfp4_gate_and_up_must_share_a_global_scale(source, tmp_path):
    """As they do after calibration too."""
    model = qmoe.load(source("mixtral"), "nvfp4", calibration=token_ids(4, 64))
    saved(model, tmp_path)
    model.layers[1].mlp.experts.gate_up_proj.quant_weight.row_scale[2, 128:] *= 2
    with pytest.raises(ValueError, match=r"experts\.2 has different global scales for gate and up"):
        saved(model, tmp_path)


def test_gpt_oss_is_written_as_openai_does(source, tmp_path):
    config, tensors = saved(qmoe.load(source("gpt_oss"), "mxfp4"), tmp_path)
    assert config["quantization_config"]["quant_method"] == "mxfp4"
    assert tensors["model.layers.0.mlp.experts.gate_up_proj_blocks"].shape == (4, 256, 4, 16)
    assert tensors["model.layers.0.self_attn.q_proj.weight"].is_floating_point()


@pytest.mark.parametrize(
    ("case", "scheme", "nearest"),
    [
        ("mixtral", "w4a8", "w4a16"),
        ("mixtral", "w4a8-g128-token", "w4a16-g128"),
        ("mixtral", "w8a8", "w8a8-token"),
        ("mixtral", "w8a8-g32-token", "w8a16-g32"),
        ("mixtral", "w8a16-asym", "w8a16"),
        ("mixtral", "w4a16-g16-asym", "w4a16-asym"),
        ("mixtral", "fp8", "fp8a8"),
        ("mixtral", "fp8a8-channel", "fp8a8"),
        ("mixtral", "hif8", "w8a16"),
        ("mixtral", "w4a8-table", "w4a16"),
        ("mixtral", "w2a16", "w4a16"),
        ("qwen3_5_text dense", "nvfp4", "w4a16"),
        ("mixtral", "nvfp4a8", "nvfp4"),
        ("gpt_oss", "w4a16", "mxfp4"),
        ("gpt_oss", "mxfp4a8", "mxfp4"),
    ],
)
def test_a_refusal_names_the_nearest_scheme(source, tmp_path, case, scheme, nearest):
    message = rf"as {scheme}, since .*; the nearest scheme that it takes is {nearest}(\.|$)"
    with pytest.raises(ValueError, match=message):
        overrides_for_target("vllm", read_config(source(case)), scheme)
    with pytest.raises(ValueError, match=message):
        saved(qmoe.load(source(case), scheme), tmp_path / "out")
    assert not any(tmp_path.iterdir())
    saved(qmoe.load(source(case), nearest), tmp_path / "out")


def test_a_refusal_says_how_to_keep_the_weights(source, tmp_path):
    qmoe.save(model := qmoe.load(source("mixtral"), "w4a8"), tmp_path)
    with pytest.raises(ValueError, match="activations='float', these same weights are w4a16"):
        saved(model, tmp_path)
    saved(qmoe.load(tmp_path, activations="float"), tmp_path)


@pytest.mark.parametrize(
    ("changes", "scheme", "overrides", "message"),
    [
        ({"intermediate_size": 192}, "w4a16-g128", None, "multiple of 128; .* is w4a16-g64$"),
        ({"intermediate_size": 192}, "fp8a8", None, "whole blocks; .* is w8a16"),
        ({"hidden_size": 192}, "w8a16", None, "hidden size .* is w8a16-g64$"),
        ({"intermediate_size": 100, "hidden_size": 72}, "w4a16", None, "leave it in float"),
        ({}, "w4a16", {"*.k_proj": None}, "q_proj, which is w8a16, and k_proj, which is float"),
        (
            {"model_type": "gpt_oss", "head_dim": 32},
            "mxfp4",
            {"layers.0.mlp": None},
            "in all layers or none",
        ),
        ({"model_type": "another"}, "w4a8", None, "that it takes is w4a16"),
    ],
)
def test_sizes_and_overrides_are_checked_from_the_config(
    source, changes, scheme, overrides, message
):
    with pytest.raises(ValueError, match=message):
        overrides_for_target("vllm", read_config(source("mixtral")) | changes, scheme, overrides)


def test_fp8_scales_by_rows_are_refused(source, tmp_path):
    model = qmoe.load(source("mixtral"), "fp8a8")
    model.layers[0].self_attn.o_proj.quant_weight.scale[1] *= 2
    with pytest.raises(ValueError, match="o_proj has scales by rows"):
        saved(model, tmp_path)


def test_offsets_between_codes_are_refused(source, tmp_path):
    model = qmoe.load(source("mixtral"), "w4a16-asym")
    model.layers[0].mlp.experts.down_proj.quant_weight.offset.fill_(20)
    with pytest.raises(ValueError, match="not whole codes, which vLLM cannot follow"):
        saved(model, tmp_path)


def test_an_unknown_target_is_refused(source, tmp_path):
    with pytest.raises(ValueError, match="target: expected 'vllm', 'mmap' or None, got 'sglang'"):
        qmoe.save(qmoe.load(source("mixtral")), tmp_path, target="sglang")


@pytest.mark.parametrize(("case", "scheme"), [("mixtral", "w8a8-token"), ("gpt_oss", "mxfp4")])
def test_a_transformers_model_gives_the_same_tensors(source, tmp_path, case, scheme):
    _, expected = saved(qmoe.load(source(case), scheme), tmp_path / "decoder")
    _, found = saved(qmoe.hf.from_pretrained(source(case), scheme), tmp_path / "hf")
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert qmoe.hf.from_pretrained(tmp_path / "hf")(token_ids(1, 3)).logits.isfinite().all()


def test_a_family_that_the_decoder_lacks_is_warned_of(tmp_path):
    config = {"model_type": "phimoe", "num_local_experts": 3, "num_hidden_layers": 1}
    model = hybrids.randomized(families.COMMON | config)
    qmoe.quantize(model, "w4a16")
    with pytest.warns(UserWarning, match="names and joins the layers of this phimoe"):
        saved(model, tmp_path)
