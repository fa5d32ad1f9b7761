"""One safetensors file for a model's LoRA adapters."""

import json
import warnings
from pathlib import Path

from torch import Tensor, nn

from qmoe._runtime.aliases import Json, PathLike
from qmoe._runtime.checks import FLOATS
from qmoe._runtime.modules import uncompiled
from qmoe.checkpoint._loader import Loader, Slot
from qmoe.checkpoint._profile import differs, profile
from qmoe.checkpoint._safetensors import write_tensors
from qmoe.checkpoint._settings import check_settings, record_settings
from qmoe.checkpoint._source import check_format_version, parse_json
from qmoe.checkpoint._staging import staged_file
from qmoe.checkpoint._targets import file_target
from qmoe.checkpoint._tensors import TensorFiles, name_some
from qmoe.layers import Experts, LoRA, LoRAExperts, expert_projections, replace_modules
from qmoe.lora import adaptable, adapter_for, adapters_of, install

FORMAT_VERSION = 4  # 1 has no profiles, 2 no settings, and 3 no targets
_KEY = "qmoe_lora"


def save_lora(module: nn.Module, path: PathLike) -> None:
    """Write the adapters of `module`, and nothing else. The file appears whole or not at all."""
    target = file_target(path, _KEY, "adapters")
    if not (adapters := adapters_of(uncompiled(module))):
        raise ValueError("module: has no adapters; qmoe.add_lora adds them")
    tensors = _parameters(adapters)
    layers = {
        name: {"rank": layer.rank, "alpha": layer.alpha, "profile": profile(layer.base)}
        for name, layer in adapters.items()
    }
    record: Json = {"format_version": 2, "layers": layers}  # the oldest that can hold them
    bases = {name: a.base for name, a in adapters.items() if isinstance(a.base, Experts)}
    if settings := record_settings(bases):
        record |= {"format_version": 3, "settings": settings}
    if targets := {name: some for name, a in adapters.items() if (some := _some_targets(a))}:
        record |= {"format_version": FORMAT_VERSION, "targets": targets}
    with staged_file(target) as staging:
        write_tensors(staging, tensors, **{_KEY: json.dumps(record)})


def load_lora(module: nn.Module, path: PathLike) -> None:
    """Give `module` the adapters in a file from `save_lora`, and freeze all else.

    Layers that have an adapter of the same shape keep its parameters, so an optimizer stays valid.
    Experts must have the `activation` and `gated` of those that the adapters were trained on.
    If anything does not fit, nothing is changed.
    """
    file, module = Path(path).expanduser(), uncompiled(module)
    present, bare = adapters_of(module), adaptable(module)
    with TensorFiles([file]) as files:
        if _KEY not in files.metadata:
            raise ValueError(f"{file}: was not written by qmoe.save_lora")
        record = parse_json(files.metadata[_KEY], file)
        check_format_version(record, FORMAT_VERSION, file)
        layers = record["layers"]
        if unknown := layers.keys() - present.keys() - bare.keys():
            raise ValueError(
                f"{name_some(unknown)}: in the file, but not layers that the model can adapt"
            )
        # Before version 4, a target such as "*.gate_proj" did not reach the routed experts.
        older, extra = record["format_version"] < 4, present.keys() - layers.keys()
        idle = {name: present[name].base for name in extra if older and _is_idle(present[name])}
        if stale := extra - idle.keys():
            raise ValueError(
                f"{name_some(stale)}: adapted in the model but not in the file; "
                "call qmoe.remove_lora first"
            )

        by_base: dict[nn.Module, LoRA] = {}  # a shared layer shares its adapter
        adapters = {}
        for name, options in layers.items():
            adapter = present.get(name)
            base = bare[name] if adapter is None else adapter.base
            check_settings(name, base, record.get("settings", {}).get(name))
            rank, targets = options["rank"], record.get("targets", {}).get(name)
            if adapter is None or (adapter.rank, _some_targets(adapter)) != (rank, targets):
                adapter = adapter_for(base, rank, options["alpha"], targets)
            adapters[name] = by_base.setdefault(base, adapter)
        loader = Loader(module, files)
        for name, target in _parameters(adapters).items():
            path, _, attribute = name.rpartition(".")
            files.claim(name, target.shape, FLOATS)
            loader.plan_tensor(name, [Slot(adapters[path], attribute, target)])
        files.check_all_used()

        profiles = {name: layer["profile"] for name, layer in layers.items() if "profile" in layer}
        if others := [name for name in profiles if differs(adapters[name].base, profiles[name])]:
            warnings.warn(
                f"{file}: was trained on other weights in {name_some(others)}, so results will be "
                "wrong. Calibration rescales channels unless it has smooth=False",
                stacklevel=2,
            )
        loader.run()
    for name, adapter in adapters.items():
        adapter.alpha = float(layers[name]["alpha"])
    if idle:
        warnings.warn(
            f"{file}: has no adapters for {name_some(idle)}, whose untrained ones are removed",
            stacklevel=2,
        )
        replace_modules(module, idle)
    install(module, adapters)


def _is_idle(adapter: LoRA) -> bool:
    """Whether it is one of experts, and adds nothing yet."""
    factors = adapter.named_parameters(recurse=False)
    seconds = (factor for name, factor in factors if name.endswith("_B"))
    return isinstance(adapter, LoRAExperts) and not any(factor.any() for factor in seconds)


def _some_targets(adapter: LoRA) -> list[str] | None:
    """The projections of experts that are adapted, unless all are."""
    if isinstance(adapter, LoRAExperts) and adapter.targets != expert_projections(adapter.base):
        return list(adapter.targets)
    return None


def _parameters(adapters: dict[str, LoRA]) -> dict[str, Tensor]:
    parameters: dict[str, Tensor] = {
        name: parameter
        for prefix, adapter in adapters.items()
        for name, parameter in adapter.named_parameters(prefix, recurse=False)
    }
    if empty := [name for name, parameter in parameters.items() if parameter.is_meta]:
        raise ValueError(f"{name_some(empty)}: on the meta device; load the model's weights first")
    return parameters
