"""Streaming generation, for any model that follows a small protocol."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qmoe._runtime.aliases import Progress
from qmoe._runtime.checks import check_callback, check_has_values
from qmoe._runtime.transfers import Download, upload
from qmoe.cache import KVCache, PagedKVCache
from qmoe.models._arguments import (
    Prompts,
    as_int,
    as_prompts,
    check_stop_tokens,
    check_tokens,
    token_limits,
    token_list,
)
from qmoe.models._processors import LogitsProcessor, ProcessorChain, check_scores, processor_list
from qmoe.models._runner import Runner
from qmoe.models._sampling import Sampler, check_logits
from qmoe.models._shortcut import Greedy

FINISHED = -1

# Of a step: every sequence's token, those of its rows where they were sampled, and what to yield.
_Outcome = tuple[list[int], Tensor | None, Any]


class GenerationStep(NamedTuple):
    """What `generate` yields at each step when it is asked for log-probabilities.

    They are natural logarithms, in fp32, of the model's own distribution: the softmax of its
    logits before any processor, penalty, temperature or filter.

    Attributes:
        tokens: ``[B]``; -1 for a sequence that has finished.
        logprobs: ``[B]``, of those tokens; 0 once finished, so a sum over steps scores a sequence.
        top_tokens: ``[B, n]``, the likeliest tokens, best first; -1 once finished.
        top_logprobs: ``[B, n]``, of those; -inf once finished.
    """

    tokens: Tensor
    logprobs: Tensor
    top_tokens: Tensor
    top_logprobs: Tensor


def generate(
    model: nn.Module,
    input_ids: Prompts,
    max_new_tokens: int | Sequence[int] | Tensor = 64,
    *,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    logits_processor: LogitsProcessor | Iterable[LogitsProcessor] | None = None,
    seed: int | None = None,
    stop_tokens: int | Iterable[int] | None = None,
    logprobs: bool = False,
    top_logprobs: int = 0,
    cache: KVCache | PagedKVCache | None = None,
    chunk_size: int | None = None,
    progress: Progress | None = None,
) -> Iterator[Any]:
    """Yield the next token of every sequence, ``[B]``, step by step.

    A sequence ends with its stop token or at its limit, then yields -1 until the others have ended
    too. Logits pass through `repetition_penalty`, `logits_processor`, `temperature`, `top_k`,
    `top_p` and `min_p` in that order, which is transformers'.

    Unequal prompts are read together, padded on the right inside ``cache.padded``. A model that
    keeps state through ``cache[i].state`` reads them without padding, in about one more call for
    each binary digit of their lengths.

    A step that fails or is interrupted leaves the cache as it was before that step. The first step
    includes reading the prompts.

    On a GPU, tokens are sampled there, and a `Decoder` starts its next step before a token is
    yielded. The cache does not count that step until its token is asked for.

    Args:
        model: called as ``model(input_ids, cache=cache)`` for logits ``[B, S, V]``. It must hand
            ``cache[i]`` to layer `i`. It saves work by taking ``last_only=True``, to return only
            the last position, and ``logits_at``, int64 ``[B]``, to return ``[B, 1, V]`` at that
            position of each row.
        input_ids: ``[B, S]`` without padding, a list of 1-D prompts of any lengths, or one prompt.
            They may stay on the CPU for a model on a GPU. The tokens come on their device.
        max_new_tokens: one limit for all, or one for each sequence. A prompt whose limit is 0 is
            not read.
        temperature: 0 is greedy. The default is greedy too, or 1 if `top_k`, `top_p` or `min_p` is
            given.
        top_k: sample among this many of the likeliest tokens.
        top_p: sample among the fewest likeliest tokens whose probabilities reach this sum.
        min_p: sample among tokens with at least this share of the likeliest one's probability.
        repetition_penalty: divides the positive logits, and multiplies the negative ones, of the
            tokens in `input_ids` or generated since. Above 1 it discourages repeats.
        logits_processor: a callable ``(input_ids, scores) -> scores`` or a list of them, such as
            transformers' own. Each is called once a step with all sequences, in their order.
            `scores` is fp32 ``[B, V]``, and may be changed in place; -inf rules a token out.
            `input_ids` is int64 ``[B, T]``: the prompts and the tokens since, but not what a
            continued cache held before. Shorter prompts are padded on the left with ``V``, which
            is no token. A sequence that has ended repeats its last token, and its scores are
            zeros that nothing reads.
        seed: makes sampling repeatable on one kind of device; without it, torch's global
            generator is used.
        stop_tokens: ``model.stop_tokens`` by default, if it has any. Pass ``()`` for none.
        logprobs: yield a `GenerationStep`, which has the tokens' log-probabilities too.
        top_logprobs: give that step this many of the likeliest tokens. It implies `logprobs`.
        cache: one to continue, in which case `input_ids` holds only what is new. Afterwards it has
            everything but each sequence's last token. By default it is a new rolling `KVCache`.
        chunk_size: prompt tokens given to the model at once, which bounds its working memory.
            The default is 512, or 8,192 on a GPU for a model that can skip the other logits.
        progress: called with the prompt tokens read so far, and their total.
    """
    prompts = as_prompts(input_ids)
    limits = token_limits(max_new_tokens, len(prompts))
    chunk_size = None if chunk_size is None else as_int("chunk_size", chunk_size, 1)
    stops = set(
        token_list(getattr(model, "stop_tokens", ()) if stop_tokens is None else stop_tokens)
    )
    if not isinstance(logprobs, bool):
        raise TypeError(
            f"logprobs: expected True or False, got {logprobs!r}; top_logprobs takes a count"
        )
    top_logprobs = as_int("top_logprobs", top_logprobs, 0)
    sample = Sampler(temperature, top_k, top_p, min_p, seed)
    processors = processor_list(logits_processor, repetition_penalty)
    chain = ProcessorChain(processors, prompts) if processors else None
    runner = Runner(model, cache, len(prompts))
    check_has_values("model", model)
    check_tokens("input_ids", model, prompts)
    check_stop_tokens(model, stops)
    check_callback("progress", progress)
    alternatives = top_logprobs if logprobs or top_logprobs else None
    run = _Run(runner, prompts, limits, stops, sample, chain, alternatives)
    # A generator of its own, so that the checks above run at the call and not at the first step.
    return run.steps(chunk_size, progress)


@dataclass
class _Run:
    """One call of `generate`.

    Attributes:
        alternatives: how many of the likeliest tokens to yield; None for no log-probabilities.
    """

    runner: Runner
    prompts: list[Tensor]
    limits: list[int]
    stops: set[int]
    sample: Sampler
    chain: ProcessorChain | None
    alternatives: int | None

    def steps(self, chunk_size: int | None, progress: Progress | None) -> Iterator[Any]:
        runner, limits, home = self.runner, self.limits, self.prompts[0].device
        if not (unread := {row: self.prompts[row] for row, limit in enumerate(limits) if limit}):
            return
        runner.start(unread, max(limits))
        rows, count = list(unread), 0
        forward = functools.partial(runner.prefill, unread, chunk_size, progress)
        only_argmax = not (self.sample.temperature or self.chain) and self.alternatives is None
        greedy = Greedy() if only_argmax else None
        latest: list[int] = []
        while rows:
            count += 1
            going_on = [row for row in rows if count < limits[row]]
            step = functools.partial(self._step, forward, rows, going_on == rows)
            if greedy and latest:
                step = functools.partial(self._greedy_step, greedy, rows, latest, step)
            tokens, chosen, result = runner.atomically(step)
            yield result
            rows = [row for row in going_on if tokens[row] not in self.stops]
            latest = [tokens[row] for row in rows]
            forward = functools.partial(runner.decode, rows, latest, chosen, home)

    def _greedy_step(
        self, greedy: Greedy, rows: list[int], latest: list[int], otherwise: Callable[[], _Outcome]
    ) -> _Outcome:
        if (best := self.runner.replay(rows, latest, greedy)) is None:
            return otherwise()
        tokens = self._of_all(rows, best)
        return tokens, None, torch.tensor(tokens, device="cpu")

    def _of_all(self, rows: list[int], chosen: list[int]) -> list[int]:
        tokens = [FINISHED] * len(self.prompts)
        for row, token in zip(rows, chosen, strict=True):
            tokens[row] = token
        return tokens

    def _step(self, forward: Callable[[], Tensor], rows: list[int], go_on: bool) -> _Outcome:
        """On a GPU, all work is queued before the one wait. `go_on`: no row is at its limit."""
        chain, logits, home = self.chain, forward(), self.prompts[0].device
        scores, raw_peaks = chain(rows, logits) if chain else (logits, None)
        chosen, peaks = self.sample(scores)
        if chain:
            chain.append(rows, chosen)
        details = [] if self.alternatives is None else self._logprobs(rows, logits, chosen)
        wanted = [chosen, peaks] if raw_peaks is None else [chosen, raw_peaks, peaks]
        fetched = details if home.type == "cpu" else []
        download = Download([*wanted, *fetched])
        if go_on:
            self.runner.queue(rows, chosen, disturbed=chain is not None and chain.foreign)

        found = download.wait()
        check_logits(found[1], logits.device)
        if chain:
            check_scores(rows, found[2])
        tokens = self._of_all(rows, found[0].tolist())
        result = upload(tokens, home)
        if not details:
            return tokens, chosen, result
        # Copies, since pinned memory is scarce and the caller may keep them.
        details = [t.to(home, copy=True) for t in found[len(wanted) :] or details]
        return tokens, chosen, GenerationStep(result, *details)

    def _logprobs(self, rows: list[int], logits: Tensor, chosen: Tensor) -> list[Tensor]:
        """The rest of a `GenerationStep`, from the logits and tokens of `rows` alone."""
        logprobs = logits.detach().float().log_softmax(-1)
        best, best_tokens = logprobs.topk(min(self.alternatives or 0, logprobs.shape[1]))
        fields = [logprobs.gather(1, chosen[:, None])[:, 0], best_tokens, best]
        if len(rows) == (size := len(self.prompts)):
            return fields
        index = upload(rows, logits.device)
        return [
            field.new_full((size, *field.shape[1:]), fill).index_copy_(0, index, field)
            for field, fill in zip(fields, (0, FINISHED, -math.inf), strict=True)
        ]
