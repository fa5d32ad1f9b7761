"""Streaming generation, for any model that follows a small protocol."""

import inspect
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn

from qmoe._runtime.aliases import Progress
from qmoe._runtime.checks import INDICES, check_dtype, check_positive
from qmoe._runtime.devices import on_gpu
from qmoe._runtime.modules import uncompiled
from qmoe.layers import KVCache, PagedKVCache
from qmoe.models._sampling import Sampler

Prompts = Tensor | Sequence[Tensor] | Sequence[Sequence[int]] | Sequence[int]

FINISHED = -1


def generate(
    model: nn.Module,
    input_ids: Prompts,
    max_new_tokens: int = 64,
    *,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    stop_tokens: int | Iterable[int] | None = None,
    cache: KVCache | PagedKVCache | None = None,
    chunk_size: int = 512,
    progress: Progress | None = None,
) -> Iterator[Tensor]:
    """Yield the next token of every sequence, ``[B]``, step by step.

    A sequence yields its stop token, then -1 until the others have finished too.

    Args:
        model: called as ``model(input_ids, cache=cache)`` for logits ``[B, S, V]``. It must hand
            ``cache[i]`` to attention layer `i`. If it takes ``last_only``, that is set, and it
            need only return the last position.
        input_ids: ``[B, S]`` without padding, a list of 1-D prompts of any lengths, or one prompt.
            They may stay on the CPU for a model on a GPU. The tokens come on their device.
        temperature: 0 is greedy. The default is greedy too, or 1 if `top_k` or `top_p` is given.
        top_k: sample among this many of the likeliest tokens.
        top_p: sample among the fewest likeliest tokens whose probabilities reach this sum.
        seed: makes sampling repeatable; without it, torch's global generator is used.
        stop_tokens: ``model.stop_tokens`` by default, if it has any. Pass ``()`` for none.
        cache: one to continue, in which case `input_ids` holds only what is new. Afterwards it has
            everything but each sequence's last token. By default it is a new `KVCache`.
        chunk_size: prompt tokens given to the model at once, which bounds its working memory.
        progress: called with the prompt tokens read so far, and their total.
    """
    prompts = _as_prompts(input_ids)
    check_positive(chunk_size=chunk_size)
    if not isinstance(max_new_tokens, int) or max_new_tokens < 0:
        raise ValueError(f"max_new_tokens: expected a non-negative int, got {max_new_tokens!r}")
    if stop_tokens is None:
        stop_tokens = getattr(model, "stop_tokens", ())
    stops = set(token_list(stop_tokens))
    sample = Sampler(temperature, top_k, top_p, seed)
    runner = _Runner(model, KVCache() if cache is None else cache, len(prompts))

    # A generator of its own, so that the checks above run at the call and not at the first step.
    def steps() -> Iterator[Tensor]:
        rows, device = list(range(len(prompts))), prompts[0].device
        chosen: dict[int, int] = {}
        for step in range(max_new_tokens):
            if step == 0:
                logits = runner.prefill(prompts, chunk_size, progress)
            else:
                logits = runner.feed(rows, torch.tensor([[chosen[r]] for r in rows], device=device))
            chosen = dict(zip(rows, sample(logits), strict=True))
            yield torch.tensor(
                [chosen.get(r, FINISHED) for r in range(len(prompts))], device=device
            )
            if not (rows := [r for r in rows if chosen[r] not in stops]):
                return

    return steps()


def token_list(tokens: int | Iterable[int]) -> list[int]:
    return [tokens] if isinstance(tokens, int) else list(map(int, tokens))


def _as_prompts(input_ids: Prompts) -> list[Tensor]:
    if isinstance(input_ids, str) or not isinstance(input_ids, Tensor | Sequence):
        raise TypeError(f"input_ids: expected token ids, got {type(input_ids).__name__}")
    prompts = [torch.as_tensor(prompt) for prompt in input_ids]
    if prompts and all(prompt.ndim == 0 for prompt in prompts):
        prompts = [torch.stack(prompts)]
    if not prompts or any(prompt.ndim != 1 or not len(prompt) for prompt in prompts):
        raise ValueError(
            "input_ids: expected [B, S] or a list of 1-D prompts, none of them empty, "
            f"got prompts of shapes {[list(prompt.shape) for prompt in prompts]}"
        )
    for prompt in prompts:
        check_dtype("input_ids", prompt.dtype, INDICES)
    return [prompt.long() for prompt in prompts]


class _Runner:
    """Feeds tokens to some of the sequences in a cache."""

    def __init__(self, model: nn.Module, cache: KVCache | PagedKVCache, batch_size: int) -> None:
        if cache._batch.size not in (None, batch_size):
            raise ValueError(f"cache: expected {batch_size} sequences, got {cache._batch.size}")
        cache._batch.size = batch_size
        self.model, self.cache = model, cache
        self.gpu = next((p.device for p in model.parameters() if on_gpu(p.device)), None)
        forward = uncompiled(model).forward
        takes_last_only = "last_only" in inspect.signature(forward).parameters
        self.options = {"last_only": True} if takes_last_only else {}

    def feed(self, rows: list[int], input_ids: Tensor) -> Tensor:
        """The logits after the last token of each row."""
        if self.gpu and input_ids.is_cpu:
            input_ids = input_ids.to(self.gpu, non_blocking=True)
        with torch.inference_mode(), self.cache.select(rows), self.cache.atomic():
            before = self.cache.lengths
            logits = self.model(input_ids, cache=self.cache, **self.options)
            if self.cache.lengths != [length + input_ids.shape[1] for length in before]:
                raise RuntimeError(
                    "model: expected it to hand cache[i] to attention layer i, once each; "
                    f"{input_ids.shape[1]} tokens took the cache from {before} "
                    f"to {self.cache.lengths}"
                )
            return logits[:, -1]

    def prefill(self, prompts: list[Tensor], chunk_size: int, progress: Progress | None) -> Tensor:
        """Read all prompts side by side; each drops out of the batch when it ends."""
        last: dict[int, Tensor] = {}
        start, done, total = 0, 0, sum(map(len, prompts))
        while rows := [r for r, prompt in enumerate(prompts) if len(prompt) > start]:
            end = min(start + max(chunk_size // len(rows), 1), *(len(prompts[r]) for r in rows))
            chunk = torch.stack([prompts[r][start:end] for r in rows])
            logits = self.feed(rows, chunk)
            last |= {r: logits[i].clone() for i, r in enumerate(rows) if len(prompts[r]) == end}
            start, done = end, done + chunk.numel()
            if progress:
                progress(done, total)
        return torch.stack([last[r] for r in range(len(prompts))])
