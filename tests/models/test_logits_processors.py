import math

import pytest
import torch
import transformers as hf
from support.generation import Fixed, rows
from support.tiny import VOCAB, reference_model, token_ids
from torch.nn.utils.rnn import pad_sequence

import qmoe


@pytest.fixture(scope="module")
def model(tiny_folder):
    return qmoe.load(tiny_folder)


def transformers_rows(prompts, count, stops=None, **options):
    """From a batch padded on the left. Token 0, the padding, is kept out of the answers."""
    ids = pad_sequence(prompts, batch_first=True, padding_side="left")
    found = reference_model().generate(
        ids,
        attention_mask=ids != 0,
        max_new_tokens=count,
        do_sample=False,
        eos_token_id=stops,
        pad_token_id=0,
        suppress_tokens=[0],
        **options,
    )
    return [[token or -1 for token in row] for row in found[:, ids.shape[1] :].tolist()]


def no_zero():
    return hf.SuppressTokensLogitsProcessor([0])


PROCESSORS = {
    "repetition": lambda plain: hf.RepetitionPenaltyLogitsProcessor(0.5),
    "ngram": lambda plain: hf.NoRepeatNGramLogitsProcessor(1),
    "bad words": lambda plain: hf.NoBadWordsLogitsProcessor([plain[0][:2], plain[1][2:4]]),
    "min new tokens": lambda plain: hf.MinNewTokensLengthLogitsProcessor(9, 4, plain[1][1]),
    "by row": lambda plain: hf.PrefixConstrainedLogitsProcessor(
        lambda row, ids: [plain[1][1]] if row == 1 else list(range(1 + row, VOCAB, 3)), 1
    ),
}


@pytest.mark.parametrize("name", PROCESSORS)
def test_transformers_processors_give_its_results_as_sequences_finish(model, name):
    prompts = [token_ids(n) for n in (9, 2, 5)]
    prompts[0][:4] = torch.tensor(rows(model, prompts[0], 4)[0])
    plain = rows(model, prompts, 40, logits_processor=no_zero())
    stops = [plain[1][1]]

    def processors():
        return hf.LogitsProcessorList([no_zero(), PROCESSORS[name](plain)])

    found = rows(model, prompts, 40, stops, logits_processor=processors())
    theirs = hf.LogitsProcessorList([PROCESSORS[name](plain)])
    assert found == transformers_rows(prompts, 40, stops, logits_processor=theirs)
    assert found != rows(model, prompts, 40, stops, logits_processor=no_zero())
    assert found == rows(model, prompts, 40, stops, logits_processor=list(processors()))


@pytest.mark.parametrize("penalty", [0.6, 3])
def test_the_penalty_is_transformers_and_comes_before_other_processors(model, penalty):
    def shift(input_ids, scores):
        return scores - 0.3

    prompts = [token_ids(n) for n in (60, 2, 25)]
    found = rows(
        model, prompts, 30, repetition_penalty=penalty, logits_processor=[shift, no_zero()]
    )
    theirs = {"repetition_penalty": float(penalty), "logits_processor": [shift]}
    assert found == transformers_rows(prompts, 30, **theirs)
    assert found != rows(model, prompts, 30, logits_processor=no_zero())


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 100.0},
        {"logits_processor": hf.RepetitionPenaltyLogitsProcessor(100.0)},
        {"logits_processor": hf.NoRepeatNGramLogitsProcessor(1)},
    ],
)
def test_padding_is_never_a_seen_token(options):
    model = Fixed(0.4, 0.1, 0.1, 0.05, 0.35)
    assert rows(model, [[2], [3, 3, 3]], 2, **options) == [[0, 4], [0, 4]]


def test_what_a_processor_sees():
    seen, cache, model = [], qmoe.KVCache(), Fixed(0.1, 0.6, 0.3)
    model.logits = model.logits.bfloat16()
    rows(model, [[2], [2]], 1, cache=cache)

    def look(input_ids, scores):
        assert (input_ids.dtype, scores.dtype) == (torch.int64, torch.float32)
        seen.append((input_ids, scores.clone()))
        return scores

    rows(model, [[0], [2, 0]], [1, 4], cache=cache, logits_processor=look)
    assert [ids.shape[1] for ids, _ in seen] == [2, 3, 4, 5]
    assert seen[-1][0].tolist() == [[3, 0, 1, 1, 1], [2, 0, 1, 1, 1]]
    assert seen[-1][1].tolist() == [[0, 0, 0], model.logits.tolist()]


def test_scores_may_be_changed_in_place():
    def ban(input_ids, scores):
        scores[:, 1] = -math.inf
        return scores

    model = Fixed(0.1, 0.6, 0.3)
    [step] = qmoe.generate(model, [0], 1, logits_processor=ban, top_logprobs=1)
    assert (step.tokens.tolist(), step.top_tokens.tolist()) == ([2], [[1]])
    assert step.logprobs.exp().tolist() == pytest.approx([0.3])
    assert set(rows(model, [0], 50, logits_processor=ban, temperature=1.0)[0]) == {0, 2}


@pytest.mark.parametrize(
    ("processor", "message"),
    [
        (lambda ids, scores: None, "return the scores, got NoneType"),
        (lambda ids, scores: scores[0], r"shape \[2, 2\]"),
        (lambda ids, scores: scores - math.inf, "sequence 0 with no token"),
        (lambda ids, scores: scores * torch.tensor([[1], [math.nan]]), "sequence 1 .* nan"),
        (lambda ids, scores: scores.scatter(1, ids, 0), "took the padding for a token"),
    ],
)
def test_a_faulty_processor_is_named(processor, message):
    with pytest.raises((TypeError, ValueError), match=f"logits_processor: .*{message}"):
        rows(Fixed(0.5, 0.5), [[0], [0, 0]], logits_processor=processor)


def test_a_processor_does_not_hide_a_damaged_model():
    with pytest.raises(RuntimeError, match="the model's logits hold NaN"):
        rows(Fixed(0.5, math.nan), [0], logits_processor=hf.InfNanRemoveLogitsProcessor())


@pytest.mark.parametrize(("temperature", "top_p", "min_p"), [(2.0, 0.9, 0.5), (0.7, 0.8, 0.3)])
def test_min_p_keeps_the_tokens_that_transformers_does(temperature, top_p, min_p):
    model = Fixed(*torch.randn(20).softmax(0).tolist())
    warpers = hf.TemperatureLogitsWarper(temperature), hf.TopPLogitsWarper(top_p)
    before = hf.LogitsProcessorList(warpers)(None, model.logits[None])
    kept = hf.MinPLogitsWarper(min_p)(None, before)[0].isfinite()
    assert 1 < kept.sum() < before.isfinite().sum()
    options = {"temperature": temperature, "top_p": top_p, "min_p": min_p}
    drawn = torch.tensor(rows(model, token_ids(100, 1), 10, **options))
    assert drawn.unique().tolist() == kept.nonzero()[:, 0].tolist()
