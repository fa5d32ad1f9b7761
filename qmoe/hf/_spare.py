"""The tensors of a checkpoint that a transformers model leaves out on purpose."""

import warnings
from collections.abc import Mapping
from typing import Any

from qmoe.checkpoint import Checkpoint, prediction_layers


def skip_spare(model: Any, files: Checkpoint, targets: Mapping[str, str]) -> None:
    """Skip them. Those that the model's class lists itself are left to transformers.

    Args:
        targets: for each unclaimed tensor, the name that it would have in the model.
    """
    state = model.state_dict()
    left = {name: target for name, target in targets.items() if target not in state}
    # A layer may be set to share another's indexer after training.
    idle = [f"{n}.indexer." for n, m in model.named_modules() if getattr(m, "indexer", 0) is None]
    layers, text = prediction_layers(left), _text_parts(model, files)
    for name, target in left.items():
        is_spare = name in files.spare or name.startswith(layers) or target.startswith(tuple(idle))
        if is_spare or not target.startswith(text):
            files.skip(name)
        elif name.endswith("proj.bias") and files.read_finite(name).any():
            files.unused.add(name)  # some producers write zeros where the model has no bias
    wanted = targets.keys() - left.keys()
    files.unused -= wanted
    files.skip_unneeded()
    files.unused |= wanted


def _text_parts(model: Any, files: Checkpoint) -> tuple[str, ...]:
    """How the wanted names begin, if `model` is only the text model of a multimodal checkpoint."""
    if not files.config.get("text_config") or hasattr(model.config, "text_config"):
        return ("",)
    warnings.warn(
        f"{files.config.get('model_type')}: is multimodal, and {type(model).__name__} is only its "
        "text model; AutoModelForImageTextToText gives the whole",
        stacklevel=1,
    )
    names = (name.rpartition(".")[0] or name for name in model.state_dict())
    return tuple({".".join(name.split(".")[:2]) for name in names})
