"""The checkpoints in tests/fixtures, which other packages packed, and two modules of each."""

from support.helpers import FIXTURES

NAMES = sorted(path.parent.name for path in FIXTURES.glob("*/expected.safetensors"))
EXPERTS, ATTENTION = "model.layers.0.mlp.experts", "model.layers.0.self_attn"
