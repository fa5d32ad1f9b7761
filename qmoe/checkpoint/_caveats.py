"""What transformers 5.27 makes of a saved folder when `qmoe.hf` has not been imported."""

from collections.abc import Mapping

from qmoe.checkpoint._writer import is_expert
from qmoe.formats import QuantWeight
from qmoe.models import FAMILIES

_NO_RULE_TO_STACK = ("granitemoe", "gpt_oss", "gemma4_text")


def misreading(model_type: str, weights: Mapping[str, QuantWeight], for_vllm: bool) -> str | None:
    """How it may go wrong on these weights, stored as compressed-tensors, and raise nothing."""
    if weights and (model_type not in FAMILIES or FAMILIES[model_type].model_type != model_type):
        # Only the decoder's are tested. Of others it misses some names, such as DeepSeek-V4's head.
        return "leave some of its layers random"
    experts = [weight for name, weight in weights.items() if is_expert(name)]
    others = [weight for name, weight in weights.items() if not is_expert(name)]
    # It drops int8 experts that are not packed, which shows only when it joins gate and up.
    unpacked = for_vllm and any(weight.scheme.activations == "int8" for weight in experts)
    gated = any(is_expert(name) and name.endswith(("gate_proj", "w3")) for name in weights)
    if (experts and model_type in _NO_RULE_TO_STACK) or (unpacked and not gated):
        return "give it random experts"
    if any(weight.row_scale is not None for weight in experts):
        return "drop its experts' global scales"
    for kind, alike in (("experts", experts), ("other layers", others)):
        if len({(weight.scheme.weights, weight.scheme.offsets) for weight in alike}) > 1:
            return f"read all its {kind} by one scheme"
    return None
