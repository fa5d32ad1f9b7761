import io
import json
import re
import shutil
import string
import subprocess
import sys
from pathlib import Path
from unittest import mock

import huggingface_hub
import pytest
import torch
from support.tiny import VOCAB, reference_model
from transformers import AutoTokenizer

import qmoe
from qmoe.cli import main
from qmoe.text._tokenizer import Tokenizer


def continuation(folder, text, count, **options):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = torch.tensor([tokenizer.encode(text)])
    tokens = reference_model().generate(ids, max_new_tokens=count, do_sample=False, **options)
    return tokenizer.decode(tokens[0, ids.shape[1] :], skip_special_tokens=True)


@pytest.mark.parametrize(
    ("options", "prompt"),
    [
        (["--prompt", "Hi"], "[user]Hi<end>[assistant]"),
        (
            ["--prompt", "-", "--system", "Be brief"],
            "[system]Be brief<end>[user]Piped<end>[assistant]",
        ),
        (["--prompt", "Hi", "--raw", "--backend", "torch"], "Hi"),
    ],
)
def test_generate(options, prompt, run, tiny_folder):
    status, out, err = run("generate", tiny_folder, "--max-new-tokens", 9, *options, stdin="Piped")
    assert (status, out) == (0, continuation(tiny_folder, prompt, 9) + "\n")
    assert re.search(r"wrote \d at [\d.]+ tokens/s", err)


def test_a_seed_repeats(run, tiny_folder):
    options = "generate", tiny_folder, "--prompt", "Hi", "--max-new-tokens", 9, "--top-p", 0.9
    texts = [run(*options, "--seed", seed)[1] for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]


def test_chat_keeps_its_cache_and_answers_as_if_it_had_not(run, tiny_folder):
    status, out, err = run(
        "chat", tiny_folder, "--max-new-tokens", 6, stdin="One\n\nTwo\n/clear\nTwo\n/exit\nNo\n"
    )
    opening = "[user]One<end>[assistant]"
    first = continuation(tiny_folder, opening, 6)
    second = continuation(tiny_folder, f"{opening}{first}<end>[user]Two<end>[assistant]", 6)
    third = continuation(tiny_folder, "[user]Two<end>[assistant]", 6)
    assert (status, out) == (0, f"{first}\n{second}\n{third}\n")
    assert int(re.search(r"(\d+) more were cached", err.splitlines()[1])[1]) >= 21


@pytest.fixture
def letters(tiny_folder, monkeypatch):
    """Makes the model write only letters, so that each token is a character of its answer."""
    allowed = torch.tensor(AutoTokenizer.from_pretrained(tiny_folder).encode(string.ascii_letters))
    bias = torch.full((VOCAB,), -100.0).index_fill(0, allowed, 0)
    load = qmoe.load

    def load_biased(*args, **kwargs):
        model = load(*args, **kwargs)
        model.register_forward_hook(lambda module, args, logits: logits + bias)
        return model

    monkeypatch.setattr(qmoe, "load", load_biased)


@pytest.mark.usefixtures("letters")
def test_a_stop_string_spans_tokens_and_is_not_printed(run, tiny_folder):
    options = "generate", tiny_folder, "--prompt", "Hi", "--max-new-tokens", 12
    text = run(*options)[1]
    start = text.index(stop := text[4:7])
    never = "--stop", text[:2] + "!", "--stop", text[10:12] + "!"
    assert run(*options, *never)[1] == text
    _, out, err = run(*options, *never, "--stop", stop)
    assert (out, "cut off" in err) == (text[:start] + "\n", False)
    found = json.loads(run(*options, "--stop", stop, "--json")[1])
    assert (found["text"], found["finish_reason"], found["stop"]) == (text[:start], "stop", stop)
    assert len(found["tokens"]) == start + 3


def test_a_stop_string_may_be_a_special_token(run, tiny_folder, tmp_path):
    options = "--prompt", "Hi", "--max-new-tokens", 6, "--json"
    tokens = json.loads(run("generate", tiny_folder, *options)[1])["tokens"]
    tokenizer = AutoTokenizer.from_pretrained(tiny_folder)
    tokenizer.add_tokens(name := tokenizer.convert_ids_to_tokens(tokens[3]), special_tokens=True)
    tokenizer.save_pretrained(folder := shutil.copytree(tiny_folder, tmp_path / "model"))
    found = json.loads(run("generate", folder, *options, "--stop", name)[1])
    assert (found["tokens"], found["stop"]) == (tokens[: tokens.index(tokens[3]) + 1], name)


@pytest.mark.usefixtures("letters")
def test_chat_goes_on_from_the_text_before_a_stop_string(run, tiny_folder):
    options = tiny_folder, "--max-new-tokens", 8
    stop = run("chat", *options, stdin="One\n")[1][3:6]
    _, out, err = run("chat", *options, "--stop", stop, stdin="One\nTwo\n")
    first, second = out.splitlines()
    assert len(first) <= 3
    before = f"[user]One<end>[assistant]{first}"
    prompt = f"{before}<end>[user]Two<end>[assistant]"
    assert (
        run("generate", *options, "--stop", stop, "--raw", "--prompt", prompt)[1] == second + "\n"
    )
    assert f"; {21 + len(first)} more were cached" in err


def test_the_penalty_counts_the_cached_part_of_a_conversation(run, tiny_folder):
    options = tiny_folder, "--max-new-tokens", 6, "--repetition-penalty", 0.2
    opening, theirs = "[user]One<end>[assistant]", {"count": 6, "repetition_penalty": 0.2}
    first = continuation(tiny_folder, opening, **theirs)
    second = continuation(tiny_folder, f"{opening}{first}<end>[user]2<end>[assistant]", **theirs)
    out = run("chat", *options, stdin="One\n2\n/clear\nOne\n")[1]
    assert out == f"{first}\n{second}\n{first}\n"


def test_generate_as_json(run, tiny_folder):
    options = "generate", tiny_folder, "--prompt", "Hi", "--raw", "--max-new-tokens", 5, "--json"
    found, text = json.loads(run(*options, "--min-p", 1)[1]), continuation(tiny_folder, "Hi", 5)
    assert AutoTokenizer.from_pretrained(tiny_folder).decode(found.pop("tokens")) == text
    assert min(found.pop("prefill"), found.pop("decode")) > 0
    assert found == {
        "text": text,
        "reasoning": None,
        "finish_reason": "length",
        "stop": None,
        "prompt_tokens": 2,
        "cached_tokens": 0,
        "backend": qmoe.get_backend(),
    }
    assert json.loads(run(*options, "--min-p", 0.01)[1])["text"] != text


def test_inspect_as_json(run, tiny_folder):
    found, count = (
        json.loads(run("inspect", tiny_folder, "--json")[1]),
        reference_model().num_parameters(),
    )
    routers = {"formats": ["float32"], "weights": 640, "bits_per_weight": 32, "bytes": 2560}
    assert found.pop("parts")["routers"] == routers
    assert found == {
        "model": str(tiny_folder),
        "model_type": "granitemoe",
        "layers": 2,
        "layout": None,
        "tied_head": True,
        "total": {"weights": count, "bits_per_weight": 32, "bytes": 4 * count},
    }


def test_streaming_waits_for_whole_characters(tiny_folder):
    tokenizer, text = Tokenizer(tiny_folder, "granitemoe"), "naïve , 日本 🙂"
    assert [piece for piece in tokenizer.stream(tokenizer.encode(text)) if piece] == list(text)


def test_quantize_inspect_and_bench(run, tiny_folder, tmp_path, monkeypatch):
    assert run("quantize", tiny_folder, tmp_path / "q", "--scheme", "w4a8")[0] == 0
    sizes = "--prompt-tokens", 8, "--new-tokens", 2, "--repeats", 2
    assert "tokens/s" in run("bench", tmp_path / "q", *sizes)[1]
    assert len(json.loads(run("bench", tmp_path / "q", *sizes, "--json")[1])["decode"]) == 2
    assert (
        "decode      6 tokens"
        in run("bench", tmp_path / "q", *sizes, "--context", 9, "--batch", 3)[1]
    )
    assert run("generate", tmp_path / "q", "--prompt", "Hi", "--max-new-tokens", 2)[0] == 0

    monkeypatch.delattr(qmoe, "load")
    total = f"{reference_model().num_parameters():,}"
    out = run("inspect", tmp_path / "q")[1]
    assert re.search(r"experts +w4a8 +184,320 +4\.52 +104\.2 kB", out)
    assert re.search(rf"routers +float32 +640 +32\.00.*total +{total} ", out, re.DOTALL)
    assert re.search(rf"total +{total} +32\.00", run("inspect", tiny_folder)[1])


def test_calibrate_then_eval(run, tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("qmoe.cli._console._SECONDS_BETWEEN_LINES", 0)
    (text := tmp_path / "text.jsonl").write_text(
        json.dumps({"body": Path(__file__).read_text("utf-8")[:3000]})
    )
    overrides = "--override", "layers.0.self_attn=float", "--override", "*.o_proj=fp8"
    making = "--scheme", "w4a8", *overrides, "--calibrate", text, "--calibration-tokens", 1024
    status, out, err = run("quantize", tiny_folder, tmp_path / "q", *making, "--field", "body")
    assert (status, "Calibrating: 100%" in err, "on 1,024 tokens" in err) == (0, True, True)
    assert re.search(r"attention +float32, fp8, w8a8 ", out)

    scoring = "--text", text, "--field", "body", "--window", 64, "--max-windows", 3
    saved = "eval", tmp_path / "q", *scoring, "--reference", tiny_folder
    figures = json.loads(run(*saved, "--json", "--layers")[1])
    assert (
        json.loads(run("eval", tiny_folder, *scoring, *making, "--json", "--layers")[1]) == figures
    )
    assert (figures["tokens"], len(figures["layers"])) == (93, 2)
    out = run(*saved, "--plot", tmp_path / "layers.svg")[1]
    assert f"mean KL divergence    {figures['mean_kl']:.3g}" in out
    assert f"{figures['layers'][1]['routing_changed']:.2%}\n" in out
    assert "<svg" in (tmp_path / "layers.svg").read_text("utf-8")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("generate /no/such/folder --prompt Hi", "/no/such/folder: no such folder"),
        ("inspect owner/model", "owner/model: no such folder, and it could not be fetched"),
        ("inspect {empty}", "has no config.json"),
        ("generate {tiny} --prompt Hi --scheme w5a8", "unknown scheme 'w5a8'"),
        ("generate {tiny} --prompt Hi --top-p 2", "top_p: expected"),
        ("generate {tiny} --prompt Hi --min-p 2", "min_p: expected"),
        ("chat {bare} --repetition-penalty 0", "repetition_penalty: expected"),
        ("chat {tiny} --seed 99999999999999999999", "--seed: expected an integer of at most 64"),
        ("bench {tiny} --threads 99999999999", "--threads: expected a positive integer up to"),
        ("eval {tiny} --text {tiny}/chat_template.jinja --field a", "would be read as plain text"),
        ("chat {tiny} --stop=", "--stop: expected some text"),
        ("generate {tiny} --prompt -", "--prompt: expected some text"),
        ("generate {tiny}", "required: --prompt"),
        ("bench {tiny} --threads 0", "expected a positive integer"),
        ("chat {bare}", "has no tokenizer files"),
        ("bench {alpaca}", "'alpaca' is not supported by qmoe's decoder, nor by"),
        ("generate {alpaca} --prompt Hi", "'alpaca' is not supported by qmoe's decoder, nor by"),
        ("serve /no/such --port 1", "/no/such: no such folder"),
        ("quantize {tiny} {bare}", "is not empty"),
        ("quantize {tiny} {empty} --calibrate /no/such", "/no/such: no such file"),
        ("quantize {tiny} {empty} --no-smoothing", "need --calibrate"),
        ("quantize {tiny} {empty} --override w8a8", "expected PATTERN=SCHEME"),
        ("bench {tiny} --override mlp=w8a8", "'mlp' matches no layer"),
        ("eval {tiny} --text {tiny}/chat_template.jinja", "is too short"),
        ("eval {tiny} --text {tiny}/config.json", "line 1: is not JSON"),
        ("eval {tiny} --text {tiny}/config.json --layers", "needs --reference or --scheme"),
        ("eval {tiny} --text {tiny}/config.json --scheme fp8 --plot a.doc", "name of an image"),
    ],
)
def test_a_failure_is_one_line(arguments, message, run, tiny_folder, tmp_path, monkeypatch):
    def not_found(*_, **__):
        raise huggingface_hub.errors.LocalEntryNotFoundError("404 Client Error\n\nwith more lines")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", not_found)
    folders = {name: tmp_path / name for name in ("empty", "bare", "alpaca")}
    for folder in folders.values():
        folder.mkdir()
    shutil.copy(tiny_folder / "config.json", folders["bare"])
    (folders["alpaca"] / "config.json").write_text('{"model_type": "alpaca"}')
    status, out, err = run(
        *(word.format(tiny=tiny_folder, **folders) for word in arguments.split())
    )
    assert status != 0
    assert (out, err.count("\n")) == ("", 1)
    assert err.startswith("qmoe: error: ")
    assert message in err


def test_python_dash_m():
    done = subprocess.run(
        [sys.executable, "-m", "qmoe", "inspect", "/no/such"], capture_output=True
    )
    assert (done.returncode, done.stderr.count(b"\n")) == (1, 1)


def test_quantize_does_not_replace_its_source(run, tiny_folder, tmp_path):
    qmoe.save(qmoe.load(tiny_folder), tmp_path)
    status, _, err = run("quantize", tmp_path, tmp_path)
    assert (status, "is the model itself" in err) == (1, True)
    assert "quantization_config" not in (tmp_path / "config.json").read_text()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_what_windows_writes_is_read(encoding, tiny_folder, tmp_path, monkeypatch, capsys):
    config = shutil.copytree(tiny_folder, tmp_path / "model") / "config.json"
    config.write_text(config.read_text(), encoding)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("naïve".encode(encoding))))
    assert (
        main(["generate", str(config.parent), "--prompt", "-", "--raw", "--max-new-tokens", "5"])
        == 0
    )
    assert capsys.readouterr().out == continuation(tiny_folder, "naïve", 5) + "\n"


@pytest.mark.parametrize(
    ("name", "prompt", "message"),
    [
        ("tokenizer_config.json", "Hi", "tokenizer files could not be read"),
        ("chat_template.jinja", "Hi", "chat template failed"),
        ("notes.txt", "na\udcefve", "not UTF-8 at character 3"),
    ],
)
def test_damaged_text_is_named(name, prompt, message, run, tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    (folder / name).write_text("{%")
    status, _, err = run("generate", folder, "--prompt", prompt)
    assert (status, message in err) == (1, True)


def test_ctrl_c_at_the_prompt_keeps_the_conversation(tiny_folder, monkeypatch, capsys):
    typed = mock.Mock(side_effect=["One", KeyboardInterrupt, "Two", EOFError])
    monkeypatch.setattr("builtins.input", typed)
    monkeypatch.setattr(sys, "stdin", io.StringIO())
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    assert main(["chat", str(tiny_folder), "--max-new-tokens", "3"]) == 0
    assert "more were cached" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["generate", "chat", "eval", "bench"])
def test_every_call_uses_the_cache_dtype(command, run, tiny_folder, tmp_path):
    (text := tmp_path / "text.txt").write_text("Some words to score. " * 9)
    flags = {
        "generate": ["--prompt=Hi", "--max-new-tokens=3"],
        "chat": ["--max-new-tokens=3"],
        "eval": ["--text", text, "--window=8", "--max-windows=1"],
        "bench": ["--prompt-tokens=4", "--new-tokens=2", "--repeats=1", "--context=3"],
    }[command]
    attend = qmoe.functional.paged_rotary_attention
    with mock.patch.object(qmoe.functional, "paged_rotary_attention", wraps=attend) as spy:
        status, out, err = run(command, tiny_folder, *flags, "--cache-dtype=int8", stdin="Hi\nHo\n")
    assert status == 0, err
    assert {call.args[3].dtype for call in spy.call_args_list} == {torch.int8}
    assert ("KL" in out) == (command == "eval")


def test_device_and_dtype_reach_the_model(run, tiny_folder):
    with mock.patch.object(qmoe, "load", wraps=qmoe.load) as load:
        options = "--device", "cpu:0", "--dtype", "bfloat16", "--max-new-tokens", 2
        assert run("generate", tiny_folder, "--prompt", "Hi", *options)[0] == 0
    assert {"device": "cpu:0", "dtype": torch.bfloat16}.items() <= load.call_args.kwargs.items()
    status, _, error = run("bench", "no/such-model", "--device", "cuda:99")
    assert status == 1
    assert error.startswith("qmoe: error: device: cuda:99 is unavailable because torch")


@pytest.fixture
def on_a_card(monkeypatch):
    """Any device is accepted, and the model stays on the CPU. Gives the models that were loaded."""
    load, models = qmoe.load, []

    def load_here(*args, device, **options):
        models.append(load(*args, **options))
        return models[-1]

    monkeypatch.setattr("qmoe.cli._main.usable_device", torch.device)
    monkeypatch.setattr("qmoe.kernels._backend._default_on_gpu", lambda device: "torch")
    monkeypatch.setattr(qmoe, "load", load_here)
    return models


@pytest.mark.parametrize(
    "command",
    [
        "generate --prompt Hi --max-new-tokens 2",
        "chat",
        "bench --prompt-tokens 2 --new-tokens 1 --repeats 1",
        "eval --text {text} --window 8 --max-windows 1",
    ],
)
def test_a_card_runs_in_bf16_unless_told_otherwise(command, run, on_a_card, tiny_folder, tmp_path):
    assert run("quantize", tiny_folder, tmp_path)[0] == 0
    name, *options = (word.format(text=__file__) for word in command.split())
    for flags in ("", "--device cuda", "--device cuda:1", "--device cuda --dtype float32"):
        assert run(name, tmp_path, *options, *flags.split())[0] == 0
    fp32, bf16 = torch.float32, torch.bfloat16
    assert [model.dtype for model in on_a_card] == [fp32, bf16, bf16, fp32]


@pytest.mark.usefixtures("on_a_card")
def test_a_card_does_not_change_the_reference(run, tiny_folder):
    def figures(*flags):
        scoring = "--text", __file__, "--window", 16, "--max-windows", 2, "--json"
        return json.loads(run("eval", tiny_folder, *scoring, *flags)[1])

    assert figures("--device", "cuda")["mean_kl"] is None
    cpu, card = (figures("--scheme", "w8a16", "--layers", "--device", d) for d in ("cpu", "cuda"))
    assert card["reference_perplexity"] == cpu["reference_perplexity"]
    assert card["mean_kl"] != cpu["mean_kl"]


@pytest.mark.parametrize(
    ("command", "others"),
    [
        ("generate --prompt Hi --max-new-tokens 1", []),
        ("chat", []),
        ("inspect", []),
        ("quantize {out}", []),
        ("bench --prompt-tokens 2 --new-tokens 1 --repeats 1", []),
        ("eval --text {text} --window 8 --max-windows 1 --scheme w8a8", []),
        ("eval --text {text} --window 8 --max-windows 1 --reference a/b", [("a/b", None)]),
    ],
)
def test_a_revision_is_the_models_alone(command, others, run, tiny_folder, tmp_path):
    name, *options = (word.format(text=__file__, out=tmp_path) for word in command.split())
    with mock.patch("qmoe.checkpoint._hub.download", return_value=tiny_folder) as download:
        assert run(name, "owner/model", *options, "--revision", "v2")[0] == 0
    assert [call.args[:2] for call in download.call_args_list] == [("owner/model", "v2"), *others]
