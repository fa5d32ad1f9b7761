"""Checkpoints in transformers' models, against qmoe's decoder and transformers' own loader."""

import json
import re
import shutil

import pytest
import torch
from support.fixtures import ATTENTION, EXPERTS, NAMES
from support.helpers import FIXTURES, edit_config, edit_tensors, relative_error
from support.tiny import reference_model, token_ids
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    FineGrainedFP8Config,
    GenerationConfig,
    Qwen3MoeForCausalLM,
)
from unknown_families import build, rewrite, write_fp8

import qmoe
from qmoe.hf import QmoeConfig, from_pretrained
from qmoe.layers import LinearWeightQuant, QuantEmbedding, QuantGroupedExperts, QuantModule

pytestmark = pytest.mark.filterwarnings("ignore:some (4-bit experts|quantized weights)")
IDS = torch.arange(3, 27).view(2, 12)


def logits(model):
    with torch.no_grad():
        return model(IDS).logits


def packed_tensors(model):
    layers = (layer for layer in model.modules() if isinstance(layer, QuantModule))
    return sorted(
        (str(layer.scheme), layer.weight.view(torch.uint8).numpy().tobytes()) for layer in layers
    )


@pytest.fixture
def packed(tmp_path):
    return shutil.copytree(FIXTURES / "ct-w4a16", tmp_path / "packed")


@pytest.mark.parametrize("name", NAMES)
def test_every_format_stays_packed(name):
    decoder = qmoe.load(FIXTURES / name, activations="float")
    model = from_pretrained(FIXTURES / name, activations="float", dtype=torch.float32)
    assert isinstance(model.model.layers[0].mlp.experts, QuantGroupedExperts)
    assert packed_tensors(model) == packed_tensors(decoder)
    assert relative_error(logits(model), decoder(IDS)) < 1e-5


def as_deepseek_publishes(name, weight):
    """FP4 experts and FP8 blocks, each with powers of two under `scale`, and no prefix."""
    name = name.removeprefix("model.").replace("embed_tokens", "embed").replace("lm_head", "head")
    name = re.sub(r"hc_head\.hc_", "hc_head_", name).replace("attn.norm.", "attn.kv_norm.")
    n, k = weight.shape if weight.ndim == 2 else (0, 0)
    if ".experts." in name:
        codes, blocks = torch.randint(-128, 128, (n, k // 2), dtype=torch.int8), (n, k // 32)
    elif re.search(r"(attn\.w\w+|indexer\.wq_b|shared_experts\.w\d)\.weight", name):
        codes, blocks = (weight * 32).to(torch.float8_e4m3fn), (-(-n // 128), -(-k // 128))
    else:
        return {name: weight}
    scale = torch.randint(120, 123, blocks, dtype=torch.uint8).view(torch.float8_e8m0fnu)
    return {name: codes, name.removesuffix("weight") + "scale": scale}


def test_deepseek_v4_with_its_fp4_experts(tmp_path):
    build("deepseek_v4").save_pretrained(tmp_path)
    names = rewrite(tmp_path, as_deepseek_publishes).keys()
    assert {"embed.weight", "hc_head_fn", "layers.1.attn.compressor.ape"} < names
    assert {"layers.0.ffn.experts.3.w2.scale", "layers.0.attn.wo_a.scale"} < names
    options = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0"}
    options |= {"activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    edit_config(tmp_path, lambda c: c.update(expert_dtype="fp4", quantization_config=options))
    edit_tensors(tmp_path, {"mtp.0.ffn.experts.0.w1.weight": torch.ones(2, 2, dtype=torch.int8)})

    expand = FineGrainedFP8Config(dequantize=True)
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=expand)
    with pytest.warns(UserWarning, match="no quantized form of DeepseekV4GroupedLinear"):
        ours = from_pretrained(tmp_path)
    for layer, expected in zip(ours.model.layers, theirs.model.layers, strict=True):
        assert layer.mlp.experts.scheme.name == "mxfp4"
        assert layer.self_attn.q_b_proj.scheme.weights == "fp8"
        weight = layer.mlp.experts.gate_up_proj.quant_weight
        assert torch.equal(weight.dequantize(), expected.mlp.experts.gate_up_proj)
    assert relative_error(logits(ours), logits(theirs)) < 1e-5
    greedy = {"max_new_tokens": 3, "do_sample": False}
    assert torch.equal(ours.generate(IDS, **greedy), theirs.generate(IDS, **greedy))

    rounded = from_pretrained(tmp_path, activations="int8").model.layers[0]
    assert rounded.mlp.experts.scheme.name == "mxfp4a8"
    assert rounded.self_attn.q_b_proj.scheme.activations == "float"

    narrow = from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert narrow.model.layers[0].input_layernorm.weight.dtype == torch.float32
    assert narrow.model.layers[0].self_attn.o_a_proj.weight.dtype == torch.bfloat16
    assert narrow.dtype == torch.bfloat16
    narrow.save_pretrained(tmp_path / "again")
    assert torch.equal(logits(from_pretrained(tmp_path / "again")), logits(narrow))


@pytest.mark.parametrize(
    ("family", "stays_packed"),
    [
        ("glm5_next", ["mlp.experts", "forget_gate.f_a_proj", "attn.qkv"]),
        ("qwen4_exp", ["mlp.experts", "ngram_embedding"]),
        ("sarvam_moe", ["mlp.experts", "k_proj", "shared_experts.up_proj"]),
        ("llama4_text", ["q_proj"]),
    ],
)
def test_a_family_that_only_transformers_knows(family, stays_packed, tmp_path, recwarn):
    kind = type(model := build(family))
    write_fp8(model, tmp_path / "fp8", tmp_path / "float")
    ours = from_pretrained(tmp_path / "fp8", model_class=kind)
    assert relative_error(logits(ours), logits(kind.from_pretrained(tmp_path / "float"))) < 1e-5
    for ending in stays_packed:
        assert any(name.endswith(ending) for name in ours.hf_quantizer.report.converted), ending
    warned = any("form of Llama4TextExperts" in str(warning.message) for warning in recwarn)
    assert warned == (family == "llama4_text")

    during = from_pretrained(tmp_path / "float", "w4a8", model_class=kind)
    after = kind.from_pretrained(tmp_path / "float")
    assert qmoe.quantize(after, "w4a8") == during.hf_quantizer.report
    assert torch.equal(logits(during), logits(after))
    for each in ours, during:
        each.save_pretrained(tmp_path / "saved")
        again = kind.from_pretrained(tmp_path / "saved")
        assert packed_tensors(again) == packed_tensors(each)
        assert torch.equal(logits(again), logits(each))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float32])
def test_experts_one_by_one_where_transformers_knows_only_stacks(dtype, tmp_path):
    def apart(name, stack):
        if not name.endswith("_proj"):
            return {name: stack}
        stack, (path, _, matrix) = stack.mT, name.rpartition(".")
        parts, found = ("gate", "up") if matrix == "gate_up_proj" else ("down",), {}
        for e, expert in enumerate(stack):
            for part, weight in zip(parts, expert.chunk(len(parts)), strict=True):
                found[key := f"{path}.{e}.{part}_proj.weight"] = weight.to(dtype)
                found |= {f"{key}_scale": torch.ones(1)} if dtype.itemsize == 1 else {}
        return found

    for parameter in (model := build("llama4_text")).parameters():
        parameter.copy_(parameter.to(dtype))
    model.save_pretrained(tmp_path, save_original_format=False)
    rewrite(tmp_path, apart)
    edit_config(tmp_path, lambda c: c.update(quantization_config={"quant_method": "fp8"}))
    assert relative_error(logits(from_pretrained(tmp_path)), logits(model)) < 1e-6


def test_msmodelslims_files_are_found_for_any_class():
    folder = FIXTURES / "msmodelslim-w4a8"
    model = from_pretrained(folder, model_class=Qwen3MoeForCausalLM)
    assert packed_tensors(model) == packed_tensors(qmoe.load(folder))


def test_a_multimodal_checkpoint_may_load_as_its_text_model(tmp_path):
    qmoe.quantize(whole := build("qwen4_exp"), "w8a16")
    whole.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="Qwen4ExpForCausalLM is only its text model"):
        text = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert relative_error(logits(text), logits(whole)) < 1e-5


@pytest.mark.filterwarnings("ignore:.*only qmoe will read it")
@pytest.mark.parametrize("scheme", ["w4a8", "hif8"])
def test_transformers_own_call_opens_qmoes_folders(scheme, tiny_folder, tmp_path):
    qmoe.save(decoder := qmoe.load(tiny_folder, scheme, activations="float"), tmp_path)
    GenerationConfig(eos_token_id=[5, 6], max_new_tokens=3).save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, device_map="auto").cpu()
    assert isinstance(model.model.embed_tokens, QuantEmbedding)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert (model.name_or_path, model.generation_config.eos_token_id) == (str(tmp_path), [5, 6])
    model.tie_weights()
    assert relative_error(logits(model), decoder(IDS)) < 1e-5


def test_a_head_of_its_own_is_never_tied(tmp_path):
    model = reference_model(tie_word_embeddings=False)
    qmoe.quantize(model, "w8a16", skip="*.embed_tokens")
    model.save_pretrained(tmp_path)
    loaded = from_pretrained(tmp_path, tie_word_embeddings=True)
    loaded.tie_weights()
    assert torch.equal(logits(loaded), logits(model))


def test_the_checkpoints_of_others_are_taken_only_on_request():
    folder = FIXTURES / "fp8-block"
    assert not packed_tensors(AutoModelForCausalLM.from_pretrained(folder))
    asked = AutoModelForCausalLM.from_pretrained(folder, quantization_config=QmoeConfig())
    assert packed_tensors(asked) == packed_tensors(qmoe.load(folder))


def test_options(packed, tiny_folder):
    seen = []
    options = {"attn_implementation": "eager", "rms_norm_eps": 0.5, "device": "cpu"}
    options |= {"activations": "int8", "overrides": {"lm_head": "w8a16"}}
    model = from_pretrained(packed, progress=lambda *step: seen.append(step), **options)
    assert (model.config._attn_implementation, model.model.norm.variance_epsilon) == ("eager", 0.5)
    assert model.lm_head.scheme.activations == "int8"
    assert model.get_submodule(EXPERTS).scheme.activations == "int8"
    assert seen == sorted(seen)
    assert seen[-1][0] == seen[-1][1]

    plain = from_pretrained(tiny_folder)
    assert not plain.is_quantized
    assert torch.equal(logits(plain), logits(AutoModelForCausalLM.from_pretrained(tiny_folder)))


def test_a_model_for_another_task_gets_a_new_head(packed):
    options = {"quantization_config": QmoeConfig()}
    classifier = AutoModelForSequenceClassification.from_pretrained(packed, **options)
    assert isinstance(classifier.model.layers[0].self_attn.q_proj, LinearWeightQuant)
    assert packed_tensors(AutoModel.from_pretrained(packed, **options)) == packed_tensors(
        classifier
    )


def test_calibration_on_text_or_batches(tiny_folder):
    text = qmoe.Calibration(["The quick brown fox. " * 20], tokens=256, window=128)
    report = from_pretrained(tiny_folder, "w4a16", calibration=text).hf_quantizer.report
    assert report.calibration.tokens == 256
    assert report.calibration.calibrated["model.layers.0.self_attn.q_proj"] == 256

    batches, after = [{"input_ids": token_ids(2, 64)}], from_pretrained(tiny_folder)
    qmoe.quantize(after, "w4a16", calibration=batches)
    during = from_pretrained(tiny_folder, "w4a16", calibration=batches)
    assert torch.equal(logits(during), logits(after))


NORM, DOWN = "model.norm.weight", f"{EXPERTS}.1.down_proj"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({NORM: None}, f"{NORM}: missing"),
        ({"lm_head.weight": None}, "lm_head.weight: missing"),
        ({NORM: lambda t: t[1:]}, f"{NORM}: expected shape"),
        ({NORM: lambda t: t / 0}, f"{NORM}: holds NaN"),
        ({f"{DOWN}.weight_scale": None}, f"{DOWN}.weight_scale: missing"),
        ({f"{DOWN}.lora_A": torch.ones(2)}, f"{DOWN}.lora_A: in the checkpoint but not"),
        ({"model.stray": torch.ones(2)}, "model.stray: in the checkpoint but not"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(changes, message, packed):
    edit_tensors(packed, changes)
    with pytest.raises(ValueError, match=message):
        from_pretrained(packed)


def test_a_matrix_that_is_there_twice_is_refused(tmp_path):
    folder, name = shutil.copytree(FIXTURES / "awq", tmp_path / "awq"), f"{ATTENTION}.q_proj.weight"
    edit_tensors(folder, {name: torch.ones(2, 2)})
    with pytest.raises(ValueError, match=f"{name}: in the checkpoint beside"):
        from_pretrained(folder)


def test_a_float_expert_that_is_missing_is_named(tmp_path):
    build("sarvam_moe").save_pretrained(tmp_path)
    edit_tensors(tmp_path, {"model.layers.1.mlp.experts.2.up_proj.weight": None})
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.experts\.gate_up_proj: could not be"):
        from_pretrained(tmp_path, "w4a8")


def test_a_prediction_layer_and_a_bias_of_zeros_are_left_out(packed):
    expected = logits(model := from_pretrained(packed))
    width = model.model.layers[0].self_attn.q_proj.out_features
    names = "eh_proj.weight", "mlp.experts.0.up_proj.weight_packed"
    edit_tensors(packed, {f"model.layers.7.{name}": torch.ones(2, 2) for name in names})
    edit_tensors(packed, {"model.layers.0.self_attn.q_proj.bias": torch.zeros(width)})
    assert torch.equal(logits(from_pretrained(packed)), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scheme": "w8a8"}, "is already quantized"),
        ({"scheme": "w4a16", "calibration": ["a"]}, "calibration: expected a float"),
        ({"calibration": ["a"]}, "calibration: expected together with a scheme"),
        ({"skip": "lm_head"}, "skip: expected together with a scheme"),
        ({"activations": "fp8"}, "fp8 needs fp8 weights"),
        ({"revision": "main"}, "is a folder"),
        ({"device_map": {"model": "cpu", "lm_head": "disk"}}, "expected one device"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        from_pretrained(FIXTURES / "ct-w4a16", **options)


def test_codes_are_never_taken_for_floats(packed):
    config = AutoConfig.from_pretrained(packed)
    (packed / "config.json").unlink()
    with pytest.raises(ValueError, match="says that the weights are quantized"):
        from_pretrained(packed, config=config)


@pytest.mark.parametrize("scheme", ["w8a16", "fp8"])
def test_the_dtype_is_never_that_of_a_scale_or_a_code(scheme):
    for model in reference_model(), build("deepseek_v4"):
        qmoe.quantize(model, scheme)
        assert model.dtype == torch.float32
        assert model.bfloat16().dtype == model.model.dtype == torch.bfloat16


def test_transformers_own_call_warns_of_a_missing_float_tensor(tiny_folder, tmp_path):
    folder, name = shutil.copytree(tiny_folder, tmp_path / "model"), f"{ATTENTION}.q_proj.weight"
    edit_tensors(folder, {name: None})
    with pytest.warns(UserWarning, match=f"{name}: missing from the checkpoint"):
        AutoModelForCausalLM.from_pretrained(folder, quantization_config=QmoeConfig("w8a8"))


def test_an_adapter_is_told_from_a_model(packed, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"has no config\.json"):
        from_pretrained(tmp_path)
    qmoe.add_lora(model := from_pretrained(packed), 2, targets="*.q_proj")
    qmoe.save_lora(model, tmp_path, format="peft")
    with pytest.raises(ValueError, match=r"is an adapter, not a model; load \S+packed,"):
        from_pretrained(tmp_path)
    qmoe.save_lora(model, packed, format="peft")
    with pytest.warns(UserWarning, match="holds an adapter too"):
        from_pretrained(packed)


def test_a_save_that_was_cut_short_is_named(packed):
    (aside := packed / ".qmoe-save" / "ready").mkdir(parents=True)
    (packed / "config.json").rename(aside / "config.json")
    with pytest.raises(FileNotFoundError, match=r"cut short; .* move the files of \S+ready into"):
        from_pretrained(packed)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_configs_as_an_editor_leaves_them(encoding, packed):
    (path := packed / "generation_config.json").write_text('{"eos_token_id": [5, 6]}', encoding)
    assert from_pretrained(packed).generation_config.eos_token_id == [5, 6]
    path.write_text('{"eos_token_id": [5, 6],}')
    with pytest.raises(ValueError, match=r"generation_config\.json: not valid JSON"):
        from_pretrained(packed)
    config = json.loads((path := packed / "config.json").read_text())
    path.write_text(json.dumps(config), encoding)
    with pytest.raises(ValueError, match="without a BOM"):
        from_pretrained(packed)
