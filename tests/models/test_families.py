"""Each family against transformers: its logits, its cache, and its folders in both directions."""

import dataclasses
import functools
import importlib
import json
import operator
import shutil

import pytest
import torch
from round_trip import EAGER, assert_transformers_reads_it_back
from safetensors.torch import load_file
from support.families import CASES, reference_model
from support.helpers import (
    assert_same_model,
    edit_config,
    edit_tensors,
    needs_kernels,
    relative_error,
)
from support.own_models import decoder_status
from support.tiny import token_ids
from transformers import AutoModelForCausalLM, CompressedTensorsConfig

import qmoe
from qmoe.layers import QuantGroupedExperts, QuantIndexerAttention

FAMILIES = [case for case in CASES if " " not in case]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    @functools.cache
    def make(case):
        model, folder = reference_model(case), tmp_path_factory.mktemp("family")
        model.save_pretrained(folder)
        return model, folder

    return make


def in_steps(model, ids, cache):
    chunks = ids.split([9, 7, *[1] * (ids.shape[1] - 16)], dim=1)
    return torch.cat([model(chunk, cache) for chunk in chunks], dim=1)


@pytest.mark.parametrize("case", CASES)
def test_logits_match_transformers_in_prefill_and_with_the_cache(case, made, backend):
    theirs, folder = made(case)
    model, ids = qmoe.load(folder), token_ids(2, 21)
    expected = theirs(ids).logits
    assert relative_error(model(ids), expected) < 1e-5
    assert relative_error(in_steps(model, ids, qmoe.KVCache()), expected) < 1e-5


@pytest.mark.parametrize("case", FAMILIES)
def test_unequal_prompts_generate_what_transformers_does(case, made):
    theirs, folder = made(case)
    prompts = [token_ids(11), token_ids(3)]
    steps = torch.stack(list(qmoe.generate(qmoe.load(folder), prompts, 6, stop_tokens=())), dim=1)
    for prompt, new in zip(prompts, steps, strict=True):
        logits = theirs(torch.cat([prompt, new[:-1]])[None]).logits
        assert torch.equal(logits[0, len(prompt) - 1 :].argmax(-1), new)


@pytest.mark.parametrize("case", ["deepseek_v3", "deepseek_v32"])
def test_latent_caches_grow_truncate_and_page(case, made):
    model, ids = qmoe.load(made(case)[1]), token_ids(2, 300)
    expected, cache = model(ids), qmoe.KVCache()
    model(torch.cat([ids[:, :10], token_ids(2, 5)], 1), cache)
    cache.truncate(10)
    assert relative_error(model(ids[:, 10:], cache), expected[:, 10:]) < 1e-5
    paged = qmoe.PagedKVCache(10, 4)
    assert relative_error(in_steps(model, ids[:, :19], paged), expected[:, :19]) < 1e-5


@pytest.mark.parametrize("case", CASES)
def test_transformers_reads_a_float_folder(case, made, tmp_path):
    assert_transformers_reads_it_back(*made(case), tmp_path)


@pytest.mark.parametrize("scheme", ["w4a8", "fp8", "fp8a8", "nvfp4"])
@pytest.mark.parametrize("case", FAMILIES)
def test_every_family_is_quantized_saved_and_reloaded(case, scheme, made, tmp_path):
    model, expected = qmoe.load(made(case)[1], scheme), qmoe.load(made(case)[1])
    qmoe.quantize(expected, scheme)
    assert_same_model(model, expected)
    qmoe.save(model, tmp_path)
    assert_same_model(reloaded := qmoe.load(tmp_path), model)
    assert isinstance(reloaded.layers[2].mlp.experts, QuantGroupedExperts)
    if case == "deepseek_v32":
        assert isinstance(reloaded.layers[0].self_attn, QuantIndexerAttention)


@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
@pytest.mark.parametrize(
    ("case", "scheme"),
    [
        *(("qwen3_moe", s) for s in ("w8a8", "w4a8", "w8a16", "fp8-channel", "mxfp4")),
        *((case, "w4a16") for case in ("mixtral", "qwen2_moe", "olmoe", "deepseek_v3")),
    ],
)
def test_transformers_reads_a_quantized_folder(case, scheme, made, tmp_path):
    qmoe.save(model := qmoe.load(made(case)[1], scheme), tmp_path)
    theirs, report = AutoModelForCausalLM.from_pretrained(
        tmp_path,
        quantization_config=CompressedTensorsConfig(dequantize=True),
        output_loading_info=True,
    )
    assert not any(report.values())
    ours, layer = model.layers[2], theirs.model.layers[2]
    for found, weight in (
        (theirs.model.embed_tokens.weight, model.embed_tokens),
        (layer.self_attn.o_proj.weight, ours.self_attn.o_proj),
        (layer.mlp.experts.gate_up_proj, ours.mlp.experts.gate_up_proj),
        (layer.mlp.experts.down_proj, ours.mlp.experts.down_proj),
    ):
        # compressed-tensors multiplies 4-bit weights out in bf16.
        rounding = 0 if weight.scheme.bits == 8 else 2**-7
        torch.testing.assert_close(
            found.float(), weight.quant_weight.dequantize(), rtol=rounding, atol=0
        )


@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
def test_transformers_reads_a_quantized_gpt_oss_with_the_integration(made, tmp_path):
    importlib.import_module("qmoe.hf")
    (original, folder), ids = made("gpt_oss"), token_ids(1, 13)
    qmoe.save(model := qmoe.load(folder, "w4a16-fp32"), tmp_path / "ours")
    options = EAGER | {"quantization_config": CompressedTensorsConfig(dequantize=True)}
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path / "ours", **options)
    assert relative_error(theirs(ids).logits, model(ids)) < 1e-5
    # Ordinary checkpoints load and save as before.
    AutoModelForCausalLM.from_pretrained(folder).save_pretrained(tmp_path / "theirs")
    torch.testing.assert_close(
        load_file(tmp_path / "theirs" / "model.safetensors"), original.state_dict(), rtol=0, atol=0
    )


@needs_kernels
@pytest.mark.parametrize("case", CASES)
def test_decode_steps_are_replayed(case, made):
    model, cache = qmoe.load(made(case)[1], "w4a8"), qmoe.KVCache()
    list(qmoe.generate(model, token_ids(1, 4), 5, cache=cache, stop_tokens=()))
    assert decoder_status(model)[0] == "replayed"


def test_a_layer_for_predicting_further_tokens_is_skipped_but_no_other(made, tmp_path):
    folder = shutil.copytree(made("deepseek_v3")[1], tmp_path / "copy")
    edit_tensors(folder, {"model.layers.3.input_layernorm.weight": torch.ones(64)})
    with pytest.raises(ValueError, match=r"layers\.3\.input_layernorm\.weight: in the checkpoint"):
        qmoe.load(folder)
    edit_tensors(folder, {"model.layers.3.eh_proj.weight": torch.ones(64, 128)})
    assert_same_model(qmoe.load(folder), qmoe.load(made("deepseek_v3")[1]))


@pytest.mark.parametrize(
    ("case", "absent"),
    [
        ("gpt_oss", "layer_types attention_bias rope_parameters rms_norm_eps swiglu_alpha"),
        ("mixtral", "rope_parameters rms_norm_eps head_dim sliding_window"),
        ("qwen2_moe sliding", "layer_types norm_topk_prob mlp_only_layers max_window_layers"),
        ("olmoe", "norm_topk_prob rms_norm_eps rope_parameters"),
        ("deepseek_v32", "mlp_layer_types routed_scaling_factor norm_topk_prob"),
    ],
)
def test_absent_keys_mean_what_they_do_in_transformers(case, absent, made, tmp_path):
    folder = shutil.copytree(made(case)[1], tmp_path / "copy")
    config = json.loads((folder / "config.json").read_text())
    kept = {key: value for key, value in config.items() if key not in absent.split()}
    (folder / "config.json").write_text(json.dumps(kept))
    theirs, ids = AutoModelForCausalLM.from_pretrained(folder, **EAGER), token_ids(1, 13)
    assert relative_error(qmoe.load(folder)(ids), theirs(ids).logits) < 1e-5


def test_a_trained_length_beside_the_rope_options_wins(made, tmp_path):
    folder = shutil.copytree(made("gpt_oss")[1], tmp_path / "copy")
    edit_config(folder, lambda c: c.update(original_max_position_embeddings=32))
    theirs, ids = AutoModelForCausalLM.from_pretrained(folder, **EAGER), token_ids(1, 13)
    assert relative_error(qmoe.load(folder)(ids), theirs(ids).logits) < 1e-5


def test_null_is_false_and_latent_options_are_checked(made, tmp_path):
    folder = shutil.copytree(made("deepseek_v3")[1], tmp_path / "copy")
    edit_config(folder, lambda c: c.update(norm_topk_prob=None))
    theirs, ids = AutoModelForCausalLM.from_pretrained(folder, **EAGER), token_ids(1, 13)
    assert relative_error(qmoe.load(folder)(ids), theirs(ids).logits) < 1e-5
    for key, value in (("rope_interleave", "false"), ("kv_lora_rank", 2**70)):
        edit_config(folder, operator.methodcaller("update", {key: value}))
        with pytest.raises(ValueError, match=f"config.json: {key} is {value!r}"):
            qmoe.load(folder)


def test_a_cast_leaves_the_correction_bias_in_fp32(made):
    router = qmoe.load(made("deepseek_v3")[1]).bfloat16().layers[1].mlp.router
    assert (router.weight.dtype, router.e_score_correction_bias.dtype) == (
        torch.bfloat16,
        torch.float32,
    )


def test_save_refuses_what_the_family_cannot_say(made, tmp_path):
    config = dataclasses.replace(
        qmoe.load(made("mixtral")[1]).config, sinks=True, residual_scale=2.0
    )
    with pytest.raises(
        ValueError, match="a mixtral checkpoint cannot hold its sinks, residual_scale"
    ):
        qmoe.save(qmoe.models.Decoder(config), tmp_path)
