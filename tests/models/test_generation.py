import pytest
import torch
from support.tiny import reference_model, token_ids
from torch import nn

import qmoe
from qmoe.layers import RotaryAttention


@pytest.fixture
def model(tiny_folder):
    return qmoe.load(tiny_folder)


def rows(model, prompts, count=12, stop_tokens=(), **options):
    steps = qmoe.generate(model, prompts, count, stop_tokens=stop_tokens, **options)
    return torch.stack(list(steps), 1).tolist()


def test_greedy_matches_transformers(model, backend):
    ids = token_ids(2, 7)
    expected = reference_model().generate(
        ids, max_new_tokens=12, do_sample=False, eos_token_id=None
    )
    assert rows(model, ids) == expected[:, 7:].tolist()
    assert len(expected[0, 7:].unique()) > 3


@pytest.mark.parametrize("chunk_size", [1, 7, 512])
def test_unequal_prompts_in_chunks_give_what_each_gives_alone(model, chunk_size):
    prompts, seen = [token_ids(n) for n in (9, 1, 30, 9)], []
    together = rows(model, prompts, chunk_size=chunk_size, progress=lambda *pair: seen.append(pair))
    assert together == [rows(model, prompt)[0] for prompt in prompts]
    assert seen[-1] == (49, 49)


def test_a_finished_row_yields_minus_one(model):
    prompts = [token_ids(5), token_ids(8)]
    first, second = rows(model, prompts)
    stop = next(token for token in first[2:] if token not in second)
    end = first.index(stop) + 1
    assert rows(model, prompts, stop_tokens=stop) == [first[:end] + [-1] * (12 - end), second]
    assert model.stop_tokens == (0,)
    model.stop_tokens = (stop,)
    assert rows(model, prompts[0], stop_tokens=None) == [first[:end]]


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


class Fixed(nn.Module):
    """A user's model that always gives the same probabilities."""

    def __init__(self, *probabilities, layers=(0,)):
        super().__init__()
        self.logits, self.layers = torch.tensor(probabilities).log(), layers
        self.attention = RotaryAttention(2, 1)

    def forward(self, input_ids, cache=None):
        for i in self.layers:
            self.attention(torch.zeros(*input_ids.shape, 2), cache[i])
        return self.logits.expand(*input_ids.shape, -1)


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
    ],
)
def test_sampling_follows_the_distribution(options, expected):
    drawn = rows(Fixed(0.2, 0.4, 0.1, 0.3), token_ids(100, 1), 50, seed=0, **options)
    found = torch.tensor(drawn).flatten().bincount(minlength=4) / 5000
    assert [p > 0 for p in found] == [p > 0 for p in expected]
    assert found.tolist() == pytest.approx(expected, abs=0.025)


def test_a_seed_repeats_and_spares_the_global_generator(model):
    ids, state = token_ids(1, 3), torch.get_rng_state()
    draws = [rows(model, ids, temperature=1.0, seed=seed) for seed in (1, 1, 2)]
    assert draws[0] == draws[1] != draws[2]
    assert torch.equal(torch.get_rng_state(), state)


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
        {"input_ids": torch.ones(1, 3)},
        {"input_ids": torch.ones(1, 1, 3, dtype=torch.int64)},
        {"max_new_tokens": -1},
        {"temperature": -1.0},
        {"temperature": torch.nan},
        {"top_k": 0},
        {"top_p": 1.5},
        {"chunk_size": 0},
        {"cache": qmoe.KVCache(2)},
    ],
)
def test_bad_options_are_refused_at_the_call(options):
    with pytest.raises((ValueError, TypeError), match=f"{next(iter(options))}: expected"):
        qmoe.generate(Fixed(1.0), **{"input_ids": [0]} | options)
