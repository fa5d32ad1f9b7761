import numpy as np
import pytest
import torch
from support.generation import Fixed, rows
from support.tiny import reference_model, token_ids

import qmoe


@pytest.fixture
def model(tiny_folder):
    return qmoe.load(tiny_folder)


def test_greedy_matches_transformers(model, backend):
    ids = token_ids(2, 7)
    expected = reference_model().generate(
        ids, max_new_tokens=12, do_sample=False, eos_token_id=None
    )
    assert rows(model, ids) == expected[:, 7:].tolist()
    assert len(expected[0, 7:].unique()) > 3


def test_a_finished_row_yields_minus_one(model):
    prompts = [token_ids(5), token_ids(8)]
    first, second = rows(model, prompts)
    stop = next(token for token in first[2:] if token not in second)
    end = first.index(stop) + 1
    assert rows(model, prompts, stop_tokens=stop) == [first[:end] + [-1] * (12 - end), second]
    assert model.stop_tokens == (0,)
    model.stop_tokens = (stop,)
    assert rows(model, prompts[0], stop_tokens=None) == [first[:end]]


def test_each_sequence_may_have_its_own_limit(model):
    prompts, limits, cache = [token_ids(n) for n in (5, 8, 3, 2)], [4, 1, 0, 6], qmoe.KVCache()
    expected = [
        row[:n] + [-1] * (6 - n) for row, n in zip(rows(model, prompts), limits, strict=True)
    ]
    assert rows(model, prompts, limits, cache=cache) == expected
    assert cache.lengths == [8, 8, 0, 7]


@pytest.mark.parametrize("array", [torch.tensor, np.array, np.int32])
def test_ints_may_come_as_tensors_or_from_numpy(model, array):
    options = {"count": [7, 3], "stop_tokens": 9, "top_k": 5, "seed": 1, "chunk_size": 4}
    ids = token_ids(2, 5).tolist()
    for changes in ({}, {"count": 4, "stop_tokens": rows(model, ids, **options)[0][1:3]}):
        wrapped = {name: array(value) for name, value in (options | changes).items()}
        assert rows(model, array(ids), **wrapped) == rows(model, ids, **options | changes)


def test_logprobs_are_those_of_the_models_own_distribution(model):
    prompts, limits = [token_ids(5), token_ids(8)], [2, 5]
    options = {"temperature": 0.5, "repetition_penalty": 2.0, "seed": 0, "stop_tokens": ()}
    steps = qmoe.generate(model, prompts, limits, top_logprobs=3, **options)
    found = qmoe.models.GenerationStep(*(torch.stack(f, 1) for f in zip(*steps, strict=True)))
    assert found.tokens.tolist() == rows(model, prompts, limits, **options)
    for row, (prompt, n) in enumerate(zip(prompts, limits, strict=True)):
        new = found.tokens[row, :n]
        logits = reference_model()(torch.cat([prompt, new[:-1]])[None]).logits[0, -n:]
        expected = logits.log_softmax(-1)
        torch.testing.assert_close(found.logprobs[row, :n], expected[range(n), new])
        top = found.top_logprobs[row, :n], found.top_tokens[row, :n]
        torch.testing.assert_close(top, tuple(expected.topk(3)))
    finished = [field[0, 2:].unique().tolist() for field in found]
    assert finished == [[-1], [0], [-1], [-torch.inf]]


@pytest.mark.parametrize(("options", "count"), [({"logprobs": True}, 0), ({"top_logprobs": 9}, 2)])
def test_the_number_of_alternatives(options, count):
    [step] = qmoe.generate(Fixed(0.25, 0.75), [0], 1, **options)
    assert step.logprobs.exp().tolist() == pytest.approx([0.75])
    assert step.top_tokens.shape == step.top_logprobs.shape == (1, count)


def test_a_cache_can_be_continued(model):
    cache, prompt, more = qmoe.KVCache(), token_ids(6).tolist(), token_ids(4).tolist()
    [answer] = rows(model, prompt, 5, cache=cache)
    assert cache.lengths == [10]
    assert rows(model, answer[-1:] + more, cache=cache) == rows(model, prompt + answer + more)
    assert model(token_ids(1, 1), cache).isfinite().all()  # outside inference mode too


def test_an_interrupt_leaves_the_cache_usable(model):
    cache, ids = qmoe.KVCache(), token_ids(1, 9)
    model(ids[:, :4], cache)

    def interrupt(*_):
        raise KeyboardInterrupt

    with model.layers[1].register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        rows(model, ids[:, 4:], cache=cache)
    assert rows(model, ids[:, 4:], cache=cache) == rows(model, ids)


def test_generating_leaves_the_callers_grad_mode_alone(model):
    for tokens in qmoe.generate(model, token_ids(1, 3), 2):
        assert torch.is_grad_enabled()
        assert not tokens.is_inference()
    assert list(qmoe.generate(model, token_ids(1, 3), 0)) == []


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0, 1, 0, 0]),
        ({"temperature": 1.0}, [0.2, 0.4, 0.1, 0.3]),
        ({"temperature": 0.5}, [4 / 30, 16 / 30, 1 / 30, 9 / 30]),
        ({"temperature": 1e-30}, [0, 1, 0, 0]),
        ({"top_k": 2}, [0, 4 / 7, 0, 3 / 7]),
        ({"top_k": 99}, [0.2, 0.4, 0.1, 0.3]),
        ({"top_p": 0.75}, [2 / 9, 4 / 9, 0, 3 / 9]),
        ({"top_p": 0.01}, [0, 1, 0, 0]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4 / 7, 0, 3 / 7]),
        ({"min_p": 0.3}, [2 / 9, 4 / 9, 0, 3 / 9]),
        ({"min_p": 0.3, "temperature": 0.5}, [0, 16 / 25, 0, 9 / 25]),
        ({"min_p": 0.3, "top_p": 0.75}, [2 / 9, 4 / 9, 0, 3 / 9]),
        ({"min_p": 1}, [0, 1, 0, 0]),
    ],
)
def test_sampling_follows_the_distribution(options, expected):
    drawn = rows(Fixed(0.2, 0.4, 0.1, 0.3), token_ids(100, 1), 50, seed=0, **options)
    found = torch.tensor(drawn).flatten().bincount(minlength=4) / 5000
    assert [p > 0 for p in found] == [p > 0 for p in expected]
    assert found.tolist() == pytest.approx(expected, abs=0.025)


@pytest.mark.parametrize("top_k", [None, 300])
@pytest.mark.parametrize("top_p", [None, 0.3, 0.95, 1.0])
@pytest.mark.parametrize("temperature", [0.4, 3.0])
def test_a_large_vocabulary_draws_as_if_it_were_sorted(temperature, top_p, top_k):
    sample = qmoe.models.Sampler(temperature, top_k, top_p, seed=3)
    generator = torch.Generator().manual_seed(3)
    for logits in torch.randn(2, 16, 2000) * torch.linspace(0.1, 6, 16)[:, None]:
        scores, tokens = logits.double() / temperature, torch.arange(2000).expand(16, -1)
        if top_k or top_p:
            scores, tokens = scores.topk(top_k or 2000)
        odds = scores.softmax(-1)
        odds[odds.cumsum(-1) - odds >= (top_p or 2)] = 0
        expected = tokens.gather(1, torch.multinomial(odds, 1, generator=generator))[:, 0]
        assert torch.equal(sample(logits)[0], expected)


def test_a_seed_repeats_and_spares_the_global_generator(model):
    ids, state = token_ids(1, 3), torch.get_rng_state()
    draws = [rows(model, ids, temperature=1.0, seed=seed) for seed in (1, 1, 2)]
    assert draws[0] == draws[1] != draws[2]
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"temperature": 1.3}, [[1, 3, 1, 3, 0, 3, 0, 1], [0, 1, 2, -1, -1, -1, -1, -1]]),
        ({"top_k": 3}, [[3, 1, 0, 3, 3, 0, 1, 1], [1, 3, 1, 3, 1, 0, 1, 3]]),
        ({"top_p": 0.8, "temperature": 2.0}, [[3, 0, 1, 0, 1, 3, 3, 1], [1, 0, 0, 1, 1, 0, 3, 1]]),
    ],
)
def test_a_seed_draws_what_it_did_in_the_first_release(options, expected):
    assert rows(Fixed(0.2, 0.4, 0.1, 0.3), [[0], [1, 2]], 8, 2, seed=5, **options) == expected


@pytest.mark.parametrize("layers", [(), (0, 0)])
def test_a_model_that_misuses_the_cache_is_caught(layers):
    with pytest.raises(RuntimeError, match=r"hand cache\[i\] to attention layer i"):
        rows(Fixed(1.0, layers=layers), [0, 0])


def test_nan_logits_are_not_turned_into_tokens():
    with pytest.raises(RuntimeError, match="NaN"):
        rows(Fixed(0.5, torch.nan), [0])


@pytest.mark.parametrize(
    "options",
    [
        {"input_ids": []},
        {"input_ids": [[1], []]},
        {"input_ids": "text"},
        {"input_ids": ["text"]},
        {"model": print},
        {"input_ids": torch.ones(1, 3)},
        {"input_ids": torch.ones(1, 1, 3, dtype=torch.int64)},
        {"max_new_tokens": -1},
        {"temperature": -1.0},
        {"temperature": torch.nan},
        {"top_k": 0},
        {"top_p": 1.5},
        {"chunk_size": 0},
        {"input_ids": [1, True]},
        {"input_ids": torch.tensor(1)},
        {"max_new_tokens": True},
        {"max_new_tokens": 2.0},
        {"max_new_tokens": [1, 2]},
        {"max_new_tokens": [-1]},
        {"max_new_tokens": torch.tensor([True])},
        {"stop_tokens": np.array([False, True])},
        {"stop_tokens": "12"},
        {"top_k": True},
        {"seed": 0.5},
        {"min_p": 1.5},
        {"repetition_penalty": 0},
        {"repetition_penalty": torch.nan},
        {"logits_processor": [None]},
        {"logits_processor": Fixed},
        {"logprobs": 5},
        {"cache": qmoe.KVCache()[0]},
        {"top_logprobs": True},
        {"cache": qmoe.KVCache(2)},
    ],
)
def test_bad_options_are_refused_at_the_call(options):
    with pytest.raises((ValueError, TypeError), match=f"{next(iter(options))}: expected"):
        qmoe.generate(**{"model": Fixed(1.0), "input_ids": [0]} | options)
