"""Offloaded experts in transformers' models, and under PEFT."""

import pytest
import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from support.meta_card import MetaCard, of_experts, on_cpu
from support.tiny import token_ids
from test_hf import experts_with, plain

import qmoe.hf


def adapted(model):
    torch.manual_seed(0)
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    return get_peft_model(
        model, LoraConfig(r=2, target_parameters=targets, init_lora_weights=False)
    )


def test_it_computes_and_saves_as_the_plain_model(tiny_folder, tmp_path):
    load = qmoe.hf.from_pretrained
    models = [load(tiny_folder, "w4a8", experts_device=at) for at in (None, "cpu")]
    models[1].save_pretrained(tmp_path)
    assert load(tmp_path).state_dict().keys() == models[0].state_dict().keys()
    models, ids = list(map(adapted, models)), token_ids(1, 5)
    torch.testing.assert_close(*map(get_peft_model_state_dict, models), rtol=0, atol=0)
    assert torch.equal(*(model(ids).logits for model in models))


def test_the_rest_and_the_adapters_go_to_the_device(tiny_folder):
    model = qmoe.hf.from_pretrained(tiny_folder, "w4a8", device="meta", experts_device="cpu")
    assert model.device.type == "meta"
    assert on_cpu(model) == of_experts(model)
    count = len(on_cpu(model))
    assert len(on_cpu(adapted(model))) == count


def test_steps_of_their_own_run_on_the_device():
    qmoe.quantize(model := experts_with(plain, has_post_expert_norm=True), "w8a16")
    qmoe.offload_experts(model, "meta")
    assert {name.split(".")[1] for name in on_cpu(model)} == {"gate_up_proj", "down_proj"}
    inputs = torch.randn(9, 96), torch.randint(4, (9, 2)), torch.rand(9, 2)
    with MetaCard():
        assert model.block(*(t.to("meta") for t in inputs)).is_meta


def test_what_cannot_be_offloaded_is_refused(tiny_folder):
    read = []
    for options in {}, {"scheme": "w4a8", "skip": "*.1.*.experts"}:
        with pytest.raises(ValueError, match="experts_device: needs quantized experts, but model"):
            qmoe.hf.from_pretrained(
                tiny_folder, experts_device="cpu", progress=lambda n, _: read.append(n), **options
            )
    assert not any(read)
    with pytest.raises(TypeError, match="experts_device: expected either this or device_map"):
        qmoe.hf.from_pretrained(tiny_folder, "w4a8", experts_device="cpu", device_map="auto")
