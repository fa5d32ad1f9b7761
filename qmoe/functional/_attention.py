"""Causal grouped-query attention with rotary positions, with or without a cache."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from einops import rearrange
from torch import Tensor

from qmoe._runtime.checks import FLOATS, INDICES, check, check_dtype, check_rank
from qmoe._runtime.devices import constant_on, index_tensor, on_gpu
from qmoe._runtime.memory import new_result
from qmoe.functional._op import define_op
from qmoe.functional._refusal import without_gradient
from qmoe.kernels import ops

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
) -> Tensor:
    """``softmax(scale * rope(q) @ rope(k).T) @ v``, where a token sees itself and earlier ones.

    RoPE turns channels `i` and ``i + D / 2`` by ``position * rope_theta ** (-2 * i / D)``.

    Args:
        q: ``[B, S, heads, D]``, which is the shape of the result too.
        k, v: ``[B, S, kv_heads, D]``.
        scale: ``D ** -0.5`` by default.
        frequencies: fp32 ``[D / 2]``, the angles per position, in place of `rope_theta`'s.
        window: a token sees only this many, itself included.
        sinks: ``[heads]``, a score that joins each head's softmax and has no value.
    """
    return _op(q, k, v, rope_theta, scale, frequencies, window, sinks)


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
) -> Tensor:
    """`rotary_attention` that appends to a cache, and attends to all it holds. It has no gradient.

    Args:
        key_cache, value_cache: contiguous ``[slots, kv_heads, capacity, D]``, of any float dtype.
        starts: how many tokens each of the `B` sequences has in the cache already.
            A tensor on a GPU is read there, so a CUDA graph follows its values.
        slots: where in the cache each sequence lives; by default sequence `b` is in slot `b`.
            They must differ, which is not checked with `starts` on a GPU.
    """
    if isinstance(starts, Tensor) and on_gpu(starts.device):
        op = _placed_op
        if slots is None:
            slots = torch.arange(len(starts), device=q.device)
        elif not isinstance(slots, Tensor):
            slots = index_tensor(slots, q.device)
    else:
        op, slots = _cached_op, list(range(len(starts)) if slots is None else slots)
        starts = list(starts)
    inputs = [q, k, v] if sinks is None else [q, k, v, sinks]
    rest = key_cache, value_cache, slots, starts, rope_theta, scale, frequencies, window
    if not (torch.is_grad_enabled() and any(t.requires_grad for t in inputs)):
        return op(q, k, v, *rest, sinks)
    sinks = None if sinks is None else sinks.detach()
    out = op(q.detach(), k.detach(), v.detach(), *rest, sinks)
    return without_gradient(out, NO_CACHE_GRADIENT, *inputs)


class _Options(NamedTuple):
    theta: float
    scale: float | None
    frequencies: Tensor | None
    window: int | None
    sinks: Tensor | None

    def scale_for(self, q: Tensor) -> float:
        return q.shape[-1] ** -0.5 if self.scale is None else self.scale


@functools.cache  # never dropped, since a CUDA graph may be reading a copy
def _frequencies(dim: int, theta: float) -> Tensor:
    return 1 / theta ** (torch.arange(0, dim, 2, dtype=torch.float32, device="cpu") / dim)


def _outputs(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> Tensor:
    batch, length, heads, dim = shape = check_rank("q", q, "B", "S", "heads", "D")
    check_dtype("q", q.dtype, FLOATS)
    if heads == 0 or dim == 0 or dim % 2:
        raise ValueError(f"q: expected at least one head, of an even size, got {list(shape)}")
    kv_heads, device = check_rank("k", k, "B", "S", "kv_heads", "D")[2], q.device
    if kv_heads == 0 or heads % kv_heads:
        raise ValueError(f"k: expected a number of heads that divides {heads}, got {kv_heads}")
    check("k", k, (batch, length, kv_heads, dim), FLOATS, device)
    check("v", v, (batch, length, kv_heads, dim), FLOATS, device)
    o = _Options(*options)
    if not o.theta > 0:
        raise ValueError(f"rope_theta: expected a positive number, got {o.theta}")
    if o.window is not None and o.window < 1:
        raise ValueError(f"window: expected a positive int or None, got {o.window}")
    check("frequencies", o.frequencies, (dim // 2,), (torch.float32,), device)
    check("sinks", o.sinks, (heads,), FLOATS, device)
    return new_result(q, shape)


def _rotate(x: Tensor, start: int, o: _Options) -> Tensor:
    """``[..., S, heads, D]`` -> fp32 ``[..., heads, S, D]``, turned from position `start` on."""
    length, _, dim = x.shape[-3:]
    positions = torch.arange(start, start + length, device=x.device).float()
    # Uncached: under a gradient transform the result is a wrapper, which must not be kept.
    steps = _frequencies.__wrapped__(dim, o.theta) if o.frequencies is None else o.frequencies
    angles = positions[:, None] * steps.to(x.device)
    cos, sin = angles.cos(), angles.sin()
    first, second = x.float().transpose(-3, -2).chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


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


def _definition(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> Tensor:
    o = _Options(*options)
    return _attend(_rotate(q, 0, o), _rotate(k, 0, o), v.transpose(1, 2), o)


def _kernel(out: Tensor, q: Tensor, k: Tensor, v: Tensor, *options: Any) -> None:
    batch, length, kv_heads, dim = k.shape
    narrow = on_gpu(k.device) and q.dtype == k.dtype == v.dtype == torch.bfloat16
    shape = 2, batch, kv_heads, length, dim
    keys, values = k.new_empty(shape, dtype=k.dtype if narrow else torch.float32)
    _cached_kernel(out, q, k, v, keys, values, range(batch), [0] * batch, *options)


def _cached_outputs(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: Tensor,
    values: Tensor,
    slots: Sequence[int] | Tensor,
    starts: Sequence[int] | Tensor,
    *options: Any,
) -> Tensor:
    out = _outputs(q, k, v, *options)
    batch, length, kv_heads, dim = k.shape
    count, _, capacity, _ = check_rank("key_cache", keys, "slots", "kv_heads", "capacity", "D")
    for name, cache in (("key_cache", keys), ("value_cache", values)):
        check(name, cache, (count, kv_heads, capacity, dim), FLOATS, q.device)
        if not cache.is_contiguous():
            raise ValueError(f"{name}: expected a contiguous tensor, since it is written in place")
    if isinstance(starts, Tensor) or isinstance(slots, Tensor):
        for name, given in (("starts", starts), ("slots", slots)):
            check(name, cast(Tensor, given), (batch,), INDICES, q.device)
        return out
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
    *options: Any,
) -> Tensor:
    out, o = torch.empty_like(q), _Options(*options)
    for b, (slot, start) in enumerate(zip(slots, starts, strict=True)):
        end = start + q.shape[1]
        keys[slot, :, start:end] = _rotate(k[b], start, o)
        values[slot, :, start:end] = v[b].transpose(0, 1)
        seen = keys[slot, :, :end], values[slot, :, :end]
        out[b] = _attend(_rotate(q[b], start, o), *seen, o)
    return out


def _placed_definition(*arguments: Any) -> Tensor:
    listed = *arguments[:5], arguments[5].tolist(), arguments[6].tolist(), *arguments[7:]
    _cached_outputs(*listed)
    return _cached_definition(*listed)


def _cached_kernel(out: Tensor, q: Tensor, *rest: Any) -> None:
    k, v, keys, values, slots, starts = rest[:6]
    o = _Options(*rest[6:])
    if (steps := o.frequencies) is None:
        steps = constant_on(q.device, _frequencies(q.shape[-1], o.theta))
    tensors = q, k, v, keys, values, steps, o.sinks
    ops.attention(out, *tensors, slots, starts, o.scale_for(q), o.window)


_OPTIONS = "float rope_theta, float? scale, Tensor? frequencies, SymInt? window, Tensor? sinks"
_op = define_op(
    "rotary_attention",
    f"Tensor q, Tensor k, Tensor v, {_OPTIONS}",
    outputs=_outputs,
    definition=_definition,
    kernel=_kernel,
)
_cached_op, _placed_op = (
    define_op(
        name,
        "Tensor q, Tensor k, Tensor v, Tensor(a!) key_cache, Tensor(b!) value_cache, "
        f"{kind} slots, {kind} starts, {_OPTIONS}",
        outputs=_cached_outputs,
        definition=definition,
        kernel=_cached_kernel,
        only_on=only_on,
        differentiable=False,
    )
    for name, kind, definition, only_on in (
        ("cached_rotary_attention", "SymInt[]", _cached_definition, None),
        ("placed_rotary_attention", "Tensor", _placed_definition, "gpu"),
    )
)
