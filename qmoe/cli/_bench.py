"""`qmoe bench`."""

import json
import statistics
import time
from argparse import Namespace
from typing import Any

import torch
from torch import Tensor

import qmoe
from qmoe.cli._console import progress_bar
from qmoe.cli._loading import cache_dtype, load
from qmoe.cli._routes import generate, is_in_transformers, new_cache

WARM_UP_STEPS = 4  # after which they are replayed


def bench(args: Namespace) -> None:
    """Measure prefill and decode in tokens per second."""
    model, dtype = load(args), cache_dtype(args)
    prompt, steps, batch, context = args.prompt_tokens, args.new_tokens, args.batch, None
    if args.context:
        context = new_cache(model, batch, args.context + 1 + steps, dtype)
        rates(model, args.context, 0, batch, context)

    def measure(prompt: int, steps: int) -> tuple[float, float]:
        prefill = rates(model, prompt, 0, 1, cache_for(model, prompt, 1, dtype))[0]
        if context is None:
            return prefill, rates(
                model, 1, steps, batch, cache_for(model, 1 + steps, batch, dtype)
            )[1]
        before = context.snapshot()
        decode = rates(model, 1, steps, batch, context)[1]
        context.restore(before)
        return prefill, decode

    # To warm up. A GPU compiles its kernels and captures its graph for these very sizes.
    on_cpu = next(model.parameters()).is_cpu
    measure(*((min(prompt, 64), WARM_UP_STEPS) if on_cpu else (prompt, steps + WARM_UP_STEPS)))
    runs = []
    with progress_bar("Measuring") as progress:
        for done in range(1, args.repeats + 1):
            runs.append(measure(prompt, steps))
            if progress:
                progress(done, args.repeats)

    prefill, decode = zip(*runs, strict=True)
    setting = {"backend": qmoe.get_backend(args.device), "threads": torch.get_num_threads()}
    if args.json:
        print(json.dumps(setting | {"prefill": prefill, "decode": decode}))
        return
    print("{backend} backend, {threads} threads".format(**setting))
    for phase, count, found in (
        ("prefill", args.prompt_tokens, prefill),
        ("decode", args.new_tokens * args.batch, decode),
    ):
        print(
            f"{phase:7} {count:5} tokens  {statistics.median(found):7.1f} tokens/s"
            f"  ({min(found):.1f} to {max(found):.1f})"
        )


def _random_ids(model: Any, batch: int, length: int) -> Tensor:
    random = torch.Generator().manual_seed(length)
    config = model.config.get_text_config() if is_in_transformers(model) else model.config
    ids = torch.randint(config.vocab_size, (batch, length), generator=random)
    return ids.to(next(model.parameters()).device)


def _pick_at_random(ids: Tensor, scores: Tensor) -> Tensor:
    """Greedy sequences may fall into one loop, and would then share their experts."""
    return scores.scatter(1, torch.randint_like(ids[:, -1:], scores.shape[1]), 1e9)


def rates(
    model: Any, tokens: int, steps: int, batch: int = 1, cache: Any = None
) -> tuple[float, float]:
    """Tokens per second in one call of `generate`: for random prompts, and in the later steps."""
    ids, processor = _random_ids(model, batch, tokens), _pick_at_random if batch > 1 else None
    start = time.perf_counter()
    found = generate(model, ids, 1 + steps, cache=cache, stop_tokens=(), logits_processor=processor)
    times = [time.perf_counter() for _ in found]
    return ids.numel() / (times[0] - start), steps and batch * steps / (times[-1] - times[0])


def cache_for(model: Any, tokens: int, batch: int, dtype: torch.dtype | None) -> Any:
    """A new cache for so many tokens of each sequence, or None if `generate`'s own will do."""
    own = dtype is None and not is_in_transformers(model)
    return None if own else new_cache(model, batch, tokens, dtype)
