"""The prompts and numbers that `generate` is given, as lists, tensors or NumPy arrays."""

import reprlib
import warnings
from collections.abc import Collection, Iterable, Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor, nn

from qmoe._runtime.checks import INDICES, can_read, check_dtype
from qmoe._runtime.modules import uncompiled
from qmoe.models._decoder import Decoder

Prompts = Tensor | Sequence[Tensor] | Sequence[Sequence[int]] | Sequence[int]


def _unwrapped(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def as_int(name: str, value: Any, least: int | None = None) -> int:
    """A plain int. Bools are refused, since a mask would pass for zeros and ones."""
    number = _unwrapped(value)
    if isinstance(number, bool) or not isinstance(number, Integral):
        raise ValueError(f"{name}: expected an int, got {value!r}")
    if least is not None and number < least:
        raise ValueError(f"{name}: expected an int of {least} or more, got {number}")
    return int(number)


def as_float(name: str, value: Any) -> float:
    """A plain float, from any real number or an array of one."""
    number = _unwrapped(value.reshape(()) if getattr(value, "shape", None) == (1,) else value)
    if not isinstance(number, Real):
        raise TypeError(f"{name}: expected a number, got {value!r}")
    return float(number)


def token_list(tokens: int | Iterable[int]) -> list[int]:
    """Stop tokens: one, or any number."""
    values = _unwrapped(tokens)
    several = isinstance(values, Iterable) and not isinstance(values, str)
    return [as_int("stop_tokens", token) for token in (values if several else [values])]


def token_limits(max_new_tokens: Any, batch_size: int) -> list[int]:
    """A limit for each sequence, from one for all or one for each."""
    limits = _unwrapped(max_new_tokens)
    if isinstance(limits, str) or not isinstance(limits, Sequence):
        return [as_int("max_new_tokens", limits, 0)] * batch_size
    if len(limits) != batch_size:
        raise ValueError(
            f"max_new_tokens: expected an int, or one for each of {batch_size} sequences, "
            f"got {len(limits)}"
        )
    return [as_int("max_new_tokens", limit, 0) for limit in limits]


def as_prompts(input_ids: Prompts) -> list[Tensor]:
    """A 1-D int64 tensor for each sequence."""
    is_array = getattr(input_ids, "ndim", 0) > 0
    if isinstance(input_ids, str) or not (is_array or isinstance(input_ids, Sequence)):
        raise TypeError(f"input_ids: expected token ids, got {type(input_ids).__name__}")
    if not is_array and any(isinstance(prompt, str) for prompt in input_ids):
        raise TypeError("input_ids: expected token ids, got text; tokenize it first")
    prompts = [_as_tensor(prompt) for prompt in input_ids]
    for dtype in {prompt.dtype for prompt in prompts if prompt.numel()}:
        check_dtype("input_ids", dtype, INDICES)
    if prompts and all(prompt.ndim == 0 for prompt in prompts):
        prompts = [torch.stack(prompts)]
    if not prompts or any(prompt.ndim != 1 or not len(prompt) for prompt in prompts):
        raise ValueError(
            "input_ids: expected [B, S] or a list of 1-D prompts, none of them empty, "
            f"got prompts of shapes {[list(prompt.shape) for prompt in prompts]}"
        )
    return [prompt.long() for prompt in prompts]


def _as_tensor(prompt: Any) -> Tensor:
    try:
        return torch.as_tensor(prompt)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise TypeError(f"input_ids: expected token ids, got {reprlib.repr(prompt)}") from error


def check_tokens(name: str, model: nn.Module, tokens: Iterable[int | Tensor]) -> None:
    """Refuse ids that a `Decoder` has no embedding for. Other models do not say which they have."""
    decoder = uncompiled(model)
    embedding = decoder.embed_tokens if isinstance(decoder, Decoder) else None
    if (size := getattr(embedding, "num_embeddings", None)) is None:
        return
    for some in tokens:
        if isinstance(some, Tensor) and some.is_meta:
            raise ValueError(f"{name}: is on the meta device, which holds no values")
        if isinstance(some, Tensor) and not can_read(some):
            continue
        for token in map(int, some.aminmax() if isinstance(some, Tensor) else [some]):
            if not 0 <= token < size:
                raise ValueError(f"{name}: expected ids from 0 to {size - 1}, got {token}")


def check_stop_tokens(model: nn.Module, stops: set[int]) -> None:
    """One that can never come is only warned of, since -1 is a way to ask for no stop at all."""
    own = _unwrapped(getattr(model, "stop_tokens", ()))  # a config may name some that it lacks
    own = own if isinstance(own, Collection) and not isinstance(own, str) else [own]
    try:
        check_tokens("stop_tokens", model, (token for token in stops if token not in own))
    except ValueError as error:
        warnings.warn(f"{error}, which will never end a sequence", stacklevel=3)
