"""The shapes of DeepSeek-V3's attention, and of V3.2's."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, TypeVar

from qmoe._runtime.checks import check_positive, check_settings_are
from qmoe.layers._rope import YaRN
from qmoe.layers._rope_config import read_rope

_Config = TypeVar("_Config", bound="LatentAttentionConfig")

# What other models add to latent attention with no new tensor, and the values that add nothing.
_UNSUPPORTED = {
    "is_causal": True,
    "llama_4_scaling": None,
    "mla_use_nope": False,
    "mla_scale_q_lora": False,
    "mla_scale_kv_lora": False,
}


@dataclass(frozen=True, kw_only=True)
class LatentAttentionConfig:
    """The shape of a `LatentAttention`, with the names and defaults of transformers.

    Attributes:
        q_lora_rank: None if queries come from one projection.
        rope_interleave: RoPE pairs neighbours, not halves.
    """

    hidden_size: int = 7168
    num_attention_heads: int = 128
    q_lora_rank: int | None = 1536
    kv_lora_rank: int = 512
    qk_nope_head_dim: int = 128
    qk_rope_head_dim: int = 64
    v_head_dim: int = 128
    attention_bias: bool = False
    rope_theta: float = 10000.0
    yarn: YaRN | None = None
    rope_interleave: bool = True

    def __post_init__(self) -> None:
        check_positive(**{f.name: getattr(self, f.name) for f in fields(self) if f.type == "int"})
        if self.q_lora_rank is not None:
            check_positive(q_lora_rank=self.q_lora_rank)
        if self.qk_rope_head_dim % 2:
            raise ValueError(
                f"qk_rope_head_dim: expected an even size, got {self.qk_rope_head_dim}"
            )
        if not self.rope_theta > 1:
            raise ValueError(f"rope_theta: expected a number above 1, got {self.rope_theta}")

    @classmethod
    def from_dict(cls: type[_Config], config: Mapping[str, Any]) -> _Config:
        """From a model's ``config.json``, or transformers' ``config.to_dict()``.

        A setting that would change this attention, and that the layer lacks, is refused by name.
        """
        check_settings_are(config, **_UNSUPPORTED)
        given = {f.name: config[f.name] for f in fields(cls) if f.name in config}
        given |= {f.name: _flag(config, f.name, f.default) for f in fields(cls) if f.type == "bool"}
        given.pop("rope_theta", None)  # it may be null
        given |= read_rope(config, ["yarn"])
        if issubclass(cls, IndexerAttentionConfig):
            given["index_rope_interleaved"] = _indexer_interleaves(config)
        if isinstance(yarn := given.get("yarn"), YaRN):
            _check_mscales(yarn)
        return cls(**given)


@dataclass(frozen=True, kw_only=True)
class IndexerAttentionConfig(LatentAttentionConfig):
    """The shape of a `QuantIndexerAttention`.

    Attributes:
        index_topk: how many keys each query attends to.
        index_rope_interleaved: the indexer's RoPE pairs neighbours, as GLM's does, not halves.
    """

    q_lora_rank: int = 1536
    index_n_heads: int = 64
    index_head_dim: int = 128
    index_topk: int = 2048
    index_rope_interleaved: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.qk_rope_head_dim > self.index_head_dim:
            raise ValueError(
                "qk_rope_head_dim: expected an even size of at most index_head_dim = "
                f"{self.index_head_dim}, got {self.qk_rope_head_dim}"
            )


def _flag(config: Mapping[str, Any], key: str, default: object) -> bool:
    """Null is false, as it is to transformers."""
    if (value := config.get(key, default)) not in (None, False, True):
        raise ValueError(f"{key} is {value!r}, not true or false")
    return bool(value)


def _indexer_interleaves(config: Mapping[str, Any]) -> bool:
    """Published configs and vLLM have another name for it than the field does."""
    key, field = "indexer_rope_interleave", "index_rope_interleaved"
    interleaves = _flag(
        config, key, _flag(config, field, config.get("model_type") == "glm_moe_dsa")
    )
    # The reverse is no conflict: qmoe has written a false one beside a key that it did not read.
    if config.get(field) and not interleaves:
        raise ValueError(f"{key} is false, but {field} is true")
    return interleaves


def _check_mscales(yarn: YaRN) -> None:
    """transformers takes their ratio only if it has both. DeepSeek's code fills in 1 and 0."""
    alone = not yarn.mscale if yarn.mscale_all_dim else yarn.mscale not in (0, 1)
    if alone and yarn.attention_factor is None and yarn.factor > 1:
        warnings.warn(
            "config: YaRN has only one of mscale and mscale_all_dim. qmoe reads that as "
            "transformers does, and DeepSeek's own code gives other results",
            stacklevel=1,
        )
