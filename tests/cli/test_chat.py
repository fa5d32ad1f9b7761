"""Conversations with a model whose replies are scripted."""

import codecs
import io
import json
import mmap
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from support.tiny import TEMPLATE, byte_tokenizer

import qmoe
from qmoe.cli import main

THINK = ["<think>", "</think>"]
THOUGHT = ["<|channel>", "<channel|>"]
CHANNELS = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>"]
OPENS = TEMPLATE.replace("[assistant]", "[assistant]<think>\n")
CLOSES = TEMPLATE.replace("[assistant]", "[assistant]<think></think>")
NO_THOUGHT = TEMPLATE.replace("[assistant]", "[assistant]<|channel>thought\n<channel|>")
NAMES_THE_TAG = "{% if tools %}</think>{% endif %}" + TEMPLATE
ANALYSIS = "<|channel|>analysis<|message|>Hm, so.<|end|>"
FINAL = "<|start|>assistant<|channel|>final<|message|>Paris."
OWN = {
    "start_anchor": "[assistant]",
    "fields": {
        "thinking": {"open": "<a>", "close": "<b>"},
        "tool_calls": {"open": "Paris", "content": "json"},
        "content": {},
    },
}


@pytest.fixture
def scripted(tiny_folder, tmp_path, monkeypatch):
    """Gives a model that always says `reply`, and notes what `generate` was called with."""

    def scripted(reply="Hi", template=TEMPLATE, added=(), special=(), own=None, **generation):
        tokenizer = byte_tokenizer(template)
        tokenizer.add_tokens(list(added))
        tokenizer.add_tokens(list(special), special_tokens=True)
        tokenizer.response_template = own
        tokenizer.save_pretrained(tmp_path)
        config = json.loads((tiny_folder / "config.json").read_text()) | {"vocab_size": 300}
        (tmp_path / "config.json").write_text(json.dumps(config))
        (tmp_path / "generation_config.json").write_text(json.dumps(generation))
        model = SimpleNamespace(folder=tmp_path, prompts=[], ids=[], options=[])

        def generate(_, ids, limit, **options):
            model.ids.append(ids)
            model.prompts.append(tokenizer.decode(ids))
            model.options.append(options)
            # The parts of a list are encoded apart, so a mark can be spelled out.
            parts = [reply] if isinstance(reply, str) else reply
            for token in [*(t for part in parts for t in tokenizer.encode(part)), 0][:limit]:
                yield torch.tensor([token])
                if token in options["stop_tokens"]:
                    return

        monkeypatch.setattr(qmoe, "generate", generate)
        monkeypatch.setattr("qmoe.cli._responder.load", lambda *_: SimpleNamespace(stop_tokens=()))
        return model

    return scripted


@pytest.mark.parametrize(
    ("reply", "setting"),
    [
        ("<think>\nHm, so.\n</think>\n\nParis.", {"added": THINK}),
        ("\n<think>Hm, so.</think>Par<pad>is.", {"special": [*THINK, "<pad>"]}),
        ("<think>Hm, so.</think> Paris.", {"template": NAMES_THE_TAG}),
        ("Hm, so.\n</think>\n\nParis.", {"template": OPENS, "added": THINK}),
        ("Hm, so.</think>Paris.", {"template": OPENS, "special": THINK}),
        ("[THINK]Hm, so.[/THINK]Paris.", {"special": ["[THINK]", "[/THINK]"]}),
        ("<|channel>thought\nHm, so.\n<channel|>Paris.", {"special": THOUGHT}),
        (ANALYSIS + FINAL, {"special": CHANNELS}),
        (ANALYSIS + FINAL.replace("final", "final <|constrain|>json"), {"special": CHANNELS}),
        ("<a>Hm, so.<b>Paris.", {"special": ["<a>", "<b>"], "own": OWN}),
        ("Hm, so.<b>Paris.", {"template": OPENS.replace("think", "a"), "own": OWN}),
    ],
)
def test_reasoning_is_kept_apart(reply, setting, scripted, run):
    model = scripted(reply, **setting)
    status, out, err = run("chat", model.folder, stdin="<think>\nTwo\n")
    assert (status, out) == (0, "Paris.\nParis.\n")
    assert err.count("[reasoning]\nHm, so.\n[answer]\n") == 2
    assert model.prompts[1].startswith("[user]<think><end>[assistant]Paris.<end>[user]Two<end>")


@pytest.mark.parametrize(
    ("reply", "setting", "flags", "reasoning", "text"),
    [
        (" Write <think> so.", {"added": THINK}, [], None, " Write <think> so."),
        ("Paris.", {"template": CLOSES, "added": THINK}, [], None, "Paris."),
        ("Paris.", {"template": NO_THOUGHT, "special": THOUGHT}, [], None, "Paris."),
        ("<think>\n\n</think>\n\nParis.", {"added": THINK}, [], None, "Paris."),
        (["<think>a</th", "ink>b</think>c"], {"special": THINK}, [], "a</think>b", "c"),
        ("<think>é!</think>c", {"added": THINK}, ["--max-new-tokens", 3], "é", ""),
        ("<think>a.b</think>c.d", {"added": THINK}, ["--stop", "."], "a.b", "c"),
        ("<think>a</think>c", {"added": THINK}, ["--stop", "</think>"], "a", ""),
        ("<think>a</think>c", {"added": THINK}, ["--raw"], None, "<think>a</think>c"),
        ("<think>a</think>c", {}, [], None, "<think>a</think>c"),
        ("No channel", {"special": CHANNELS}, [], None, "No channel"),
        (ANALYSIS + FINAL[:31], {"special": CHANNELS}, [], "Hm, so.", ""),
        (
            f"{ANALYSIS}<|start|>assistant<|channel|>commentary<|message|>Now.<|end|>{FINAL}",
            {"special": CHANNELS},
            [],
            "Hm, so.\n\nNow.",
            "Paris.",
        ),
    ],
)
def test_reasoning_as_json(reply, setting, flags, reasoning, text, scripted, run):
    folder = scripted(reply, **setting).folder
    _, out, err = run("generate", folder, "--prompt", "Hi", "--json", *flags)
    assert (json.loads(out)["reasoning"], json.loads(out)["text"], err) == (reasoning, text, "")


@pytest.mark.parametrize(
    ("reply", "marks", "key"),
    [
        ("<think>Hm, so.</think>Paris.", THINK, "reasoning_content"),
        (ANALYSIS + FINAL, CHANNELS, "thinking"),
    ],
)
def test_a_template_may_keep_earlier_reasoning(reply, marks, key, scripted, run):
    model = scripted(reply, TEMPLATE.replace("<end>", f"({{{{ m.{key} }}}})"), special=marks)
    run("chat", model.folder, stdin="One\nTwo\n")
    assert "[assistant]Paris.(Hm, so.)[user]Two" in model.prompts[1]


def test_what_is_typed_stays_text(scripted, run):
    model = scripted(template=TEMPLATE.replace("<end>", "<turn><end>"), added=["<turn>"])
    run("chat", model.folder, "--system", "<end>", stdin="a<end><turn>b\n")
    assert model.prompts == ["[system]<end><turn><end>[user]a<end><turn>b<turn><end>[assistant]"]
    assert (model.ids[0].count(0), model.ids[0].count(257)) == (2, 2)


ASKS = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.9}


@pytest.mark.parametrize(
    ("config", "arguments", "expected"),
    [
        (ASKS, "chat", {"temperature": 0.6, "top_k": 20, "top_p": 0.9}),
        (ASKS, "chat --top-k 0 --top-p 0.5", {"temperature": 0.6, "top_p": 0.5}),
        (ASKS, "chat --temperature 0", {"temperature": 0}),
        (ASKS | {"repetition_penalty": 1.1}, "generate --prompt Hi", {}),
        (ASKS | {"do_sample": False}, "chat", {}),
        ({"do_sample": True, "top_k": 0, "top_p": None}, "chat", {"temperature": 1}),
        ({"repetition_penalty": 1.1}, "chat", {"penalty": 1.1}),
        ({"repetition_penalty": 1.1}, "chat --repetition-penalty 1", {}),
    ],
)
def test_chat_samples_as_the_checkpoint_asks(config, arguments, expected, scripted, run):
    model, (command, *flags) = scripted(**config), arguments.split()
    assert run(command, model.folder, *flags, stdin="Hi\n")[0] == 0
    options = model.options[0]
    found = {name: options.get(name) for name in ("temperature", "top_k", "top_p", "min_p")}
    found["penalty"] = getattr(options["logits_processor"], "penalty", None)
    assert {name: value for name, value in found.items() if value is not None} == expected


def test_help_and_what_is_not_applied(scripted, run):
    model = scripted(**ASKS, typical_p=0.5, num_beams=1)
    _, out, err = run("chat", model.folder, stdin="/help\n")
    assert (out, model.prompts) == ("", [])
    for text in ("sets typical_p, which", "/clear", "Sampling: temperature 0.6, top_k 20"):
        assert text in err


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        (ASKS | {"top_p": 7}, "generation_config.json: top_p: expected"),
        (ASKS | {"temperature": "0.6"}, "generation_config.json: temperature is '0.6'"),
        ({"template": "{{ raise_exception('no system role') }}"}, "no system role"),
        ({"added": [*(f"<{i}>" for i in range(50)), "[user]"]}, "id 307, but the model's vocab"),
    ],
)
def test_what_is_wrong_is_said_before_loading(setting, message, scripted, run, monkeypatch):
    folder = scripted(**setting).folder
    monkeypatch.delattr("qmoe.cli._responder.load")
    status, _, err = run("chat", folder)
    assert (status, err.count("\n"), message in err) == (1, 1, True)


def test_a_bom_is_never_content(scripted, monkeypatch):
    model = scripted()
    for path in model.folder.iterdir():
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())
    piped = "\ufeffé\r\n\ufeff/clear\rb".encode()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(piped), "cp1252", newline="\n"))
    assert main(["chat", str(model.folder), "--system", "\ufeffs"]) == 0
    assert model.prompts == [f"[system]s<end>[user]{text}<end>[assistant]" for text in "éb"]


def test_any_output_encoding_serves(scripted, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(out := io.BytesIO(), "cp1252"))
    assert main(["generate", str(scripted("é日").folder), "--prompt", "Hi"]) == 0
    assert out.getvalue().strip() == b"\xe9\\u65e5"


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_a_paste_is_one_turn():
    # Without the package's __init__, which imports torch.
    code = (
        "import runpy, sys\n"
        "for turn in runpy.run_path(sys.argv[1])['typed_turns'](['/exit']):\n"
        "    print(repr(turn), file=sys.stderr, flush=True)"
    )
    ours, theirs = os.openpty()
    command = [sys.executable, "-c", code, qmoe.cli._input.__file__]
    options = {"stdin": theirs, "stdout": theirs, "stderr": subprocess.PIPE}
    keys = {b"  a\r\r  b\r": ["  a\n\n  b"], b"c\r/exit\r": ["c", "/exit"]}
    if "GNU" in pytest.importorskip("readline").__doc__:
        keys[b"\x1b[200~d\r/exit\r\x1b[201~e\r"] = ["d\n/exit\ne"]
    with subprocess.Popen(command, env=os.environ | {"TERM": "xterm"}, **options) as child:
        os.close(theirs)
        try:
            for typed, turns in keys.items():
                shown = b""
                while b"> " not in shown:
                    shown += os.read(ours, 1024)
                os.write(ours, typed)
                assert [child.stderr.readline().decode().strip() for _ in turns] == list(
                    map(repr, turns)
                )
        finally:
            child.kill()
            os.close(ours)


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_a_closed_pipe_is_quiet(stream, scripted, monkeypatch, capsys):
    folder, (reader, writer) = scripted().folder, os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, monkeypatch.context() as patch:  # closing it flushes it
        patch.setattr(sys, stream, pipe)
        flags = ["--json"] * (stream == "stdout")
        assert main(["generate", str(folder), "--prompt", "Hi", *flags]) == 141
    assert capsys.readouterr().err == ""


def _raise(error, cause=None):
    raise error from cause


@pytest.mark.parametrize(
    ("fail", "message"),
    [
        (lambda: torch.empty(2**60, dtype=torch.uint8), f"memory while allocating {2**60} bytes;"),
        (lambda: torch.empty(2**40, 2**40), "out of memory;"),
        (lambda: bytearray(2**60), "out of memory;"),
        (lambda: mmap.mmap(-1, 2**60), "out of memory;"),
        (lambda: _raise(ValueError("unreadable"), MemoryError()), "out of memory;"),
        (
            lambda: _raise(torch.OutOfMemoryError("Tried to allocate 2.00 GiB. GPU 0 has")),
            "out of GPU memory while allocating 2.00 GiB;",
        ),
        (lambda: _raise(RuntimeError("CUDA error: out of memory\nMore")), "out of GPU memory;"),
        (lambda: {}["key"], "KeyError: 'key'"),
    ],
)
def test_running_out_of_memory_is_named(fail, message, run, tiny_folder, monkeypatch):
    monkeypatch.setattr(qmoe, "load", lambda *_, **__: fail())
    status, _, err = run("bench", tiny_folder)
    assert (status, err.count("\n"), message in err) == (1, 1, True), err


def test_field_serves_whichever_file_has_records(run, tiny_folder, tmp_path):
    plain = shutil.copy(__file__, tmp_path / "a.txt")
    (records := tmp_path / "b.txt").write_text(json.dumps({"body": "some words"}))
    options = "eval", tiny_folder, "--scheme", "w8a8", "--field", "body", "--max-windows", 1
    # The records are read, and found too short for their use.
    assert "gives 10 tokens" in run(*options, "--text", plain, "--calibrate", records)[2]
    assert "is too short" in run(*options, "--text", records, "--calibrate", plain)[2]
    assert "as plain text" in run(*options, "--text", plain, "--calibrate", plain)[2]
