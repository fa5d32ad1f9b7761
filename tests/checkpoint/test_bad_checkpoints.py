"""Files that are damaged, inconsistent or unknown get an error that names the cause."""

import json
import math

import pytest
import torch
from safetensors import safe_open
from support.fixtures import ATTENTION, EXPERTS, NAMES
from support.helpers import FIXTURES, assert_same_model, edit_config, edit_tensors

import qmoe
from qmoe.checkpoint import _folder, _source, _tensors

UP = f"{EXPERTS}.1.up_proj"
UNNEEDED = ("input_scale", "input_global_scale", "scale_bias", "k_scale", "v_scale", "novices")


def first_set_to(value, view=None):
    def change(tensor):
        (tensor if view is None else tensor.view(view)).view(-1)[0] = value
        return tensor

    return change


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.filterwarnings("ignore:some 4-bit experts are held in 8 bits")
def test_every_tensor_of_an_expert_is_needed_and_checked(name, copy):
    folder = copy(name)
    [path] = folder.glob("*model*.safetensors")
    with safe_open(path, "pt") as file:
        names = file.keys()
    original = path.read_bytes()
    for tensor in names:
        module = tensor.partition("_proj")[0]
        if not tensor.startswith((UP, f"{EXPERTS}.down_proj")) or tensor.endswith(UNNEEDED):
            continue
        # Without desc_act a GPTQ file may leave g_idx out.
        optional = tensor.endswith(".g_idx") and "actorder" not in name
        for change in [
            lambda t: torch.stack([t] * 5),
            lambda t: t.double(),
            *[None] * (not optional),
        ]:
            edit_tensors(folder, {tensor: change})
            with pytest.raises(ValueError, match=module):
                qmoe.load(folder)
            path.write_bytes(original)


@pytest.mark.parametrize(
    ("name", "tensor", "change", "message"),
    [
        ("awq", "model.norm.weight", first_set_to(torch.inf), r"model\.norm\.weight: holds NaN"),
        ("awq", "lm_head.weight", first_set_to(torch.nan), r"lm_head\.weight: holds NaN"),
        ("awq", f"{UP}.scales", first_set_to(-torch.inf), f"{UP}.scales: holds NaN"),
        ("fp8-block", f"{UP}.weight", first_set_to(0x7F, torch.uint8), f"{UP}.weight: holds NaN"),
        ("fp8-block", f"{UP}.weight", first_set_to(0xFF, torch.uint8), f"{UP}.weight: holds NaN"),
        ("fp8-block-ue8m0", f"{UP}.weight_scale_inv", first_set_to(0xFF, torch.uint8), "holds NaN"),
        (
            "gpt-oss-mxfp4",
            f"{EXPERTS}.down_proj_scales",
            first_set_to(255),
            "down_proj.scale: .*NaN",
        ),
        ("gpt-oss-mxfp4", f"{EXPERTS}.down_proj_scales", first_set_to(253), "scale: .*infinity"),
        ("gptq-v1", f"{UP}.qzeros", lambda t: t + 0x11111111, f"{UP}.qzeros: as v1 .* all \\+1"),
        ("llmcompressor-fused-fp8", f"{EXPERTS}.down_proj", first_set_to(1.01), "not .* codes"),
        ("ct-nvfp4", f"{UP}.weight_global_scale", first_set_to(0), f"{UP}.scale: .*infinity"),
        ("ct-w8a8-static", f"{UP}.input_scale", first_set_to(0), f"{UP}.input_scale: .* positive"),
        ("ct-w4a8-unpacked", f"{UP}.weight", first_set_to(8), f"{UP}.* range"),
        ("gptq-actorder", f"{UP}.g_idx", first_set_to(9), f"{UP}.g_idx: expected groups 0 to 1"),
        ("gptq-actorder", f"{UP}.g_idx", torch.zeros_like, f"{UP}.g_idx: .* 32 columns each"),
        ("gptq-v1", f"{UP}.bias", torch.ones(64), f"{UP}.bias: .* not in the model"),
        ("gptq-v1", f"{EXPERTS}.3.up_proj.scales", torch.ones(1), "experts.3.* not in the model"),
        ("modelopt-nvfp4", f"{UP}.pre_quant_scale", torch.ones(64), "pre_quant_scale: .* not in"),
        ("msmodelslim-w8a8", f"{ATTENTION}.q_proj.quant_bias", None, "quant_bias: missing"),
    ],
)
def test_a_bad_value_is_named(name, tensor, change, message, copy):
    edit_tensors(folder := copy(name), {tensor: change})
    with pytest.raises(ValueError, match=message):
        qmoe.load(folder)


def test_one_float_expert_among_quantized_ones_is_named(copy):
    gone = {f"{UP}.{suffix}": None for suffix in ("qweight", "qzeros", "scales", "g_idx")}
    edit_tensors(folder := copy("gptq-v1"), gone | {f"{UP}.weight": torch.ones(64, 64).half()})
    with pytest.raises(ValueError, match=rf"{UP}: is float16, but .*0\.gate_proj is w4a16"):
        qmoe.load(folder)


def quantization(**changes):
    return lambda config: config["quantization_config"].update(changes)


def sizes(**changes):
    return lambda config: config.update(changes)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("awq", sizes(num_hidden_layers=2), r"layers\.1\.input_layernorm\.weight: missing"),
        ("awq", sizes(num_hidden_layers=10**6), "num_hidden_layers is 1000000, over 4096"),
        ("awq", sizes(hidden_size=10**7), r"norm\.weight: expected shape \[10000000\]"),
        ("awq", sizes(vocab_size=10**7), r"embed_tokens\.weight: expected shape"),
        ("awq", sizes(vocab_size=10**30), "vocab_size is 1000.*, not a whole number"),
        ("awq", sizes(num_experts=10**7), r"gate\.weight: expected shape"),
        ("awq", sizes(moe_intermediate_size=10**7), r"gate_proj\.scales: expected shape"),
        ("awq", sizes(head_dim=10**7), "head_dim is 10000000, over 1024"),
        ("awq", sizes(num_attention_heads=0), "config.json: num_heads: expected a positive"),
        ("awq", sizes(num_experts_per_tok=4), "config.json: top_k: expected 1 to 3"),
        ("awq", sizes(rms_norm_eps=float("nan")), "rms_norm_eps is nan"),
        ("awq", sizes(norm_topk_prob="false"), "norm_topk_prob is 'false'"),
        ("awq", sizes(rope_scaling="yarn"), "config.json: rope_scaling is"),
        ("awq", sizes(partial_rotary_factor=0.5), "partial_rotary_factor is 0.5"),
        ("awq", sizes(model_type="dbrx"), "qmoe loads granitemoe, mixtral, .* gpt_oss"),
        ("awq", sizes(quantization_config=[1]), "options are malformed"),
        (
            "awq",
            quantization(quant_method="bitsandbytes"),
            "expected 'compressed-tensors' or 'fp8'",
        ),
        ("awq", quantization(version="gemv"), "version = 'gemv'"),
        ("awq", quantization(group_size=64), r"scales: expected shape \[1, "),
        ("awq", quantization(quant_method="fp8"), "is quantized, but not as fp8 is"),
        *(
            ("awq", sizes(rope_scaling={"type": "yarn", "factor": 2, key: value}), f"json: {key}: ")
            for key, value in (
                ("mscale", "x"),
                ("attention_factor", math.nan),
                ("truncate", "no"),
                ("rope_theta", 1),
            )
        ),
        ("gptq-v2", quantization(format="gptq"), "format and checkpoint_format disagree"),
        ("fp8-fused", quantization(weight_block_size=[48, 32]), "do not divide the gate's 64"),
        ("gptq-v1", quantization(bits=3), "bits = 3"),
        ("gptq-v1", quantization(format="marlin"), "format = 'marlin'"),
        ("gptq-v1", quantization(dynamic={"(": {}}), "options are malformed"),
        ("fp8-block", quantization(weight_block_size=[0, 32]), "two positive ints"),
        ("fp8-block", quantization(weight_block_size=[128, 128]), "scale_inv: expected shape"),
        ("fp8-block", quantization(expert_dtype="fp6"), "expert_dtype = 'fp6'"),
        ("ct-w4a16", quantization(transform_config={"a": 1}), "transform_config"),
        ("modelopt-nvfp4", quantization(quant_algo="NVFP4_AWQ"), "quant_algo = 'NVFP4_AWQ'"),
        ("gpt-oss-mxfp4", sizes(layer_types=["chunked_attention"]), "layer_types should be"),
    ],
)
def test_a_bad_config_is_refused_before_any_tensor_is_read(
    name, change, message, copy, monkeypatch
):
    edit_config(folder := copy(name), change)
    monkeypatch.delattr(_tensors.TensorFiles, "read")
    with pytest.raises(ValueError, match=message):
        qmoe.load(folder)


def test_an_unknown_msmodelslim_label_is_named(copy):
    folder, label = copy("msmodelslim-w8a8"), {f"{UP}.weight": "W4A4_DYNAMIC"}
    edit_config(folder, lambda c: c.update(label), "quant_model_description.json")
    with pytest.raises(ValueError, match=f"{UP}: is W4A4_DYNAMIC; qmoe reads W8A8, "):
        qmoe.load(folder)


def test_stand_ins_for_the_weights_are_recognised(copy, monkeypatch):
    weights = (folder := copy("awq")) / "model.safetensors"
    weights.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n")
    with pytest.raises(ValueError, match=r"model\.safetensors: is a Git LFS pointer"):
        qmoe.load(folder)
    (folder / "expected.safetensors").unlink()
    weights.rename(folder / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match=r"pickles \(pytorch_model\.bin\)"):
        qmoe.load(folder)
    for shard in ("../x.safetensors", "/x.safetensors", "..", "a/../../x.safetensors"):
        (folder / _folder.INDEX).write_text(json.dumps({"weight_map": {"a": shard}}))
        with pytest.raises(ValueError, match="files beside it"):
            qmoe.load(folder)
    monkeypatch.setattr(_source, "LARGEST_FILE", 100)
    with pytest.raises(ValueError, match=r"config\.json: has .* the limit is 100"):
        qmoe.load(folder)


@pytest.mark.parametrize("name", ["gptq-actorder", "modelopt-nvfp4", "msmodelslim-w4a8"])
def test_json_that_an_editor_has_saved_loads_like_the_clean_one(name, copy):
    for path in (folder := copy(name)).glob("*.json"):
        text = json.dumps(dict(reversed(json.loads(path.read_text()).items())), indent=4)
        path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert_same_model(qmoe.load(folder), qmoe.load(FIXTURES / name))
