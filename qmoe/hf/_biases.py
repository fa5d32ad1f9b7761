"""The biases that msModelSlim's smoothing gives to layers whose family has none."""

from typing import Any

import torch
from torch import Tensor, nn

from qmoe.checkpoint import Checkpoint
from qmoe.hf._sources import Renamer


def add_stored_biases(model: Any, files: Checkpoint, rename: Renamer) -> None:
    """Give linear layers and norms an empty bias, where the checkpoint has one that is not zero."""
    if not (files.reader and files.reader.adds_biases):
        return
    for name in [name for name in files.unused if name.endswith(".bias")]:
        weight, converter, _ = rename(name.removesuffix("bias") + "weight")
        if converter or weight not in rename.state or rename(name)[0] in rename.state:
            continue
        layer, like = model.get_submodule(weight.rpartition(".")[0]), rename.state[weight]
        if not files.read_finite(name).any():
            continue
        files.unused.add(name)
        if (is_norm := type(layer).__name__.endswith("RMSNorm")) or type(layer) is nn.Linear:
            layer.bias = nn.Parameter(torch.empty(len(like), dtype=like.dtype, device="meta"))
        if is_norm:
            layer.register_forward_hook(_add_bias)
    rename.state = model.state_dict()


def _add_bias(norm: Any, inputs: Any, output: Tensor) -> Tensor:
    return output + norm.bias.to(output.dtype)
