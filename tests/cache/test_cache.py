"""The caches' own promises. test_cache_walks.py checks their operations in combination."""

import copy
import gc
import pickle
import sys
import weakref
from multiprocessing.reduction import ForkingPickler

import numpy
import pytest
import torch
from support.own_models import MIXERS, H, Model, assert_logits, ids

import qmoe

both = pytest.mark.parametrize(
    "make", [qmoe.KVCache, lambda **more: qmoe.PagedKVCache(40, 4, **more)], ids=["dense", "paged"]
)


def filled(kinds, cache, *shape):
    model = Model(kinds)
    model(prompt := ids(*shape), cache)
    return model, prompt


@both
@pytest.mark.parametrize("kind", MIXERS)
def test_every_layer_works_on_every_cache(kind, make, backend):
    model, x, cache = Model(f"{kind} {kind}"), ids(2, 19), make(rolling=True)
    pieces = [model(piece, cache) for piece in x.split([5, 1, 1, 9, 1, 2], 1)]
    assert_logits(torch.cat(pieces, 1), model(x))
    assert cache.lengths == [19, 19]
    assert cache.recurrent == (kind == "conv")


@both
def test_layers_may_be_fed_one_after_the_other(make):
    layer, x, cache = MIXERS["rotary"]().requires_grad_(False), torch.randn(2, 9, H), make()
    for i in range(2):
        pieces = [layer(piece, cache[i]) for piece in x.split(3, 1)]
        assert_logits(torch.cat(pieces, 1), layer(x))
    layer(x[:, :2], cache[0])
    assert cache.lengths == [9, 9]


@both
@pytest.mark.parametrize(
    "given", [torch.tensor([3, 5]), numpy.array([3, 5]), list(torch.tensor([3, 5]))], ids=type
)
def test_lengths_may_be_any_kind_of_integers(given, make):
    model, _ = filled("rotary", cache := make(), 2, 8)
    cache.truncate(given)
    model(ids(2, 1), cache)
    assert (cache.lengths, list(map(int, given))) == ([4, 6], [3, 5])
    assert all(type(length) is int for length in cache.lengths)
    with cache.select(torch.tensor([1])):
        cache.truncate(torch.tensor(2))
    assert cache.lengths == [4, 2]


@pytest.mark.parametrize("bad", [[False, True], torch.tensor([False, True]), [0.0, 1.0], True])
@pytest.mark.parametrize("method", ["select", "truncate", "padded"])
def test_a_mask_is_not_taken_for_ints(method, bad):
    filled("rotary", cache := qmoe.KVCache(), 2, 8)
    with pytest.raises(TypeError, match="ints"):
        getattr(cache, method)(bad)
    assert cache.lengths == [8, 8]


@both
def test_a_truncate_that_state_cannot_follow_changes_nothing(make):
    model, prompt = filled("rotary conv", cache := make(), 2, 8)
    with pytest.raises(ValueError, match="cannot be 5 for sequence 1: layer 1 has recurrent state"):
        cache.truncate([0, 5])
    cache.truncate([0, 8])
    logits = model(more := ids(2, 3), cache)
    assert_logits(logits[0], model(more)[0])
    assert_logits(logits[1], model(torch.cat([prompt, more], 1))[1, 8:])


@pytest.mark.parametrize("kind", ["window", "own_window"])
def test_a_rolling_cache_keeps_about_its_window(kind):
    model, x = Model(kind), ids(1, 2000)
    whole, rolling = qmoe.KVCache(), qmoe.KVCache(rolling=True)
    for piece in x.split([1500, *[100] * 5], 1):
        assert_logits(model(piece, rolling), model(piece, whole))
    assert rolling.nbytes == 256 * 2 * H * 4 < whole.nbytes / 8
    with pytest.raises(ValueError, match=r"has dropped the tokens .* rolling=False"):
        rolling.truncate(1000)
    for cache in (whole, rolling):
        cache.truncate(1990)
    assert_logits(model(x[:, :3], rolling), model(x[:, :3], whole))
    whole.truncate(10)
    assert_logits(model(x[:, 10:12], whole), model(x[:, :12])[:, 10:])


def test_a_paged_prefix_is_stored_once():
    model, prefix = filled("rotary own", cache := qmoe.PagedKVCache(80, 4), 1, 42)
    many = cache.repeat(64)
    assert (many.free_blocks, cache.free_blocks) == (80 - 10 - 64, 69)
    expected = model(torch.cat([prefix.expand(64, -1), more := ids(64, 2)], 1))
    assert_logits(model(more, many), expected[:, 42:])
    with pytest.raises(qmoe.CacheFullError, match="only 69"):
        cache.repeat(71)
    assert cache.repeat(71, num_blocks=81).free_blocks == 0

    full = cache.repeat(2, num_blocks=12)
    full.truncate(40)
    model(ids(2, 4), full)
    with full.select([0]):
        full.truncate(38)  # inside a shared block, of which it needs a copy
    assert full.free_blocks == 0
    with full.select([0]), pytest.raises(qmoe.CacheFullError):
        model(ids(1, 3), full)


@pytest.mark.parametrize(
    "cache", [qmoe.KVCache(capacity=50_000), qmoe.PagedKVCache(10_000, 4)], ids=["dense", "paged"]
)
def test_a_copy_costs_what_the_cache_holds(cache):
    filled("rotary own latent conv", cache, 2, 4)
    assert len(pickle.dumps(cache)) < 20_000 < cache.nbytes / 100


@both
def test_a_cache_that_was_sent_to_another_process_still_works(make):
    model, cache, tokens = qmoe.capture(Model("rotary conv")), make(), ids(2, 8)
    steps = [model(x, cache) for x in tokens[:, :4].split(1, 1)]
    ForkingPickler.dumps(cache)  # moves tensors to shared memory
    steps += [model(x, cache) for x in tokens[:, 4:].split(1, 1)]
    assert_logits(torch.cat(steps, 1), model(tokens))


def test_a_pickle_from_a_later_release_is_refused():
    state = qmoe.KVCache().__getstate__() | {"format": 99}
    with pytest.raises(ValueError, match="format 99"):
        qmoe.KVCache().__setstate__(state)


def pickled(value):
    return pickle.loads(pickle.dumps(value))


@both
@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_of_a_cache_and_its_layer_belong_together(duplicate, make):
    model, cache = qmoe.capture(Model("rotary rotary")), make()
    for x in ids(4, 1, 1):
        model(x, cache)
    first, twin, second = duplicate([cache[0], cache, cache[1]])
    assert first is twin[0]
    assert second is twin[1]

    layer, x = cache[0], torch.randn(1, 1, H)
    del cache
    alone = duplicate(layer)
    expected = model.mixers[0](x, layer)
    assert_logits(model.mixers[0](x, alone), expected)
    assert_logits(model.mixers[0](x, first), expected)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled, lambda cache: cache.repeat(1)])
def test_a_copy_has_copies_of_a_users_attributes(duplicate):
    filled("rotary", cache := qmoe.KVCache(), 1, 4)
    cache.notes, cache[0].notes = [1], [2]
    twin = duplicate(cache)
    cache.notes.clear(), cache[0].notes.clear()
    assert (twin.notes, twin[0].notes) == ([1], [2])


def test_a_copy_follows_an_attribute_that_names_another_layer():
    filled("rotary rotary", cache := qmoe.KVCache(), 1, 4)
    cache[1].source = cache[0]
    twin = copy.deepcopy(cache)
    assert twin[1].source is twin[0]


def test_a_tensor_is_not_taken_for_a_key():
    with pytest.raises(TypeError, match="layer: expected an int"):
        qmoe.KVCache()[torch.tensor(0)]


@both
def test_what_a_layer_is_given_is_its_own_to_change(make):
    layer, k = make()[0], torch.ones(1, 1, 2, 2)
    initial = torch.ones(1, 3)
    layer.state("s", initial).zero_()
    for given in (*layer.append(k, k)[:2], layer.positions(k[0])):
        given.fill_(7)
    layer.advance(2, s=initial)
    initial.add_(1)
    layer.state("s", initial).zero_()
    assert layer.state("s", initial).tolist() == [[1, 1, 1]]
    assert layer.positions(k[0]).tolist() == [[2, 3]]
    assert all((t == 1).all() for t in layer.append(k, k)[:2])


def test_append_never_returns_what_was_forgotten():
    cache, k = qmoe.KVCache(), torch.full((2, 1, 5, 2), torch.nan)
    cache[0].append(k.nan_to_num(), k.nan_to_num()), cache[0].advance(5)
    cache.truncate([5, 0])
    with cache.select([1]):
        cache[0].append(k[:1], k[:1]), cache[0].advance(5)
        cache.truncate(0)
    keys, values, mask = cache[0].append(*torch.ones(2, 2, 1, 1, 2))
    assert torch.stack([keys, values]).isfinite().all()
    assert mask[:, 0, 0].sum(-1).tolist() == [6, 1]


X, K = torch.ones(2, 3), torch.ones(2, 1, 3, 4)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda c: c.state("s", torch.ones(2, 4)), r"initial: expected .*\[3\]"),
        (lambda c: c.state("s", torch.ones(3, 3)), "batch of 2"),
        (lambda c: c.advance(0, s=X.half()), "s: expected torch.float32"),
        (lambda c: c.advance(3), "count: expected at most the 0 tokens"),
        (lambda c: c.advance(-1), "count: "),
        (lambda c: c.advance(-torch.tensor(1)), "count: "),
        (lambda c: c.append(K[..., :2], K), "other sizes"),
        (lambda c: c.append(K, K[:, :, :2]), "values: expected shape"),
        (lambda c: c.append(K, K), "window of 2 tokens, not None"),
        (lambda c: c.positions(torch.ones(2)), "x: expected shape"),
        (lambda c: MIXERS["rotary"]()(torch.ones(2, 1, H), c), "other sizes"),
    ],
)
def test_misuse_is_named_and_changes_nothing(misuse, message):
    cache = qmoe.KVCache(rolling=True)
    cache[0].append(K, K, window=2), cache[0].advance(3, s=X)
    with pytest.raises(ValueError, match=message):
        misuse(cache[0])
    assert cache.lengths == [3, 3]
    assert torch.equal(cache[0].state("s", 0 * X), X)


@pytest.mark.parametrize("count", [X, True, 1.0])
def test_a_count_is_an_int(count):
    with pytest.raises(TypeError, match="count: "):
        qmoe.KVCache(2)[0].advance(count)


def test_keys_cannot_start_after_tokens_were_counted():
    layer = qmoe.KVCache()[0]
    layer.advance(3, s=X)
    with pytest.raises(ValueError, match="no keys for them"):
        layer.append(K, K)


@pytest.mark.parametrize("kind", ["conv", "own"])
def test_half_a_gradient_is_refused(kind):
    layer, cache = MIXERS[kind](), qmoe.KVCache()
    layer(torch.randn(1, 2, H), cache[0])
    with pytest.raises(RuntimeError, match="no gradient"):
        layer(torch.randn(1, 2, H), cache[0]).sum().backward()


@both
def test_a_failed_first_call_leaves_no_trace(make):
    model, cache = Model("rotary conv"), make()
    with pytest.raises(KeyboardInterrupt), cache.atomic():  # noqa: PT012
        model(ids(3, 4), cache)
        raise KeyboardInterrupt
    assert (cache.batch_size, cache.nbytes, cache.recurrent) == (None, 0, False)
    assert_logits(model(x := ids(2, 3), cache), model(x))


def test_a_block_that_an_interrupt_left_open_does_not_act_later():
    model, _ = filled("rotary", cache := qmoe.KVCache(), 1, 3)

    def interrupt(frame, *_):
        if frame.f_code.co_name == "__exit__":
            raise KeyboardInterrupt

    before = sys.gettrace()
    try:
        with cache.atomic():
            sys.settrace(interrupt)
    except KeyboardInterrupt as error:
        held = error
    finally:
        sys.settrace(before)
    model(ids(1, 2), cache)
    del held
    gc.collect()
    assert cache.lengths == [5]


@both
def test_a_cache_goes_as_soon_as_it_is_dropped(make):
    model, cache = qmoe.capture(Model("rotary conv own")), make()
    for x in ids(4, 1, 1):
        model(x, cache)
    tensors = list(map(weakref.ref, cache._pool.tensors().values()))
    gc.disable()
    try:
        del cache
        assert not any(tensor() is not None for tensor in tensors)
    finally:
        gc.enable()


@both
@pytest.mark.parametrize("kinds", ["rotary window", "conv own"])
def test_a_compiled_model_takes_a_cache(kinds, make):
    torch.compiler.reset()
    model, x, cache = Model(kinds), ids(2, 12), make(rolling=True)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    with cache.atomic():
        pieces = [compiled(piece, cache) for piece in x[:, :9].split([4, 1, 1, 1, 1, 1], 1)]
    with pytest.raises(KeyboardInterrupt), cache.atomic():  # noqa: PT012
        compiled(ids(2, 1), cache)
        raise KeyboardInterrupt
    assert_logits(torch.cat([*pieces, model(x[:, 9:], cache)], 1), model(x))
