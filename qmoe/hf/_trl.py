"""Giving TRL a float output head.

To save the logits' memory, TRL's trainers multiply by ``model.get_output_embeddings().weight``
and never call the head. They would take its codes for the weights, and train on a wrong loss. TRL
has no option against that, and may be imported at any time, so the method looks at who calls it.
"""

import functools
import sys
from typing import Any

from torch import nn

from qmoe.layers import LinearWeightQuant


def serve_trl(model_class: Any) -> None:
    """Make the models of this class hand TRL a dequantized copy of a packed head.

    Many classes override the method. On a model itself it would keep the model from being freed.
    """
    if not hasattr(method := model_class.get_output_embeddings, "serves_trl"):
        model_class.get_output_embeddings = _serving_trl(method)


def _serving_trl(original: Any) -> Any:
    @functools.wraps(original)
    def get_output_embeddings(model: Any) -> Any:
        head = original(model)
        # TRL must see an adapter on the head, which it refuses.
        if head is None or hasattr(head, "base_layer"):
            return head
        # Within `modules_to_save`, the packed head is in use only while the adapters are off.
        packed = getattr(head, "original_module", head)
        if not isinstance(packed, LinearWeightQuant) or head.weight is not packed.weight:
            return head
        if sys._getframe(1).f_globals.get("__name__", "").partition(".")[0] != "trl":
            return head
        if getattr(vars(packed).get("forward"), "__module__", "").startswith("trl."):
            raise ValueError(
                "cast_lm_head_to_fp32: TRL would take the packed head's codes for its weights; "
                "turn it off, or load the model with skip='lm_head'"
            )
        copy = nn.Linear(packed.in_features, packed.out_features, bias=False, device="meta")
        copy.weight = nn.Parameter(packed.quant_weight.dequantize(model.dtype), False)
        copy.register_parameter("bias", packed.bias)
        return copy

    vars(get_output_embeddings)["serves_trl"] = True
    return get_output_embeddings
