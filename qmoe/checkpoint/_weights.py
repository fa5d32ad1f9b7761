"""One safetensors file for a model that a user assembled: its tensors, schemes and ties."""

import contextlib
import copy
import json
from collections.abc import Container, Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from qmoe._runtime.aliases import Json, PathLike
from qmoe._runtime.modules import uncompiled
from qmoe.checkpoint._foreign import NameMap, load_checkpoint
from qmoe.checkpoint._source import CONFIG, check_format_version, parse_json
from qmoe.checkpoint._staging import file_target, staged_file, write_tensors
from qmoe.checkpoint._tensors import TensorFiles, name_some
from qmoe.formats import Scheme
from qmoe.functional import HIFLOAT8
from qmoe.layers import (
    ExactModule,
    LinearWeightQuant,
    LoRA,
    QuantEmbedding,
    QuantGroupedExperts,
    QuantModule,
    QuantStepwiseExperts,
    SwiGLUQuant,
)
from qmoe.quantization import blank, converted, convertible, swap_modules

FORMAT_VERSION = 1
_SLOTS = ("_parameters", "_buffers", "_modules", "_state_dict_pre_hooks")
_EXPERTS = (QuantGroupedExperts, QuantStepwiseExperts)


def save_weights(module: nn.Module, path: PathLike) -> None:
    """Write the state_dict of `module`, with each layer's scheme and which tensors are tied.

    The file appears whole or not at all. Tied tensors are stored once.
    """
    target, module = file_target(path), uncompiled(module)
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
    record = {"format_version": FORMAT_VERSION, "layers": _describe(module), "ties": ties}
    record["settings"] = _settings(module)
    with staged_file(target) as staging:
        write_tensors(staging, tensors, qmoe=json.dumps(record))


def _describe(module: nn.Module) -> dict[str, Json]:
    layers: dict[str, Json] = {}
    for name, layer in module.named_modules(remove_duplicate=False):
        if isinstance(layer, (QuantModule, *_EXPERTS)) and layer.scheme is not None:
            layers[name] = {"scheme": layer.scheme.name}
            if isinstance(layer, QuantModule):
                layers[name]["in_features"] = layer.quant_weight.in_features
            if isinstance(layer, QuantEmbedding):
                layers[name]["dtype"] = str(layer.dtype).removeprefix("torch.")
    return layers


def _settings(module: nn.Module) -> dict[str, Json]:
    """What gives a layer's tensors their meaning, but cannot be seen from their shapes."""
    found: dict[str, Json] = {}
    for name, layer in module.named_modules(remove_duplicate=False):
        if isinstance(layer, LinearWeightQuant) and layer.scheme is None:
            found[name] = {
                "in_features": layer.in_features,
                "out_features": layer.out_features,
                "antiquant_group_size": layer.antiquant_group_size,
                "hifloat8": layer.weight_dtype == HIFLOAT8,
            }
        elif isinstance(layer, SwiGLUQuant):
            found[name] = {
                "bits": layer.bits,
                "gate": layer.gate,
                "clamp": layer.clamp and list(layer.clamp),
            }
        elif isinstance(layer, LoRA):
            found[name] = {"alpha": layer.alpha}
    return found


def _check_settings(module: nn.Module, stored: dict[str, Json]) -> None:
    found = _settings(module)
    for name, settings in stored.items():
        for key, value in settings.items():
            if name not in found or found[name].get(key) != value:
                raise ValueError(
                    f"{name or 'module'}: the file has {key} = {value}, and the model has "
                    f"{found[name].get(key) if name in found else 'another kind of layer'}"
                )


def load_weights(
    module: nn.Module,
    path: PathLike,
    names: NameMap | None = None,
    *,
    ignore: str | Iterable[str] = (),
    activations: str | None = None,
) -> None:
    """Load weights into `module`, which may be float, quantized or on the meta device.

    Layers that arrive quantized become so, with the file's scheme, and tied tensors are tied again.
    Float tensors keep the module's dtype and device, or on the meta device take the file's dtype
    and go to the CPU. If anything does not fit, nothing is changed.

    Args:
        path: a file from `save_weights`, or a checkpoint in any format that `qmoe.load` reads, of
            any family. The other arguments are for such a checkpoint.
        names: parts of the module's names -> the checkpoint's, as in ``{"blocks": "layers"}``.
            The key ``""`` gives a prefix. A function of the whole name serves too.
        ignore: shell-style patterns for the checkpoint's tensors that the module has no use for.
        activations: as for `qmoe.load`.
    """
    file, module = Path(path).expanduser(), uncompiled(module)
    options = names is not None or ignore or activations
    if file.is_file() or file.suffix == ".safetensors":
        with TensorFiles([file]) as files:
            ours, described = "qmoe" in files.metadata, file.with_name(CONFIG).is_file()
            same_names = files.unused == module.state_dict().keys()
        if ours and options:
            raise ValueError(
                f"{file}: is from save_weights, and takes no names, ignore or activations"
            )
        if ours or not (options or (described and not same_names)):
            return _load_state(module, file)
    load_checkpoint(module, path, names, ignore, activations)


def _load_state(module: nn.Module, file: Path) -> None:
    with TensorFiles([file]) as files:
        record: Json = {"layers": {}, "ties": {}}
        if "qmoe" in files.metadata:
            record = parse_json(files.metadata["qmoe"], file)
            check_format_version(record, FORMAT_VERSION, file)
        _check_settings(module, record.get("settings", {}))
        with _undone_on_error(module):
            _adopt_schemes(module, record["layers"])
            targets = _place(module, files, record["ties"], record.get("settings", {}))
        with torch.no_grad():
            for name, target in targets.items():
                target.copy_(files.read(name))


@contextlib.contextmanager
def _undone_on_error(root: nn.Module) -> Iterator[None]:
    """Restores which modules, tensors and attributes `root` has; not the tensors' values."""
    before = [
        (m, {k: copy.copy(v) if k in _SLOTS else v for k, v in vars(m).items()})
        for m in root.modules()
    ]
    try:
        yield
    except BaseException:
        for module, attributes in before:
            vars(module).clear()
            vars(module).update(attributes)
        raise


def _adopt_schemes(root: nn.Module, described: dict[str, Json]) -> None:
    """Give the layers the form that they have in the file, still without values."""
    modules = dict(root.named_modules(remove_duplicate=False))
    schemes = {name: Scheme.parse(layer["scheme"]) for name, layer in described.items()}
    floats = {n: s for n, s in schemes.items() if n and convertible(modules.get(n))}
    swap_modules(root, converted(modules, floats, blank))

    modules = dict(root.named_modules(remove_duplicate=False))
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
        if weight.in_features != (k := described[name]["in_features"]):
            raise ValueError(f"{name}: expected {weight.in_features} input features, got {k}")
        if layer.scheme != scheme:
            like = weight.codes.new_empty(()).expand(weight.shape)
            layer._set_weight(blank(name.rpartition(".")[2], like, scheme))
        if isinstance(layer, QuantEmbedding) and weight.codes.is_meta:
            layer.dtype = getattr(torch, described[name]["dtype"])


def _place(
    root: nn.Module, files: TensorFiles, ties: dict[str, str], described: Container[str]
) -> dict[str, Tensor]:
    """Give `root` one tensor for each in the file, and return them by the file's names."""
    state, stored = root.state_dict(keep_vars=True), files.unused | ties.keys()
    if missing := state.keys() - stored:
        hint = (
            "; quantize after loading a float file"
            if any("antiquant" in n for n in missing)
            else ""
        )
        raise ValueError(f"{name_some(missing)}: in the model but not in the file{hint}")
    if extra := stored - state.keys():
        raise ValueError(f"{name_some(extra)}: in the file but not in the model")

    targets: dict[str, Tensor] = {}
    taken: set[int] = set()
    sources: dict[tuple[nn.Module, str], str] = {}
    for name, current in state.items():
        path, _, attribute = name.rpartition(".")
        owner, source = root.get_submodule(path), ties.get(name, name)
        shape, dtype = files.shape(source), files.dtype(source)
        exact = isinstance(owner, ExactModule) and attribute in owner._exact
        if (other := sources.setdefault((owner, attribute), source)) != source:
            raise ValueError(
                f"{name}: the model shares this layer with {other}, and the file does not"
            )
        # Users of Ascend's layer replace its tensors by others of any form; it checks them in use.
        free = isinstance(owner, LinearWeightQuant) and (
            path in described
            or (owner.scheme is None and attribute != "weight")
            or (dtype, current.dtype) == (torch.int32, torch.uint8)
        )
        # int4's offsets start as int8, and a user may have replaced them by fractions.
        floats = dtype.is_floating_point and (
            current.is_floating_point() or attribute == "antiquant_offset"
        )
        if shape != current.shape and not free:
            raise ValueError(f"{name}: expected shape {list(current.shape)}, got {list(shape)}")
        if dtype != current.dtype and not (free or floats):
            raise ValueError(f"{name}: expected dtype {current.dtype}, got {dtype}")

        if source not in targets:
            dtype = dtype if exact or current.is_meta else current.dtype
            fits = (shape, dtype) == (current.shape, current.dtype) and not current.is_meta
            if fits and id(current) not in taken:
                targets[source] = current
            else:
                device = "cpu" if current.is_meta else current.device
                targets[source] = torch.empty(shape, dtype=dtype, device=device)
                if isinstance(current, nn.Parameter):
                    targets[source] = nn.Parameter(targets[source], current.requires_grad)
            taken.add(id(targets[source]))
        setattr(owner, attribute, targets[source])

    if empty := [name for name, buffer in root.named_buffers() if buffer.is_meta]:
        raise ValueError(
            f"{name_some(empty)}: on the meta device and not saved, since the buffer is not "
            "persistent; create it on a real device"
        )
    return targets
