"""A format's keys and stray tensors: each is obeyed, harmless, or refused by name."""

import pytest
import torch
from safetensors.torch import load_file
from support.fixtures import ATTENTION, EXPERTS
from support.helpers import FIXTURES, assert_same_model, edit_config, edit_tensors, relative_error

import qmoe
from qmoe.checkpoint._checkpoint import Checkpoint
from qmoe.checkpoint._summary import summarize

Q = f"{ATTENTION}.q_proj"
DESCRIPTION = "quant_model_description.json"
FP8 = {"type": "float", "num_bits": 8, "strategy": "tensor"}
INT8 = FP8 | {"type": "int"}


def set_options(folder, changes):
    """None removes a key."""

    def change(config):
        options = config.get("quantization_config", config)
        options |= changes
        for key in [key for key, value in changes.items() if value is None]:
            del options[key]

    edit_config(folder, change, DESCRIPTION if "msmodelslim" in folder.name else "config.json")


def add_group(folder, **group):
    edit_config(folder, lambda c: c["quantization_config"]["config_groups"].update(added=group))


def transforms(*locations, **more):
    uses = [{"targets": ["Linear"], "location": location} for location in locations]
    return {
        "transform_config": {"config_groups": {"R": {"type": "hadamard", "apply": uses} | more}}
    }


def q_weight(folder):
    return qmoe.load(folder).layers[0].self_attn.q_proj.quant_weight


def test_every_spelling_of_attention_and_cache_scales_is_skipped(copy):
    suffixes = """
        q_scale k_scale v_scale kv_scale attn.k_scale attn.prob_scale q_zero_point k_zero_point
        v_zero_point k_global_scale k_proj.k_scale v_proj.v_scale k_proj.k_bias v_proj.v_bias
        qkv_proj.k_scale qkqkv_proj.v_scale q_proj.output_scale k_proj.output_scale
        v_proj.output_zero_point prob_output_scale q.scale k_cache.scale v_cache.scale
        k_proj.kv_cache_scale v_proj.kv_cache_offset fa_q.scale fa_k.offset
    """
    scales = {f"{ATTENTION}.{suffix}": torch.tensor(0.03) for suffix in suffixes.split()}
    edit_tensors(folder := copy("fp8-block"), scales)
    assert_same_model(qmoe.load(folder), qmoe.load(FIXTURES / "fp8-block"))
    with Checkpoint(folder) as files, Checkpoint(FIXTURES / "fp8-block") as plain:
        found, expected = summarize(files)["attention"], summarize(plain)["attention"]
    assert (found.formats, found.weights) == (expected.formats, expected.weights)


@pytest.mark.parametrize("tensor", [f"{Q}.scale", f"{Q}.heads_rotation", f"{EXPERTS}.novices"])
def test_tensors_that_only_resemble_those_are_refused(tensor, copy):
    edit_tensors(folder := copy("fp8-block"), {tensor: torch.ones(2)})
    with pytest.raises(ValueError, match=f"{tensor}: in the checkpoint but not in the model"):
        qmoe.load(folder)


@pytest.mark.parametrize(
    "group",
    [
        {"targets": ["Qwen3MoeAttention"], "weights": None, "input_activations": FP8},
        {"targets": ["re:.*self_attn$"], "input_activations": INT8, "format": "dense"},
        {"targets": ["re:.*k_proj", "re:.*v_proj"], "weights": None, "output_activations": INT8},
    ],
)
def test_a_config_group_for_attention_needs_no_weights(group, copy):
    add_group(folder := copy("ct-fp8-tensor"), **group)
    assert_same_model(qmoe.load(folder), qmoe.load(FIXTURES / "ct-fp8-tensor"))


@pytest.mark.parametrize("key", ["input_activations", "output_activations"])
def test_integer_activations_without_weights_are_refused_outside_attention(key, copy):
    add_group(folder := copy("ct-w8a8"), targets=["lm_head"], **{key: INT8})
    with pytest.raises(ValueError, match=f"{key} of .*lm_head.* type = 'int'"):
        qmoe.load(folder)


@pytest.mark.parametrize(
    "options",
    [
        {"quant_method": "compressed-tensors", "format": "dense", "kv_cache_scheme": FP8},
        {"quant_method": "modelopt", "kv_cache_scheme": FP8},
    ],
)
def test_a_file_may_quantize_only_its_cache(options, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 8, "num_layers": 1, "num_heads": 2}
    config = qmoe.models.DecoderConfig(vocab_size=9, num_experts=2, top_k=2, **sizes)
    qmoe.save(qmoe.models.Decoder(config), tmp_path)
    expected = qmoe.load(tmp_path)
    edit_config(tmp_path, lambda c: c.update(quantization_config=options))
    edit_tensors(tmp_path, {f"{ATTENTION}.k_scale": torch.ones(1)})
    assert_same_model(qmoe.load(tmp_path), expected)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("auto-round", {"packing_format": None, "bits": None, "sym": None, "data_type": None}),
        ("auto-round-asym", {"packing_format": "auto_round"}),
        ("auto-round", {"packing_format": "auto_round:gptq", "act_bits": 32}),
        ("auto-round", {"packing_format": "auto", "rotation_config": {}}),
        ("auto-round", {"extra_config": {ATTENTION + ".v": {"bits": 8, "sym": None}}}),
        ("auto-round-mx", {"packing_format": None}),
        ("gptq-v2", {"quant_method": "auto-round", "backend": "auto_round:gptqmodel"}),
        ("awq", {"quant_method": "auto-round", "packing_format": "auto_round:awq"}),
        ("awq", {"bits": None, "group_size": None, "w_bit": 4, "q_group_size": 32}),
        ("ct-w8a8", transforms("weight_input", "weight_output")),
        ("ct-w8a8", {"moe_sparsity_config": {"method": "prune", "num_experts": [3]}}),
        ("modelopt-nvfp4", {"quant_method": "modelopt_fp4", "quant_algo": "nvfp4"}),
        ("modelopt-w4a8", {"quantized_layers": None}),
        ("msmodelslim-w8a8", {"optional": {"quarot": {"rotation_map": {}}}}),
    ],
)
def test_defaults_and_other_spellings_give_the_same_model(name, changes, copy):
    set_options(folder := copy(name), changes)
    assert_same_model(qmoe.load(folder), qmoe.load(FIXTURES / name))


def test_modelopt_is_known_without_a_method_or_a_side_file(copy):
    set_options(folder := copy("modelopt-mixed"), {"quant_method": None})
    (folder / "hf_quant_config.json").unlink()
    assert_same_model(qmoe.load(folder), qmoe.load(FIXTURES / "modelopt-mixed"))


def test_compressed_tensors_infers_a_strategy_that_is_left_out(copy):
    def change(config):
        del config["quantization_config"]["config_groups"]["group_0"]["weights"]["strategy"]

    edit_config(folder := copy("ct-w4a16"), change)
    assert_same_model(qmoe.load(folder), qmoe.load(FIXTURES / "ct-w4a16"))


@pytest.mark.parametrize(
    "options",
    [
        {"quant_method": "mxfp8"},
        {"quant_method": "mxfp8", "weight_block_size": [1, 32]},
        {"quant_method": "fp8", "weight_block_size": [1, 32], "scale_fmt": "ue8m0"},
        {"quant_method": "modelopt", "quant_algo": "MXFP8"},
    ],
)
def test_mxfp8_is_the_same_under_every_method(options, copy):
    edit_config(folder := copy("ct-mxfp8"), lambda c: c.update(quantization_config=options))
    if "weight_block_size" in options:
        tensors = load_file(FIXTURES / "ct-mxfp8/model.safetensors")
        scales = {name: t for name, t in tensors.items() if name.endswith("weight_scale")}
        edit_tensors(folder, dict.fromkeys(scales) | {f"{n}_inv": t for n, t in scales.items()})
    assert_same_model(qmoe.load(folder), qmoe.load(FIXTURES / "ct-mxfp8"))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ct-fp8-tensor", {"group_size": 0}),
        ("ct-fp8-channel", {"group_size": -1, "packing_format": "auto_round:fp8_static"}),
        ("fp8-block", {"group_size": [32, 32], "packing_format": "auto_round:fp8"}),
    ],
)
def test_auto_rounds_fp8_is_that_of_the_others(name, options, copy):
    options = options | {"quant_method": "auto-round", "bits": 8, "data_type": "fp"}
    edit_config(folder := copy(name), lambda c: c.update(quantization_config=options))
    assert_same_model(qmoe.load(folder), qmoe.load(FIXTURES / name))


def test_gptqmodels_fp8_scales_divide(copy):
    set_options(folder := copy("fp8-block"), {"weight_scale_semantics": "inverse"})
    tensors = load_file(folder / "model.safetensors")
    scales = tensors[f"{Q}.weight_scale_inv"].repeat_interleave(32, 0).repeat_interleave(32, 1)
    assert (
        relative_error(q_weight(folder).dequantize(), tensors[f"{Q}.weight"].float() / scales)
        < 1e-6
    )


def test_modelopts_blocks_are_128_wide_unless_it_says_otherwise(copy):
    options = {"quant_method": "modelopt", "quant_algo": "fp8_pb_wo"}
    edit_config(folder := copy("ct-fp8-tensor"), lambda c: c.update(quantization_config=options))
    scales = [name for name in load_file(folder / "model.safetensors") if "weight_scale" in name]
    edit_tensors(folder, dict.fromkeys(scales, lambda t: t.view(1, 1)))
    assert (weight := q_weight(folder)).scheme.group_size == 128
    assert weight.dequantize().equal(q_weight(FIXTURES / "ct-fp8-tensor").dequantize())


def test_msmodelslim_may_give_a_tensor_one_scale(copy):
    folder, down = copy("msmodelslim-m4"), f"{EXPERTS}.0.down_proj"
    tensors = load_file(next((FIXTURES / "msmodelslim-m4").glob("quant*.safetensors")))
    scales = f"{down}.weight_scale", f"{down}.weight_offset", f"{ATTENTION}.o_proj.deq_scale"
    edit_tensors(folder, dict.fromkeys(scales, lambda t: t.flatten()[:1]))
    layer = qmoe.load(folder).layers[0]
    found = layer.mlp.experts.down_proj.quant_weight.select(0).dequantize()
    assert found.equal(tensors[f"{down}.weight"] * tensors[scales[0]][0])
    usual = qmoe.load(FIXTURES / "msmodelslim-m4").layers[0].self_attn.o_proj.quant_weight.scale
    assert layer.self_attn.o_proj.quant_weight.scale.equal(usual[:1].expand_as(usual))


HADAMARD = {"algorithm": "hadamard"}


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("auto-round", {"rotation_config": HADAMARD}, "rotation_config is not supported"),
        ("auto-round", {"extra_config": {"q": {"rotation_config": HADAMARD}}}, "rotation_config"),
        ("auto-round", {"extra_config": {"q": {"act_bits": 8}}}, "act_bits = 8"),
        ("auto-round", {"packing_format": None, "backend": "auto_round:x"}, "'auto_round:x'"),
        ("auto-round-mx", {"extra_config": {"q": {"data_type": "mx_int"}}}, "data_type = 'mx_int'"),
        ("auto-round-mx", {"act_data_type": "int"}, "act_data_type = 'int'"),
        ("auto-round-nvfp4", {"data_type": "nvfp4_v2"}, "data_type = 'nvfp4_v2'"),
        ("ct-w4a16", {"spinquant_config": {"r4": True}}, "spinquant_config"),
        ("ct-w4a16", transforms("weight_input", "input"), "transform_config: .* = 'input'"),
        ("ct-w4a16", transforms("weight_input", requires_grad=True), "requires_grad"),
        ("ct-w4a16", {"moe_sparsity_config": {"method": "novice"}}, "moe_sparsity_config: "),
        ("gptq-v1", {"rotation": "hadamard"}, "rotation is not supported"),
        ("gptq-v1", {"adapter": {"name": "lora"}}, "adapter = "),
        ("awq", {"backend": "llm-awq"}, "backend = 'llm-awq'"),
        ("fp8-block", {"store_dtype": "mxfp4"}, "store_dtype = 'mxfp4'"),
        ("fp8-block", {"moe_quant_algo": "NVFP4"}, "moe_quant_algo = 'NVFP4'"),
        ("modelopt-nvfp4", {"weight_scale_encoding": "x"}, "weight_scale_encoding = 'x'"),
        ("modelopt-nvfp4", {"group_size": 24}, "group_size = 24; expected a multiple of 16"),
        (
            "modelopt-gpt-oss-fp8",
            {"quantized_layers": {EXPERTS: {"quant_algo": "FP8_PB_WO"}}},
            "fused",
        ),
        (
            "modelopt-mixed",
            {"quantized_layers": {Q: {"quant_algo": "W4A8_AWQ"}}},
            f"{Q}: .*W4A8_AWQ",
        ),
        ("msmodelslim-w8a8", {"metadata": {"quarot": {"max_tp_size": 4}}}, "rotation"),
        ("msmodelslim-w8a8", {"optional": {"other": {}}}, "optional = 'other'"),
    ],
)
def test_a_key_that_would_change_the_numbers_is_refused_by_name(name, changes, message, copy):
    set_options(folder := copy(name), changes)
    with pytest.raises(ValueError, match=message):
        qmoe.load(folder)


def test_a_rotation_is_refused_wherever_it_is_written(copy):
    edit_config(
        folder := copy("gptq-v1"), lambda c: c.update(rotation="random"), "quantize_config.json"
    )
    with pytest.raises(ValueError, match="rotation is not supported"):
        qmoe.load(folder)
    edit_config(folder := copy("awq"), lambda c: c.update(spinquant_config={"r4": True}))
    with pytest.raises(ValueError, match="spinquant_config is not supported"):
        qmoe.load(folder)


def test_fp8_may_be_spelled_as_torch_does(copy):
    set_options(folder := copy("fp8-block"), {"fmt": "float8_e4m3fn"})
    assert_same_model(qmoe.load(folder), qmoe.load(FIXTURES / "fp8-block"))


@pytest.mark.parametrize(
    ("algorithm", "codes", "scales"),
    [
        ("MXFP8", torch.float8_e4m3fn, torch.uint8),
        ("W4A8_MXFP4_FP8", torch.uint8, torch.uint8),
        ("W4A8_NVFP4_FP8", torch.uint8, torch.float8_e4m3fn),
    ],
)
def test_groups_along_a_stacks_outputs_are_named(algorithm, codes, scales, copy):
    folder, stack = copy("modelopt-gpt-oss-fp8"), f"{EXPERTS}.gate_up_proj"
    set_options(folder, {"quant_algo": algorithm, "group_size": 32})
    weight = torch.zeros(3, 64, 96 if codes == torch.uint8 else 192, dtype=codes)
    scale = torch.ones(3, 64, 192 // 32, dtype=scales)
    edit_tensors(folder, {stack: weight, f"{stack}_weight_scale": scale})
    with pytest.raises(ValueError, match=f"{stack}: has groups that run along its outputs"):
        qmoe.load(folder)
