"""What an adapter_config.json says about its tensors."""

import math
import re
import warnings
from pathlib import Path
from typing import Any

from qmoe._runtime.aliases import Json
from qmoe._runtime.checks import check_positive, prefixed
from qmoe.checkpoint._peft.folder import SMOOTHING_KEY
from qmoe.checkpoint._source import read_json
from qmoe.layers import check_lora_options

# Options under which an update is not a multiple of B @ A.
_VARIANTS = {
    "use_dora": "DoRA",
    "lora_bias": "a bias on B",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal factors",
    "alora_invocation_tokens": "an adapter that only some tokens switch on",
    "arrow_config": "routing among adapters",
    "kasa_config": "KaSA",
    "monteclora_config": "MonteCLoRA",
    "layer_replication": "repeated layers",
    "trainable_token_indices": "trained rows of the embedding",
}
# The other ways to start training take a part out of the base's weights.
_KEEP_THE_BASE = (None, True, False, "gaussian", "eva", "orthogonal", "nora", "mica")
# These bear only on training, or on which tensors the file has.
_HARMLESS = re.compile(
    r"""peft_(type|version) | task_type | auto_mapping | base_model_name_or_path | revision
    | r | lora_(alpha|dropout) | use_rslora | (rank|alpha|layers)_pattern | layers_to_transform
    | target_(modules|parameters) | exclude_modules | (target_)?modules_to_(save|tie) | bias
    | inference_mode | fan_in_fan_out | init_lora_weights | ensure_weight_tying | megatron_core
    | qalora_group_size | (loftq|eva|corda|astra|lora_ga|velora|megatron|runtime)_config""",
    re.VERBOSE,
)


class Options:
    """The config of a plain LoRA adapter. Any other kind is refused."""

    def __init__(self, path: Path) -> None:
        self._path, self._json = path, (json := read_json(path))
        self.smoothing: Json = json.pop(SMOOTHING_KEY, None) or {}
        if (kind := json.get("peft_type")) != "LORA":
            raise ValueError(f"{path}: has peft_type {kind!r}, and qmoe applies only 'LORA'")
        for key, what in _VARIANTS.items():
            if json.get(key):
                raise ValueError(f"{path}: has {key}, and qmoe applies plain LoRA, not {what}")
        if (start := json.get("init_lora_weights")) not in _KEEP_THE_BASE:
            raise ValueError(
                f"{path}: has init_lora_weights {start!r}, so it was trained on changed weights; "
                "PEFT's save_pretrained converts it with path_initial_model_for_weight_conversion"
            )
        if unknown := [key for key in json if json[key] and not _HARMLESS.fullmatch(key)]:
            warnings.warn(
                f"{path}: has {', '.join(unknown)}, which qmoe does not know; "
                "it is applied as plain LoRA",
                stacklevel=4,
            )

    @property
    def version(self) -> tuple[int, ...]:
        """Of the PEFT that wrote it. Those before 0.18 did not say."""
        return tuple(map(int, re.findall(r"\d+", str(self._json.get("peft_version") or ""))[:3]))

    def names_parameter(self, name: str) -> bool:
        """Whether `target_parameters` has it."""
        targets = self._json.get("target_parameters") or ()
        return any(f".{name}".endswith(f".{target}") for target in targets)

    def rank_and_alpha(self, name: str) -> tuple[int, float]:
        """Of a module or a parameter, so that its update is ``alpha / rank * B @ A``."""
        with prefixed(f"{self._path}: "):
            rank = self._chosen("rank_pattern", name, "r")
            alpha = self._chosen("alpha_pattern", name, "lora_alpha")
            check_positive(r=rank)
            check_lora_options(rank, math.nan if alpha is None else alpha)
        return rank, alpha * math.sqrt(rank) if self._json.get("use_rslora") else alpha

    def _chosen(self, patterns: str, name: str, default: str) -> Any:
        """The first pattern that matches the end of the name counts."""
        for pattern, value in (self._json.get(patterns) or {}).items():
            try:
                if re.fullmatch(rf"(.*\.)?({pattern})", name):
                    return value
            except re.error as error:
                raise ValueError(f"{patterns}: {pattern!r} is no regular expression") from error
        return self._json.get(default, 8)  # PEFT's default for both
