"""A tape on any number of threads, against its calls made one by one on a single thread."""

import copy

import pytest
import torch
from support.helpers import needs_kernels, random_weight, threads
from support.tiny import token_ids

import qmoe
from qmoe import functional
from qmoe.kernels import Tape

pytestmark = needs_kernels

COUNTS = (1, 2, 3, 7, 32)


def assert_tape_repeats(compute):
    with threads(1):
        expected = compute()
    with (tape := Tape()).record():
        results = compute()
    for count in COUNTS:
        for result in results:
            result.fill_(torch.nan)
        with threads(count):
            tape.play()
        assert all(map(torch.equal, results, expected)), count
    return tape


def tasks_by_loop(tape, count):
    spans = tape.trace(count)
    return spans[spans[:, 1] > 0, :2].unique(dim=0, return_counts=True)[1].tolist()


# With 17 sequences, the number of threads decides how the experts' second projection is cut.
@pytest.mark.parametrize(("scheme", "batch"), [("w4a8", 1), ("w4a8", 17), ("w8a8", 3), (None, 1)])
def test_a_step_has_the_same_bits_on_any_number_of_threads(scheme, batch):
    config = qmoe.models.DecoderConfig(
        vocab_size=257,
        hidden_size=288,
        intermediate_size=160,
        num_layers=1,
        num_heads=6,
        num_kv_heads=2,
        num_experts=120,
        top_k=4,
        shared_size=96,
    )
    model, cache = qmoe.models.Decoder(config).requires_grad_(False), qmoe.KVCache()
    if scheme:
        qmoe.quantize(model, scheme)
    with threads(1):
        for ids in token_ids(batch, 43).split([40, 1, 1, 1], dim=1):
            model(ids, cache)
        expected = model._logits(ids, copy.deepcopy(cache), False, None)
    for count in COUNTS:
        with threads(count):
            assert torch.equal(model(ids, copy.deepcopy(cache)), expected), count


@pytest.mark.parametrize("tokens", [1, 3, 20])
@pytest.mark.parametrize("kind", ["w4a8", "w8a8", "w4a16", "mxfp4", torch.bfloat16])
def test_linear_maps_of_one_input_share_a_loop(kind, tokens):
    x, sizes = torch.randn(tokens, 256), (301, 7, 64, 130, 200)
    maps = [(random_weight((n, 256), kind), torch.randn(n) if n % 2 else None) for n in sizes]
    tape = assert_tape_repeats(lambda: [functional.linear(x, *each) for each in maps])
    assert len(tasks_by_loop(tape, 2)) == 2  # at most four are joined


def test_linear_maps_that_differ_in_their_tokens_do_not():
    x, other = torch.randn(2, 2, 256)
    kinds = "w4a8", "w8a8", "w8a16", torch.float32
    calls = [(x, random_weight((256, 256), kind)) for kind in kinds]
    calls += [(other, calls[-1][1]), (other[:1], calls[-1][1])]
    tape = assert_tape_repeats(lambda: [functional.linear(*call) for call in calls])
    assert len(tasks_by_loop(tape, 2)) == len(calls)


@pytest.mark.parametrize("role", ["weight", "bias"])
def test_a_linear_map_waits_for_a_result_that_it_reads(role):
    # With any width of vector, 60 tokens are prepared without a loop, and 48 outputs need one.
    x, weight = torch.randn(60, 256), torch.randn(256, 256)

    def compute():
        first, second = functional.linear(x, weight), functional.linear(x, weight)
        arguments = (first[12:],) if role == "weight" else (weight, first[-1])
        return first, second, functional.linear(x, *arguments)

    assert len(tasks_by_loop(assert_tape_repeats(compute), 2)) == 2


@pytest.mark.parametrize("count", [2, 6, 32])
def test_one_tokens_experts_give_each_thread_as_many_tasks(count):
    experts = qmoe.layers.GroupedExperts(8, 768, 768).requires_grad_(False)
    arguments = torch.randn(1, 768), torch.arange(8)[None], torch.rand(1, 8)
    with (tape := Tape()).record():
        y = experts(*arguments)
    up, down = tasks_by_loop(tape, count)
    assert up % count == down % count == 0
    assert torch.equal(y, experts(*arguments))
