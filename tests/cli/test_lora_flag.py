"""``--lora`` on the decoder."""

import json
import re

import pytest
import torch
from support.helpers import assert_same_model, relative_error
from support.tiny import byte_tokenizer, token_ids

import qmoe

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TEXT = "The quick brown fox jumps over a lazy dog. " * 6


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "text.txt").write_text(TEXT)
    return path


def adapted(model, path, format="qmoe"):
    qmoe.add_lora(model, 2)
    for parameter in filter(lambda p: p.requires_grad, model.parameters()):
        parameter.data.normal_(0, 0.1)
    qmoe.save_lora(model, path, format=format)
    return model


@pytest.mark.parametrize("format", ["qmoe", "peft"])
def test_it_is_applied(format, run, tiny_folder, text, tmp_path):
    model = adapted(qmoe.load(tiny_folder), adapter := tmp_path / "adapter", format)
    prompt = byte_tokenizer().encode("[user]Hi<end>[assistant]")
    flags = "--max-new-tokens=6", "--lora", adapter
    found = json.loads(run("generate", tiny_folder, "--prompt=Hi", "--json", *flags)[1])
    plain = list(map(int, qmoe.generate(qmoe.load(tiny_folder), prompt, 6)))
    assert found["tokens"] == list(map(int, qmoe.generate(model, prompt, 6))) != plain
    assert run("chat", tiny_folder, *flags, stdin="Hi")[1] == found["text"] + "\n"

    flags = "--text", text, "--window=64", "--json", "--layers", "--lora", adapter
    found = json.loads(run("eval", tiny_folder, *flags)[1])
    expected = qmoe.evaluate(model, text, tiny_folder, window=64)
    assert (found["perplexity"], found["mean_kl"]) == pytest.approx(
        (expected.perplexity, expected.mean_kl)
    )


def test_calibration_does_not_smooth_under_an_adapter(run, tiny_folder, text, tmp_path):
    adapted(qmoe.load(tiny_folder), adapter := tmp_path / "adapter")
    flags = "--text", text, "--window=64", "--scheme=w8a8-token", "--calibrate", text
    found = run("eval", tiny_folder, *flags, "--lora", adapter)
    assert found[0] == 0
    assert found == run("eval", tiny_folder, *flags, "--lora", adapter, "--no-smoothing")


def test_a_float_checkpoint_takes_it_before_it_is_rounded(run, tiny_folder, tmp_path):
    qmoe.merge_lora(model := adapted(qmoe.load(tiny_folder), adapter := tmp_path / "adapter"))
    status, out, err = run("quantize", tiny_folder, tmp_path / "out", "--lora", adapter)
    assert (status, "before they were rounded" in out) == (0, True), err
    qmoe.quantize(model, "w8a8")
    assert_same_model(qmoe.load(tmp_path / "out"), model)


@pytest.mark.parametrize("calibrated", [False, True])
def test_a_packed_checkpoint_keeps_its_scheme(calibrated, run, tiny_folder, text, tmp_path):
    qmoe.save(base := qmoe.load(tiny_folder, "w8a16"), packed := tmp_path / "packed")
    model = adapted(qmoe.load(packed), adapter := tmp_path / "adapter", "peft")
    flags = "--lora", adapter, *(["--calibrate", text] if calibrated else [])
    status, out, err = run("quantize", packed, tmp_path / "out", *flags)
    assert status == 0, err
    assert re.search(r"of the update is kept.*\nexperts +w8a16", out, re.DOTALL)
    assert ("effect is kept" in out, "hint: --calibrate" in err) == (calibrated, not calibrated)
    with torch.no_grad():
        expected = model(ids := token_ids(2, 32))
        error = relative_error(qmoe.load(tmp_path / "out")(ids), expected)
    assert error < 0.3 * relative_error(base(ids), expected)
    assert run("quantize", packed, tmp_path / "out", *flags, "--scheme=w8a8")[0] == 1


def test_a_missing_adapter_is_named_before_loading(run, tiny_folder, tmp_path, monkeypatch):
    monkeypatch.delattr(qmoe, "load")
    assert "no such file or folder" in run("chat", tiny_folder, "--lora", tmp_path / "none")[2]
    assert "no adapter_config.json" in run("quantize", tiny_folder, tmp_path, "--lora", tmp_path)[2]
