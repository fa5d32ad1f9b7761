"""`qmoe bench`."""

import json
import statistics
import time
from argparse import Namespace
from typing import Any

import torch

import qmoe
from qmoe.cli._console import progress_bar
from qmoe.cli._loading import cache_dtype, load
from qmoe.cli._routes import generate, is_in_transformers, new_cache


def bench(args: Namespace) -> None:
    """Measure prefill and decode in tokens per second."""
    model, dtype = load(args), cache_dtype(args)
    # A GPU compiles its kernels for the prompt's size.
    on_cpu = next(model.parameters()).is_cpu
    warm_up = min(args.prompt_tokens, 64) if on_cpu else args.prompt_tokens
    prefill_rate(model, warm_up, dtype)
    cache = warm_cache(model, args.context, args.batch, dtype)
    if not on_cpu:  # which grows the cache and captures its CUDA graph
        decode_rate(model, args.new_tokens + 2, cache)
    runs = []
    with progress_bar("Measuring") as progress:
        for done in range(1, args.repeats + 1):
            prompt = prefill_rate(model, args.prompt_tokens, dtype)
            runs.append((prompt, decode_rate(model, args.new_tokens, cache)))
            if progress:
                progress(done, args.repeats)

    prefill, decode = zip(*runs, strict=True)
    setting = {"backend": qmoe.get_backend(args.device), "threads": torch.get_num_threads()}
    if args.json:
        print(json.dumps(setting | {"prefill": prefill, "decode": decode}))
        return
    print("{backend} backend, {threads} threads".format(**setting))
    for phase, count, rates in (
        ("prefill", args.prompt_tokens, prefill),
        ("decode", args.new_tokens * args.batch, decode),
    ):
        print(
            f"{phase:7} {count:5} tokens  {statistics.median(rates):7.1f} tokens/s"
            f"  ({min(rates):.1f} to {max(rates):.1f})"
        )


def _random_ids(model: Any, batch: int, length: int) -> torch.Tensor:
    """Random tokens. Fed its own, a model would loop and find its experts in the CPU's cache."""
    random = torch.Generator().manual_seed(length)
    config = model.config.get_text_config() if is_in_transformers(model) else model.config
    ids = torch.randint(config.vocab_size, (batch, length), generator=random)
    return ids.to(next(model.parameters()).device)


def prefill_rate(model: Any, tokens: int, dtype: torch.dtype | None = None) -> float:
    """Tokens per second for one prompt of this length, into a cache of this `dtype`."""
    ids, start = _random_ids(model, 1, tokens), time.perf_counter()
    next(generate(model, ids, 1, cache=dtype and new_cache(model, 1, dtype=dtype)))
    return tokens / (time.perf_counter() - start)


def warm_cache(
    model: Any, context: int | None, batch: int, dtype: torch.dtype | None = None
) -> Any:
    """A cache of `context` tokens a sequence, on which decoding has already run."""
    cache = new_cache(model, batch, dtype=dtype)
    if context:
        next(generate(model, _random_ids(model, batch, context), 1, cache=cache))
    decode_rate(model, 2, cache)
    return cache


def decode_rate(model: Any, steps: int, cache: Any) -> float:
    """Tokens per second without sampling, as llama-bench measures. The cache then goes back."""
    before = cache.snapshot()
    step = cache.read if is_in_transformers(model) else lambda tokens: model(tokens, cache)
    ids, start = _random_ids(model, len(before.lengths), steps), time.perf_counter()
    with torch.inference_mode():
        for tokens in ids.split(1, dim=1):
            step(tokens)
    if ids.is_cuda:
        torch.cuda.synchronize(ids.device)
    taken = time.perf_counter() - start
    cache.restore(before)
    return ids.numel() / taken
