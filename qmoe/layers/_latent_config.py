"""The shapes of DeepSeek-V3's attention, and of V3.2's."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, TypeVar

from qmoe._runtime.checks import check_positive
from qmoe.layers._rope import YaRN, read_rope

_Config = TypeVar("_Config", bound="LatentAttentionConfig")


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
        """From a model's ``config.json``, or transformers' ``config.to_dict()``."""
        given = {"index_rope_interleaved": config.get("model_type") == "glm_moe_dsa", **config}
        given |= read_rope(config, ["yarn"])
        return cls(**{f.name: given[f.name] for f in fields(cls) if f.name in given})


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
