"""Calling a model on some of the sequences in a cache."""

import inspect

import torch
from torch import Tensor, nn

from qmoe._runtime.aliases import Progress
from qmoe._runtime.devices import on_gpu
from qmoe._runtime.modules import uncompiled
from qmoe.layers import KVCache, PagedKVCache


class Runner:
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

    def prefill(
        self, prompts: dict[int, Tensor], chunk_size: int, progress: Progress | None
    ) -> Tensor:
        """Read all prompts side by side; each drops out of the batch when it ends."""
        last: dict[int, Tensor] = {}
        start, done, total = 0, 0, sum(map(len, prompts.values()))
        while rows := [r for r, prompt in prompts.items() if len(prompt) > start]:
            end = min(start + max(chunk_size // len(rows), 1), *(len(prompts[r]) for r in rows))
            chunk = torch.stack([prompts[r][start:end] for r in rows])
            logits = self.feed(rows, chunk)
            last |= {r: logits[i].clone() for i, r in enumerate(rows) if len(prompts[r]) == end}
            start, done = end, done + chunk.numel()
            if progress:
                progress(done, total)
        return torch.stack([last[r] for r in prompts])
