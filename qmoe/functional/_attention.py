"""Causal grouped-query attention with rotary positions, with or without a cache."""

import functools
import operator
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor

from qmoe._runtime.checks import FLOATS, INDICES, check, check_dtype, check_rank
from qmoe._runtime.devices import index_tensor, on_gpu
from qmoe._runtime.memory import new_result
from qmoe._runtime.sizes import ceil_div
from qmoe.functional._int8_cache import CACHE_DTYPES, cached_width, from_cached, to_cached
from qmoe.functional._op import define_op
from qmoe.functional._refusal import without_gradient
from qmoe.functional._schema import Written
from qmoe.functional._sequences import check_blocks, check_table
from qmoe.kernels import AttentionForm, constant, ops

NO_CACHE_GRADIENT = "attention over a KV cache has no gradient: train with cache=None"


def rotary_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    rope_theta: float = 10000.0,
    scale: float | None = None,
    frequencies: Tensor | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
    rotary_dim: int | None = None,
    amplitude: float = 1.0,
) -> Tensor:
    """``softmax(scale * rope(q) @ rope(k).T) @ v``, where a token sees itself and earlier ones.

    With `R` for `rotary_dim`, RoPE rotates channels `i` and ``i + R / 2`` by the angle
    ``position * rope_theta ** (-2 * i / R)``.

    Args:
        q: ``[B, S, heads, D]``, which is the shape of the result too.
        k, v: ``[B, S, kv_heads, D]``.
        scale: ``D ** -0.5`` by default.
        frequencies: fp32 ``[R / 2]``, the angles per position, in place of `rope_theta`'s.
        window: a token sees only this many, itself included.
        sinks: ``[heads]``, a score that joins each head's softmax and has no value.
        rotary_dim: how many of a head's first channels are rotated; all by default.
        amplitude: multiplies the rotated channels, as YaRN does.
    """
    options = _Options(rope_theta, scale, frequencies, window, sinks, rotary_dim, amplitude)
    return _op(_Arguments(q, k, v, options))


def cached_rotary_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    starts: Sequence[int] | Tensor,
    slots: Sequence[int] | Tensor | None = None,
    *,
    rope_theta: float = 10000.0,
    scale: float | None = None,
    frequencies: Tensor | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
    rotary_dim: int | None = None,
    amplitude: float = 1.0,
) -> Tensor:
    """`rotary_attention` that appends to a cache, and attends to all it holds. It has no gradient.

    Args:
        key_cache, value_cache: contiguous ``[slots, kv_heads, capacity, D]``, of any float dtype.
            An int8 one has ``D + 4`` in place of `D`, since each row ends with its scale.
        starts: how many tokens each of the `B` sequences has in the cache already.
            A tensor on a GPU is read there, so a CUDA graph follows its values.
        slots: where in the cache each sequence lives; by default sequence `b` is in slot `b`.
            They must differ, which is not checked with `starts` on a GPU.
    """
    batch, length = check_rank("q", q, "B", "S", "heads", "D")[:2]
    count, _, capacity, _ = check_rank("key_cache", key_cache, "slots", "kv_heads", "capacity", "D")
    if not (isinstance(starts, Tensor) and on_gpu(starts.device)):
        starts, slots = _listed(starts), _listed(range(len(starts)) if slots is None else slots)
        if len(starts) != batch or not all(0 <= start <= capacity - length for start in starts):
            raise ValueError(
                f"starts: expected {batch} lengths that leave room for {length} more tokens "
                f"in a cache of {capacity}, got {starts}"
            )
        if len(slots) != batch or not all(a < b for a, b in pairwise([-1, *sorted(slots), count])):
            raise ValueError(f"slots: expected {batch} different ones below {count}, got {slots}")
        starts = index_tensor(starts, q.device)
    if slots is None:
        slots = torch.arange(batch, device=q.device)
    elif not isinstance(slots, Tensor):
        slots = index_tensor(slots, q.device)
    check("slots", slots, (batch,), INDICES, q.device)
    return paged_rotary_attention(
        *(q, k, v, key_cache, value_cache, slots[:, None], starts),
        rope_theta=rope_theta,
        scale=scale,
        frequencies=frequencies,
        window=window,
        sinks=sinks,
        rotary_dim=rotary_dim,
        amplitude=amplitude,
    )


def _listed(indices: Sequence[int] | Tensor) -> list[int]:
    values = indices.tolist() if isinstance(indices, Tensor) else list(indices)
    return values if torch.compiler.is_compiling() else list(map(operator.index, values))


def paged_rotary_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    starts: Tensor,
    rolling: bool = False,
    *,
    rope_theta: float = 10000.0,
    scale: float | None = None,
    frequencies: Tensor | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
    rotary_dim: int | None = None,
    amplitude: float = 1.0,
) -> Tensor:
    """`cached_rotary_attention` on blocks. No two sequences may write to the same one.

    Args:
        key_cache, value_cache: contiguous ``[blocks, kv_heads, block_size, D]``.
        block_table: ``[B, n]``, each sequence's blocks.
        rolling: positions wrap around in those blocks, which need hold only the window.
    """
    options = _Options(rope_theta, scale, frequencies, window, sinks, rotary_dim, amplitude)
    a = _PagedArguments(q, k, v, key_cache, value_cache, block_table, starts, rolling, options)
    inputs = [q, k, v] if sinks is None else [q, k, v, sinks]
    if not (torch.is_grad_enabled() and any(t.requires_grad for t in inputs)):
        return _paged_op(a)
    options = options._replace(sinks=None if sinks is None else sinks.detach())
    out = _paged_op(a._replace(q=q.detach(), k=k.detach(), v=v.detach(), options=options))
    return without_gradient(out, NO_CACHE_GRADIENT, *inputs)


class _Options(NamedTuple):
    theta: float
    scale: float | None
    frequencies: Tensor | None
    window: int | None
    sinks: Tensor | None
    rotary_dim: int | None
    amplitude: float

    def scale_for(self, q: Tensor) -> float:
        return q.shape[-1] ** -0.5 if self.scale is None else self.scale

    def rotated(self, q: Tensor) -> int:
        return q.shape[-1] if self.rotary_dim is None else self.rotary_dim


class _Arguments(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    options: _Options


class _PagedArguments(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    key_cache: Written
    value_cache: Written
    block_table: Tensor
    starts: Tensor
    rolling: bool
    options: _Options


def _frequencies(dim: int, theta: float) -> Tensor:
    return 1 / theta ** (torch.arange(0, dim, 2, dtype=torch.float32, device="cpu") / dim)


@functools.cache
def _frequency_table(dim: int, theta: float, device: torch.device) -> Tensor:
    return constant(_frequencies(dim, theta).to(device))


def _outputs(a: _Arguments | _PagedArguments) -> Tensor:
    q, k, v, o = a.q, a.k, a.v, a.options
    batch, length, heads, dim = shape = check_rank("q", q, "B", "S", "heads", "D")
    check_dtype("q", q.dtype, FLOATS)
    if heads == 0 or dim == 0 or dim % 2:
        raise ValueError(f"q: expected at least one head, of an even size, got {list(shape)}")
    kv_heads, device = check_rank("k", k, "B", "S", "kv_heads", "D")[2], q.device
    if kv_heads == 0 or heads % kv_heads:
        raise ValueError(f"k: expected a number of heads that divides {heads}, got {kv_heads}")
    check("k", k, (batch, length, kv_heads, dim), FLOATS, device)
    check("v", v, (batch, length, kv_heads, dim), FLOATS, device)
    if not o.theta > 0:
        raise ValueError(f"rope_theta: expected a positive number, got {o.theta}")
    if o.window is not None and o.window < 1:
        raise ValueError(f"window: expected a positive int or None, got {o.window}")
    if (rotated := o.rotated(q)) % 2 or not 0 <= rotated <= dim:
        raise ValueError(f"rotary_dim: expected an even size from 0 to {dim}, got {rotated}")
    check("frequencies", o.frequencies, (rotated // 2,), (torch.float32,), device)
    check("sinks", o.sinks, (heads,), FLOATS, device)
    return new_result(q, shape)


def _rotate(x: Tensor, start: int, o: _Options) -> Tensor:
    """``[..., S, heads, D]`` -> fp32 ``[..., heads, S, D]``, rotated from position `start` on."""
    length, dim = x.shape[-3], o.rotated(x)
    positions = torch.arange(start, start + length, device=x.device).float()
    # Uncached: under a gradient transform the result is a wrapper, which must not be kept.
    steps = _frequencies(dim, o.theta) if o.frequencies is None else o.frequencies
    angles = positions[:, None] * steps.to(x.device)
    cos, sin = angles.cos() * o.amplitude, angles.sin() * o.amplitude
    first, second, rest = x.float().transpose(-3, -2).tensor_split([dim // 2, dim], dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)


def _attend(q: Tensor, keys: Tensor, values: Tensor, o: _Options) -> Tensor:
    """The queries are the last of the keys' positions. All are ``[..., heads, S, D]``."""
    length, total, kv_heads = q.shape[-2], keys.shape[-2], keys.shape[-3]
    q = rearrange(q, "... (kv g) s d -> ... kv g s d", kv=kv_heads)
    scores = q @ keys.float().unsqueeze(-3).mT * o.scale_for(q)
    seen = scores.new_ones(length, total, dtype=torch.bool).tril(total - length)
    if o.window is not None:
        seen = seen.triu(total - length - o.window + 1)
    scores = scores.where(seen, -torch.inf)
    if o.sinks is not None:
        sinks = o.sinks.float().reshape(kv_heads, -1, 1, 1).expand(*scores.shape[:-1], 1)
        scores = torch.cat([scores, sinks], -1)
    out = scores.softmax(-1)[..., :total] @ values.float().unsqueeze(-3)
    return rearrange(out, "... kv g s d -> ... s (kv g) d")


def _definition(a: _Arguments) -> Tensor:
    o = a.options
    return _attend(_rotate(a.q, 0, o), _rotate(a.k, 0, o), a.v.transpose(1, 2), o)


def _kernel(out: Tensor, a: _Arguments) -> None:
    q, k, v = a.q, a.k, a.v
    batch, length, kv_heads, dim = k.shape
    narrow = on_gpu(k.device) and q.dtype == k.dtype == v.dtype == torch.bfloat16
    shape = 2, batch, kv_heads, max(length, 1), dim
    keys, values = k.new_empty(shape, dtype=k.dtype if narrow else torch.float32)
    rows = torch.arange(batch, device=k.device)
    starts = torch.zeros_like(rows)
    _paged_kernel(
        out, _PagedArguments(q, k, v, keys, values, rows[:, None], starts, False, a.options)
    )


def _paged_outputs(a: _PagedArguments) -> Tensor:
    out = _outputs(a)
    (batch, _, kv_heads, dim), device = a.k.shape, a.q.device
    count, _, size, _ = check_rank(
        "key_cache", a.key_cache, "blocks", "kv_heads", "block_size", "D"
    )
    for name, cache in (("key_cache", a.key_cache), ("value_cache", a.value_cache)):
        width = cached_width(dim, cache.dtype) if isinstance(cache, Tensor) else dim
        check(name, cache, (count, kv_heads, size, width), CACHE_DTYPES, device)
        if not cache.is_contiguous():
            raise ValueError(f"{name}: expected a contiguous tensor, since it is written in place")
    if (a.key_cache.dtype == torch.int8) != (a.value_cache.dtype == torch.int8):
        raise ValueError("value_cache: expected int8 if key_cache is, and only then")
    check_table(a.block_table, batch, device)
    check("starts", a.starts, (batch,), INDICES, device)
    if a.k.numel() and not size * a.block_table.shape[1]:
        raise ValueError("key_cache: expected room for at least one token")
    if a.rolling and a.options.window is None:
        raise ValueError("window: expected one, since the cache is rolling")
    return out


def _paged_definition(a: _PagedArguments) -> Tensor:
    q, k, v, keys, values, table, starts, rolling, o = a
    out = torch.empty_like(q)
    length, (count, _, size, _) = q.shape[1], keys.shape
    room, sequences = size * table.shape[1], []
    for blocks, start in zip(table.long(), starts.tolist(), strict=True):
        first = max(start - o.window + 1, 0) if o.window else 0
        if start < 0 or start - (first if rolling else 0) + length > room:
            raise ValueError(
                f"starts: expected lengths that leave room for {length} more tokens "
                f"in a cache of {room}, got {starts.tolist()}"
            )
        check_blocks(blocks[: ceil_div(start + length, max(size, 1))], count)
        places = torch.arange(first, start + length, device=q.device) % room
        sequences.append((start, blocks[places // size], places % size))
    for b, (start, blocks, places) in enumerate(sequences):
        old = len(places) - length
        rotated = _rotate(k[b], start, o).transpose(0, 1)
        keys[blocks[old:], :, places[old:]] = to_cached(rotated, keys.dtype, keys=True)
        values[blocks[old:], :, places[old:]] = to_cached(v[b], values.dtype, keys=False)
        seen_keys = from_cached(keys[blocks, :, places], keys=True).transpose(0, 1)
        seen_values = from_cached(values[blocks, :, places], keys=False).transpose(0, 1)
        out[b] = _attend(_rotate(q[b], start, o), seen_keys, seen_values, o)
    return out


def _paged_kernel(out: Tensor, a: _PagedArguments) -> None:
    o, tensors = a.options, (a.q, a.k, a.v, a.key_cache, a.value_cache)
    if (steps := o.frequencies) is None:
        steps = _frequency_table(o.rotated(a.q), o.theta, a.q.device)
    form = AttentionForm(o.scale_for(a.q), o.amplitude, o.window, a.rolling)
    ops.attention(out, *tensors, steps, o.sinks, a.block_table, a.starts, form)


_op = define_op(
    "rotary_attention", _Arguments, outputs=_outputs, definition=_definition, kernel=_kernel
)
_paged_op = define_op(
    "paged_rotary_attention",
    _PagedArguments,
    outputs=_paged_outputs,
    definition=_paged_definition,
    kernel=_paged_kernel,
    differentiable=False,
)
