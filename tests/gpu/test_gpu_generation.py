"""`generate` on the GPU's path: chunks, sampling, the step that runs ahead, and reused graphs."""

import copy
import gc
import math
import threading
import weakref
from unittest import mock

import pytest
import torch
from support import own_models
from support.generation import rows
from support.helpers import relative_error
from torch import nn

import qmoe
from qmoe._runtime import transfers
from qmoe.cache import Arena
from qmoe.capture._program import Program
from qmoe.capture._recording import Recording
from qmoe.models import Decoder, DecoderConfig, Sampler
from qmoe.models._lookahead import Lookahead

PROMPTS = [[3, 1, 4], [15, 9]]


def decoder(card, **form):
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_layers": 1}
    sizes |= {"num_heads": 2, "num_kv_heads": 1, "num_experts": 2, "top_k": 1}
    model = Decoder(DecoderConfig(**sizes, **form)).requires_grad_(False)
    model.layers[0].self_attn.v_proj.weight.mul_(8)  # so that a wrong key or value shows
    return model.to(card.device)


def warm(model, prompts=PROMPTS[:1]):
    """Record and capture its step, so that the next `generate` replays from the start."""
    rows(model, prompts, 5)
    return model


class Constant(nn.Module):
    """A model without kernels, which notes the shapes of its calls."""

    def __init__(self, *probabilities):
        super().__init__()
        self.logits, self.calls = nn.Parameter(torch.tensor(probabilities).log(), False), []

    def forward(self, input_ids, cache):
        self.calls.append(tuple(input_ids.shape))
        cache[0].positions(input_ids)
        cache[0].advance(input_ids.shape[1])
        return self.logits.expand(*input_ids.shape, -1)


class LastOnly(Constant):
    def forward(self, input_ids, cache, last_only=False):
        return super().forward(input_ids, cache)[:, -1 if last_only else 0 :]


class LogitsAt(Constant):
    def forward(self, input_ids, cache, last_only=False, logits_at=None):
        return super().forward(input_ids, cache)[:, :1]


@pytest.fixture
def events(monkeypatch):
    """What happens, in order: "bind", "replay", "wait", and "take" of a step that ran ahead."""
    log = []

    def note(owner, method, name, only_if=lambda _: True):
        own = getattr(owner, method)

        def noted(*args):
            if only_if(result := own(*args)):
                log.append(name)
            return result

        monkeypatch.setattr(owner, method, noted)

    note(Program, "bind", "bind")
    note(Recording, "replay", "replay")
    note(transfers.Marker, "wait", "wait")
    note(Lookahead, "take", "take", lambda logits: logits is not None)
    return log


def in_turn():
    return mock.patch.object(Lookahead, "of", return_value=None)


def assert_same_steps(found, expected):
    found, expected = (list(map(torch.stack, zip(*s, strict=True))) for s in (found, expected))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "lengths", "options", "widths"),
    [
        (LogitsAt, [9000], {}, [8192, 808]),
        (LogitsAt, [600, 599], {}, [600]),
        (LastOnly, [600, 600], {}, [600]),
        (LastOnly, [600, 599], {}, [256, 256, 88]),
        (Constant, [600], {}, [512, 88]),
        (Constant, [600], {"chunk_size": 1000}, [600]),
        (LogitsAt, [600], {"chunk_size": 512}, [512, 88]),
    ],
)
def test_chunks_are_large_unless_all_logits_are_made(running, kind, lengths, options, widths):
    rows(model := kind(1.0).to(running.device), [[0] * n for n in lengths], 1, **options)
    assert [width for _, width in model.calls] == widths


def test_chunks_stay_small_without_the_kernels(running):
    with qmoe.use_backend("torch"):
        rows(model := LogitsAt(1.0).to(running.device), [0] * 600, 1)
    assert model.calls == [(1, 512), (1, 88)]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0, 1, 0, 0]),
        ({"temperature": 1.0}, [0.2, 0.4, 0.1, 0.3]),
        ({"temperature": 0.5}, [4 / 30, 16 / 30, 1 / 30, 9 / 30]),
        ({"temperature": 1e-300}, [0, 1, 0, 0]),
        ({"temperature": 1e300}, [0.25, 0.25, 0.25, 0.25]),
        ({"top_k": 2}, [0, 4 / 7, 0, 3 / 7]),
        ({"top_k": 99}, [0.2, 0.4, 0.1, 0.3]),
        ({"top_p": 0.75}, [2 / 9, 4 / 9, 0, 3 / 9]),
        ({"top_p": 0.01}, [0, 1, 0, 0]),
        ({"top_p": 1}, [0.2, 0.4, 0.1, 0.3]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4 / 7, 0, 3 / 7]),
        ({"min_p": 0.3}, [2 / 9, 4 / 9, 0, 3 / 9]),
        ({"min_p": 0.3, "temperature": 0.5}, [0, 16 / 25, 0, 9 / 25]),
        ({"min_p": 1}, [0, 1, 0, 0]),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sampling_follows_the_distribution(running, options, expected, dtype):
    model = Constant(0.2, 0.4, 0.1, 0.3, 0).to(running.device, dtype)
    with mock.patch.object(Sampler, "_draw", side_effect=AssertionError):
        drawn = rows(model, [[0]] * 500, 10, seed=0, **options)
    found = torch.tensor(drawn).flatten().bincount(minlength=5) / 5000
    assert [p > 0 for p in found] == [p > 0 for p in [*expected, 0]]
    assert found.tolist() == pytest.approx([*expected, 0], abs=0.025)


def test_a_seed_repeats_and_so_does_the_global_one(running):
    model, state = Constant(*[0.1] * 10).to(running.device), torch.get_rng_state()
    draws = [rows(model, [0], top_p=0.95, seed=seed) for seed in (1, 1, 2)]
    assert torch.equal(torch.get_rng_state(), state)
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        draws.append(rows(model, [0], top_p=0.95))
    assert draws[0] == draws[1] != draws[2]
    assert draws[3] == draws[4] != draws[5]
    assert all(len(set(row)) > 3 for [row] in draws)


@pytest.mark.parametrize("fault", [math.nan, math.inf])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"top_p": 0.9, "min_p": 0.1},
        {"top_k": 1, "logprobs": True},
        {"logits_processor": lambda _, scores: scores.nan_to_num()},
        {"logits_processor": lambda _, scores: 1 / 0},
    ],
)
def test_damaged_logits_raise(running, fault, options):
    with pytest.raises(RuntimeError, match="the model's logits hold NaN"):
        rows(Constant(0.5, fault).to(running.device), [0], **options)


def test_a_processor_that_leaves_no_token_is_named(running):
    model = Constant(0.5, 0.5).to(running.device)
    with pytest.raises(ValueError, match="left sequence 1 with no token"):
        rows(model, [[0], [0]], [0, 1], top_p=0.5, logits_processor=lambda _, x: x - math.inf)


@pytest.mark.parametrize("prompts_on_card", [False, True])
def test_it_generates_what_the_cpu_does(card, events, prompts_on_card):
    if not card.runs:
        pytest.skip("nothing runs with --compile-for")
    model, prompts = decoder(card).cpu(), list(map(torch.tensor, PROMPTS))
    options = {"repetition_penalty": 1.5, "top_logprobs": 2, "stop_tokens": ()}
    expected = list(qmoe.generate(model, prompts, [8, 6], **options))
    prompts = card.put(prompts) if prompts_on_card else prompts
    with card.active():
        found = list(qmoe.generate(model.to(card.device), prompts, [8, 6], **options))
    assert "take" in events
    assert all(t.device == prompts[0].device and not t.is_inference() for t in found[4])
    assert_same_steps([[t.cpu() for t in step] for step in found], expected)


def test_the_next_step_is_queued_before_the_one_wait(running, events):
    model = warm(decoder(running))
    events.clear()
    rows(model, PROMPTS[0], 3, top_k=5, repetition_penalty=1.2)
    assert events == ["replay", "wait", "take", "replay", "wait", "take", "wait"]


def test_a_replayed_step_sends_nothing_and_indexes_nothing(running):
    steps = qmoe.generate(warm(decoder(running)), PROMPTS[0], 5, stop_tokens=())
    next(steps), next(steps)
    with (
        mock.patch.object(torch.cuda.CUDAGraph, "replay"),
        mock.patch("qmoe.cache._sequences.staged", side_effect=AssertionError),
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile,
    ):
        next(steps), next(steps)
    names = [event.name for event in profile.events()]
    assert names.count("aten::_foreach_add_") == names.count("aten::max") == 2
    assert not [name for name in names if "index" in name or "gather" in name]


@pytest.mark.parametrize(
    "make_cache",
    [
        lambda: qmoe.KVCache(),
        lambda: qmoe.KVCache(rolling=True),
        lambda: qmoe.PagedKVCache(8, 4),
    ],
    ids=["dense", "rolling", "paged"],
)
def test_a_callers_cache_never_shows_the_step_ahead(running, events, monkeypatch, make_cache):
    monkeypatch.setattr("qmoe.cache._stores._GRANULE", 4)
    model = decoder(running, windows=(9,))

    def watched():
        cache, seen = make_cache(), []
        for step in qmoe.generate(model, [7], 14, cache=cache, logprobs=True, stop_tokens=()):
            held = cache.__getstate__()["layers"][0]["store"].get("held")
            seen.append((step.logprobs.item(), repr(cache), held))
        return seen

    with in_turn():
        expected = watched()
    found = watched()
    assert "take" in events
    assert [facts for _, *facts in found] == [facts for _, *facts in expected]
    assert [p for p, *_ in found] == pytest.approx([p for p, *_ in expected], abs=1e-4)


@pytest.mark.parametrize("ending", ["stop", "close"])
def test_a_dropped_step_leaves_a_cache_to_continue(running, events, ending):
    model, cache = warm(decoder(running)), qmoe.KVCache()
    [whole] = rows(model, PROMPTS[0], 4, repetition_penalty=1e3)
    stops = whole[2:3] if ending == "stop" else ()
    steps = qmoe.generate(model, PROMPTS[0], cache=cache, stop_tokens=stops, repetition_penalty=1e3)
    assert [int(next(steps)) for _ in range(3)] == whole[:3]
    assert events[-2:] == ["replay", "wait"]
    if ending == "close":
        steps.close()
    assert list(steps) == []
    assert cache.lengths == [5]
    ids = running.put(torch.tensor([[*PROMPTS[0], *whole[:2], 20]]))
    assert relative_error(model(ids[:, -1:], cache), model(ids)[:, -1:]) < 1e-4


def test_the_others_go_on_when_a_sequence_stops(running):
    model, options = warm(decoder(running), PROMPTS), {"temperature": 5.0, "seed": 0}
    first, second = rows(model, PROMPTS, 5, **options)
    options |= {"stop_tokens": next(t for t in first[2:4] if t not in second), "logprobs": True}
    caches = qmoe.KVCache(), qmoe.KVCache()
    found = list(qmoe.generate(model, PROMPTS, 5, cache=caches[0], **options))
    with in_turn():
        assert_same_steps(found, qmoe.generate(model, PROMPTS, 5, cache=caches[1], **options))
    assert found[-1].tokens[0] == -1
    assert caches[0].lengths == caches[1].lengths


def read_and_go_back(model, cache):
    [length] = cache.lengths
    model(model.norm.weight.new_ones(1, 1, dtype=torch.int64), cache)
    cache.truncate(length)


def doubled(_, __, y):
    return y * 2


MEDDLING = {
    "weight": lambda model, _: model.norm.weight.mul_(2),
    "attribute": lambda model, _: setattr(model.norm, "eps", 9.0),
    "inner hook": lambda model, _: model.norm.register_forward_hook(doubled),
    "outer hook": lambda model, _: model.register_forward_hook(doubled),
    "moved": lambda model, _: model.to(torch.float32),
    "truncated": lambda _, cache: cache.truncate(2),
    "overwritten": read_and_go_back,
}


@pytest.mark.parametrize("how", MEDDLING)
def test_a_change_between_yields_takes_effect_at_once(running, events, how):
    def meddled(model):
        cache = qmoe.KVCache()
        steps = qmoe.generate(model, [7, 8], 5, cache=cache, logprobs=True, stop_tokens=())
        found = [next(steps) for _ in range(4)]
        ahead = events[-3:] == ["take", "replay", "wait"]
        MEDDLING[how](model, cache)
        events.clear()
        return [*found, *steps], ahead

    twin = copy.deepcopy(model := decoder(running))
    found, ahead = meddled(warm(model))
    assert ahead
    assert "take" not in events
    with in_turn():
        assert_same_steps(found, meddled(twin)[0])


@pytest.mark.parametrize("hooked", ["", "norm"])
def test_a_users_code_sees_no_extra_call(running, hooked):
    model, calls = warm(decoder(running)), []

    def processor(_, scores):
        calls.append("processor")
        if len(calls) == 2:
            model.get_submodule(hooked).register_forward_hook(lambda *_: calls.append("hook"))
        return scores

    steps = qmoe.generate(model, PROMPTS[0], logits_processor=processor, stop_tokens=())
    next(steps), next(steps), next(steps)
    assert calls == ["processor", "processor", "hook", "processor"]


@pytest.mark.parametrize("token", [-1, 99])
@pytest.mark.parametrize(
    "options",
    [{"repetition_penalty": 1.2}, {"logits_processor": lambda ids, s: s.scatter(1, ids, 0.0)}],
    ids=["own", "foreign"],
)
def test_a_bad_token_is_never_used_as_an_index(running, options, token):
    """On a card that would be fatal. Here it would be an error that the right one hides."""
    with pytest.raises((RuntimeError, ValueError), match=r"NaN|input_ids") as caught:
        rows(decoder(running), torch.tensor([3, token, 4], device=running.device), 1, **options)
    assert "out of bounds" not in str(caught.value.__context__)


def test_a_failure_ahead_waits_for_its_turn(running):
    model, cache = warm(decoder(running)), qmoe.KVCache()
    steps = qmoe.generate(model, PROMPTS[0], cache=cache, stop_tokens=())
    expected = rows(model, PROMPTS[0], 4)[0]
    found = [int(next(steps)) for _ in range(3)]  # by when this cache has its graph
    with mock.patch("qmoe.cache.Step.prepare", side_effect=MemoryError):
        assert [*found, int(next(steps))] == expected
        with pytest.raises(MemoryError):
            next(steps)
    assert cache.lengths == [6]


def test_damaged_logits_from_a_step_ahead_are_taken_back(running, events):
    model, cache = warm(decoder(running)), qmoe.KVCache()
    [whole] = rows(model, PROMPTS[0], 3, repetition_penalty=1e3)
    model.embed_tokens.weight[whole[2]] = math.nan
    steps = qmoe.generate(model, PROMPTS[0], cache=cache, stop_tokens=(), repetition_penalty=1e3)
    assert [int(next(steps)) for _ in range(3)] == whole
    with pytest.raises(RuntimeError, match="the model's logits hold NaN"):
        next(steps)
    assert events[-3:] == ["take", "replay", "wait"]
    assert cache.lengths == [5]


def test_a_graph_of_ones_own_can_follow_generate(running):
    model, cache = warm(decoder(running)), qmoe.KVCache()
    [answer] = rows(model, PROMPTS[0], 4, cache=cache)
    ids, graph = running.put(torch.tensor([PROMPTS[0] + answer])), torch.cuda.CUDAGraph()
    token = ids[:, -1:].clone()
    with torch.cuda.graph(graph):
        logits = model(token, cache)
    graph.replay()
    assert relative_error(logits, model(ids)[:, -1:]) < 1e-4


@pytest.mark.parametrize("kind", ["decoder", "window", "own"])
def test_one_graph_serves_many_calls(running, events, kind):
    if kind == "own":
        model = qmoe.capture(own_models.Model("conv own").to(running.device))
    else:
        model = decoder(running, windows=(2,) if kind == "window" else ())
    warm(model, PROMPTS)
    assert events.count("bind") == 1
    prompts, options = [[20], [21, 22, 23, 24]], {"logprobs": True, "stop_tokens": ()}
    found = list(qmoe.generate(model, prompts, 3, **options))
    assert events.count("bind") == 1
    assert_same_steps(found, qmoe.generate(model, prompts, 3, cache=qmoe.KVCache(), **options))


def test_the_graphs_of_a_growing_cache_serve_again(running, events, monkeypatch):
    monkeypatch.setattr("qmoe.cache._stores._GRANULE", 2)
    monkeypatch.setattr("qmoe.models._own_cache._SMALLEST", 1)
    monkeypatch.setattr("qmoe.models._own_cache._ANSWERS", 2)
    model, options = warm(decoder(running)), {"logprobs": True, "stop_tokens": ()}
    first = list(qmoe.generate(model, PROMPTS[0], 6, **options))
    assert events.count("bind") == 2
    assert_same_steps(qmoe.generate(model, PROMPTS[0], 6, **options), first)
    assert events.count("bind") == 2


def test_a_callers_cache_keeps_its_graph_through_other_calls(running, events):
    model, cache = decoder(running), qmoe.KVCache()
    rows(model, PROMPTS, 4, cache=cache)
    with cache.select([1]):
        rows(model, [1, 2], 1, cache=cache)
    twin = copy.deepcopy(cache)
    found = list(qmoe.generate(model, PROMPTS, 3, cache=cache, logprobs=True))
    assert events.count("bind") == 1
    assert_same_steps(found, qmoe.generate(model, PROMPTS, 3, cache=twin, logprobs=True))


def test_calls_that_overlap_share_no_memory(running):
    model = warm(decoder(running))
    one, other = ([prompt, 4] for prompt in PROMPTS)
    expected = [list(qmoe.generate(model, *call, logprobs=True)) for call in (one, other)]
    runs = [qmoe.generate(model, *call, logprobs=True) for call in (one, other)]
    for found, alone in zip(zip(*zip(*runs, strict=True), strict=True), expected, strict=True):
        assert_same_steps(found, alone)


def test_only_one_thread_gets_an_arena(running):
    arena, holders, won = Arena(torch.device(running.device), None), [set() for _ in range(8)], []
    threads = [threading.Thread(target=lambda h=h: won.append(arena.lease(h))) for h in holders]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(won) == [False] * 7 + [True]


def test_a_cache_that_a_hook_has_kept_is_left_alone(running):
    model, kept = decoder(running), []
    with model.layers[0].register_forward_pre_hook(lambda _, args: kept.append(args[1])):
        rows(model, PROMPTS[0], 1)
    keys = kept[0]._share.store.tensors[0][:, :, :3]
    before = keys.clone()
    rows(model, PROMPTS[1], 1)
    assert torch.equal(keys, before)


@pytest.mark.parametrize("how", ["moved", "changed", "dropped"])
def test_kept_memory_goes_with_the_model(running, how):
    model = warm(decoder(running))
    kept = list(map(weakref.ref, model._replayers[0]._arena._kept.values()))
    cache = qmoe.KVCache()
    rows(model, PROMPTS[0], 3, cache=cache)
    callers = weakref.ref(cache[0]._share.store.tensors[0])
    del cache
    gc.collect()
    assert callers() is None
    assert all(ref() is not None for ref in kept)
    if how == "moved":
        model.to(torch.float32)
    elif how == "changed":
        model.norm.eps = 1.0
        model(running.put(torch.tensor([[1, 2]])), qmoe.KVCache())
    else:
        del model
    gc.collect()
    assert kept
    assert all(ref() is None for ref in kept)


def test_kept_memory_is_bounded(running, monkeypatch):
    total = torch.cuda.get_device_properties(running.device).total_memory
    monkeypatch.setattr("qmoe.cache._arena._SHARE_OF_CARD", total // 1000)
    arena = Arena(torch.device(running.device), None)

    def serve(*sizes):
        holder = set()
        assert arena.lease(holder)
        tensors = {i: arena.take("tokens", [size], torch.uint8) for i, size in enumerate(sizes)}
        known = arena.binding(Arena, tensors) is not None
        arena.keep_binding(Arena, tensors, tensors)
        assert len({t.data_ptr() for t in tensors.values()}) == len(sizes)
        del holder
        return known, [weakref.ref(t) for t in tensors.values()]

    _, first = serve(300, 300)
    assert not serve(200)[0]
    assert serve(300, 300)[0]
    _, second = serve(900)
    assert [ref() is None for ref in first + second] == [True, True, False]
    _, too_large = serve(600, 600, 10)
    assert all(ref() is None for ref in second + too_large)
