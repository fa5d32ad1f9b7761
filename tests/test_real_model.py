"""Granite 3.1 1B-A400M itself. Run by `make test-real`."""

import pytest
import torch
from test_examples import ROOT, run
from transformers import AutoModelForCausalLM, AutoTokenizer

import qmoe
from qmoe.cli import main

pytestmark = pytest.mark.real_model

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def test_unquantized_logits_match_transformers():
    text = "A mixture of experts sends each token to a few of its many feed-forward networks."
    ids = torch.tensor([AutoTokenizer.from_pretrained(GRANITE).encode(text)])
    with torch.inference_mode():
        expected = AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)(ids).logits
    assert (qmoe.load(GRANITE)(ids) - expected).abs().max() <= 1e-4 * expected.abs().max()


@pytest.mark.parametrize("scheme", ["w8a8", "w4a8"])
def test_a_saved_folder_reloads_and_answers(scheme, tmp_path, capsys):
    model, ids = qmoe.load(GRANITE, scheme), torch.randint(49152, (1, 20))
    qmoe.save(model, tmp_path)
    assert torch.equal(qmoe.load(tmp_path)(ids), model(ids))
    assert main(["generate", str(tmp_path), "--prompt", "What is the capital of France?"]) == 0
    assert "Paris" in capsys.readouterr().out


def test_lora_learns_a_paragraph(tmp_path):
    out = run("examples/finetune_lora.py", "--output", tmp_path / "lora.safetensors")
    assert "stands on a basalt stack" in out.splitlines()[-1]


def test_perplexity_matches_transformers():
    tokens = AutoTokenizer.from_pretrained(GRANITE).encode((ROOT / "README.md").read_text("utf-8"))
    ids = torch.tensor(tokens[:1024]).view(2, 512)
    with torch.inference_mode():
        theirs = AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)
        loss = theirs(ids, labels=ids.index_fill(1, torch.arange(257), -100)).loss
    found = qmoe.evaluate(qmoe.load(GRANITE), ROOT / "README.md", max_windows=2)
    assert found.perplexity == pytest.approx(loss.exp().item(), rel=1e-3)
