"""`merge_lora` with PEFT's adapters, on transformers' models."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from support.helpers import relative_error
from support.tiny import token_ids
from test_hf import build

import qmoe
import qmoe.hf

EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def adapted(model, size=0.05, **options):
    model = get_peft_model(model, LoraConfig(r=4, lora_alpha=6, **options))
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and "lora_A" not in name and "embedding_B" not in name:
            parameter.data += size * torch.randn_like(parameter)
    return model.eval()


def logits(model):
    with torch.no_grad():
        return model(input_ids=torch.arange(1, 31)[None]).logits


def is_plain(model):
    return not any(type(m).__module__.startswith(("peft", "qmoe.hf")) for m in model.modules())


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss"])
@pytest.mark.parametrize("scheme", [None, "w8a16"])
def test_experts_attention_and_routers_are_merged(family, scheme):
    model = build(family, torch.float32)
    if scheme:
        qmoe.quantize(model, scheme)
    tuned = adapted(model, target_modules=["v_proj"], target_parameters=[*EXPERTS, "router.weight"])
    expected, data = logits(tuned), [{"input_ids": ids} for ids in torch.randint(30, (8, 1, 40))]
    report = qmoe.merge_lora(tuned, calibration=data)
    assert is_plain(model)
    assert len(report.layers) == 3 * len(model.model.layers)
    assert report.metric == "KL divergence"
    assert report.kept > 0.9
    if scheme is None:
        assert relative_error(logits(model), expected) < 1e-5


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize("scheme", [None, "w8a16"])
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["v_proj"], "modules_to_save": ["lm_head", "norm"]},
    ],
    ids=["head", "embedding", "modules_to_save"],
)
def test_a_tie_is_cut_and_stays_so_in_the_folder(options, scheme, tiny_folder, tmp_path):
    model = qmoe.hf.from_pretrained(tiny_folder, scheme)
    base, tuned = logits(model), adapted(model, **options)
    expected = logits(tuned)
    qmoe.merge_lora(tuned)
    merged = logits(model)
    assert is_plain(model)
    assert relative_error(merged - base, expected - base) < (0.2 if scheme else 1e-4)
    model.tie_weights()
    tuned.save_pretrained(tmp_path)
    assert relative_error(logits(qmoe.hf.from_pretrained(tmp_path)), merged) < 1e-5


def test_qmoes_adapters_on_a_transformers_model_are_fitted_to_text(tiny_folder):
    model = qmoe.hf.from_pretrained(tiny_folder, "w4a16")
    for parameter in qmoe.add_lora(model):
        parameter.data.normal_(0, 0.05)
    text = qmoe.Calibration(["Some words to merge by. " * 20], tokens=384, window=128)
    report = qmoe.merge_lora(model, calibration=text)
    assert (report.tokens, report.held_out_tokens) == (256, 128)
    assert report.kept > 0.8


def test_dora_is_merged_into_float_layers_and_a_failure_undoes_it(tiny_folder):
    tuned = adapted(qmoe.hf.from_pretrained(tiny_folder), target_modules=["q_proj"], use_dora=True)
    expected = logits(tuned)
    with pytest.raises(ZeroDivisionError):
        qmoe.merge_lora(tuned, progress=lambda done, total: 1 / (total - done))
    assert torch.equal(logits(tuned), expected)
    qmoe.merge_lora(tuned)
    assert relative_error(logits(tuned.unload()), expected) < 1e-5


def test_an_adapters_bias_is_merged_or_refused():
    model = torch.nn.Sequential(torch.nn.Linear(32, 32))
    qmoe.quantize(model, "w8a16")
    bare, x = copy.deepcopy(model), torch.zeros(1, 32)
    expected = adapted(model, target_modules=["0"], lora_bias=True)(x)
    qmoe.merge_lora(model)
    assert relative_error(model(x), expected) < 1e-6
    bare[0].bias = None
    with pytest.warns(match="bias"):
        adapted(bare, target_modules=["0"], lora_bias=True)
    with pytest.raises(ValueError, match=r"0: cannot be merged, .* no bias"):
        qmoe.merge_lora(bare)


def test_adapters_that_do_not_act_are_named(tiny_folder):
    tuned = adapted(qmoe.hf.from_pretrained(tiny_folder, "w8a8"), target_modules=["v_proj"])
    tuned.add_adapter("other", LoraConfig(target_modules=["q_proj"]))
    with tuned.disable_adapter(), pytest.raises(ValueError, match="adapters are disabled"):
        qmoe.merge_lora(tuned)
    with pytest.warns(UserWarning, match=r"\['other'\] are not active"):
        qmoe.merge_lora(tuned, calibration=token_ids(4, 16))
    assert is_plain(tuned.get_base_model())
