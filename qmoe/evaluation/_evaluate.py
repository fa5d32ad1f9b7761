"""Scoring a model on a text, alone or against a reference."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qmoe._runtime.aliases import PathLike, Progress
from qmoe._runtime.checks import check_callback, check_dtype, check_has_values, check_positive
from qmoe._runtime.modules import evaluating, uncompiled
from qmoe.cache import KVCache
from qmoe.checkpoint import find_model, open_decoder
from qmoe.evaluation._layers import LayerComparison
from qmoe.evaluation._results import Evaluation
from qmoe.evaluation._scores import Scores, bits_per_weight
from qmoe.functional import CACHE_DTYPES
from qmoe.models import Decoder, Relay, check_tokens
from qmoe.text import Text, Windows, check_same_tokens

_TOKENS_AT_ONCE = 16384  # whose hidden states are kept. A reference is read once for each batch.


def evaluate(
    model: nn.Module,
    text: Text,
    reference: nn.Module | PathLike | None = None,
    *,
    window: int = 512,
    max_windows: int | None = None,
    field: str | None = None,
    per_layer: bool = False,
    cache_dtype: torch.dtype | None = None,
    progress: Progress | None = None,
) -> Evaluation:
    """Perplexity and bits per weight, and with a reference how far the model strays from it.

    As in llama-perplexity, the text is cut into windows, and the second half of each is scored.

    Args:
        model: gives logits ``[1, S, V]`` for token ids ``[1, S]``, or an object with `logits`.
        text: a file of plain text or JSON Lines, a list of strings, or token ids. Only a `Decoder`
            that was loaded with a tokenizer takes the first two.
        reference: another such model, or a checkpoint's folder or name. That is read a layer at a
            time, so it need not fit in memory.
        max_windows: score only the first so many.
        field: where JSON Lines have their text; by default "text", "content" or "messages".
        per_layer: find where the error arises, and how often routing changes. For two decoders.
        cache_dtype: the model reads each window through a `KVCache` of this dtype, so the figures
            include what that loses. The reference has no cache, and may then be the model itself.
        progress: called with the steps done so far, and their total.
    """
    check_options(window, max_windows)
    if not isinstance(model, nn.Module):
        raise TypeError(f"model: expected a module, as from qmoe.load, got {type(model).__name__}")
    check_has_values("model", model)
    check_callback("progress", progress)
    if cache_dtype is not None:
        check_dtype("cache_dtype", cache_dtype, CACHE_DTYPES)
        if hasattr(model, "generation_config"):
            raise ValueError("cache_dtype: the model is transformers', with a cache of its own")
        if per_layer:
            raise ValueError("per_layer: runs the layers without a cache, so takes no cache_dtype")
    elif reference is model:
        raise ValueError("reference: is the model itself; note that quantize works in place")
    model = uncompiled(model)
    if isinstance(reference, str | os.PathLike):
        reference = find_model(reference)
    elif not isinstance(reference, nn.Module | None):
        raise TypeError(f"reference: expected a module or a folder, got {type(reference).__name__}")
    elif reference is not None:
        check_has_values("reference", reference)
    scored, scores, comparison = slice(window // 2, window - 1), Scores(), None
    if per_layer:
        if not (isinstance(model, Decoder) and isinstance(reference, Decoder | os.PathLike)):
            raise ValueError("per_layer: needs a reference, and both must be qmoe's Decoder")
        comparison = LayerComparison(model, scored)

    with contextlib.ExitStack() as stack:
        windows = stack.enter_context(open_text(model, text, window, max_windows, field))
        for module in (model, reference):
            if isinstance(module, nn.Module):
                stack.enter_context(evaluating(module))
        done = 0.0

        def advance(share: float) -> None:
            """By this share of one window's work. A reference is most of that."""
            nonlocal done
            done += share
            if progress:
                progress(round(1000 * done), 1000 * len(windows))

        count, own_share = max(1, _TOKENS_AT_ONCE // window), 1 if reference is None else 0.3
        for first in range(0, len(windows), count):
            batch = [windows.read(i) for i in range(first, min(first + count, len(windows)))]
            check_tokens("text", model, batch)
            expected = _reference_logits(
                reference, model, batch, scored, comparison, lambda s: advance(s * (1 - own_share))
            )
            for exact, ids in zip(expected, batch, strict=True):
                logits = _logits("model", model, ids, cache_dtype)
                scores.add(logits[scored], exact, ids[0, scored.start + 1 :])
                advance(own_share)
        return Evaluation(
            tokens=scores.tokens,
            windows=len(windows),
            bits_per_weight=bits_per_weight(model),
            layers=comparison.errors() if comparison else (),
            **scores.figures(),
        )


def check_options(window: int, max_windows: int | None) -> None:
    """Check these arguments of `evaluate`, which needs no model."""
    check_positive(window=window, max_windows=1 if max_windows is None else max_windows)
    if window < 3:
        raise ValueError(f"window: expected at least 3 tokens, got {window}")


def open_text(
    model: nn.Module, text: Text, window: int, max_windows: int | None, field: str | None
) -> Windows:
    """The windows that `evaluate` would score. There must be at least one."""
    windows = Windows("text", text, model, window, field, max_windows)
    if not len(windows):
        windows.close()
        raise ValueError(
            f"{windows.origin}: is too short, with {windows.tokens} tokens where a window has "
            f"{window}; give more text, or a smaller window"
        )
    return windows


def _logits(
    name: str, model: nn.Module, ids: Tensor, cache_dtype: torch.dtype | None = None
) -> Tensor:
    options = {} if cache_dtype is None else {"cache": KVCache(dtype=cache_dtype)}
    found: Any = model(ids.to(next(model.parameters(), ids).device), **options)
    if options and options["cache"].lengths != [ids.shape[1]]:
        raise ValueError(f"cache_dtype: the {name} does not use the KVCache that it is given")
    logits = getattr(found, "logits", found)
    if not isinstance(logits, Tensor) or logits.shape[:-1] != ids.shape:
        got = list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        raise ValueError(f"{name}: expected it to give logits [1, {ids.shape[1]}, V], got {got}")
    return logits[0]


def _reference_logits(
    reference: nn.Module | PathLike | None,
    model: nn.Module,
    batch: Sequence[Tensor],
    scored: slice,
    comparison: LayerComparison | None,
    advance: Callable[[float], None],
) -> Iterator[Tensor | None]:
    if reference is None:
        yield from (None for _ in batch)
    elif isinstance(reference, nn.Module) and not comparison:
        check_same_tokens(model, reference)
        for ids in batch:
            yield _logits("reference", reference, ids)[scored]
            advance(1)
    else:
        with _layer_by_layer(reference) as (decoder, layers):
            check_same_tokens(model, decoder)
            if comparison:
                comparison.start(decoder, batch)
            states = [decoder._embed(ids.to(decoder.norm.weight.device)) for ids in batch]
            relays = [Relay(decoder.config) for _ in batch]
            for i, layer in enumerate(layers):
                for w, x in enumerate(states):
                    states[w] = (
                        comparison.step(i, w, layer, x)
                        if comparison
                        else relays[w].call(i, layer, x)
                    )
                    advance(1 / len(decoder.layers))
        for x in states:
            yield decoder._scaled(decoder._head(x[0, scored]))


@contextlib.contextmanager
def _layer_by_layer(source: Any) -> Iterator[tuple[Decoder, Iterator[nn.Module]]]:
    """A checkpoint's layers are read as they are asked for, and then dropped."""
    if isinstance(source, Decoder):
        yield source, iter(source.layers)
        return

    def layers() -> Iterator[nn.Module]:
        for i in range(len(model.layers)):
            fill(f"layers.{i}.")
            yield model.layers[i]
            model.layers[i].to_empty(device="meta")

    with open_decoder(source) as (model, _, fill, _):
        fill("")
        yield model, layers()
