"""The one step that every transformers model takes once it is on qmoe's layers."""

from typing import Any

from torch import nn
from transformers import GenerationMixin

from qmoe.hf._attention import use_fp32_attention
from qmoe.hf._decoding import capture_decoding
from qmoe.hf._kept_config import note_as_packed
from qmoe.hf._trl import serve_trl
from qmoe.layers import QuantModule, pretrained_models


def adopt(root: nn.Module) -> None:
    """Called whenever quantized layers were put into `root`, so perhaps more than once.

    Args:
        root: a transformers model, a part of one, or a module that holds some.
    """
    for model in pretrained_models(root):
        _forget_broken_ties(model)
        note_as_packed(model.config)
        serve_trl(type(model))
        # The one sign of a quantized model that only `prepare_model_for_kbit_training` reads.
        vars(model)["hqq_quantized"] = True
        use_fp32_attention(model)
        if isinstance(model, GenerationMixin):
            capture_decoding(model)


def _forget_broken_ties(model: Any) -> None:
    """Or `tie_weights` would give a quantized head a float table, or another's codes."""

    def is_broken(*names: str) -> bool:
        owners = [model.get_submodule(name.rpartition(".")[0]) for name in names]
        a, b = (getattr(o, n.rpartition(".")[2]) for o, n in zip(owners, names, strict=True))
        return a is not b and any(isinstance(owner, QuantModule) for owner in owners)

    ties = model.get_expanded_tied_weights_keys()
    if broken := {target for target, source in ties.items() if is_broken(target, source)}:
        model._tied_weights_keys = {t: s for t, s in ties.items() if t not in broken}
        for target in broken:
            model.all_tied_weights_keys.pop(target, None)
