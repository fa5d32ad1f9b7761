"""Calibrating a transformers model on text, as `qmoe.load` does the decoder."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from qmoe._runtime.aliases import Progress
from qmoe.checkpoint import read_side_files, with_activations
from qmoe.formats import Scheme
from qmoe.hf._config import QmoeConfig
from qmoe.hf._files import device_of, fetch, folder_of
from qmoe.quantization import Calibration, QuantizeReport, quantize, token_windows
from qmoe.text import TOKENIZER_FILES

_BESIDE_A_TOKENIZER = ("tokenizer_config.json", "merges.txt", "chat_template.jinja")


class Batches(NamedTuple):
    """What to call the model with, and how many tokens of text that holds if it was text."""

    calibration: Calibration
    tokens: int | None = None


def as_batches(model: Any, calibration: Calibration, folder: Path, options: Any) -> Batches:
    """Dicts of keyword arguments pass as they are. `options` are as for `fetch`."""
    data = calibration.data
    if isinstance(data[0] if isinstance(data, Sequence) and data else data, Mapping):
        return Batches(calibration)
    fetch(TOKENIZER_FILES + _BESIDE_A_TOKENIZER, options)
    windows, tokens = token_windows(_reader(model, folder), calibration)
    device = device_of(options)
    batches: Any = [{"input_ids": ids.to(device), "use_cache": False} for ids in windows]
    return Batches(Calibration(batches, smooth=calibration.smooth), tokens)


def text_reader(model: Any) -> Any:
    """As `_reader`, for a model that has been loaded."""
    source, revision = model.name_or_path, getattr(model.config, "_commit_hash", None)
    if not source:
        raise ValueError("module: came from no checkpoint, so it has no tokenizer; give it batches")
    options = SimpleNamespace(
        pretrained_model_name_or_path=source, download_kwargs={"revision": revision}
    )
    fetch(TOKENIZER_FILES + _BESIDE_A_TOKENIZER, options)
    return _reader(model, folder_of([source], options))


def _reader(model: Any, folder: Path) -> Any:
    """What stands for a `Decoder` when text is cut into windows."""
    vocab_size = model.config.get_text_config().vocab_size
    config = SimpleNamespace(vocab_size=vocab_size, model_type=model.config.model_type)
    return SimpleNamespace(config=config, _side_files=read_side_files(folder))


def calibrate(
    model: Any, config: QmoeConfig, batches: Batches, progress: Progress | None
) -> QuantizeReport:
    """Quantize a model that was loaded in float."""

    def parsed(name: Any) -> Scheme | None:
        return None if name is None else with_activations(Scheme.parse(name), config.activations)

    overrides: Any = {pattern: parsed(name) for pattern, name in config.overrides}
    options: Any = {"calibration": batches.calibration, "progress": progress}
    report = quantize(
        model, parsed(config.scheme), skip=config.skip, overrides=overrides, **options
    )
    assert report.calibration is not None
    return replace(report, calibration=replace(report.calibration, tokens=batches.tokens))
