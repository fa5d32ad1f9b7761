"""Writing adapters as PEFT would have, had it trained them on the float model."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from torch import Tensor, nn
from torch.nn.functional import pad

from qmoe._runtime.aliases import Json, PathLike
from qmoe.checkpoint._adapter_names import LayerNames
from qmoe.checkpoint._peft.folder import (
    CONFIG,
    FORMAT_VERSION,
    PEFT_PREFIX,
    RECORD,
    SMOOTHING_KEY,
    TENSORS,
)
from qmoe.checkpoint._safetensors import write_tensors
from qmoe.checkpoint._saved_adapters import describe_bases, factors_of
from qmoe.checkpoint._staging import staged_checkpoint
from qmoe.checkpoint._targets import file_target, folder_target
from qmoe.checkpoint._tensors import name_some
from qmoe.layers import LoRA, LoRAExperts, LoRARouter
from qmoe.lora import SHARE, experts_to_peft
from qmoe.models import Decoder
from qmoe.quantization import smoothing_of

_PEFT_VERSION = "0.19.1"  # the first that orients the factors of all experts as they are here
_MAMBAS = ("nemotron_h", "falcon_h1", "falcon_mamba", "mamba", "mamba2")


def write_peft(module: nn.Module, own: dict[str, LoRA], path: PathLike) -> None:
    """The folder's other files stay as they are."""
    folder, names = folder_target(path), LayerNames(module)
    _check_peft_takes(module, own)
    adapters = {names.in_transformers(name): adapter for name, adapter in own.items()}
    factors = factors_of(adapters)

    tensors: dict[str, Tensor] = {}
    targets: dict[str, LoRA] = {}
    for name, adapter in adapters.items():
        if isinstance(adapter, LoRAExperts):
            pairs = {f"{name}.{m}": pair for m, pair in _stacks(adapter, names)}
        else:
            target = f"{name}.weight" if isinstance(adapter, LoRARouter) else name
            pairs = {target: (factors[f"{name}.lora_A"], factors[f"{name}.lora_B"])}
        for depth, (a, b) in enumerate(reversed(pairs.values())):
            key = PEFT_PREFIX + name + ".base_layer" * depth
            tensors |= {f"{key}.lora_A.weight": a, f"{key}.lora_B.weight": b}
        targets |= dict.fromkeys(pairs, adapter)

    profiles, settings = describe_bases(adapters)
    record = {"format_version": FORMAT_VERSION, "profiles": profiles, "settings": settings}
    with staged_checkpoint(folder, CONFIG) as (staging, superseded):
        superseded += _own_files(folder)
        write_tensors(staging / TENSORS, tensors, **{RECORD: json.dumps(record)})
        (staging / CONFIG).write_text(json.dumps(_config(module, targets), indent=2) + "\n")


def _check_peft_takes(module: nn.Module, adapters: dict[str, LoRA]) -> None:
    if shares := list(filter(SHARE.search, adapters)):
        raise ValueError(f"{name_some(shares)}: a share of the experts, which PEFT cannot hold")
    mamba = getattr(getattr(module, "config", None), "model_type", None) in _MAMBAS
    if mamba and (outputs := [name for name in adapters if name.endswith(".out_proj")]):
        raise ValueError(
            f"{name_some(outputs)}: PEFT takes no adapter on a Mamba layer's out_proj; "
            "train with targets that leave it out"
        )


def _stacks(adapter: LoRAExperts, names: LayerNames) -> Iterator[tuple[str, tuple[Tensor, Tensor]]]:
    """PEFT adapts gate and up together, so one that is not adapted gets zeros."""
    for matrix, (_, rows, _) in adapter.base._shapes().items():
        if factors := adapter._factors(matrix):
            a, b, start = factors
            b = pad(b.detach(), (0, 0, start, rows - start - b.shape[1]))
            yield matrix, experts_to_peft(a.detach(), b, names.interleaves(adapter.base, matrix))


def _config(module: nn.Module, targets: dict[str, LoRA]) -> Json:
    """Targets have their full names, so that no other layer matches, in a vision tower for one."""
    ((rank, alpha), _), *_ = Counter((a.rank, a.alpha) for a in targets.values()).most_common()
    parameters = [n for n, a in targets.items() if isinstance(a, LoRAExperts | LoRARouter)]
    generates = isinstance(module, Decoder) or hasattr(module, "prepare_inputs_for_generation")
    smoothing = smoothing_of(module, experts=bool(parameters))
    return {
        "peft_type": "LORA",
        "peft_version": _PEFT_VERSION,
        "task_type": "CAUSAL_LM" if generates else None,
        "base_model_name_or_path": getattr(module, "name_or_path", None) or None,
        "r": rank,
        "lora_alpha": alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": [name for name in targets if name not in parameters],
        "target_parameters": parameters or None,
        "rank_pattern": {re.escape(n): a.rank for n, a in targets.items() if a.rank != rank},
        "alpha_pattern": {re.escape(n): a.alpha for n, a in targets.items() if a.alpha != alpha},
    } | ({SMOOTHING_KEY: smoothing} if smoothing else {})


def _own_files(folder: Path) -> list[str]:
    """Those of an earlier save. Anyone else's adapter is refused."""
    if not (folder / TENSORS).exists():
        return []
    file_target(folder / TENSORS, RECORD, "adapters that qmoe wrote")
    return [name for name in (CONFIG, TENSORS) if (folder / name).exists()]
