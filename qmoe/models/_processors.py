"""Logits processors, called as transformers calls them."""

import math
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from qmoe._runtime.devices import on_gpu
from qmoe._runtime.transfers import upload
from qmoe.models._arguments import as_float
from qmoe.models._sampling import check_logits

LogitsProcessor = Callable[[Tensor, Tensor], Tensor]


class RepetitionPenalty:
    """Makes seen tokens less likely: their positive scores are divided, negative ones multiplied.

    It serves one run of `generate`, since it looks at each column of `input_ids` only once.

    Args:
        context: tokens that every sequence has seen before `input_ids`.
    """

    def __init__(self, penalty: float, context: Sequence[int] = ()) -> None:
        if isinstance(penalty, bool) or not 0 < as_float("repetition_penalty", penalty) < math.inf:
            raise ValueError(f"repetition_penalty: expected a number above 0, got {penalty}")
        self.penalty, self.context = float(penalty), list(context)
        self.seen: Tensor | None = None  # [B, V + 1]; the last column is the padding's
        self.columns = 0

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        batch_size, vocab_size = scores.shape
        if self.seen is None:
            self.seen = scores.new_zeros(batch_size, vocab_size + 1, dtype=torch.bool)
            self.seen.index_fill_(
                1, _columns(upload(self.context, scores.device), vocab_size), True
            )
        self.seen.scatter_(1, _columns(input_ids[:, self.columns :], vocab_size), True)
        self.columns = input_ids.shape[1]
        lowered = torch.where(scores < 0, scores * self.penalty, scores / self.penalty)
        return torch.where(self.seen[:, :-1], lowered, scores)


def _columns(tokens: Tensor, vocab_size: int) -> Tensor:
    """What is no token counts as padding. On a GPU, an index out of range would end the process."""
    return tokens.where(tokens >= 0, vocab_size).clamp_(max=vocab_size)


def processor_list(
    logits_processor: LogitsProcessor | Iterable[LogitsProcessor] | None,
    repetition_penalty: float | None,
) -> list[LogitsProcessor]:
    """The penalty comes first, as in transformers."""
    processors: list[LogitsProcessor] = []
    if (
        repetition_penalty is not None
        and (own := RepetitionPenalty(repetition_penalty)).penalty != 1
    ):
        processors.append(own)
    if isinstance(logits_processor, Iterable) and not callable(logits_processor):
        processors += logits_processor
    elif logits_processor is not None:
        processors.append(logits_processor)
    for processor in processors:
        if not callable(processor) or isinstance(processor, type):
            raise TypeError(
                "logits_processor: expected a callable (input_ids, scores) -> scores, or a list "
                f"of them, got {processor!r}"
            )
    return processors


def check_scores(rows: list[int], peaks: Tensor) -> None:
    """`peaks` is the largest score that the processors have left each of `rows`."""
    for row, peak in zip(rows, peaks.tolist(), strict=True):
        if not math.isfinite(peak):
            fault = "no token to choose" if peak < 0 else f"a score of {peak}"
            raise ValueError(f"logits_processor: left sequence {row} with {fault}")


class ProcessorChain:
    """Calls processors once a step, on the whole batch, so that row `b` is always sequence `b`.

    Attributes:
        foreign: a user wrote one of them, so it may do anything.
    """

    def __init__(self, processors: list[LogitsProcessor], prompts: list[Tensor]) -> None:
        self.processors, self.prompts = processors, prompts
        self.foreign = any(type(processor) is not RepetitionPenalty for processor in processors)
        self.length = max(map(len, prompts))
        self.padded = any(len(prompt) < self.length for prompt in prompts)
        self.history: Tensor | None = None  # [B, room], of which `length` columns are filled

    @torch.no_grad()
    def __call__(self, rows: list[int], logits: Tensor) -> tuple[Tensor, Tensor]:
        """The logits of the sequences in `rows` -> their scores, and each row's largest logit.

        A GPU is not waited for, so there the caller must `check_logits`, and then `check_scores`.
        """
        peaks, device = logits.amax(-1), logits.device
        # A bad token in a prompt shows as NaN, and must not reach a processor that indexes by it.
        if not on_gpu(device) or (self.foreign and self.history is None):
            check_logits(peaks, device)  # now, or a processor would be blamed for them or hide them
        try:
            scores = self._scores(rows, logits)
        except Exception:
            check_logits(peaks, device)
            raise
        if not on_gpu(device):
            check_scores(rows, scores.amax(-1))
        return scores, peaks

    def _scores(self, rows: list[int], logits: Tensor) -> Tensor:
        shape, device = (len(self.prompts), logits.shape[1]), logits.device
        if self.history is None:
            self.history = logits.new_full((shape[0], self.length), shape[1], dtype=torch.int64)
            for row, prompt in zip(self.history, self.prompts, strict=True):
                row[-len(prompt) :].copy_(prompt, non_blocking=on_gpu(device))
        scores = logits.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        if (index := None if len(rows) == shape[0] else upload(rows, device)) is not None:
            scores = scores.new_zeros(shape).index_copy_(0, index, scores)
        for processor in self.processors:
            scores = self._apply(processor, self.history[:, : self.length], scores)
        scores = scores.to(device)
        return scores if index is None else scores.index_select(0, index)

    def _apply(self, processor: LogitsProcessor, input_ids: Tensor, scores: Tensor) -> Tensor:
        shape = scores.shape
        try:
            result = processor(input_ids, scores)
        except (IndexError, RuntimeError) as error:
            if self.padded and f"index {shape[1]} is out of bounds" in str(error):
                raise ValueError(
                    f"logits_processor: took the padding for a token. Shorter prompts are padded "
                    f"on the left with {shape[1]}, the size of the vocabulary; leave those out"
                ) from error
            raise
        if not isinstance(result, Tensor):
            raise TypeError(
                f"logits_processor: expected it to return the scores, got {type(result).__name__}"
            )
        if result.shape != shape or not result.is_floating_point():
            raise ValueError(
                f"logits_processor: expected it to return floats of shape {list(shape)}, "
                f"got {result.dtype} of shape {list(result.shape)}"
            )
        return result

    def append(self, rows: list[int], tokens: Tensor) -> None:
        """Add a column. The other sequences repeat their last token, which is a real one."""
        assert self.history is not None
        if self.length == self.history.shape[1]:  # doubling keeps the copying linear
            self.history = self.history.repeat(1, 2)
        if len(rows) < len(self.prompts):
            index = upload(rows, tokens.device)
            tokens = self.history[:, self.length - 1].index_copy(0, index, tokens)
        self.history[:, self.length] = tokens
        self.length += 1
