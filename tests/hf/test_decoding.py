"""`generate` replays a model's steps, and gives the very bits of transformers' own loop."""

import copy
import gc
import pickle
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
from support import families
from support.helpers import needs_kernels, relative_error
from torch import nn
from transformers import DynamicCache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import qmoe
from qmoe.hf import capture_status
from qmoe.hf._step import Step

pytestmark = needs_kernels

PROMPT = torch.tensor([[5, 6, 7], [9, 9, 8]])
PADDED = {"attention_mask": torch.tensor([[1, 1, 1], [0, 1, 1]])}


def packed(case="granitemoe", attention="sdpa", dtype=torch.float32, **changes):
    model = families.reference_model(case, **changes).to(dtype)
    model.set_attn_implementation(attention)
    qmoe.quantize(model, "w4a8")
    return model


def generated(model, prompt=PROMPT, tokens=6, **options):
    fixed = {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
    return model.generate(prompt, max_new_tokens=tokens, **fixed | options)


def status_of_same(model, **options):
    expected = generated(model, disable_compile=True, **options)
    assert capture_status(model) == ("plain", "disable_compile is set")
    found = generated(model, **options)
    assert torch.equal(torch.stack(found.logits), torch.stack(expected.logits))
    for ours, theirs in zip(found.cache.layers, expected.cache.layers, strict=True):
        assert torch.equal(ours.keys, theirs.keys)
        assert not ours.keys.is_inference()
    return capture_status(model)


@pytest.mark.parametrize(
    ("case", "attention", "dtype"),
    [
        ("granitemoe", "sdpa", torch.bfloat16),
        ("mixtral sliding", "sdpa", torch.float32),
        ("qwen2_moe sliding", "eager", torch.float16),
        ("gpt_oss", "eager", torch.bfloat16),
    ],
)
def test_steps_are_replayed_with_and_without_padding(case, attention, dtype):
    model = packed(case, attention, dtype)
    assert status_of_same(model) == status_of_same(model, **PADDED) == ("replayed", None)


def test_a_model_that_was_cast_after_it_was_quantized():
    model = packed("mixtral", "eager").to(torch.bfloat16)
    assert status_of_same(model, **PADDED).how == "replayed"


def test_what_a_replay_cannot_follow_runs_as_it_is():
    assert "cached keys or values" in status_of_same(packed("deepseek_v3")).why
    dynamic = {"rope_type": "dynamic", "rope_theta": 300.0, "factor": 2.0}
    model = packed("mixtral", rope_parameters=dynamic, max_position_embeddings=6, head_dim=16)
    assert status_of_same(model).how == "plain"
    assert "own masks" in status_of_same(packed("mixtral sliding"), is_causal=False).why


@pytest.mark.parametrize(
    "stray", [{"sliding_window": 4}, {"attention_chunk_size": 4}, {"layer_types": None}]
)
def test_a_config_entry_that_the_model_ignores_changes_no_mask(stray):
    model = packed()
    model.config.update(stray)
    expected = generated(model, cache=DynamicCache(), disable_compile=True)
    assert torch.equal(generated(model, cache=DynamicCache()).logits[-1], expected.logits[-1])
    assert capture_status(model).why == "the model makes its own masks"


def test_functions_that_replace_those_of_transformers_take_effect(monkeypatch):
    model, queries = packed(), []
    sdpa = ALL_ATTENTION_FUNCTIONS["sdpa"]

    def attend(module, query, *args, **options):
        queries.append((query, query.clone()))
        return sdpa(module, 2 * query, *args, **options)

    status_of_same(model)
    with monkeypatch.context() as patch:
        patch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", attend)
        assert "attention functions" in status_of_same(model).why
    assert all(torch.equal(*pair) for pair in queries)
    assert status_of_same(model).how == "replayed"
    monkeypatch.setattr(sys.modules[type(model).__module__], "rotate_half", lambda x: x)
    assert "is not qmoe's own" in status_of_same(model).why


def test_hidden_states_are_returned_and_later_steps_replayed():
    model = packed()
    status_of_same(model)
    expected = generated(model, output_hidden_states=True, disable_compile=True).hidden_states
    found = generated(model, output_hidden_states=True).hidden_states
    assert capture_status(model).why == "it also returns hidden_states"
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert status_of_same(model).how == "replayed"


def test_two_threads_record_at_once(monkeypatch):
    models, barrier, trace = [packed(), packed()], threading.Barrier(2), Step.trace

    def together(step, run):
        barrier.wait(60)
        return trace(step, run)

    monkeypatch.setattr(Step, "trace", together)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(status_of_same, models)) == [("replayed", None)] * 2


def test_changes_to_the_model_take_effect():
    model = packed()
    status_of_same(model)
    model.config.logits_scaling = model.logits_scaling = 3.0
    model.model.layers[1].self_attn.scaling = 0.7
    assert status_of_same(model).how == "replayed"
    model.model.norm.weight.mul_(2)
    assert status_of_same(model).how == "replayed"
    for module in (model, model.model.layers[0]):
        calls = []
        with module.register_forward_hook(lambda *_, calls=calls: calls.append(1)):
            assert "hook" in status_of_same(model).why
        assert len(calls) == 12

    class Own(nn.Identity):
        pass

    model.model.norm = Own()
    assert "Own is not qmoe's own" in status_of_same(model).why


def test_adapters_are_replayed_and_can_be_switched_off():
    options = {"target_parameters": ["experts.down_proj"], "init_lora_weights": False}
    model = peft.get_peft_model(packed(), peft.LoraConfig(target_modules=["q_proj"], **options))
    assert status_of_same(model.eval()).how == "replayed"
    adapted = generated(model).logits[-1]
    with model.disable_adapter():
        status_of_same(model)
        assert not torch.equal(generated(model).logits[-1], adapted)


def test_a_cache_goes_on_in_a_later_call():
    model = packed("mixtral sliding")
    whole = generated(model, tokens=8, disable_compile=True)
    first = generated(model, tokens=5, cache=(cache := DynamicCache(config=model.config)))
    rest = generated(model, first.sequences, 3, cache=cache, **{"attention_mask": torch.ones(2, 8)})
    assert torch.equal(torch.stack(first.logits + rest.logits), torch.stack(whole.logits))


def test_a_copy_records_anew_and_a_dropped_model_is_freed_at_once():
    model = packed()
    status_of_same(model)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin.model.norm.weight.zero_()
        assert not generated(twin).logits[-1].any()
        assert capture_status(twin).how == "replayed"
    gc.collect()
    codes = weakref.ref(model.lm_head.weight)
    del model
    assert codes() is None


def test_a_float_model_is_left_alone():
    model = families.reference_model("mixtral")
    generated(model)
    assert capture_status(model).why == "it is not a transformers model on qmoe's layers"


@pytest.mark.parametrize("length", [1, 9])
def test_attention_of_a_bf16_model_is_as_close_to_fp32_as_eager_attention(length):
    ids, mask = torch.randint(50, (2, length)), torch.ones(2, length)
    mask[1, : length // 2] = 0
    forms = ("sdpa", torch.float32), ("sdpa", torch.bfloat16), ("eager", torch.bfloat16)
    exact, ours, eager = (
        packed("mixtral", *form, num_hidden_layers=1)(ids, mask).logits[:, -1] for form in forms
    )
    assert ours.dtype == torch.bfloat16
    assert relative_error(ours, exact) < 1.5 * relative_error(eager, exact)
