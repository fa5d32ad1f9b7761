"""Adapters cross between PEFT, the decoder, and transformers on qmoe's layers."""

import json
import warnings
from pathlib import Path

import peft
import pytest
import torch
from peft_models import (
    CASES,
    CONFIG,
    IDS,
    STACKS,
    TENSORS,
    assert_same_logits,
    both_models,
    logits,
    trained_by_peft,
    trained_by_qmoe,
)
from safetensors.torch import load_file
from support.helpers import relative_error
from support.hybrids import config_of
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import qmoe
from qmoe import layers
from qmoe.hf import QmoeConfig


def loaded_by_peft(model, folder):
    """With no key missing and none unexpected, and no option that PEFT does not know."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(missing|[Uu]nexpected|did not match)")
        adapted = peft.PeftModel.from_pretrained(model, folder)
    taken = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
    assert len(taken) == len(load_file(folder / TENSORS))
    return adapted


@pytest.mark.parametrize("case", CASES)
def test_every_family_goes_to_peft_and_comes_back(case, tmp_path):
    model, decoder = both_models(case, tmp_path / "base")
    plain, no_mamba = logits(decoder), ["*.in_proj", "*.?_proj", "*.up_proj", "*.down_proj"]
    trained_by_qmoe(decoder, 2, 3.0, targets=no_mamba if case == "nemotron_h" else None)
    qmoe.save_lora(decoder, tmp_path / "ours", format="peft")
    theirs = loaded_by_peft(model, tmp_path / "ours")
    assert_same_logits(decoder, theirs, plain)

    config, model = json.loads((tmp_path / "ours" / CONFIG).read_text()), theirs.unload()
    ends = ".gate.weight", "router.weight", "router.proj.weight"
    routers = [name for name, _ in model.named_parameters() if name.endswith(ends)]
    theirs = trained_by_peft(
        model,
        tmp_path / "theirs",
        target_modules=config["target_modules"],
        target_parameters=config["target_parameters"] + routers,
    )
    qmoe.load_lora(decoder, tmp_path / "theirs")
    assert routers
    assert_same_logits(decoder, theirs, plain)


@pytest.mark.parametrize("format", ["qmoe", "peft"])
@pytest.mark.parametrize("case", ["granitemoe", "mixtral", "gpt_oss", "gemma4_text", "lfm2_moe"])
def test_both_loaders_write_the_same_file_and_read_it(case, format, tmp_path):
    both_models(case, base := tmp_path / "base")
    decoder = qmoe.load(base, scheme="w8a16", dtype=torch.float32)
    packed = AutoModelForCausalLM.from_pretrained(base, quantization_config=QmoeConfig("w8a16"))
    plain, apart = logits(decoder), relative_error(logits(packed), logits(decoder))
    qmoe.save_lora(trained_by_qmoe(decoder, 2), first := tmp_path / "first", format=format)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        qmoe.load_lora(packed, first)
    # The two loaders may leave different layers in float.
    assert relative_error(logits(packed), logits(decoder)) < 3 * apart + 1e-4
    assert relative_error(plain, logits(decoder)) > 0.1

    qmoe.save_lora(packed, second := tmp_path / "second", format=format)
    files = [load_file(path / TENSORS if format == "peft" else path) for path in (first, second)]
    torch.testing.assert_close(*files, rtol=0, atol=0)
    expected = logits(decoder)
    qmoe.remove_lora(decoder)
    qmoe.load_lora(decoder, second)
    assert logits(decoder).equal(expected)


def test_a_file_has_the_names_of_the_checkpoint(tmp_path):
    decoder = both_models("mixtral", tmp_path / "base")[1]
    qmoe.save_lora(trained_by_qmoe(decoder, targets="layers.0.*.w2"), file := tmp_path / "file")
    assert set(load_file(file)) == {
        f"model.layers.0.block_sparse_moe.experts.down_{x}" for x in "AB"
    }


@pytest.mark.parametrize("case", ["mixtral", "qwen2_moe"])
def test_all_linear_with_its_routers_generates_trains_and_is_saved_again(case, tmp_path):
    model, decoder = both_models(case, base := tmp_path / "base")
    plain = logits(decoder)
    theirs = trained_by_peft(model, tmp_path / "theirs", target_modules="all-linear")
    qmoe.load_lora(decoder, tmp_path / "theirs")
    assert_same_logits(decoder, theirs, plain)
    expected = theirs.generate(IDS[:1], max_new_tokens=8, do_sample=False)[0, IDS.shape[1] :]
    assert torch.cat([*qmoe.generate(decoder, IDS[:1], max_new_tokens=8)]).equal(expected)

    decoder(IDS).square().mean().backward()
    router = decoder.layers[0].mlp.router
    assert all(factor.grad.any() for factor in (router.lora_A, router.lora_B))
    assert router.base.weight.grad is None

    qmoe.save_lora(decoder, tmp_path / "ours", format="peft")
    again = loaded_by_peft(AutoModelForCausalLM.from_pretrained(base), tmp_path / "ours")
    assert_same_logits(again, theirs, plain)
    qmoe.save_lora(decoder, tmp_path / "file")
    packed = AutoModelForCausalLM.from_pretrained(base, quantization_config=QmoeConfig("w8a16"))
    qmoe.load_lora(packed, tmp_path / "file")
    qmoe.load_lora(twin := qmoe.load(base, scheme="w8a16", dtype=torch.float32), tmp_path / "file")
    assert_same_logits(packed, twin, plain)
    qmoe.remove_lora(decoder)
    assert logits(decoder).equal(plain)


@pytest.mark.parametrize("target", ["*.gate_proj", "*.up_proj", "*.down_proj", "*.q_proj"])
def test_one_projection_alone_goes_to_peft(target, tmp_path):
    model, decoder = both_models("gpt_oss", tmp_path / "base")
    plain = logits(decoder)
    trained_by_qmoe(decoder, 4, 16.0, targets=target)
    trained_by_qmoe(decoder, 1, 7.0, targets="layers.1.*.k_proj")
    qmoe.save_lora(decoder, tmp_path / "ours", format="peft")
    assert_same_logits(decoder, loaded_by_peft(model, tmp_path / "ours"), plain)


@pytest.mark.filterwarnings("ignore:.*is multimodal")
def test_a_multimodal_checkpoint_has_the_names_of_its_whole_model(tmp_path):
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2}
    text = config_of("qwen3_5_moe_text")
    vision |= {"out_hidden_size": text["hidden_size"], "num_position_embeddings": 4}
    config = AutoConfig.for_model("qwen3_5_moe", text_config=text, vision_config=vision)
    (whole := AutoModelForImageTextToText.from_config(config).eval()).save_pretrained(tmp_path)
    plain = logits(decoder := qmoe.load(tmp_path, dtype=torch.float32))
    qmoe.save_lora(trained_by_qmoe(decoder), tmp_path / "ours", format="peft")
    assert_same_logits(decoder, theirs := loaded_by_peft(whole, tmp_path / "ours"), plain)
    packed = qmoe.hf.from_pretrained(tmp_path, "w8a16")
    qmoe.load_lora(packed, tmp_path / "ours")
    assert (
        relative_error(logits(packed), logits(decoder))
        < 0.1
        < relative_error(plain, logits(decoder))
    )

    theirs.save_pretrained(tmp_path / "theirs")
    qmoe.load_lora(again := qmoe.load(tmp_path, dtype=torch.float32), tmp_path / "theirs")
    assert_same_logits(again, theirs, plain)


class Own(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.mix = nn.Embedding(100, 16), nn.Linear(16, 16)
        self.moe = layers.MoEBlock(layers.TopKRouter(16, 3, 2), layers.GroupedExperts(3, 16, 4))

    def forward(self, ids):
        return self.moe(self.mix(self.embedding(ids)))


def test_a_model_of_ones_own(tmp_path):
    ours, model = Own(), Own()
    model.load_state_dict(ours.state_dict())
    plain, parameters = logits(ours), [*STACKS, "router.weight"]
    theirs = trained_by_peft(
        model, tmp_path / "theirs", target_modules=["mix"], target_parameters=parameters
    )
    qmoe.load_lora(ours, tmp_path / "theirs")
    assert_same_logits(ours, theirs, plain)
    qmoe.save_lora(ours, tmp_path / "ours", format="peft")
    assert_same_logits(ours, loaded_by_peft(theirs.unload(), tmp_path / "ours"), plain)


def test_an_earlier_file_of_the_decoders_loads_into_transformers():
    samples = Path(__file__).parents[1] / "samples"
    packed = qmoe.hf.from_pretrained(samples / "v1/folder", dtype=torch.float32)
    qmoe.load_lora(packed, samples / "v5/targets/lora.safetensors")
    expected = load_file(samples / "v5/targets/outputs.safetensors")["lora"]
    assert relative_error(packed(torch.tensor([[3, 1, 4, 1, 5, 9]])).logits, expected) < 1e-4
