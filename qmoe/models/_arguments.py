"""The prompts and integers that `generate` is given, as lists, tensors or NumPy arrays."""

from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from qmoe._runtime.checks import INDICES, check_dtype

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
    prompts = [torch.as_tensor(prompt) for prompt in input_ids]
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
