"""The cache that `generate` makes for itself."""

import torch
from torch import nn

from qmoe.cache import KVCache
from qmoe.capture import Captured, Replayer
from qmoe.models._decoder import Decoder

# Tokens of the whole batch: the least room, and the most that is reserved for answers to come.
_SMALLEST, _ANSWERS = 1024, 2048


def own_cache(
    model: nn.Module, gpu: torch.device | None, batch_size: int, longest: int, limit: int
) -> KVCache:
    """A rolling cache, for prompts of up to `longest` tokens and answers of up to `limit`.

    A CUDA graph points into its cache. So if the model replays its steps on a GPU, the cache gets
    one of a few sizes, and the memory of the last such cache.
    """
    wanted = longest + min(limit, _ANSWERS // batch_size)
    if gpu is None:  # where room costs nothing until it is written, and growing costs a copy
        return KVCache(capacity=wanted, rolling=True)
    if (replayer := _replayer_of(model)) is None:
        return KVCache(rolling=True)
    cache = KVCache(capacity=_round_size(max(wanted, _SMALLEST // batch_size)), rolling=True)
    replayer.lend_memory(cache, gpu)
    return cache


def _round_size(tokens: int) -> int:
    """The next power of two or three quarters of one, so at most half as much again."""
    power = 1 << (tokens - 1).bit_length()
    return power * 3 // 4 if tokens <= power * 3 // 4 else power


def _replayer_of(model: nn.Module) -> Replayer | None:
    for module in model.modules():
        if isinstance(module, Captured):
            return module._replayer
        if isinstance(module, Decoder):
            return module._replayers[0]
    return None
