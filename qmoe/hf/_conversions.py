"""Teaching transformers to read experts one by one, as `qmoe.save` writes quantized ones.

For these families it knows only fused experts, and would leave the model's at random values.
"""

from typing import Any

import torch
from transformers.conversion_mapping import (
    get_checkpoint_conversion_mapping,
    register_checkpoint_conversion_mapping,
)
from transformers.core_model_loading import (
    Concatenate,
    ConversionOps,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
)


class LoadOnlyConverter(WeightConverter):  # type: ignore[misc]
    """`save_pretrained` reverses converters, and would split the experts of every such model."""

    def reverse_transform(self) -> Any:
        return WeightRenaming("experts", "experts")


class AsGptOss(ConversionOps):  # type: ignore[misc]
    """From ``[E, N, ...]`` with the parts in turn, to ``[E, ..., N]`` with them alternating."""

    def __init__(self, parts: int) -> None:
        self.parts = parts

    def convert(self, tensors: dict[str, torch.Tensor], **_: Any) -> dict[str, torch.Tensor]:
        return {
            name: stack.movedim(1, -1).unflatten(-1, (self.parts, -1)).mT.flatten(-2).contiguous()
            for name, stack in tensors.items()
        }


def _merges(experts: str, suffix: str, gpt_oss: bool) -> list[LoadOnlyConverter]:
    converters = []
    for target, parts in (("gate_up_proj", ["gate", "up"]), ("down_proj", ["down"])):
        steps = [MergeModulelist(dim=0), *[Concatenate(dim=1)] * (len(parts) - 1)]
        steps += [AsGptOss(len(parts))] if gpt_oss else []
        sources = [f"{experts}.*.{part}_proj.{suffix}" for part in parts]
        ending = "_bias" if suffix == "bias" else ""
        converters.append(LoadOnlyConverter(sources, f"{experts}.{target}{ending}", steps))
    return converters


def register() -> None:
    for model_type, merges in {
        "granitemoe": _merges("block_sparse_moe.experts", "weight", False),
        "gemma4_text": _merges("experts", "weight", False),
        "gpt_oss": _merges("mlp.experts", "weight", True) + _merges("mlp.experts", "bias", True),
    }.items():
        builtin = get_checkpoint_conversion_mapping(model_type) or []
        register_checkpoint_conversion_mapping(model_type, builtin + merges, overwrite=True)
