"""Checking a scheme against a target from a config and headers alone, before any weight is read."""

from pathlib import Path

import torch
from torch import nn

from qmoe._runtime.aliases import Json
from qmoe.checkpoint._checkpoint import Checkpoint
from qmoe.checkpoint._contents import expert_names
from qmoe.checkpoint._schemes import with_activations
from qmoe.checkpoint._summary import summarize
from qmoe.checkpoint._vllm.rules import Layer, check_layers, check_scheme, is_vllm, stays_float
from qmoe.formats import Scheme
from qmoe.layers import GroupedExperts
from qmoe.models import FAMILIES, Decoder
from qmoe.quantization import Overrides, make_plan, planned_layers

_ANY_EXPERT = {"mlp.experts.0.up_proj": Layer(None, 1024, 1024)}


def check_packed_for_target(target: str | None, folder: Path, activations: str | None) -> None:
    """Refuse a checkpoint whose experts are in a scheme that `target` does not take."""
    if not is_vllm(target):
        return
    with Checkpoint(folder) as files:
        experts = summarize(files).get("experts")
    for scheme in experts.formats if experts else ():
        if isinstance(scheme, Scheme):
            check_scheme("", with_activations(scheme, activations), _ANY_EXPERT)


def overrides_for_target(
    target: str | None,
    config: Json,
    scheme: str | Scheme | None,
    overrides: Overrides | None = None,
) -> Overrides | None:
    """`overrides`, and more that leave in float what `target` needs so; or what `save` would raise.

    Of a family that the decoder lacks, only the scheme itself is checked.

    Args:
        config: the config.json of a float checkpoint.
    """
    if not is_vllm(target) or not (scheme or overrides):
        return overrides
    if not (family := FAMILIES.get(config.get("model_type", ""))):
        if scheme:
            check_scheme("", Scheme.parse(scheme), _ANY_EXPERT)
        return overrides
    with torch.device("meta"):
        model = Decoder(family.read_config(config))
    schemes = make_plan(model, scheme, (), overrides).schemes
    layers = {}
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear):
            layers[family.disk_names(name)[0]] = Layer(schemes.get(name), *layer.weight.shape)
        elif isinstance(layer, GroupedExperts):
            _, n, k = layer.down_proj.shape
            for part in family.projections:
                found = Layer(schemes.get(name), k, n)
                if part == family.projections[-1]:
                    found = Layer(schemes.get(f"{name}.down_proj", found.scheme), n, k)
                layers[expert_names(family, name, layer, [part])[0]] = found
    check_layers(family.model_type, layers)
    planned = planned_layers(schemes)
    others = (n for n in planned if not isinstance(model.get_submodule(n), GroupedExperts))
    floats = [n for n in others if stays_float(family.model_type, family.disk_names(n)[0])]
    return {**(overrides or {}), **dict.fromkeys(floats)}
