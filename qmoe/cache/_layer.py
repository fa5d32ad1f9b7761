"""One layer's share of a cache."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, SupportsIndex

import torch
from torch import Tensor

from qmoe._runtime.checks import FLOATS, INDICES, check, check_ints, check_positive, check_rank
from qmoe._runtime.devices import index_tensor
from qmoe._runtime.sizes import ceil_div
from qmoe.cache._pool import Pool, Share
from qmoe.cache._slots import Slots
from qmoe.cache._state import State
from qmoe.cache._stores import Added, Form, Store
from qmoe.functional import (
    NO_CACHE_GRADIENT,
    StateSlots,
    cached_width,
    from_cached,
    to_cached,
    without_gradient,
    write_paged,
)

_OWN = frozenset(["_pool", "_sequences", "_share", "_count"])


class PaddingError(ValueError):
    """A layer called ``cache[i].state`` inside `padded`. Its state would absorb the padding."""


class Pages(NamedTuple):
    """What an attention kernel needs to add a call's tokens, and to find the earlier ones."""

    stores: list[Tensor]
    table: Tensor
    starts: Tensor
    rolling: bool


def recorded_span(keys: int) -> int:
    """`keys`, rounded up by at most a quarter: the shapes of a recorded step must last a while."""
    step = max(1 << keys.bit_length() >> 3, 64)
    return ceil_div(keys, step) * step


def check_layer_cache(cache: object) -> None:
    if not isinstance(cache, LayerCache):
        raise TypeError(
            f"cache: expected cache[i], one layer of a cache, got {type(cache).__name__}"
        )


class LayerCache:
    """One layer's share of a cache. Get it as ``cache[i]``.

    qmoe's layers use it by themselves. A layer of your own calls `positions`, `state`,
    `state_slots` and `append` as it needs them, and then `advance`, once. `B` counts the sequences
    in the call.
    """

    def __init__(self, pool: Pool, share: Share) -> None:
        self._pool, self._sequences = pool, pool.sequences
        self._share, self._count = share, share.count

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        """A copy or a pickle is a layer of a copy of its cache, so that the two stay together."""
        if (cache := self._pool.cache and self._pool.cache()) is None:
            return super().__reduce_ex__(protocol)
        [name] = [name for name, share in self._pool.shares.items() if share is self._share]
        return operator.getitem, (cache, name)

    def _attributes(self) -> dict[str, Any]:
        """Those that a user has set on it."""
        return {name: value for name, value in vars(self).items() if name not in _OWN}

    def positions(self, x: Tensor) -> Tensor:
        """int64 ``[B, S]``: where in its sequence each token of `x`, ``[B, S, ...]``, stands."""
        if x.ndim < 2:
            raise ValueError(f"x: expected shape [B, S, ...], got {list(x.shape)}")
        self._admit(x.shape[0], x.device)
        starts = self._sequences.starts(self._count, x.device)
        return starts.unsqueeze(1) + torch.arange(x.shape[1], device=x.device)

    def state(self, name: str, initial: Tensor) -> Tensor:
        """A copy of the recurrent state that `advance` last kept under `name`, ``[B, ...]``.

        Args:
            initial: ``[B, ...]``, for the sequences that have no such state yet.
        """
        self._admit_state("initial", initial)
        if (slots := self._share.slots.get(name)) is not None:
            slots.check(name, initial.shape[1:], initial.dtype, initial.device)
            return slots.read(initial)
        if (state := self._share.states.get(name)) is None:
            self._sequences.note(f"it reads a state, {name!r}, that it never keeps")
            return initial.clone()
        state.check("initial", initial, state.values.dtype)
        on_host = self._sequences.on_host()
        starts = None if on_host else self._sequences.starts(self._count, initial.device)
        return state.read(initial, starts)

    def state_slots(self, name: str, x: Tensor, shape: Sequence[int]) -> StateSlots:
        """An fp32 recurrent state that an op such as `functional.causal_conv` updates in place.

        Unlike `state` it is never copied for a step of one token, and works in a padded call. It
        starts from zeros. Ask for it in every call, run the op once, and then `advance`.

        Args:
            x: ``[B, S, ...]``, the call's tokens.
            shape: of one sequence's state.
        """
        if x.ndim < 2:
            raise ValueError(f"x: expected shape [B, S, ...], got {list(x.shape)}")
        (batch, length), device, sequences = x.shape[:2], x.device, self._sequences
        self._admit(batch, device)
        added, dtype = self._real(length, length), torch.float32
        if (slots := self._share.slots.get(name)) is None:
            if name in self._share.states:
                raise ValueError(f"name: advance keeps {name!r} already; choose another")
            if sequences.on_host() and any(sequences.lengths(self._count)):
                raise ValueError(
                    f"cache: this part has counted tokens but has no state {name!r} for them; "
                    "give each layer its own cache[i], and ask for the state before advance"
                )
            slots = self._share.slots[name] = Slots(shape, dtype, device, sequences, self._count)
        slots.check(name, shape, dtype, device)
        slots.lend(length, added if isinstance(added, list) else [length] * batch)
        lengths = index_tensor(added, device) if isinstance(added, list) else None
        starts = sequences.starts(self._count, device)
        return StateSlots(slots.values, sequences.index(device), starts, lengths)

    def append(
        self, keys: Tensor, values: Tensor, *, window: int | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Store a call's keys and values, and return those that its queries attend to.

        Args:
            keys, values: ``[B, heads, S, D]``. The values may have another `D`.
            window: a token sees only this many, itself included.

        Returns:
            Copies of keys and values ``[B, heads, T, D]``, and a boolean mask ``[B, 1, S, T]``, as
            ``scaled_dot_product_attention`` takes them. Only the mask says which keys are real.
        """
        batch, heads, length, dim = check_rank("keys", keys, "B", "heads", "S", "D")
        check("keys", keys, (batch, heads, length, dim), FLOATS, keys.device)
        value_dim = check_rank("values", values, "B", "heads", "S", "D")[3]
        check("values", values, (batch, heads, length, value_dim), FLOATS, keys.device)
        if window is not None:
            check_positive(window=window)
        new = keys.transpose(1, 2), values.transpose(1, 2)
        stores, table, starts, rolling = self._reserve("append", new, window=window)
        if stores[0].dtype == torch.int8:
            new = (
                to_cached(new[0], torch.int8, keys=True),
                to_cached(new[1], torch.int8, keys=False),
            )
        size = stores[0].shape[1]
        if rolling:  # a block that follows itself wraps around
            write_paged(stores, new, table.repeat(1, 2), starts % size)
        else:
            write_paged(stores, new, table, starts)

        starts = starts.unsqueeze(1)
        wanted = torch.arange(self._span(length, window, size * table.shape[1]), device=keys.device)
        wanted = wanted + (0 if window is None else (starts - window + 1).clamp(min=0))
        # Masked places get a real token too, since not even a weight of zero cancels a NaN.
        read = wanted.minimum((starts + length - 1).clamp(min=0))
        blocks = table if rolling else table.gather(1, (read // size).clamp(max=table.shape[1] - 1))
        found = [
            from_cached(store[blocks, read % size], keys=i == 0).transpose(1, 2)
            for i, store in enumerate(stores)
        ]
        if not self._sequences.on_host():  # which would have raised CacheFullError
            lost = (blocks < 0) | (starts + length > size * table.shape[1]) & (not rolling)
            found[0] = found[0].masked_fill(lost[:, None, :, None], torch.nan)

        ago = (starts + torch.arange(length, device=keys.device))[..., None] - wanted.unsqueeze(-2)
        mask = ago >= 0 if window is None else (ago >= 0) & (ago < window)
        return (
            without_gradient(found[0].to(keys.dtype), NO_CACHE_GRADIENT, keys),
            without_gradient(found[1].to(values.dtype), NO_CACHE_GRADIENT, values),
            mask.unsqueeze(1),
        )

    def _span(self, length: int, window: int | None, room: int) -> int:
        """A bound on the keys that a call's queries see together."""
        sequences = self._sequences
        if sequences.on_host():
            span = sequences.places(self._count).longest + length
            if not torch.compiler.is_compiling() and sequences.tracing:
                span = recorded_span(span)
        else:
            span = room
        return span if window is None else min(span, window - 1 + length)

    def advance(self, count: int, /, **states: Tensor) -> None:
        """Count a call's tokens, and keep any new recurrent states, each ``[B, ...]``, by name.

        Call it once, after the other methods. A layer that shares its part of the cache
        with one that counts the tokens passes 0.
        """
        if not torch.compiler.is_compiling():
            [count] = check_ints("count", [count])
            if count < 0:
                raise ValueError(f"count: expected the number of new tokens, got {count}")
        for name, new in states.items():
            self._admit_state(name, new)
            if name in self._share.slots:
                raise ValueError(f"{name}: is updated in place, through state_slots")
            if name in self._share.states:
                self._share.states[name].check(name, new, new.dtype)
        if self._sequences.size is None:
            raise ValueError("cache: expected a batch_size, or a call of positions before advance")
        if not self._count.lengths:
            self._admit(len(self._sequences.rows), torch.device("cpu"))
        if self._share.store is not None and count > self._share.written:
            raise ValueError(
                f"count: expected at most the {self._share.written} tokens that were appended "
                f"since the last advance, got {count}; give each layer its own cache[i]"
            )
        added = self._real(count, count) if count else 0
        if count:
            self._settle(count)
        for name, new in states.items():
            if name not in self._share.states:
                self._share.states[name] = State(new, self._sequences)
            self._share.states[name].write(new)
        self._share.written = max(self._share.written - count, 0)
        self._sequences.advance(self._count, added)

    def _settle(self, length: int) -> None:
        """Slots are found by position, so each must have taken just the tokens that are counted."""
        for name, slots in self._share.slots.items():
            if slots.pending != length:
                raise ValueError(
                    f"cache: counts {length} tokens, but the state {name!r} has taken "
                    f"{slots.pending}; ask for it once in every call, give each layer its own "
                    "cache[i], and wrap a call that may fail in cache.atomic()"
                )
        for slots in self._share.slots.values():
            slots.settle()

    def _admit(self, batch: int, device: torch.device) -> None:
        self._pool.expect(batch)
        self._sequences.admit(self._count, batch, device)

    def _admit_state(self, name: str, value: Tensor) -> None:
        if not isinstance(value, Tensor):
            raise TypeError(f"{name}: expected a tensor, got {type(value).__name__}")
        if value.ndim == 0:
            raise ValueError(f"{name}: expected shape [B, ...], got a scalar")
        if self._sequences.padding is not None:
            raise PaddingError("cache: recurrent state cannot be kept in a padded call")
        self._admit(value.shape[0], value.device)

    def _real(self, added: Added, length: int) -> Added:
        """How many of a call's tokens count, once the cache's own padding is taken off."""
        if (padding := self._sequences.padding) is None:
            return added
        if len(padding) != len(self._sequences.rows) or max([0, *padding]) > length:
            raise ValueError(
                f"lengths: expected {len(self._sequences.rows)} of at most the call's {length} "
                f"tokens, got {padding}"
            )
        if isinstance(added, Tensor):
            return added.minimum(index_tensor(padding, added.device))
        return padding if isinstance(added, int) else list(map(min, added, padding))

    # The rest is for qmoe's attention layers, whose kernels read and write the stores in place.
    def _reserve(
        self,
        kind: str,
        floats: Sequence[Tensor],
        exact: Sequence[Tensor] = (),
        *,
        window: int | None = None,
        added: Added | None = None,
    ) -> Pages:
        """Make room for tokens ``[B, S, ...]``, or for `added` of each row.

        `floats` are stored in the cache's dtype, and `exact` in their own.
        """
        batch, length = floats[0].shape[:2]
        self._admit(batch, device := floats[0].device)
        dtype, shapes = self._pool.dtype, tuple([tuple(t.shape[2:]) for t in (*floats, *exact)])
        if dtype == torch.int8 and kind == "latent":  # whose kernels read only floats
            dtype = torch.bfloat16
        elif dtype == torch.int8:
            shapes = tuple([(heads, cached_width(dim, dtype)) for heads, dim in shapes])
        if (store := self._share.store) is None:
            if self._sequences.on_host() and any(self._sequences.lengths(self._count)):
                raise ValueError(
                    "cache: this part has counted tokens but has no keys for them; give each "
                    "layer its own cache[i]"
                )
            dtypes = [dtype or t.dtype for t in floats] + [t.dtype for t in exact]
            form = Form(kind, shapes, tuple(dtypes), device)
            # A ring's bookkeeping would make a compiler start again whenever it wraps around.
            rolling = self._pool.rolling and not torch.compiler.is_compiling()
            store = self._pool.new_store(form, self._count, window if rolling else None)
        else:
            self._check_form(store, kind, shapes, exact, window, device)
        table = store.reserve(length if added is None else added, length)
        self._share.store, self._share.written = store, length
        starts = self._sequences.starts(self._count, device)
        return Pages(store.tensors, table, starts, store.window is not None)

    @staticmethod
    def _check_form(
        store: Store,
        kind: str,
        shapes: object,
        exact: Sequence[Tensor],
        window: int | None,
        device: torch.device,
    ) -> None:
        form = store.form
        own = form.dtypes[len(form.dtypes) - len(exact) :]
        if (kind, shapes) != form[:2] or any(t.dtype != d for t, d in zip(exact, own, strict=True)):
            raise ValueError("cache: was filled by a layer of other sizes or another index_format")
        if device != form.device:
            raise ValueError(f"cache: was filled on {form.device}, and cannot serve {device}")
        if store.window is not None and (window is None or window > store.window):
            raise ValueError(f"cache: has kept a window of {store.window} tokens, not {window}")

    def _lengths_given(self, lengths: Tensor | Sequence[int], x: Tensor) -> Added:
        """Check how many tokens of each row of `x` a caller says are real."""
        batch, length = x.shape[:2]
        if not self._sequences.on_host():
            if not isinstance(lengths, Tensor):
                lengths = index_tensor(lengths, x.device)
            check("lengths", lengths, (batch,), INDICES, x.device)
            return lengths
        listed = check_ints("lengths", lengths)
        if len(listed) != batch:
            raise ValueError(f"lengths: expected shape [{batch}], got [{len(listed)}]")
        if not all(0 <= n <= length for n in listed):
            raise ValueError(f"lengths: expected values from 0 to {length}, got {listed}")
        return listed

    def _commit(self, added: Added, length: int) -> None:
        """`advance`, for what `_reserve` was told."""
        if self._share.slots:
            if added is not length:
                raise ValueError("lengths: cannot serve beside recurrent state; use cache.padded")
            self._settle(length)
        self._share.written = 0
        self._sequences.advance(self._count, self._real(added, length))


class PagedLayerCache(LayerCache):
    """One layer's share of a `PagedKVCache`. It has the methods of `LayerCache`."""
