"""Conversations with a model whose state cannot be truncated."""

import itertools
import json
import string
from types import SimpleNamespace

import pytest
import torch
from support.hybrids import config_of, hybrid_decoder
from support.tiny import TEMPLATE, byte_tokenizer

import qmoe
from qmoe.cli import _responder
from qmoe.cli._prefix_cache import PrefixCache

# As Qwen3.5's, it opens the reasoning in the last turn alone.
OPENS = TEMPLATE.replace("[assistant]", "[assistant]<think></think>")
# It shortens the answers before the last, so it rewrites what two turns have shared.
SHORTENS = TEMPLATE.replace("m.content", "m.content[:2] if loop.revindex > 2 else m.content")
TURNS = [f"Question {i}" for i in range(7)]
ANSWER = 6
EXCHANGE = len(f"[user]{TURNS[0]}.[assistant]<think></think>.") + 3 * ANSWER  # as U+FFFD each


@pytest.fixture
def chat(run, tmp_path, monkeypatch):
    """Gives each turn's prompt, the prompt tokens that the model read, and its first logits."""

    def chat(case, template, turns, *flags, interrupt=()):
        model, seen, respond = hybrid_decoder(case), [], _responder.Responder.respond
        (tmp_path / "config.json").write_text(json.dumps(config_of(case)))
        byte_tokenizer(template).save_pretrained(tmp_path)

        def noting(self, asked):
            seen.append(turn := SimpleNamespace(prompt=asked.tokens, read=0, logits=None))

            def note(_, inputs, logits):
                if turn.logits is not None and len(seen) - 1 in interrupt:
                    raise KeyboardInterrupt
                if turn.logits is None:
                    turn.read += inputs[0].shape[1]
                    done = self.prefix.cache.lengths == [len(turn.prompt)]
                    turn.logits = logits[0, -1] if done else None

            with model.register_forward_hook(note):
                response, reply = respond(self, asked)
            assert response.prompt_tokens == turn.read
            assert len(self.prefix._snapshots) <= 2
            return response, reply

        monkeypatch.setattr(_responder, "load", lambda *_: model)
        monkeypatch.setattr(_responder.Responder, "respond", noting)
        stdin = "\n".join(turns)
        status, _, err = run("chat", tmp_path, "--max-new-tokens", ANSWER, *flags, stdin=stdin)
        assert status == 0, err
        for turn in seen:
            fresh = model(torch.tensor([turn.prompt]), last_only=True)[0, 0]
            torch.testing.assert_close(turn.logits, fresh, rtol=0, atol=1e-4)
        return seen

    return chat


@pytest.mark.parametrize(
    ("case", "template", "flags", "interrupt", "exchanges"),
    [
        ("lfm2_moe", TEMPLATE, ["--temperature", 1], (), 1),
        ("qwen3_5_moe_text", OPENS, ["--repetition-penalty", 1.2], (), 1),
        ("qwen3_next", TEMPLATE, [f"--stop={c}" for c in string.ascii_letters], (), 1),
        ("nemotron_h", OPENS, [], (3, 4), 1),
        ("qwen3_5_moe_text", SHORTENS, [], (), 2),
    ],
    ids=["plain", "reasoning", "stop strings", "interrupts", "rewritten"],
)
def test_a_turn_reads_only_the_end_of_the_conversation(
    case, template, flags, interrupt, exchanges, chat
):
    first, *later = chat(case, template, TURNS, "--system", "s" * 150, *flags, interrupt=interrupt)
    assert (first.read, len(later)) == (len(first.prompt), len(TURNS) - 1)
    assert max(turn.read for turn in later) <= exchanges * EXCHANGE + len("[assistant]")


def test_clear_leaves_no_trace_in_the_state(chat):
    turns = chat("nemotron_h", OPENS, [TURNS[0], TURNS[1], "/clear", TURNS[2], "/clear", TURNS[2]])
    assert [turn.read < len(turn.prompt) for turn in turns] == [False, True, False, True]


@pytest.mark.parametrize("hope", [0, 3])
def test_the_reading_stays_short_even_if_every_guess_is_wrong(hope):
    """The last five tokens of each prompt change."""
    model, prefix, text = hybrid_decoder("lfm2_moe"), PrefixCache(qmoe.KVCache(1)), []
    for turn in range(12):
        prompt = (text := [*text, *[turn] * 12]) + [99] * 5
        cached, pauses = prefix.begin(prompt, len(text) + hope)
        assert len(prompt) - cached <= 5 + 12 * (2 if hope else 1)
        for start, end in itertools.pairwise([cached, *pauses, len(prompt)]):
            if end > start:
                logits = model(torch.tensor([prompt[start:end]]), prefix.cache)
            if end < len(prompt):
                prefix.snapshot()
        torch.testing.assert_close(logits[0, -1], model(torch.tensor([prompt]))[0, -1])


def test_bench_goes_back_between_its_runs(run, tiny_folder, monkeypatch):
    model, starts = hybrid_decoder("nemotron_h"), []
    model.register_forward_pre_hook(
        lambda _, __, options: starts.append(options["cache"].lengths), with_kwargs=True
    )
    monkeypatch.setattr("qmoe.cli._bench.load", lambda _: model)
    flags = "--context", 5, "--batch", 2, "--prompt-tokens", 4, "--new-tokens", 2, "--repeats", 2
    assert len(json.loads(run("bench", tiny_folder, *flags, "--json")[1])["decode"]) == 2
    assert starts[-8:] == [[0], [5, 5], [6, 6], [7, 7]] * 2
