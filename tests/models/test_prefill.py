"""How `generate` reads prompts, and what a failure leaves in the cache."""

import itertools
import sys
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.generation import rows
from support.tiny import VOCAB, token_ids
from torch import nn

import qmoe
from qmoe.layers import RotaryAttention
from qmoe.models._prefill import padded_chunks, unpadded_chunks


class Plain(nn.Module):
    """The bare protocol, with a table of positions that padding could overrun."""

    def __init__(self, positions=64, window=None):
        super().__init__()
        self.embedding, self.positions = nn.Embedding(VOCAB, 16), nn.Embedding(positions, 16)
        self.attention, self.head = RotaryAttention(16, 2, window=window), nn.Linear(16, VOCAB)
        self.shapes = []

    def hidden(self, input_ids, cache):
        self.shapes.append(tuple(input_ids.shape))
        x = self.embedding(input_ids) + self.positions(cache[0].positions(input_ids))
        return x + 9 * self.attention(x, cache[0])

    def forward(self, input_ids, cache):
        return self.head(self.hidden(input_ids, cache))


class LastOnly(Plain):
    def forward(self, input_ids, cache, last_only=True):
        return super().forward(input_ids, cache)[:, -1 if last_only else 0 :]


class AlwaysLast(Plain):
    def forward(self, input_ids, cache):
        return super().forward(input_ids, cache)[:, -1:]


class AlwaysAll(Plain):
    def forward(self, input_ids, cache, last_only=False, logits_at=None):
        return super().forward(input_ids, cache)


class Recurrent(Plain):
    def hidden(self, input_ids, cache):
        x = super().hidden(input_ids, cache)
        sums = cache[1].state("sum", torch.zeros_like(x[:, 0]))[:, None] + x.cumsum(1)
        cache[1].advance(x.shape[1], sum=sums[:, -1])
        return x + sums


def prompts_of(*lengths):
    return [token_ids(length) for length in lengths]


def scores(model, prompts, count=3, **options):
    steps = qmoe.generate(model, prompts, count, stop_tokens=(), top_logprobs=4, **options)
    return torch.stack([step.top_logprobs for step in steps], 1)


def assert_as_alone(found, model, prompts, count=3):
    alone = [scores(model, prompt, count, cache=qmoe.KVCache()) for prompt in prompts]
    torch.testing.assert_close(found, torch.cat(alone), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("chunk_size", [1, 7, 40, 512])
@pytest.mark.parametrize(
    "kind", ["decoder", "window", Plain, LastOnly, AlwaysLast, AlwaysAll, Recurrent]
)
def test_unequal_prompts_give_what_each_gives_alone(kind, chunk_size, tiny_folder):
    others = {"decoder": lambda: qmoe.load(tiny_folder), "window": lambda: Plain(window=4)}
    model, prompts, seen = others.get(kind, kind)(), prompts_of(9, 1, 30, 9, 14), []
    found = scores(model, prompts, chunk_size=chunk_size, progress=lambda *pair: seen.append(pair))
    assert_as_alone(found, model, prompts)
    assert (seen[-1], sorted(set(seen))) == ((63, 63), seen)


@pytest.mark.parametrize("change", [lambda y: {"logits": y}, lambda y: y[:, -1], lambda y: y[:1]])
def test_a_result_that_is_not_logits_is_named(change):
    (model := Plain()).register_forward_hook(lambda _, __, logits: change(logits))
    with pytest.raises((TypeError, ValueError), match="model: expected it to return logits"):
        rows(model, token_ids(2, 3), 1)


@pytest.mark.parametrize("selected", [[2, 0, 1], [2, 0]])
@pytest.mark.parametrize("kind", [Plain, Recurrent])
def test_prompts_continue_the_selected_sequences(kind, selected):
    model, before, cache = kind(), token_ids(3, 4), qmoe.KVCache()
    model(before, cache)
    prompts = prompts_of(*range(1, len(selected) + 1))
    with cache.select(selected):
        found = scores(model, prompts, cache=cache)
        with pytest.raises(ValueError, match="cache: expected 1 selected"):
            scores(model, prompts[:1], cache=cache)
    assert_as_alone(found, model, list(map(torch.cat, zip(before[selected], prompts, strict=True))))


def test_short_unequal_prompts_take_one_call_and_one_position_of_the_head(tiny_folder):
    model, shapes = qmoe.load(tiny_folder), []
    model.register_forward_hook(
        lambda _, args, logits: shapes.append((args[0].shape, logits.shape))
    )
    rows(model, prompts_of(*range(1, 21)), 1)
    assert shapes == [((20, 20), (20, 1, VOCAB))]


@pytest.mark.parametrize("kind", [Plain, Recurrent])
def test_equal_prompts_are_cut_into_equal_chunks(kind):
    rows(model := kind(), token_ids(3, 23), 1, chunk_size=32)
    assert model.shapes == [(3, 10), (3, 10), (3, 3)]


def test_a_recurrent_model_takes_a_call_for_each_binary_digit():
    model, prompts = Recurrent(), prompts_of(*range(1, 16))
    found = scores(model, prompts, 1)
    assert model.shapes == [(15, 15), (8, 1), (8, 2), (8, 4), (8, 8)]  # the first is refused
    assert_as_alone(found, model, prompts, 1)


def test_padding_stays_within_the_positions_of_a_continued_cache():
    model, cache = Plain(positions=20), qmoe.KVCache()
    first, more = prompts_of(17, 2), prompts_of(3, 15)
    rows(model, first, 1, cache=cache)
    found = scores(model, more, 1, cache=cache)
    assert_as_alone(found, model, list(map(torch.cat, zip(first, more, strict=True))), 1)


def test_a_paged_cache_needs_no_room_for_padding():
    model, prompts, cache = Plain(), prompts_of(20, 3, 4), qmoe.PagedKVCache(7, 4)
    assert_as_alone(scores(model, prompts, 1, cache=cache), model, prompts, 1)
    assert (cache.lengths, cache.free_blocks) == ([20, 3, 4], 0)


@given(
    st.lists(st.tuples(st.integers(1, 3000), st.integers(0, 500)), min_size=1, max_size=40),
    st.sampled_from([16, 512, 100_000]),
)
def test_chunks_cover_the_prompts_and_waste_little(pairs, chunk_size):
    lengths, starts = (dict(enumerate(column)) for column in zip(*pairs, strict=True))
    end, total = max(map(sum, pairs)), sum(lengths.values())
    padded = list(padded_chunks(lengths, starts, chunk_size))
    unpadded = list(unpadded_chunks(lengths, chunk_size))
    for chunks in (padded, unpadded):
        read, cost = Counter(), 0
        for chunk in chunks:
            width = max(chunk.values())
            assert min(chunk.values()) > 0
            assert width * len(chunk) <= max(chunk_size, len(chunk))
            assert max(starts[row] + read[row] for row in chunk) + width <= end
            read.update(chunk)
            cost += width * len(chunk)
        assert read == lengths
        assert cost <= (total if chunks is unpadded else 2 * total + 512)
    assert len(unpadded) <= 2 * total / chunk_size + max(lengths.values()).bit_length()


@pytest.mark.parametrize(("chunk_size", "calls"), [(512, 6), (1 << 20, 2)])
def test_a_long_prompt_does_not_pad_its_neighbours(chunk_size, calls):
    lengths = dict(enumerate([2000] + [10] * 63))
    chunks = list(padded_chunks(lengths, dict.fromkeys(lengths, 0), chunk_size))
    assert (len(chunks), sum(len(c) * max(c.values()) for c in chunks)) == (calls, 2630)


@pytest.mark.parametrize("fault", ["token", "progress", "processor", "later step"])
@pytest.mark.parametrize("kind", [Plain, Recurrent])
def test_a_failed_step_leaves_the_cache_as_it_was(kind, fault):
    model, cache, first, more = kind(), qmoe.KVCache(), prompts_of(4, 2), prompts_of(3, 20)
    rows(model, first, 1, cache=cache)

    def fail(*_):
        raise IndexError

    options = {
        "token": {"input_ids": [more[0], torch.cat([more[1], torch.tensor([VOCAB])])]},
        "progress": {"progress": lambda done, total: done == total and fail()},
        "processor": {"logits_processor": fail},
        "later step": {"logits_processor": lambda ids, x: x if ids.shape[1] == 20 else fail()},
    }[fault]
    steps = qmoe.generate(model, **{"input_ids": more} | options, cache=cache, chunk_size=8)
    if fault == "later step":
        first, more = list(map(torch.cat, zip(first, more, strict=True))), next(steps)[:, None]
    with pytest.raises(IndexError):
        next(steps)
    assert cache.lengths == list(map(len, first))
    whole = list(map(torch.cat, zip(first, more, strict=True)))
    assert_as_alone(scores(model, more, cache=cache), model, whole)


def test_a_cpu_reads_512_tokens_at_a_time(tiny_folder):
    seen = []
    rows(qmoe.load(tiny_folder), [1] * 600, 1, progress=lambda done, _: seen.append(done))
    assert seen == [512, 600]


def test_a_failed_call_does_not_fix_the_batch_size_of_a_new_cache():
    with pytest.raises(IndexError):
        rows(Plain(), [[1], [2, VOCAB]], cache=(cache := qmoe.KVCache()))
    assert cache.batch_size is None


def interrupted(run, skipped):
    """Whether `run` was interrupted on entering an `__exit__` of the cache's, after `skipped`."""
    exits = itertools.count()

    def trace(frame, *_):
        ours = frame.f_globals["__name__"].startswith("qmoe.cache")
        if ours and frame.f_code.co_name == "__exit__" and next(exits) == skipped:
            raise KeyboardInterrupt

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        run()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


@pytest.mark.parametrize("skipped", range(4))
def test_an_interrupt_as_a_block_ends_leaves_nothing_selected_or_padded(skipped):
    model, cache, first, more = Plain(), qmoe.KVCache(), prompts_of(4, 2, 1), prompts_of(2, 9, 1)
    rows(model, first, 1, cache=cache)
    assert interrupted(lambda: rows(model, more, [1, 1, 0], cache=cache, chunk_size=8), skipped)
    assert cache.lengths == [4, 2, 1]
    whole = list(map(torch.cat, zip(first, more, strict=True)))
    assert_as_alone(scores(model, more, cache=cache), model, whole)


def test_a_compiled_decoder_reads_unequal_prompts(tiny_folder):
    model, prompts = qmoe.load(tiny_folder), prompts_of(5, 2, 9)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="eager")
    assert_as_alone(scores(compiled, prompts, 1), model, prompts, 1)
