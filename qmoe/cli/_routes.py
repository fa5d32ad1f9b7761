"""The two routes that a checkpoint can take: qmoe's decoder, or else transformers' own model."""

import importlib.util
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import qmoe
from qmoe._runtime.aliases import Progress
from qmoe.checkpoint import (
    find_checkpoint,
    read_config,
    read_side_files,
    read_stop_tokens,
    saved_dtype,
)
from qmoe.models import FAMILIES, RepetitionPenalty, Sampler, check_logits, family_of, is_recurrent

_CHUNK = 512  # prompt tokens in a call


class Outline(NamedTuple):
    """What is known of a model before it is loaded."""

    model_type: str
    vocab_size: int
    recurrent: bool


def find(source: str, revision: str | None = None, mmap: bool = False) -> Path:
    """The folder of a checkpoint that can take one of the routes, downloaded if need be."""
    folder = find_checkpoint(source, revision, check=outline, mmap=mmap)
    if not needs_transformers(folder):
        return folder
    outline(folder)  # only a download has been checked
    return find_checkpoint(source, revision, whole=True)


def needs_transformers(folder: Path) -> bool:
    return str(read_config(folder).get("model_type")) not in FAMILIES


def outline(folder: Path) -> Outline:
    """It raises if neither route is open."""
    config = read_config(folder)
    if not needs_transformers(folder) or not isinstance(kind := config.get("model_type"), str):
        family = family_of(config.get("model_type"))
        decoder = family.read_config(config)
        return Outline(family.model_type, decoder.vocab_size, is_recurrent(decoder))
    lacking = f"model_type {kind!r} is not supported by qmoe's decoder"
    if not importlib.util.find_spec("transformers"):
        raise ImportError(f"{lacking}; to run it in transformers, install qmoe with its hf extra")
    import transformers

    if kind not in transformers.CONFIG_MAPPING:
        raise ValueError(f"{lacking}, nor by transformers {transformers.__version__}")
    described = transformers.AutoConfig.for_model(**config)
    vocab_size = getattr(described.get_text_config(), "vocab_size", None)
    if described.is_encoder_decoder or not vocab_size:
        raise ValueError(f"{lacking}, and is not a model that continues a text")
    return Outline(kind, vocab_size, False)


def load_in_transformers(folder: Path, scheme: qmoe.Scheme | None = None, **options: Any) -> Any:
    """As `qmoe.load`: in its dtype, and with the stop tokens and tokenizer files that it keeps."""
    from transformers.utils import logging

    from qmoe.hf import from_pretrained

    options["dtype"] = options.get("dtype") or saved_dtype(read_config(folder))
    previous = logging.set_tqdm_hook(lambda bar, args, kw: bar(*args, **kw | {"disable": True}))
    try:
        model = from_pretrained(folder, scheme, **options)
    finally:
        logging.set_tqdm_hook(previous)
    model._side_files = read_side_files(folder)
    model.stop_tokens = read_stop_tokens(model._side_files)
    return model.requires_grad_(False)


def is_in_transformers(model: object) -> bool:
    return hasattr(model, "generation_config")


def new_cache(
    model: nn.Module, batch_size: int, capacity: int | None = None, dtype: torch.dtype | None = None
) -> Any:
    """A `KVCache`, or its like for a transformers model."""
    if not is_in_transformers(model):
        return qmoe.KVCache(batch_size, dtype=dtype, capacity=capacity)
    from qmoe.hf import Continuation

    return Continuation(model, batch_size)


def generate(model: nn.Module, ids: Any, limit: int, **options: Any) -> Iterator[Tensor]:
    """`qmoe.generate`, on either route."""
    if not is_in_transformers(model):
        return qmoe.generate(model, ids, limit, **options)
    ids = torch.atleast_2d(torch.as_tensor(ids))
    return _continued(ids, limit, options.pop("cache", None) or new_cache(model, 1), **options)


def _continued(
    ids: Tensor,
    limit: int,
    cache: Any,
    logits_processor: RepetitionPenalty | None = None,
    stop_tokens: Collection[int] = (),
    progress: Progress | None = None,
    **filters: Any,
) -> Iterator[Tensor]:
    """With qmoe's sampler, so that the flags and a seed mean what they do for the decoder."""
    sample, length = Sampler(**filters), ids.shape[1]
    size = _CHUNK if cache.resumes else length
    for start in range(0, length, size):
        logits = cache.read(ids[:, start : start + size])
        if progress:
            progress(min(start + size, length), length)
    for count in range(1, limit + 1):
        scores = logits.float()
        if logits_processor:
            scores = logits_processor(ids.to(scores.device), scores)
        tokens, peaks = sample(scores)
        check_logits(peaks, scores.device)
        yield (tokens := tokens.to(ids.device))
        if count == limit or int(tokens[0]) in stop_tokens:
            return
        ids, logits = torch.cat([ids, tokens[:, None]], dim=1), cache.read(tokens[:, None])
