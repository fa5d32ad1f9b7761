"""One safetensors file for a model that a user assembled: its tensors, schemes and ties."""

import json
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor, nn

from qmoe._runtime.aliases import Json, PathLike
from qmoe._runtime.modules import uncompiled
from qmoe.checkpoint._foreign import NameMap, load_checkpoint
from qmoe.checkpoint._loader import Loader, Slot, check_buffers, real_device
from qmoe.checkpoint._safetensors import write_tensors
from qmoe.checkpoint._settings import check_settings, record_settings
from qmoe.checkpoint._source import CONFIG, check_format_version, parse_json
from qmoe.checkpoint._staging import staged_file
from qmoe.checkpoint._targets import file_target
from qmoe.checkpoint._tensors import TensorFiles, name_some
from qmoe.formats import TENSORS, Scheme
from qmoe.layers import (
    Experts,
    LinearWeightQuant,
    QuantEmbedding,
    QuantGroupedExperts,
    QuantModule,
    QuantStepwiseExperts,
    as_parameters,
)
from qmoe.quantization import (
    blank,
    converted,
    convertible,
    mark_smoothing,
    smoothing_of,
    stored_smoothing,
)

FORMAT_VERSION = 2  # which adds table codings
_EXPERTS = (QuantGroupedExperts, QuantStepwiseExperts)
Modules = dict[str, nn.Module]


def save_weights(module: nn.Module, path: PathLike) -> None:
    """Write the state_dict of `module`, with each layer's scheme and which tensors are tied.

    Settings that give tensors their meaning, such as the experts' activation, are recorded too.
    The file appears whole or not at all, and replaces only one that `save_weights` wrote.
    Tied tensors are stored once.
    """
    target, module = file_target(path, "qmoe", "weights from save_weights"), uncompiled(module)
    tensors: dict[str, Tensor] = {}
    ties: dict[str, str] = {}
    first_names: dict[object, str] = {}
    for name, tensor in module.state_dict().items():
        if not isinstance(tensor, Tensor) or tensor.is_meta:
            raise ValueError(f"{name}: expected a tensor with values, so there is nothing to save")
        view = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        if tensor.numel() and first_names.setdefault(view, name) != name:
            ties[name] = first_names[view]
        else:
            tensors[name] = tensor
    modules = dict(module.named_modules(remove_duplicate=False))
    schemes = (layer.scheme for layer in modules.values() if isinstance(layer, QuantModule))
    version = FORMAT_VERSION if any(scheme and scheme.coding.levels for scheme in schemes) else 1
    record = {"format_version": version, "layers": _describe(modules), "ties": ties}
    record["settings"] = record_settings(modules)
    if smoothing := smoothing_of(module):
        record["smoothing"] = smoothing
    with staged_file(target) as staging:
        write_tensors(staging, tensors, qmoe=json.dumps(record))


def _describe(modules: Modules) -> dict[str, Json]:
    layers: dict[str, Json] = {}
    for name, layer in modules.items():
        if isinstance(layer, (QuantModule, *_EXPERTS)) and layer.scheme is not None:
            layers[name] = {"scheme": layer.scheme.name}
            if isinstance(layer, QuantModule):
                layers[name]["in_features"] = layer.quant_weight.in_features
            if isinstance(layer, QuantEmbedding):
                layers[name]["dtype"] = str(layer.dtype).removeprefix("torch.")
    return layers


def load_weights(
    module: nn.Module,
    path: PathLike,
    names: NameMap | None = None,
    *,
    ignore: str | Iterable[str] = (),
    activations: str | None = None,
    revision: str | None = None,
) -> None:
    """Load weights into `module`, which may be float, quantized or on the meta device.

    Layers that arrive quantized become so, with the file's scheme, and tied tensors are tied again.
    Float tensors keep the module's dtype and device, or on the meta device take the file's dtype
    and go to the CPU. If anything does not fit, nothing is changed.

    A file from `save_weights` is refused by layers with other settings, such as `activation`.
    A checkpoint's config is not compared with these: build the module as the config says.

    Args:
        path: a file from `save_weights`, or a checkpoint in any format that `qmoe.load` reads, of
            any family. The other arguments are for such a checkpoint.
        names: parts of the module's names -> the checkpoint's, as in ``{"blocks": "layers"}``.
            The key ``""`` gives a prefix. A function of the whole name serves too.
        ignore: shell-style patterns for the checkpoint's tensors that the module has no use for.
        activations, revision: as for `qmoe.load`.
    """
    file, module = Path(path).expanduser(), uncompiled(module)
    options = names is not None or ignore or activations
    if file.is_file() or file.suffix == ".safetensors":
        if revision is not None:
            raise ValueError(f"revision: is for a name on huggingface.co, but {path} is a file")
        with TensorFiles([file]) as files:
            ours, described = "qmoe" in files.metadata, file.with_name(CONFIG).is_file()
            same_names = files.unused == module.state_dict().keys()
            if ours and options:
                raise ValueError(
                    f"{file}: is from save_weights, and takes no names, ignore or activations"
                )
            if ours or not (options or (described and not same_names)):
                return _load_state(module, files, file)
    load_checkpoint(module, path, names, ignore, activations, revision)


def _load_state(root: nn.Module, files: TensorFiles, file: Path) -> None:
    record: Json = {"layers": {}, "ties": {}}
    if "qmoe" in files.metadata:
        record = parse_json(files.metadata["qmoe"], file)
        check_format_version(record, FORMAT_VERSION, file)
    loader = Loader(root, files)
    modules, slots = _plan_layers(loader, record)
    _plan_tensors(loader, slots, record["ties"], record.get("settings", {}))
    loader.run()
    if "format_version" in record:  # a plain state_dict does not say
        mark_smoothing(root, stored_smoothing(record))
    for name, described in record["layers"].items():
        layer, codes = modules[name], f"{name}.weight".lstrip(".")
        if isinstance(layer, QuantEmbedding) and slots[codes].device is None:  # it was on meta
            layer.dtype = getattr(torch, described["dtype"])


def _check_settings(root: nn.Module, modules: Modules, stored: dict[str, Json]) -> None:
    for name in stored:
        check_settings(name, modules.get(name), stored[name])
    for name, layer in modules.items():
        if isinstance(layer, Experts) and name not in stored:
            if not isinstance(own := root.get_submodule(name), Experts):
                continue  # it has transformers' interface, and its own code says what it computes
            # Early files hold transformers' experts of any kind unrecorded; their config decides.
            parent = modules[name.removesuffix(".base").rpartition(".")[0]]
            classes = type(parent).__mro__ + type(own).__mro__
            if not any(cls.__module__.startswith("transformers") for cls in classes):
                check_settings(name, layer, None)
        elif name not in stored:
            check_settings(name, layer, None)


def _plan_layers(loader: Loader, record: Json) -> tuple[Modules, dict[str, Slot]]:
    """The modules and tensors that the model will have, once its layers have the file's schemes."""
    modules = dict(loader.root.named_modules(remove_duplicate=False))
    state = loader.root.state_dict(keep_vars=True)
    check_buffers(loader.root, state)
    schemes = {name: Scheme.parse(layer["scheme"]) for name, layer in record["layers"].items()}
    floats = {n: s for n, s in schemes.items() if n and convertible(modules.get(n))}
    devices = {name: real_device(modules[name]) for name in schemes.keys() & modules.keys()}
    loader.layers = converted(modules, floats, lambda name, w, s: blank(name, w.to("meta"), s))
    for name, new in loader.layers.items():
        for key in modules[name].state_dict(prefix=f"{name}."):
            del state[key]
        state |= new.state_dict(prefix=f"{name}.", keep_vars=True)
        parts = dict(new.named_modules(prefix=name, remove_duplicate=False))
        modules |= parts
        devices |= dict.fromkeys(parts, devices[name])
    if "format_version" in record:  # a plain state_dict says nothing of settings
        _check_settings(loader.root, modules, record.get("settings", {}))

    for name, scheme in schemes.items():
        layer = modules.get(name)
        if isinstance(layer, _EXPERTS):
            continue  # its two projections are described too
        if not isinstance(layer, QuantModule) or layer.scheme is None:
            raise ValueError(
                f"{name or 'module'}: the file has a {scheme} layer here, and the model has "
                f"{'nothing' if layer is None else f'a {type(layer).__name__} that cannot take it'}"
            )
        weight = layer.quant_weight
        if weight.in_features != (k := record["layers"][name]["in_features"]):
            raise ValueError(f"{name}: expected {weight.in_features} input features, got {k}")
        if layer.scheme != scheme:
            like = torch.empty(weight.shape, device="meta")
            weight = as_parameters(blank(name.rpartition(".")[2], like, scheme))
            loader.weights[layer] = weight
            for attribute, field in zip(QuantModule._exact, TENSORS, strict=True):
                state[f"{name}.{attribute}".lstrip(".")] = getattr(weight, field)

    slots = {}
    for name, tensor in state.items():
        path, _, attribute = name.rpartition(".")
        if tensor is not None:
            owner = modules[path] if path in modules else loader.root.get_submodule(path)
            slots[name] = Slot(owner, attribute, tensor, devices.get(path))
    return modules, slots


def _plan_tensors(
    loader: Loader, slots: dict[str, Slot], ties: dict[str, str], settings: Json
) -> None:
    files = loader.files
    stored = files.unused | ties.keys()
    if missing := slots.keys() - stored:
        hint = "; quantize after loading a float file" * any("antiquant" in n for n in missing)
        raise ValueError(f"{name_some(missing)}: in the model but not in the file{hint}")
    if extra := stored - slots.keys():
        raise ValueError(f"{name_some(extra)}: in the file but not in the model")

    tied: dict[str, list[Slot]] = defaultdict(list)
    sources: dict[tuple[nn.Module, str], str] = {}
    for name, slot in slots.items():
        (owner, attribute, old, _), source = slot, ties.get(name, name)
        if (other := sources.setdefault((owner, attribute), source)) != source:
            raise ValueError(
                f"{name}: the model shares this layer with {other}, and the file does not"
            )
        dtype = files.dtype(source)
        # Users of Ascend's layer replace its tensors by others of any form; it checks them in use.
        free = isinstance(owner, LinearWeightQuant) and (
            name.rpartition(".")[0] in settings
            or (owner.scheme is None and attribute != "weight")
            or (dtype, old.dtype) == (torch.int32, torch.uint8)
        )
        # int4's offsets start as int8, and a user may have replaced them by fractions.
        floats = old.is_floating_point() or attribute == "antiquant_offset"
        if not free:
            if (shape := files.shape(source)) != old.shape:
                raise ValueError(f"{name}: expected shape {list(old.shape)}, got {list(shape)}")
            if dtype != old.dtype and not (floats and dtype.is_floating_point):
                raise ValueError(f"{name}: expected dtype {old.dtype}, got {dtype}")
        tied[source].append(slot)
    # The largest first, while there is most room for the copy that reading makes.
    for source in sorted(tied, key=files.nbytes, reverse=True):
        loader.plan_tensor(source, tied[source], stream=True)
