"""Keeping open the folders of earlier releases, which read fewer of a config's keys."""

import warnings

from qmoe._runtime.aliases import Json
from qmoe.models import FAMILIES

# Keys that those releases passed on from a model's source without reading them.
_ONCE_UNREAD = (
    *("is_causal", "attention_chunk_size", "dual_chunk_attention_config", "per_layer_config"),
    *("sliding_window", "layer_types", "llama_4_scaling"),
    *("mla_use_nope", "mla_scale_q_lora", "mla_scale_kv_lora"),
    *("index_topk_freq", "index_topk_pattern", "indexer_types"),
)


def migrated(config: Json) -> Json:
    """Without the keys that would now be refused, so that it describes the model that was saved."""
    family, saved = FAMILIES.get(str(config.get("model_type"))), config.get("qmoe")
    if not family or not isinstance(saved, dict) or "files" in saved:  # they kept no such record
        return config
    config = {key: value for key, value in config.items() if key != "transformers_weights"}
    while True:
        try:
            family.read_config(config)
        except ValueError as error:
            key = str(error).split()[1]  # a refusal begins with the file's name and the key
            if key not in _ONCE_UNREAD or key not in config:
                return config
            warnings.warn(
                f"{error}. The qmoe that saved it ignored that, as this does", stacklevel=1
            )
            del config[key]
        else:
            return config
