"""The checkpoints in tests/fixtures, which other packages packed, and what a loaded one holds."""

import json

from qmoe.layers import QuantModule
from support.helpers import FIXTURES

NAMES = sorted(path.parent.name for path in FIXTURES.glob("*/expected.safetensors"))
EXPERTS, ATTENTION = "model.layers.0.mlp.experts", "model.layers.0.self_attn"


def schemes(model):
    return {layer.scheme.name for layer in model.modules() if isinstance(layer, QuantModule)}


def version(folder):
    return json.loads((folder / "config.json").read_text())["qmoe"]["format_version"]
