"""Teaching transformers to read Granite's experts one by one, as `qmoe.save` writes them."""

from typing import Any

from transformers.conversion_mapping import (
    get_checkpoint_conversion_mapping,
    register_checkpoint_conversion_mapping,
)
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
)

_EXPERTS = "block_sparse_moe.experts"


class LoadOnlyConverter(WeightConverter):  # type: ignore[misc]
    """`save_pretrained` reverses converters, and would split the experts of every Granite model."""

    def reverse_transform(self) -> Any:
        return WeightRenaming(_EXPERTS, _EXPERTS)


def register() -> None:
    gate, up, down = (f"{_EXPERTS}.*.{name}_proj.weight" for name in ("gate", "up", "down"))
    merges = [
        LoadOnlyConverter(
            [gate, up], f"{_EXPERTS}.gate_up_proj", [MergeModulelist(dim=0), Concatenate(dim=1)]
        ),
        LoadOnlyConverter(down, f"{_EXPERTS}.down_proj", [MergeModulelist(dim=0)]),
    ]
    builtin = get_checkpoint_conversion_mapping("granitemoe") or []
    register_checkpoint_conversion_mapping("granitemoe", builtin + merges, overwrite=True)
