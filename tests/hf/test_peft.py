"""PEFT on packed layers, against PEFT on the float model that holds the dequantized weights."""

import copy
import functools
import json

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from support.helpers import relative_error
from support.tiny import token_ids
from test_hf import build, quantize_with_twin

import qmoe.hf  # noqa: F401

EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
EVERYTHING = {"target_modules": ["q_proj", "v_proj"], "target_parameters": EXPERTS}
IDS = token_ids(2, 9)


@functools.cache
def _models(family, scheme, dtype):
    torch.manual_seed(0)
    model = build(family, dtype)
    return model, quantize_with_twin(model, scheme)[1]


def models(family="granitemoe", scheme="w8a16", dtype=torch.float32):
    """A packed model and its float twin."""
    return copy.deepcopy(_models(family, scheme, dtype))


def config(**options):
    """With a B that is not zero."""
    return LoraConfig(**{"r": 4, "lora_alpha": 6, "init_lora_weights": False} | options)


def adapted(model, **options):
    torch.manual_seed(1)
    return get_peft_model(model, config(**options))


def gradients(model):
    model.zero_grad()
    torch.manual_seed(2)
    output = model(input_ids=IDS, labels=IDS)
    output.loss.backward()
    return output.logits, {n: p.grad for n, p in model.named_parameters() if p.requires_grad}


def assert_same_logits(ours, theirs):
    with torch.no_grad():
        assert relative_error(ours(input_ids=IDS).logits, theirs(input_ids=IDS).logits) < 1e-4


def assert_same_step(ours, theirs):
    (logits, found), (expected_logits, expected) = gradients(ours), gradients(theirs)
    assert relative_error(logits, expected_logits) < 1e-4
    assert found.keys() == expected.keys()
    for name, gradient in expected.items():
        if gradient is None or gradient.norm() < 1e-7:  # such as that of a key's bias
            assert found[name] is None or found[name].norm() < 1e-7, name
        else:
            assert relative_error(found[name], gradient) < 1e-3, name


def saved(model, folder):
    model.save_pretrained(folder)
    options = json.loads((folder / "adapter_config.json").read_text())
    options = {k: sorted(v) if isinstance(v, list) else v for k, v in options.items()}
    return options, load_file(folder / "adapter_model.safetensors")


MLP = ["gate_proj", "up_proj", "down_proj"]
CASES = {
    "granite": ("granitemoe", EVERYTHING),
    "interleaved and transposed": ("gpt_oss", EVERYTHING),
    "ungated": ("nemotron_h", {"target_parameters": ["experts.up_proj", "experts.down_proj"]}),
    "one projection": ("gpt_oss", {"target_parameters": ["1.mlp.experts.gate_up_proj"]}),
    "all-linear": ("qwen2_moe", {"target_modules": "all-linear"}),
    "all-linear with latent attention": ("deepseek_v3", {"target_modules": "all-linear"}),
    "old names": ("mixtral", {"target_modules": ["q_proj", "w1", "w2", "w3"]}),
    "shared and routed": ("deepseek_v3", {"target_modules": MLP}),
    "regex": ("qwen2_moe", {"target_modules": r".*\.(gate|up|down)_proj"}),
    "patterns": (
        "granitemoe",
        EVERYTHING
        | {"rank_pattern": {"experts.gate_up_proj": 1}, "alpha_pattern": {"down_proj": 20}}
        | {"use_rslora": True},
    ),
    "all biases": ("gpt_oss", EVERYTHING | {"bias": "all"}),
    "some biases": ("qwen2_moe", {"target_modules": ["q_proj"], "bias": "lora_only"}),
    "bias of B": ("qwen2_moe", {"target_modules": ["q_proj"], "lora_bias": True}),
    "whole modules": ("gpt_oss", EVERYTHING | {"modules_to_save": ["lm_head", "o_proj", "norm"]}),
    "tied whole modules": (
        "granitemoe",
        EVERYTHING | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
}


@pytest.mark.parametrize(("family", "options"), CASES.values(), ids=CASES)
def test_an_adapter_trains_saves_and_loads_as_on_the_float_model(family, options, tmp_path):
    ours, theirs = (adapted(model, **options) for model in models(family))
    assert_same_step(ours, theirs)
    (our_config, our_tensors), (their_config, their_tensors) = (
        saved(ours, tmp_path / "ours"),
        saved(theirs, tmp_path / "theirs"),
    )
    assert our_config == their_config
    torch.testing.assert_close(our_tensors, their_tensors, rtol=0, atol=0)
    packed, floats = models(family)
    assert_same_logits(PeftModel.from_pretrained(packed, tmp_path / "theirs"), theirs)
    assert_same_logits(ours, PeftModel.from_pretrained(floats, tmp_path / "ours"))
