"""Calling a model on some of the sequences in a cache."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from qmoe._runtime.aliases import Progress
from qmoe._runtime.devices import index_tensor, on_gpu
from qmoe._runtime.modules import uncompiled
from qmoe._runtime.transfers import upload
from qmoe.cache import Cache, CacheFullError, PaddingError, Step
from qmoe.kernels import get_backend
from qmoe.models._lookahead import Lookahead
from qmoe.models._own_cache import own_cache
from qmoe.models._prefill import Chunk, padded_chunks, unpadded_chunks
from qmoe.models._shortcut import Shortcut

_Result = TypeVar("_Result")

_CHUNK = 512  # prompt tokens in a call, by default
_GPU_CHUNK = 8192  # with fewer, a GPU would wait for the host to launch its kernels


def _within(block: AbstractContextManager[None], run: Callable[[], _Result]) -> _Result:
    """A ``with`` statement that also leaves the block if an interrupt lands in its `__exit__`."""
    block.__enter__()
    try:
        result = run()
        block.__exit__(None, None, None)
    except BaseException as error:
        block.__exit__(type(error), error, error.__traceback__)
        raise
    return result


class Runner:
    """Feeds tokens to a model, and returns the logits after each sequence's last one."""

    cache: Cache

    def __init__(self, model: nn.Module, cache: Cache | None, batch_size: int) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model: expected an nn.Module, got {type(model).__name__}")
        if type(uncompiled(model)).__module__.startswith("transformers."):
            raise TypeError("model: is transformers', with a cache of its own; call model.generate")
        if not isinstance(cache, Cache | None):
            raise TypeError(f"cache: expected a KVCache, got {type(cache).__name__}")
        self.selected = None if cache is None else Step(cache).selected
        if self.selected is not None:
            if len(self.selected) != batch_size:
                raise ValueError(
                    f"cache: expected {batch_size} selected sequences, got {len(self.selected)}"
                )
        elif cache is not None and cache.batch_size is not None:
            cache.batch_size = batch_size  # which refuses a cache of other sequences
        self.model, self.batch_size, self.owns_cache = model, batch_size, cache is None
        if cache is not None:
            self.cache = cache
        self.gpu = next((p.device for p in model.parameters() if on_gpu(p.device)), None)
        self.keywords = set(inspect.signature(uncompiled(model).forward).parameters)
        self.last_only = {"last_only": True} if "last_only" in self.keywords else {}
        self._lookahead = Lookahead.of(model, self.gpu, self.owns_cache)
        self._shortcut: Shortcut | None = None

    def start(self, prompts: dict[int, Tensor], limit: int) -> None:
        """Before reading these prompts, which at most `limit` tokens will follow."""
        if self.owns_cache:
            longest = max(map(len, prompts.values()))
            self.cache = own_cache(self.model, self.gpu, self.batch_size, longest, limit)
        if self.gpu is None and all(prompt.is_cpu for prompt in prompts.values()):
            self._shortcut = Shortcut(self.model, self.cache, self.last_only)

    def atomically(self, run: Callable[[], _Result]) -> _Result:
        """If `run` fails, the caller's cache is as it was. Nobody else could see one made here."""
        return run() if self.owns_cache else Step(self.cache).atomically(run)

    def _select(self, rows: list[int]) -> AbstractContextManager[None]:
        """`rows` count within what the caller had selected."""
        selected = self.selected
        return self.cache.select(rows if selected is None else [selected[row] for row in rows])

    def decode(
        self, rows: list[int], tokens: list[int], chosen: Tensor | None, home: torch.device
    ) -> Tensor:
        """`feed`, for one token of each row.

        Args:
            chosen: the last step's tokens where they were sampled, those of ended rows included.
            home: the prompts' device.
        """
        if (logits := self.replay(rows, tokens, Tensor.clone)) is not None:
            return logits
        if (lookahead := self._lookahead) is not None:
            with torch.inference_mode():
                logits = _within(self._select(rows), lambda: lookahead.take(rows))
            if logits is not None:
                return logits
        device = self.gpu if self.gpu and home.type == "cpu" else home
        if chosen is None or len(chosen) != len(rows) or chosen.device != device:
            chosen = upload(tokens, device)
        return self.feed(rows, chosen[:, None])

    def replay(
        self, rows: list[int], tokens: list[int], read: Callable[[Tensor], _Result]
    ) -> _Result | None:
        """`decode` by the `Shortcut`, if it is open: what `read` makes of the logits."""
        if (shortcut := self._shortcut) is None:
            return None
        with torch._C._InferenceMode(True):
            if self.owns_cache and len(rows) == self.batch_size:
                return shortcut.replay(tokens, read)
            return _within(self._select(rows), lambda: shortcut.replay(tokens, read))

    def queue(self, rows: list[int], chosen: Tensor, disturbed: bool) -> None:
        """Start the next `decode` now, if that cannot be noticed. It need not follow.

        Args:
            disturbed: a user's code has run since the last one.
        """
        if (lookahead := self._lookahead) is not None:
            start = functools.partial(lookahead.queue, rows, chosen[:, None], self.cache, disturbed)
            with torch.inference_mode():
                _within(self._select(rows), start)

    def feed(self, rows: list[int], input_ids: Tensor, counts: list[int] | None = None) -> Tensor:
        """``[B, S]`` -> ``[B, V]``. With `counts`, only so many tokens of each row are real."""
        if self.gpu and input_ids.is_cpu:
            input_ids = input_ids.to(self.gpu, non_blocking=True)
        with torch.inference_mode():
            return _within(self._select(rows), lambda: self._checked_call(input_ids, counts))

    def _checked_call(self, input_ids: Tensor, counts: list[int] | None) -> Tensor:
        cache, before = self.cache, self.cache.lengths
        if counts is None:
            logits = self._logits(input_ids, **self.last_only)[:, -1]
            expected = [length + input_ids.shape[1] for length in before]
        else:
            logits = _within(cache.padded(counts), lambda: self._padded_call(input_ids, counts))
            expected = [length + count for length, count in zip(before, counts, strict=True)]
        if cache.lengths != expected:
            raise RuntimeError(
                "model: expected it to hand cache[i] to attention layer i, once each, and layers "
                f"of its own to call advance; the cache went from {before} to {cache.lengths}, "
                f"not to {expected}"
            )
        return logits

    def _padded_call(self, input_ids: Tensor, counts: list[int]) -> Tensor:
        ends = index_tensor([count - 1 for count in counts], input_ids.device)
        options: dict[str, Any] = dict.fromkeys(self.last_only, False)
        if "logits_at" in self.keywords:
            options["logits_at"] = ends
        logits = self._logits(input_ids, **options)
        if "logits_at" in options and logits.shape[1] == 1:
            return logits[:, 0]
        if logits.shape[1] != input_ids.shape[1]:
            raise PaddingError("model: returns only its last position, which may be padding")
        return logits[torch.arange(len(ends), device=logits.device), ends.to(logits.device)]

    def _logits(self, input_ids: Tensor, **options: Any) -> Tensor:
        logits = self.model(input_ids, cache=self.cache, **options)
        if not isinstance(logits, Tensor):
            raise TypeError(f"model: expected it to return logits, got {type(logits).__name__}")
        if logits.ndim != 3 or len(logits) != len(input_ids):
            raise ValueError(
                f"model: expected it to return logits [B, S, V] for input_ids of shape "
                f"{list(input_ids.shape)}, got {list(logits.shape)}"
            )
        return logits

    def prefill(
        self, prompts: dict[int, Tensor], chunk_size: int | None, progress: Progress | None
    ) -> Tensor:
        """Read the prompts of these rows, about `chunk_size` tokens at a time."""
        if self.selected is None:
            self.cache.batch_size = self.batch_size
        last: dict[int, Tensor] = {}
        done, total = 0, sum(map(len, prompts.values()))
        for count in self._read(dict(prompts), last, chunk_size or self._chunk_size(prompts)):
            done += count
            if progress:
                progress(done, total)
        return torch.stack([last[row] for row in prompts])

    def _chunk_size(self, prompts: dict[int, Tensor]) -> int:
        """Large only where neither all positions' logits nor plain attention's scores are made."""
        if not self.gpu or get_backend(self.gpu) == "torch" or not self.last_only:
            return _CHUNK
        padded = len(set(map(len, prompts.values()))) > 1
        return _CHUNK if padded and "logits_at" not in self.keywords else _GPU_CHUNK

    def _read(
        self, unread: dict[int, Tensor], last: dict[int, Tensor], chunk_size: int
    ) -> Iterator[int]:
        """Empty `unread` and fill `last`. Yields the number of tokens after each call."""
        rows = list(unread)
        known = _within(self._select(rows), lambda: self.cache.lengths)
        starts = dict(zip(rows, known, strict=True))
        for chunk in padded_chunks(_lengths(unread), starts, chunk_size):
            read = functools.partial(self._read_chunk, chunk, unread, last)
            if Step(self.cache).refuses_padding:
                break
            if len(set(chunk.values())) == 1:
                yield read()
                continue
            try:
                count = Step(self.cache).atomically(read)
            except (PaddingError, CacheFullError):  # the room may be lacking for the padding alone
                break
            yield count
        for chunk in unpadded_chunks(_lengths(unread), chunk_size) if unread else ():
            yield self._read_chunk(chunk, unread, last)

    def _read_chunk(self, chunk: Chunk, unread: dict[int, Tensor], last: dict[int, Tensor]) -> int:
        rows, counts = list(chunk), list(chunk.values())
        ids = pad_sequence([unread[row][:count] for row, count in chunk.items()], batch_first=True)
        logits = self.feed(rows, ids, counts if len(set(counts)) > 1 else None)
        for i, (row, count) in enumerate(chunk.items()):
            unread[row] = unread[row][count:]
            if not len(unread[row]):
                del unread[row]
                last[row] = logits[i].clone()  # or it would keep all of the call's logits alive
        return sum(counts)


def _lengths(prompts: dict[int, Tensor]) -> Chunk:
    return {row: len(prompt) for row, prompt in prompts.items()}
