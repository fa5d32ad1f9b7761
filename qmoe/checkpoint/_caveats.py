"""Keeping transformers 5.27 from misreading a saved folder.

It raises on an `experts_implementation` that it does not know, so a folder that it would get wrong
names one that only `qmoe.hf` registers. Earlier releases of qmoe ignore that key.
"""

import warnings
from collections.abc import Mapping

from qmoe._runtime.aliases import Json
from qmoe.checkpoint._writer import is_embedding, is_expert
from qmoe.formats import QuantWeight
from qmoe.models import FAMILIES

GUARD_KEY, GUARD = "experts_implementation", "qmoe (import qmoe.hf first)"  # its error quotes this
MISREADING = "transformers_may"  # in qmoe's record: what goes wrong even after that import
_NO_RULE_TO_STACK = ("granitemoe", "gpt_oss", "gemma4_text")  # `qmoe.hf` adds one


def guard(config: Json, weights: Mapping[str, QuantWeight], native: bool, for_vllm: bool) -> None:
    """Change a config so that transformers reads these weights right or raises; or else warn.

    Args:
        native: whether they are in qmoe's own format.
    """
    if native:  # even floats, which a folder for mapping has under names of its own
        config[GUARD_KEY] = GUARD
    if not weights:
        return
    kind = config["model_type"]
    tested = kind in FAMILIES and FAMILIES[kind].model_type == kind
    # Of a family that is not tested it may miss some names, such as that of DeepSeek-V4's head.
    fault = _misreading(weights, for_vllm) if tested else "leave some of its layers random"
    if fault:
        config["qmoe"][MISREADING] = fault
    if kind in _NO_RULE_TO_STACK and any(map(is_expert, weights)):
        fault = "give it random experts"
    if fault and for_vllm:  # which builds some families from transformers' own classes
        warnings.warn(
            f"this folder is for vLLM; without qmoe.hf, transformers may {fault}", stacklevel=4
        )
    elif fault:
        config[GUARD_KEY] = GUARD
    elif not native and any(map(is_embedding, weights)):
        # transformers fails on an embedding that stays packed, but can expand it as it loads.
        config["quantization_config"]["dequantize"] = True


def _misreading(weights: Mapping[str, QuantWeight], for_vllm: bool) -> str | None:
    """How it may go wrong on these weights, stored as compressed-tensors, and raise nothing."""
    experts = [weight for name, weight in weights.items() if is_expert(name)]
    others = [weight for name, weight in weights.items() if not is_expert(name)]
    # It drops int8 experts that are not packed, which shows only when it joins gate and up.
    unpacked = for_vllm and any(weight.scheme.activations == "int8" for weight in experts)
    gated = any(is_expert(name) and name.endswith(("gate_proj", "w3")) for name in weights)
    if unpacked and not gated:
        return "give it random experts"
    if any(weight.row_scale is not None for weight in experts):
        return "drop its experts' global scales"
    if _differ(experts):
        return "read all its experts by one scheme"
    # It reads each of these by its own scheme, unless it must expand them as it loads.
    if _differ(others) and any(map(is_embedding, weights)):
        return "read all its other layers by one scheme"
    return None


def _differ(weights: list[QuantWeight]) -> bool:
    return len({(weight.scheme.weights, weight.scheme.offsets) for weight in weights}) > 1
