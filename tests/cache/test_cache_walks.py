"""Random sequences of a cache's operations, against recomputing from the tokens."""

import contextlib
import copy
import pickle
import random

import pytest
import torch
from support.own_models import VOCAB, Model, assert_logits

import qmoe

CACHES = {
    "dense": lambda dtype=None: qmoe.KVCache(3, dtype=dtype),
    "rolling": lambda dtype=None: qmoe.KVCache(3, rolling=True, dtype=dtype),
    "paged": lambda dtype=None: qmoe.PagedKVCache(150, 3, 3, dtype=dtype),
    "paged and rolling": lambda dtype=None: qmoe.PagedKVCache(150, 2, 3, rolling=True, dtype=dtype),
}


class Walk:
    def __init__(self, kinds, cache, captured, seed, int8=False):
        self.model, self.cache, self.random = Model(kinds), cache, random.Random(seed)
        self.call = qmoe.capture(self.model) if captured else self.model
        self.tokens, self.recurrent = [[], [], []], "conv" in kinds
        self.int8 = int8
        self.floors, self.replays = [], 0  # for each open block, what it would go back to

    def rows(self):
        count = len(self.tokens)
        return self.random.sample(range(count), self.random.choice([1, count, count]))

    def feed(self, rows=None, length=None, real=None):
        rows, length = rows or self.rows(), length or self.random.choice([2, 3, 23])
        new = torch.randint(VOCAB, (len(rows), length))
        with self.cache.select(rows), self.cache.padded(real) if real else contextlib.nullcontext():
            logits = self.call(new, self.cache)
        self.replays += self.call is not self.model and self.call.status.how == "replayed"
        for i, row in enumerate(rows):
            if count := real[i] if real else length:
                self.tokens[row] = self.tokens[row] + new[i, :count].tolist()
                fresh = qmoe.KVCache(dtype=torch.int8) if self.int8 else None
                expected = self.model(torch.tensor([self.tokens[row]]), fresh)
                assert_logits(logits[i, :count], expected[0, -count:])

    def decode(self):
        rows = self.rows()
        for _ in range(self.random.randint(1, 5)):
            self.feed(rows, 1)

    def pad(self):
        rows = self.rows()
        refused = pytest.raises(qmoe.cache.PaddingError)
        with refused if self.recurrent else contextlib.nullcontext(), self.cache.atomic():
            self.feed(rows, 5, [self.random.randint(0, 5) for _ in rows])

    def truncate(self):
        rows = self.rows()
        limits = [max(len(self.tokens[r]) - self.random.choice([0, 1, 4, 99]), 0) for r in rows]
        try:
            with self.cache.select(rows):
                self.cache.truncate(torch.tensor(limits))
        except ValueError as error:
            reasons = ["rolling=False", *["recurrent state"] * self.recurrent]
            if any(limits) and any(reason in str(error) for reason in reasons):
                return
            raise
        for tokens in (self.tokens, *self.floors):
            for row, limit in zip(rows, limits, strict=True):
                tokens[row] = tokens[row][:limit]

    def fail(self):
        """A block of other operations that is interrupted."""
        if len(self.floors) > 1:
            return
        self.floors.append(list(self.tokens))
        with contextlib.suppress(KeyboardInterrupt), self.cache.atomic():
            for _ in range(self.random.randint(1, 3)):
                self.random.choice(
                    [self.feed, self.decode, self.decode, self.truncate, self.fail]
                )()
            raise KeyboardInterrupt
        self.tokens = self.floors.pop()

    def fork(self):
        old, how = self.cache, self.random.choice(["deepcopy", "pickle", "repeat"])
        if how == "repeat":
            rows = self.random.sample(range(len(self.tokens)), 2)
            with old.select(rows):
                self.cache = old.repeat(2)
            self.tokens = [self.tokens[row] for row in rows for _ in range(2)]
        else:
            self.cache = (
                copy.deepcopy(old) if how == "deepcopy" else pickle.loads(pickle.dumps(old))
            )
        old.truncate(0)  # and overwrite it, which the copy must not feel
        self.model(torch.randint(VOCAB, (old.batch_size, 4)), old)

    def run(self, steps):
        moves = [self.feed, self.decode, self.decode, self.pad, self.truncate, self.fail, self.fork]
        for _ in range(steps):
            self.random.choice(moves)()
            assert self.cache.lengths == list(map(len, self.tokens))
        self.cache.truncate(0)
        assert getattr(self.cache, "free_blocks", 150) == 150


@pytest.mark.parametrize("captured", [False, True], ids=["plain", "captured"])
@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("kinds", ["rotary window own_window latent", "window conv own", "conv"])
def test_a_random_walk(kinds, cache, captured, monkeypatch):
    monkeypatch.setattr("qmoe.cache._stores._GRANULE", 2)  # so that stores grow, wrap and shrink
    walk = Walk(kinds, CACHES[cache](), captured, seed=f"{kinds} {cache} {captured}")
    walk.run(40)
    assert (walk.replays > 0) == (captured and qmoe.get_backend() != "torch")


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("kind", ["window", "own_window"])
def test_a_random_walk_in_int8(kind, cache, monkeypatch):
    """One layer, since in a second a key's last bits may decide a code."""
    monkeypatch.setattr("qmoe.cache._stores._GRANULE", 2)
    walk = Walk(kind, CACHES[cache](torch.int8), True, seed=cache, int8=True)
    walk.run(20)
    assert (walk.replays > 0) == (qmoe.get_backend() != "torch")
