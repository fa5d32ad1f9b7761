"""The shape of DeepSeek-V3.2's attention."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from qmoe.functional._checks import check_positive
from qmoe.layers._rope import YaRN


@dataclass(frozen=True, kw_only=True)
class IndexerAttentionConfig:
    """The shape of a `QuantIndexerAttention`, with the names and defaults of transformers.

    Attributes:
        index_topk: how many keys each query attends to.
        index_rope_interleaved: the indexer's RoPE pairs neighbours, as GLM's does, not halves.
    """

    hidden_size: int = 7168
    num_attention_heads: int = 128
    q_lora_rank: int = 1536
    kv_lora_rank: int = 512
    qk_nope_head_dim: int = 128
    qk_rope_head_dim: int = 64
    v_head_dim: int = 128
    index_n_heads: int = 64
    index_head_dim: int = 128
    index_topk: int = 2048
    attention_bias: bool = False
    rope_theta: float = 10000.0
    yarn: YaRN | None = None
    index_rope_interleaved: bool = False

    def __post_init__(self) -> None:
        check_positive(**{f.name: getattr(self, f.name) for f in fields(self) if f.type == "int"})
        if self.qk_rope_head_dim % 2 or self.qk_rope_head_dim > self.index_head_dim:
            raise ValueError(
                "qk_rope_head_dim: expected an even size of at most index_head_dim = "
                f"{self.index_head_dim}, got {self.qk_rope_head_dim}"
            )
        if not self.rope_theta > 1:
            raise ValueError(f"rope_theta: expected a number above 1, got {self.rope_theta}")

    @classmethod
    def from_dict(cls, config: Mapping[str, Any]) -> IndexerAttentionConfig:
        """From a model's ``config.json``, or transformers' ``config.to_dict()``."""
        rope = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
        options = {f.name: config[f.name] for f in fields(cls) if f.name in config}
        options.setdefault("index_rope_interleaved", config.get("model_type") == "glm_moe_dsa")
        if "rope_theta" in rope:
            options["rope_theta"] = rope["rope_theta"]
        kind = rope.get("rope_type", rope.get("type", "default"))
        if kind == "yarn":
            given = {f.name: rope[f.name] for f in fields(YaRN) if rope.get(f.name) is not None}
            if missing := {"factor", "original_max_position_embeddings"} - given.keys():
                raise ValueError(f"config: YaRN needs {' and '.join(sorted(missing))}")
            options["yarn"] = YaRN(**given)
        elif kind != "default":
            raise ValueError(f"config: expected a rope_type of 'default' or 'yarn', got {kind!r}")
        return cls(**options)
