"""The command on families that the decoder lacks, against transformers' own calls."""

import functools
import json
import re
import shutil
import sys
from unittest import mock

import pytest
import torch
from hf.unknown_families import CONFIGS, TEXT, build
from support.helpers import edit_config
from support.tiny import TEMPLATE
from tokenizers import Tokenizer, decoders, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import qmoe
from qmoe.cli import _responder, _routes
from qmoe.hf import capture_status, from_pretrained

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
PLAIN = {"llama": {}, "mistral": {"sliding_window": 8}}
PLAIN["jamba"] = {"attn_layer_offset": 1, "attn_layer_period": 2, "num_experts": 2}
SYMBOLS = ["<end>", *map(chr, range(32, 127))]
_inner = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(SYMBOLS)}, []))
_inner.decoder = decoders.Fuse()
TOKENIZER = PreTrainedTokenizerFast(
    tokenizer_object=_inner, eos_token="<end>", chat_template=TEMPLATE
)


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @functools.cache
    def folder_of(family):
        torch.manual_seed(0)
        if family in PLAIN:
            options = TEXT | PLAIN[family] | {"initializer_range": 0.1}
            model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **options))
        else:
            # With few heads, the indexer's scores tie at zero, and any of those keys may be picked.
            with mock.patch.dict(CONFIGS["deepseek_v4"], index_n_heads=32):
                model = build(family)
        model.generation_config.eos_token_id = 0
        model.save_pretrained(folder := tmp_path_factory.mktemp(family))
        TOKENIZER.save_pretrained(folder)
        return folder

    return folder_of


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "text.txt").write_text("The quick brown fox jumps over a lazy dog. " * 3)
    return path


def greedy(model, prompt, count, **options):
    ids = torch.tensor([TOKENIZER.encode(prompt)])
    return model.generate(ids, max_new_tokens=count, **options)[0, ids.shape[1] :].tolist()


def answer(run, folder, *flags):
    status, out, err = run(
        "generate", folder, "--prompt=Hi", "--max-new-tokens=6", *flags, "--json"
    )
    assert status == 0, err
    return json.loads(out)


@pytest.mark.parametrize("family", ["deepseek_v4", "glm5_next", "qwen4_exp"])
def test_quantize_then_generate(family, folder_of, run, tmp_path):
    status, out, err = run("quantize", folder_of(family), tmp_path, "--scheme", "w4a16")
    assert status == 0, err
    assert err.count(f"qmoe's decoder lacks {family}") == 1
    assert re.search(r"2 layers.*\nexperts +w4a16", out, re.DOTALL)
    expected = greedy(from_pretrained(folder_of(family), "w4a16"), "[user]Hi<end>[assistant]", 6)
    assert answer(run, tmp_path)["tokens"] == expected


@pytest.mark.parametrize(("family", "whole"), [("glm5_next", True), ("qwen4_exp", False)])
def test_a_processor_goes_with_a_model_that_can_use_it(family, whole, folder_of, run, tmp_path):
    folder = shutil.copytree(folder_of(family), tmp_path / "model")
    names = "preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"
    for name in names:
        (folder / name).write_text('{"patch_size": 2}')
    status, _, err = run("quantize", folder, out := tmp_path / "out")
    assert status == 0, err
    assert ("vision_config" in (out / "config.json").read_text()) == whole
    kept = [path.read_text() for path in out.glob("*processor*")]
    assert kept == ['{"patch_size": 2}'] * (3 if whole else 0)


@pytest.mark.parametrize("family", ["deepseek_v4", "glm5_next", "qwen4_exp", *PLAIN])
def test_chat_answers_as_if_it_kept_no_cache(family, folder_of, run, monkeypatch):
    """The template shortens earlier answers, and the third turn is interrupted."""
    respond, cached = _responder.Responder.respond, []

    def checked(self, asked):
        cache, logits = self.prefix.cache, []

        def note(_, inputs, output):
            if len(cached) == 2 and logits:
                cached.append(None)
                raise KeyboardInterrupt
            logits.append(output.logits[0, -1])

        with self.model.register_forward_hook(note):
            response, reply = respond(self, asked)
        ids = torch.tensor([asked.tokens + response.tokens[:-1]])
        fresh = self.model(ids).logits[0, len(asked.tokens) - 1 :]
        torch.testing.assert_close(torch.stack(logits[-len(fresh) :]), fresh, rtol=0, atol=1e-4)
        assert cache.recurrent == (family not in ("llama", "jamba"))
        cached.append(response.cached_tokens)
        return response, reply | {"content": reply["content"][:1]}

    monkeypatch.setattr(_responder.Responder, "respond", checked)
    monkeypatch.setattr(_routes, "_CHUNK", 15)
    status, _, err = run("chat", folder_of(family), "--max-new-tokens=3", stdin="A\nB\nC\nD")
    assert status == 0, err
    assert (cached[1] > 15, cached[2:]) == (family != "jamba", [None, 0])


def test_the_flags_decide_and_not_the_generation_config(folder_of, run, tmp_path):
    folder = shutil.copytree(folder_of("llama"), tmp_path / "model")
    model, prompt = from_pretrained(folder), "[user]Hi<end>[assistant]"
    asks = {"do_sample": True, "num_beams": 2, "cache_implementation": "static", "top_k": 2}
    edit_config(folder, lambda config: config.update(asks), "generation_config.json")
    plain = answer(run, folder)
    assert plain["tokens"] == greedy(model, prompt, 6)
    favoured = greedy(model, prompt, 6, repetition_penalty=0.2)
    assert answer(run, folder, "--repetition-penalty=0.2")["tokens"] == favoured != plain["tokens"]
    drawn = [answer(run, folder, "--top-p=0.9", "--seed", seed)["tokens"] for seed in (1, 1, 2)]
    assert drawn[0] == drawn[1] != drawn[2]
    stopped = answer(run, folder, f"--stop={plain['text'][2]}")
    assert stopped["text"] == plain["text"].partition(plain["text"][2])[0]
    edit_config(
        folder, lambda c: c.update(eos_token_id=plain["tokens"][0]), "generation_config.json"
    )
    assert answer(run, folder)["tokens"] == plain["tokens"][:1]


def test_float_weights_are_not_saved_wider_and_need_no_accelerate(run, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.integrations.accelerate.is_accelerate_available", bool)
    build("llama4_text").bfloat16().save_pretrained(source := tmp_path / "source")
    status, out, err = run("quantize", source, tmp_path / "out", "--scheme=w8a16")
    assert status == 0, err
    assert re.search(r"\nexperts +bfloat16", out)
    expected = from_pretrained(source, "w8a16", dtype=torch.float32).state_dict()
    found = from_pretrained(tmp_path / "out").state_dict()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_steps_are_replayed(folder_of):
    model = _routes.load_in_transformers(folder_of("llama"), qmoe.Scheme.parse("w8a16"))
    expected = greedy(from_pretrained(folder_of("llama"), "w8a16"), "Hi", 8)
    assert list(map(int, _routes.generate(model, TOKENIZER.encode("Hi"), 8))) == expected
    with pytest.raises(TypeError, match=r"call model\.generate"):
        qmoe.generate(model, [1])
    assert capture_status(model)[0] == "replayed" or qmoe.get_backend() == "torch"


def test_eval(folder_of, run, text):
    folder, flags = folder_of("deepseek_v4"), ["--text", text, "--window=64", "--json"]
    status, out, err = run("eval", folder, *flags, "--scheme=w4a16", "--activations=int8")
    assert status == 0, err
    ids = TOKENIZER.encode(text.read_text())
    expected = qmoe.evaluate(
        from_pretrained(folder, "w4a8"), ids, from_pretrained(folder), window=64
    )
    assert json.loads(out)["mean_kl"] == pytest.approx(expected.mean_kl)


def test_an_adapter_is_applied_and_merged(folder_of, run, text, tmp_path):
    folder, adapter = folder_of("qwen4_exp"), tmp_path / "adapter"
    qmoe.add_lora(model := from_pretrained(folder, "w8a16"), 2, targets="*.mlp.experts")
    before = greedy(model, "[user]Hi<end>[assistant]", 6)
    for parameter in filter(lambda p: p.requires_grad, model.parameters()):
        parameter.data.normal_(0, 0.2)
    qmoe.save_lora(model, adapter, format="peft")
    flags = "--scheme=w8a16", "--lora", adapter
    applied = answer(run, folder, *flags)["tokens"]
    assert applied == greedy(model, "[user]Hi<end>[assistant]", 6) != before
    status, out, err = run("quantize", folder, tmp_path / "out", *flags, "--calibrate", text)
    assert status == 0, err
    assert "Calibrated" in err
    assert float(re.search(r"Outputs: ([\d.]+)%", out)[1]) > 95


def test_a_target(folder_of, run, tmp_path):
    flags = folder_of("deepseek_v4"), tmp_path, "--target=vllm"
    status, _, err = run("quantize", *flags, "--scheme=w4a8")
    assert (status, "it takes is w4a16" in err, "decoder lacks" in err) == (1, True, False)
    status, out, err = run("quantize", *flags, "--scheme=w4a16")
    assert status == 0, err
    assert re.search(r"\nhead +float32", out)


def test_bench(folder_of, run):
    flags = "--prompt-tokens=4", "--new-tokens=2", "--repeats=2", "--context=3", "--batch=2"
    for family in "deepseek_v4", "jamba":
        status, out, err = run("bench", folder_of(family), *flags, "--json")
        assert status == 0, err
        assert len(json.loads(out)["decode"]) == 2


def test_refusals(folder_of, run, text, tmp_path, monkeypatch):
    monkeypatch.delattr("qmoe.hf.from_pretrained")
    folder = folder_of("llama")
    error = run("eval", folder, "--text", text, "--scheme=w8a8", "--layers")[2]
    assert "--layers: is only for the families of qmoe's own decoder" in error
    assert "--cache-dtype: is only for" in run("bench", folder, "--cache-dtype=int8")[2]
    assert "is too short" in run("eval", folder, "--text", text)[2]
    (tmp_path / "config.json").write_text('{"model_type": "t5"}')
    assert "not a model that continues a text" in run("bench", tmp_path)[2]
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "install qmoe with its hf extra" in run("quantize", folder, tmp_path / "out")[2]
    assert "install qmoe with its serve extra" in run("serve", folder)[2]
