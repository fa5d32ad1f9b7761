"""What a model is calibrated on."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor, nn

from qmoe._runtime.checks import check_flag, check_positive
from qmoe.models import Decoder
from qmoe.text import Text, Windows

FEWEST_TOKENS = 32  # with fewer, a matrix is rounded as if there were no data

_LOOK_AHEAD = 64  # windows are spread over this many times the text that is needed
# Calibrated on prose alone, experts gain little on code. Random tokens wake the directions that a
# text leaves idle, and cost that text almost nothing.
_TEXT_PER_RANDOM_WINDOW = 4


@dataclass(frozen=True)
class Calibration:
    """Data for ``calibration=``, with options. The data alone stands for the defaults.

    Attributes:
        data: for a `Decoder`, a file of plain text or JSON Lines, a list of strings, or token ids.
            For any other module, batches to call it with: tensors, tuples of arguments, or dicts of
            keyword arguments.
        tokens: how many a `Decoder` reads at most, in windows spread evenly over the text, or over
            its start if it is more than 64 times that long.
        window: the tokens in each of those.
        field: where JSON Lines have their text; by default "text", "content" or "messages".
        smooth: move the size of outlying input channels into the weights, where that loses less.
    """

    data: Text
    _: KW_ONLY
    tokens: int = 16384
    window: int = 512
    field: str | None = None
    smooth: bool = True

    def __post_init__(self) -> None:
        check_positive(tokens=self.tokens, window=self.window)
        check_flag("smooth", self.smooth)


def as_calibration(calibration: Calibration | Text) -> Calibration:
    return calibration if isinstance(calibration, Calibration) else Calibration(calibration)


def text_windows(model: Decoder, options: Calibration, name: str = "calibration") -> list[Tensor]:
    """Windows ``[1, S]``, spread over the text. `name` is that of the argument, for errors."""
    length = min(options.window, options.tokens)
    wanted = options.tokens // length
    most = wanted * _LOOK_AHEAD
    with Windows(name, options.data, model, length, options.field, most) as text:
        count = min(wanted, len(text))
        windows = [text.read(i * len(text) // count) for i in range(count)]
        if count < wanted and (rest := text.read(count)).numel():
            windows.append(rest)
        if (tokens := sum(window.numel() for window in windows)) < FEWEST_TOKENS:
            raise ValueError(
                f"{text.origin}: gives {tokens} tokens, and {name} needs at least "
                f"{FEWEST_TOKENS}; thousands are better"
            )
    return windows


def token_windows(model: Decoder, options: Calibration) -> tuple[list[Tensor], int]:
    """Windows ``[1, S]`` of the text and then of random tokens, and how many tokens are text."""
    windows, length = text_windows(model, options), min(options.window, options.tokens)
    whole = sum(window.numel() == length for window in windows)
    shape, seeded = (whole // _TEXT_PER_RANDOM_WINDOW, 1, length), torch.Generator().manual_seed(0)
    random = torch.randint(model.config.vocab_size, shape, generator=seeded, device="cpu")
    return [*windows, *random], sum(window.numel() for window in windows)


def module_batches(options: Calibration, name: str = "calibration") -> list[Any]:
    """For a module that is not a `Decoder`."""
    if any(getattr(options, o) != getattr(Calibration, o) for o in ("tokens", "window", "field")):
        raise ValueError(f"{name}: tokens, window and field apply only to qmoe's Decoder")
    data: Any = options.data
    found = [data] if isinstance(data, Tensor | Mapping | str | os.PathLike) else data
    if not isinstance(found, Iterable):
        raise TypeError(f"{name}: expected batches of inputs, got {type(data).__name__}")
    if not (found := list(found)):
        raise ValueError(f"{name}: expected at least one batch")
    for batch in found:
        if not isinstance(batch, Tensor | Mapping | tuple | list):
            raise TypeError(
                f"{name}: expected batches to call the module with, each a tensor, a tuple or "
                f"a dict, got {type(batch).__name__}; only qmoe's Decoder reads text itself"
            )
    return [row for batch in found for row in _unpadded(batch)]


def _unpadded(batch: Any) -> list[Any]:
    """A batch whose `attention_mask` marks padding, as its sequences without that."""
    mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
    if not isinstance(mask, Tensor) or mask.ndim != 2 or mask.all():
        return [batch]
    tensors = {key: value for key, value in batch.items() if isinstance(value, Tensor)}
    if others := [key for key, value in tensors.items() if value.shape[:2] != mask.shape]:
        raise ValueError(f"calibration: cannot take the padding out of {others}; pad nothing")
    return [
        {**batch, **{key: value[i, real][None] for key, value in tensors.items()}}
        for i, real in enumerate(mask.bool())
        if real.any()
    ]


def call(module: nn.Module, batch: Any) -> Any:
    if isinstance(batch, list) and all(isinstance(token, int) for token in batch):
        batch = torch.tensor(batch)
    if isinstance(batch, Mapping):
        return module(**batch)
    if not isinstance(batch, Tensor):
        return module(*batch)
    return module(batch[None] if batch.ndim == 1 and not batch.is_floating_point() else batch)
