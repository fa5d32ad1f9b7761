"""`qmoe bench`."""

import json
import statistics
import time
from argparse import Namespace

import torch

import qmoe
from qmoe.cli._console import load, progress_bar
from qmoe.models import Decoder


def bench(args: Namespace) -> None:
    """Measure prefill and decode in tokens per second."""
    model = load(args)
    _measure(model, min(args.prompt_tokens, 64), 4)  # warm-up
    runs = []
    with progress_bar("Measuring") as progress:
        for done in range(1, args.repeats + 1):
            runs.append(_measure(model, args.prompt_tokens, args.new_tokens))
            if progress:
                progress(done, args.repeats)

    prefill, decode = zip(*runs, strict=True)
    setting = {"backend": qmoe.get_backend(), "threads": torch.get_num_threads()}
    if args.json:
        print(json.dumps(setting | {"prefill": prefill, "decode": decode}))
        return
    print("{backend} backend, {threads} threads".format(**setting))
    for phase, count, rates in (
        ("prefill", args.prompt_tokens, prefill),
        ("decode", args.new_tokens, decode),
    ):
        print(
            f"{phase:7} {count:5} tokens  {statistics.median(rates):7.1f} tokens/s"
            f"  ({min(rates):.1f} to {max(rates):.1f})"
        )


def _measure(model: Decoder, prompt_tokens: int, new_tokens: int) -> tuple[float, float]:
    """As llama-bench does it: random tokens, and each phase from an empty cache.

    Feeding the model its own choices would let it loop, and reuse the same experts from the cache.
    """
    random = torch.Generator().manual_seed(0)
    tokens = torch.randint(
        model.config.vocab_size, (1, prompt_tokens + new_tokens), generator=random
    )

    start = time.perf_counter()
    next(qmoe.generate(model, tokens[:, :prompt_tokens], 1))
    middle = time.perf_counter()
    cache = qmoe.KVCache()
    with torch.inference_mode():
        for token in tokens[:, prompt_tokens:].split(1, dim=1):
            model(token, cache).argmax()
    return prompt_tokens / (middle - start), new_tokens / (time.perf_counter() - middle)
