"""Saving and loading a model's LoRA adapters, and qmoe's own file for them."""

import json
from pathlib import Path

from torch import nn

from qmoe._runtime.aliases import Json, PathLike
from qmoe._runtime.checks import FLOATS, check_choice
from qmoe._runtime.modules import uncompiled
from qmoe.checkpoint._adapter_names import LayerNames
from qmoe.checkpoint._peft import find_peft, read_peft, write_peft
from qmoe.checkpoint._safetensors import write_tensors
from qmoe.checkpoint._saved_adapters import (
    SavedAdapter,
    apply,
    bases_of,
    check_smoothing,
    describe_bases,
    factors_of,
    refuse_unknown,
    some_targets,
)
from qmoe.checkpoint._settings import check_settings
from qmoe.checkpoint._source import check_format_version, parse_json
from qmoe.checkpoint._staging import staged_file
from qmoe.checkpoint._targets import file_target
from qmoe.checkpoint._tensors import TensorFiles
from qmoe.layers import LoRA, LoRARouter
from qmoe.lora import adapters_of

# 1 has no profiles, 2 no settings, 3 no targets, and 4 no routers and only the model's own names.
FORMAT_VERSION = 5
_KEY = "qmoe_lora"


def save_lora(module: nn.Module, path: PathLike, *, format: str = "qmoe") -> None:
    """Write the adapters of `module`, and nothing else. They appear whole or not at all.

    Args:
        format: "qmoe" makes `path` a safetensors file. "peft" makes it a folder, which
            ``PeftModel.from_pretrained`` loads into the checkpoint's transformers model.
    """
    check_choice("format", format, ("qmoe", "peft"))
    _refuse_peft_layers(module := uncompiled(module), "save them with its save_pretrained")
    if not (adapters := adapters_of(module)):
        raise ValueError("module: has no adapters; qmoe.add_lora adds them")
    (write_peft if format == "peft" else _write)(module, adapters, path)


def load_lora(module: nn.Module, path: PathLike, *, revision: str | None = None) -> None:
    """Give `module` saved adapters, and freeze all else.

    Layers that have an adapter of the same shape keep its parameters, so an optimizer stays valid.
    Experts must have the `activation` and `gated` of those that the adapters were trained on.
    If anything does not fit, nothing is changed.

    Args:
        path: a file from `save_lora`, a folder in PEFT's format, or the name of such a folder on
            huggingface.co.
        revision: a branch, a tag or a commit, for such a name.
    """
    _refuse_peft_layers(module := uncompiled(module), "use its load_adapter, or unload it first")
    if folder := find_peft(path, revision):
        apply(module, read_peft(module, folder), path)
    else:
        saved = _read(module, file := Path(path).expanduser())
        # Before files had targets, one such as "*.gate_proj" did not reach the routed experts.
        apply(module, saved, file, lacks_experts=not any(one.targets for one in saved.values()))


def read_adapters(module: nn.Module, path: PathLike) -> dict[str, SavedAdapter]:
    """What `load_lora` would give `module`, which may still be on the meta device."""
    folder = find_peft(path, None)
    return read_peft(module, folder) if folder else _read(module, Path(path).expanduser())


def _refuse_peft_layers(module: nn.Module, advice: str) -> None:
    if any(hasattr(type(layer), "adapter_layer_names") for layer in module.modules()):
        raise ValueError(f"module: has PEFT's adapters; {advice}")


def _write(module: nn.Module, own: dict[str, LoRA], path: PathLike) -> None:
    target, names = file_target(path, _KEY, "adapters"), LayerNames(module)
    adapters = {names.in_checkpoint(name): adapter for name, adapter in own.items()}
    tensors = factors_of(adapters)
    profiles, settings = describe_bases(adapters)
    layers = {
        name: {"rank": layer.rank, "alpha": layer.alpha, "profile": profiles[name]}
        for name, layer in adapters.items()
    }
    record: Json = {"format_version": 2, "layers": layers}  # the oldest that can hold them
    if settings:
        record |= {"format_version": 3, "settings": settings}
    if targets := {name: some for name, a in adapters.items() if (some := some_targets(a))}:
        record |= {"format_version": 4, "targets": targets}
    if adapters.keys() != own.keys() or any(isinstance(a, LoRARouter) for a in own.values()):
        record |= {"format_version": FORMAT_VERSION}
    with staged_file(target) as staging:
        write_tensors(staging, tensors, **{_KEY: json.dumps(record)})


def _read(module: nn.Module, file: Path) -> dict[str, SavedAdapter]:
    """The adapters by the model's own names."""
    bases, names = bases_of(module), LayerNames(module)
    with TensorFiles([file]) as files:
        if _KEY not in files.metadata:
            raise ValueError(
                f"{file}: was not written by qmoe.save_lora; for PEFT's adapter, name the folder "
                "with its adapter_config.json"
            )
        record = parse_json(files.metadata[_KEY], file)
        check_format_version(record, FORMAT_VERSION, file)
        own = {name: names.own(name) for name in record["layers"]}
        refuse_unknown(name for name in own if own[name] not in bases)
        saved = {}
        for name, layer in record["layers"].items():
            check_settings(name, bases[own[name]], record.get("settings", {}).get(name))
            targets = record.get("targets", {}).get(name)
            saved[own[name]] = SavedAdapter(
                layer["rank"], layer["alpha"], targets, {}, layer.get("profile")
            )
        for key in sorted(files.unused):
            name, _, factor = key.rpartition(".")
            if name in own:
                files.claim(key, dtypes=FLOATS)
                saved[own[name]].factors[factor] = files.read(key)
        files.check_all_used()
    check_smoothing(module, saved, file, {})
    return saved
