"""Finding the layer for each tensor in PEFT's file, or refusing it."""

import re
from typing import Any

from torch import Tensor, nn

from qmoe._runtime.checks import FLOATS
from qmoe.checkpoint._adapter_names import LayerNames
from qmoe.checkpoint._peft.experts import ExpertUpdates, Update
from qmoe.checkpoint._peft.folder import FORMAT_VERSION, PEFT_PREFIX, RECORD, PeftFolder
from qmoe.checkpoint._peft.options import Options
from qmoe.checkpoint._saved_adapters import SavedAdapter, bases_of, check_smoothing
from qmoe.checkpoint._settings import check_settings
from qmoe.checkpoint._source import check_format_version, parse_json
from qmoe.checkpoint._tensors import TensorFiles, name_some
from qmoe.functional import quantize_weight
from qmoe.layers import Experts, LoRA, QuantModule

# Each further parameter of a module that is adapted wraps the adapter of the one before.
_FACTOR = re.compile(r"(?P<module>.+?)(?P<wrapped>(\.base_layer)*)\.lora_A\.weight")
_IN_EXPERTS = re.compile(r"(?P<experts>.+?)(\.(?P<expert>\d+))?\.(?P<matrix>\w+)")


def read_peft(module: nn.Module, folder: PeftFolder) -> dict[str, SavedAdapter]:
    """The adapters by the model's own names."""
    options, bases, names = Options(folder.config), bases_of(module), LayerNames(module)
    experts, saved = ExpertUpdates(options, names), {}
    with TensorFiles([folder.tensors]) as files:
        record = parse_json(files.metadata.get(RECORD, '{"format_version": 1}'), folder.tensors)
        check_format_version(record, FORMAT_VERSION, folder.tensors)
        unknown = []
        for found in filter(None, map(_FACTOR.fullmatch, sorted(files.unused))):
            theirs, depth = found["module"].removeprefix(PEFT_PREFIX), found["wrapped"].count(".")
            update = Update(found[0], theirs, *_factors(files, found[0]))
            inside = _IN_EXPERTS.fullmatch(names.current(theirs))
            if isinstance(base := bases.get(name := names.own(theirs)), Experts):
                experts.add_wrapper(name, base, update, depth)
            elif base is not None and not depth:
                if name in saved:
                    raise ValueError(f"{update.key}: adapts the same layer as another tensor")
                saved[name] = _of_matrix(update, options)
            elif inside and isinstance(base := bases.get(name := names.own(inside[1])), Experts):
                experts.add_module(name, base, update, inside["matrix"], inside["expert"])
            else:
                unknown.append(theirs)
        if unknown:
            raise ValueError(
                f"{name_some(set(unknown))}: in the file, but not layers that the model can adapt"
                + _advice(module, names, unknown)
            )
        _check_the_rest(module, names, files)
    if not (saved := saved | experts.adapters()):
        raise ValueError(f"{folder.tensors}: holds no adapters")

    for theirs, profile in record.get("profiles", {}).items():
        if (name := names.own(theirs)) in saved:
            check_settings(theirs, bases[name], record.get("settings", {}).get(theirs))
            saved[name] = saved[name]._replace(profile=profile)
    check_smoothing(module, saved, folder.config.parent, options.smoothing)
    return saved


def _factors(files: TensorFiles, key: str) -> tuple[Tensor, Tensor]:
    keys = key, key.removesuffix("A.weight") + "B.weight"
    for name in keys:
        files.claim(name, dtypes=FLOATS)
        if len(shape := files.shape(name)) != 2 or not all(shape):
            raise ValueError(f"{name}: expected a matrix, got shape {list(shape)}")
    return files.read_finite(keys[0]).float(), files.read_finite(keys[1]).float()


def _of_matrix(update: Update, options: Options) -> SavedAdapter:
    weight = f"{update.module}.weight"
    rank, alpha = options.rank_and_alpha(
        weight if options.names_parameter(weight) else update.module
    )
    return SavedAdapter(rank, alpha, None, {"lora_A": update.a, "lora_B": update.b})


def _advice(module: nn.Module, names: LayerNames, unknown: list[str]) -> str:
    """For layers that the checkpoint does have, since then the adapter is not another model's."""
    layers = {"lm_head", *dict(module.named_modules(remove_duplicate=False))}  # even if tied
    if all(names.own(name) in layers for name in unknown):
        return "; PEFT itself can, on a model from qmoe.hf.from_pretrained"
    return ""


def _check_the_rest(module: nn.Module, names: LayerNames, files: TensorFiles) -> None:
    """PEFT also saves whole tensors, such as the embedding. They must be the model's own."""
    if strange := [key for key in files.unused if ".lora_" in key]:
        raise ValueError(
            f"{name_some(strange)}: not a pair of factors for a linear layer, a router or experts, "
            "which is all that qmoe applies"
        )
    layers, changed = dict(module.named_modules(remove_duplicate=False)), []
    if layers.get("lm_head") is None and "embed_tokens" in layers:  # a decoder that ties them
        layers["lm_head"] = layers["embed_tokens"]
    for key in sorted(files.unused):
        path, _, attribute = (
            key.removeprefix(PEFT_PREFIX).replace(".base_layer", "").rpartition(".")
        )
        layer = layers.get(names.own(path))
        if not _holds(layer.base if isinstance(layer, LoRA) else layer, attribute, files.read(key)):
            changed.append(key)
    if changed:
        raise ValueError(
            f"{name_some(changed)}: saved whole, as modules_to_save, trained biases and added "
            "tokens are, and not what the model has; qmoe applies only low-rank updates, so merge "
            "this adapter into the float model with PEFT, and quantize that"
        )


def _holds(layer: Any, attribute: str, saved: Tensor) -> bool:
    """Whether the layer's tensor is `saved`, or was rounded from it, or the reverse."""
    if isinstance(layer, QuantModule) and attribute == "weight":
        weight = layer.quant_weight
        if saved.shape != weight.shape:
            return False
        rounded = quantize_weight(saved.to(weight.codes.device), weight.scheme)
        return rounded.dequantize().equal(weight.dequantize())
    if not isinstance(own := getattr(layer, attribute, None), Tensor):
        return False
    saved = saved.to(own.device)
    return own.equal(saved.to(own.dtype)) or saved.equal(own.to(saved.dtype))
