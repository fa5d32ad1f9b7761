"""Causal grouped-query attention with rotary positions, with or without a cache."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from qmoe.formats._memory import new_result
from qmoe.functional._checks import FLOATS, check, check_dtype, check_rank
from qmoe.functional._op import define_op
from qmoe.functional._refusal import without_gradient
from qmoe.kernels.cpu import _ops as ops

NO_CACHE_GRADIENT = "attention over a KV cache has no gradient: train with cache=None"


def rotary_attention(
    q: Tensor, k: Tensor, v: Tensor, *, rope_theta: float = 10000.0, scale: float | None = None
) -> Tensor:
    """``softmax(scale * rope(q) @ rope(k).T) @ v``, where a token sees itself and earlier ones.

    RoPE turns channels `i` and ``i + D / 2`` by ``position * rope_theta ** (-2 * i / D)``.

    Args:
        q: ``[B, S, heads, D]``, which is the shape of the result too.
        k, v: ``[B, S, kv_heads, D]``.
        scale: ``D ** -0.5`` by default.
    """
    return _op(q, k, v, rope_theta, scale)


def cached_rotary_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    starts: Sequence[int],
    slots: Sequence[int] | None = None,
    *,
    rope_theta: float = 10000.0,
    scale: float | None = None,
) -> Tensor:
    """`rotary_attention` that appends to a cache, and attends to all it holds. It has no gradient.

    Args:
        key_cache, value_cache: contiguous ``[slots, kv_heads, capacity, D]``, of any float dtype.
        starts: how many tokens each of the `B` sequences has in the cache already.
        slots: where in the cache each sequence lives; by default sequence `b` is in slot `b`.
    """
    slots = list(range(len(starts)) if slots is None else slots)
    rest = key_cache, value_cache, slots, list(starts), rope_theta, scale
    if not (torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)):
        return _cached_op(q, k, v, *rest)
    out = _cached_op(q.detach(), k.detach(), v.detach(), *rest)
    return without_gradient(out, NO_CACHE_GRADIENT, q, k, v)


@functools.lru_cache(maxsize=64)
def _frequencies(dim: int, theta: float) -> Tensor:
    return 1 / theta ** (torch.arange(0, dim, 2, dtype=torch.float32, device="cpu") / dim)


def _scale(q: Tensor, scale: float | None) -> float:
    return q.shape[-1] ** -0.5 if scale is None else scale


def _outputs(q: Tensor, k: Tensor, v: Tensor, theta: float, scale: float | None) -> Tensor:
    batch, length, heads, dim = shape = check_rank("q", q, "B", "S", "heads", "D")
    check_dtype("q", q.dtype, FLOATS)
    if heads == 0 or dim == 0 or dim % 2:
        raise ValueError(f"q: expected at least one head, of an even size, got {list(shape)}")
    kv_heads, device = check_rank("k", k, "B", "S", "kv_heads", "D")[2], q.device
    if kv_heads == 0 or heads % kv_heads:
        raise ValueError(f"k: expected a number of heads that divides {heads}, got {kv_heads}")
    check("k", k, (batch, length, kv_heads, dim), FLOATS, device)
    check("v", v, (batch, length, kv_heads, dim), FLOATS, device)
    if not theta > 0:
        raise ValueError(f"rope_theta: expected a positive number, got {theta}")
    return new_result(q, shape)


def _rotate(x: Tensor, start: int, theta: float) -> Tensor:
    """``[..., S, heads, D]`` -> fp32 ``[..., heads, S, D]``, turned from position `start` on."""
    length, _, dim = x.shape[-3:]
    positions = torch.arange(start, start + length, device=x.device).float()
    # Uncached: under a gradient transform the result is a wrapper, which must not be kept.
    angles = positions[:, None] * _frequencies.__wrapped__(dim, theta).to(x.device)
    cos, sin = angles.cos(), angles.sin()
    first, second = x.float().transpose(-3, -2).chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def _attend(q: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """The queries are the last of the keys' positions. All are ``[..., heads, S, D]``."""
    length, total = q.shape[-2], keys.shape[-2]
    q = rearrange(q, "... (kv g) s d -> ... kv g s d", kv=keys.shape[-3])
    scores = q @ keys.float().unsqueeze(-3).mT * scale
    future = scores.new_ones(length, total, dtype=torch.bool).triu(total - length + 1)
    out = scores.masked_fill(future, -torch.inf).softmax(-1) @ values.float().unsqueeze(-3)
    return rearrange(out, "... kv g s d -> ... s (kv g) d")


def _definition(q: Tensor, k: Tensor, v: Tensor, theta: float, scale: float | None) -> Tensor:
    return _attend(_rotate(q, 0, theta), _rotate(k, 0, theta), v.transpose(1, 2), _scale(q, scale))


def _kernel(out: Tensor, q: Tensor, k: Tensor, v: Tensor, *options: Any) -> None:
    batch, length, kv_heads, dim = k.shape
    keys, values = k.new_empty((2, batch, kv_heads, length, dim), dtype=torch.float32)
    _cached_kernel(out, q, k, v, keys, values, range(batch), [0] * batch, *options)


def _cached_outputs(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: Tensor,
    values: Tensor,
    slots: Sequence[int],
    starts: Sequence[int],
    theta: float,
    scale: float | None,
) -> Tensor:
    out = _outputs(q, k, v, theta, scale)
    batch, length, kv_heads, dim = k.shape
    count, _, capacity, _ = check_rank("key_cache", keys, "slots", "kv_heads", "capacity", "D")
    for name, cache in (("key_cache", keys), ("value_cache", values)):
        check(name, cache, (count, kv_heads, capacity, dim), FLOATS, q.device)
        if not cache.is_contiguous():
            raise ValueError(f"{name}: expected a contiguous tensor, since it is written in place")
    if len(starts) != batch or not all(0 <= start <= capacity - length for start in starts):
        raise ValueError(
            f"starts: expected {batch} lengths that leave room for {length} more tokens "
            f"in a cache of {capacity}, got {starts}"
        )
    if len(slots) != batch or not all(0 <= s < count and slots.count(s) == 1 for s in slots):
        raise ValueError(f"slots: expected {batch} different ones below {count}, got {slots}")
    return out


def _cached_definition(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: Tensor,
    values: Tensor,
    slots: Sequence[int],
    starts: Sequence[int],
    theta: float,
    scale: float | None,
) -> Tensor:
    out = torch.empty_like(q)
    for b, (slot, start) in enumerate(zip(slots, starts, strict=True)):
        end = start + q.shape[1]
        keys[slot, :, start:end] = _rotate(k[b], start, theta)
        values[slot, :, start:end] = v[b].transpose(0, 1)
        seen = keys[slot, :, :end], values[slot, :, :end]
        out[b] = _attend(_rotate(q[b], start, theta), *seen, _scale(q, scale))
    return out


def _cached_kernel(out: Tensor, q: Tensor, *rest: Any) -> None:
    k, v, keys, values, slots, starts, theta, scale = rest
    frequencies = _frequencies(q.shape[-1], theta)
    ops.attention(out, q, k, v, keys, values, frequencies, slots, starts, _scale(q, scale))


_op = define_op(
    "rotary_attention",
    "Tensor q, Tensor k, Tensor v, float rope_theta, float? scale",
    outputs=_outputs,
    definition=_definition,
    kernel=_kernel,
)
_cached_op = define_op(
    "cached_rotary_attention",
    "Tensor q, Tensor k, Tensor v, Tensor(a!) key_cache, Tensor(b!) value_cache, "
    "SymInt[] slots, SymInt[] starts, float rope_theta, float? scale",
    outputs=_cached_outputs,
    definition=_cached_definition,
    kernel=_cached_kernel,
    differentiable=False,
)
