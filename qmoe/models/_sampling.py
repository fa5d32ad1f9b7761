"""Choosing the next token from logits."""

import math

import torch
from torch import Tensor

from qmoe._runtime.devices import on_gpu
from qmoe._runtime.memory import new_result
from qmoe.models._arguments import as_float, as_int

_COLDEST, _HOTTEST = 1e-30, 1e30  # temperatures whose reciprocals fp32 can hold
_USUALLY_ENOUGH = 1024  # tokens, for top_p
_UNIT = 2.0**40  # the likeliest token's odds, as an integer


def check_logits(peaks: Tensor, device: torch.device) -> None:
    """`peaks` is the largest logit of each row, which is NaN if any is. They came from `device`."""
    if not all(map(math.isfinite, peaks.tolist())):
        raise bad_logits(device)


def bad_logits(device: torch.device) -> RuntimeError:
    return RuntimeError(
        "the model's logits hold NaN or infinity: a weight is damaged, "
        "or 16-bit activations overflowed"
        + ("" if device.type == "cpu" else ", or a token id is not in the vocabulary")
    )


def _likeliest(logits: Tensor, odds: Tensor, total: Tensor, top_p: float) -> Tensor:
    """The best tokens in order: enough for `top_p`, but seldom many more."""
    tokens = logits.topk(min(_USUALLY_ENOUGH, logits.shape[1])).indices
    if (odds.gather(-1, tokens).sum(-1, keepdim=True) > top_p * total).all():
        return tokens
    least = total * ((1 - top_p) / odds.shape[1])  # all below it have less than 1 - top_p together
    return logits.topk(max(int((odds >= least).count_nonzero(-1).max()), 1)).indices


def _first(odds: Tensor, waits: Tensor, tokens: Tensor | None) -> Tensor:
    """Of exponential waits at these rates, each is the shortest with its token's probability."""
    choice = odds.div_(waits.clamp_(min=torch.finfo(waits.dtype).tiny)).argmax(-1, keepdim=True)
    return (choice if tokens is None else tokens.gather(-1, choice))[:, 0]


class Sampler:
    """Greedy, or temperature, top-k, top-p and min-p in that order, as `generate` documents."""

    def __init__(
        self,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        seed: int | None = None,
    ) -> None:
        if temperature is None:
            temperature = 0.0 if top_k is None and top_p is None and min_p is None else 1.0
        temperature = as_float("temperature", temperature)
        top_p = None if top_p is None else as_float("top_p", top_p)
        min_p = None if min_p is None else as_float("min_p", min_p)
        if not 0 <= temperature < math.inf:
            raise ValueError(f"temperature: expected 0 (greedy) or more, got {temperature}")
        if top_p is not None and not 0 < top_p <= 1:
            raise ValueError(f"top_p: expected a number in (0, 1], got {top_p}")
        if min_p is not None and not 0 <= min_p <= 1:
            raise ValueError(f"min_p: expected a number in [0, 1], got {min_p}")
        self.temperature, self.top_p, self.min_p = temperature, top_p, min_p
        self.top_k = None if top_k is None else as_int("top_k", top_k, 1)
        self.seed = None if seed is None else as_int("seed", seed)
        if self.seed is not None and not -(2**63) <= self.seed < 2**64:
            raise ValueError(f"seed: expected an int of at most 64 bits, got {seed}")
        self.generator = None if self.seed is None else torch.Generator().manual_seed(self.seed)
        self._on_gpus: dict[torch.device, torch.Generator] = {}

    def __call__(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """``[B, V]`` -> a token for each row, and the row's largest logit.

        A GPU is not waited for, so there the caller must `check_logits`. Until then a token may
        mean nothing, but it is in the vocabulary.
        """
        peaks, best = (logits.amax(-1), None) if self.temperature else logits.max(-1)
        if not (gpu := on_gpu(logits.device)):
            check_logits(peaks, logits.device)
        if best is not None:
            return best, peaks
        return (self._draw_on_gpu if gpu else self._draw)(logits, peaks), peaks

    def _draw(self, logits: Tensor, peaks: Tensor) -> Tensor:
        """What `multinomial` would draw, without its cost on a large vocabulary."""
        device, logits, tokens = logits.device, logits.detach().cpu(), None
        if self.top_k is not None:
            logits, tokens = logits.topk(min(self.top_k, logits.shape[1]))
        odds, waits = (new_result(logits, logits.shape, torch.float64) for _ in range(2))
        odds.copy_(logits).sub_(peaks.detach().cpu()[:, None].double())
        odds.div_(self.temperature).exp_()  # the likeliest has 1
        waits.uniform_(generator=self.generator)
        if self.top_p is not None:
            total = odds.sum(-1, keepdim=True)
            if tokens is None:
                tokens = _likeliest(logits, odds, total, self.top_p)
                odds, waits = odds.gather(-1, tokens), waits[:, : tokens.shape[1]]
            odds.masked_fill_(odds.cumsum(-1) - odds >= self.top_p * total, 0)
        if self.min_p:
            odds.masked_fill_(odds < self.min_p, 0)
        # torch's own `exponential_` takes these logarithms one at a time.
        return _first(odds, waits.neg_().log1p_().neg_(), tokens).to(device)

    def _draw_on_gpu(self, logits: Tensor, peaks: Tensor) -> Tensor:
        """`_draw` without reading a value, or asserting one: that would be fatal to CUDA."""
        tokens, top_p = None, self.top_p or 1
        if self.top_k is not None and self.top_k < logits.shape[1]:
            logits, tokens = logits.topk(self.top_k)
        elif top_p < 1:
            logits, tokens = logits.sort(dim=-1, descending=True, stable=True)
        temperature = min(max(self.temperature, _COLDEST), _HOTTEST)
        wide = torch.promote_types(logits.dtype, torch.float32)
        odds = (logits - peaks[:, None].to(wide)).div_(temperature).exp_()  # the likeliest has 1
        if top_p < 1:
            # A GPU's running sum of floats differs from run to run, and a seed must repeat.
            shares = (odds * _UNIT).long()
            sums = shares.cumsum(-1)
            odds.masked_fill_(sums - shares >= sums[:, -1:].double() * top_p, 0)
        if self.min_p:
            odds.masked_fill_(odds < self.min_p, 0)
        waits = torch.empty_like(odds).exponential_(generator=self._generator_on(odds.device))
        return _first(odds, waits, tokens)

    def _generator_on(self, device: torch.device) -> torch.Generator:
        """Never the GPU's global one, which fails while another thread captures a graph."""
        if (generator := self._on_gpus.get(device)) is None:
            generator = self._on_gpus[device] = torch.Generator(device).manual_seed(self.seed or 0)
        if self.seed is None:
            generator.manual_seed(int(torch.randint(1 << 62, (), device="cpu")))
        return generator
