"""Streaming generation, for any model that follows a small protocol."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qmoe._runtime.aliases import Progress
from qmoe.cache import KVCache, PagedKVCache
from qmoe.models._arguments import Prompts, as_int, as_prompts, token_limits, token_list
from qmoe.models._processors import LogitsProcessor, ProcessorChain, processor_list
from qmoe.models._runner import Runner
from qmoe.models._sampling import Sampler

FINISHED = -1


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
    chunk_size: int = 512,
    progress: Progress | None = None,
) -> Iterator[Any]:
    """Yield the next token of every sequence, ``[B]``, step by step.

    A sequence ends with its stop token or at its limit, then yields -1 until the others have ended
    too. Logits pass through `repetition_penalty`, `logits_processor`, `temperature`, `top_k`,
    `top_p` and `min_p` in that order, which is transformers'.

    Unequal prompts are read together, padded on the right inside ``cache.padded``. A model with
    recurrent state reads them without padding, in about one more call for each binary digit of
    their lengths.

    A step that fails or is interrupted leaves the cache as it was before that step. The first step
    includes reading the prompts.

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
        seed: makes sampling repeatable; without it, torch's global generator is used.
        stop_tokens: ``model.stop_tokens`` by default, if it has any. Pass ``()`` for none.
        logprobs: yield a `GenerationStep`, which has the tokens' log-probabilities too.
        top_logprobs: give that step this many of the likeliest tokens. It implies `logprobs`.
        cache: one to continue, in which case `input_ids` holds only what is new. Afterwards it has
            everything but each sequence's last token. By default it is a new rolling `KVCache`.
        chunk_size: prompt tokens given to the model at once, which bounds its working memory.
        progress: called with the prompt tokens read so far, and their total.
    """
    prompts = as_prompts(input_ids)
    limits = token_limits(max_new_tokens, len(prompts))
    chunk_size = as_int("chunk_size", chunk_size, 1)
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
    device = prompts[0].device

    def advance(rows: list[int], latest: list[int] | None) -> tuple[list[int], Any]:
        """One step: the token of each of `rows`, and what to yield."""
        if latest is None:
            logits = runner.prefill({row: prompts[row] for row in rows}, chunk_size, progress)
        else:
            logits = runner.feed(rows, torch.tensor([[latest[row]] for row in rows], device=device))
        chosen = sample(chain(rows, logits) if chain else logits)
        if chain:
            chain.append(rows, chosen)
        tokens = [FINISHED] * len(prompts)
        for row, token in zip(rows, chosen, strict=True):
            tokens[row] = token
        result = torch.tensor(tokens, device=device)
        if logprobs or top_logprobs:
            return tokens, _with_logprobs(result, rows, logits, top_logprobs)
        return tokens, result

    # A generator of its own, so that the checks above run at the call and not at the first step.
    def steps() -> Iterator[Any]:
        rows, tokens, count = [row for row, limit in enumerate(limits) if limit], None, 0
        while rows:
            tokens, result = runner.atomically(functools.partial(advance, rows, tokens))
            yield result
            count += 1
            rows = [row for row in rows if count < limits[row] and tokens[row] not in stops]

    return steps()


def _with_logprobs(tokens: Tensor, rows: list[int], logits: Tensor, count: int) -> GenerationStep:
    """`logits` are those of `rows` alone, and `tokens` those of the whole batch."""

    def whole_batch(values: Tensor, fill: float) -> Tensor:
        whole = tokens.new_full((len(tokens), *values.shape[1:]), fill, dtype=values.dtype)
        whole[rows] = values.to(tokens.device)
        return whole

    logprobs = logits.detach().float().log_softmax(-1)
    chosen = logprobs.gather(1, tokens[rows, None].to(logits.device))[:, 0]
    best, best_tokens = logprobs.topk(min(count, logprobs.shape[1]))
    return GenerationStep(
        tokens,
        whole_batch(chosen, 0),
        whole_batch(best_tokens, FINISHED),
        whole_batch(best, -math.inf),
    )
