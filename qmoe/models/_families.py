"""How each family of checkpoints spells the decoder's config and its tensors."""

from dataclasses import MISSING, dataclass, fields, replace
from typing import Any

from qmoe.models._decoder import DecoderConfig

Json = dict[str, Any]

_COMMON_KEYS = {
    "vocab_size": "vocab_size",
    "hidden_size": "hidden_size",
    "num_layers": "num_hidden_layers",
    "num_heads": "num_attention_heads",
    "num_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "top_k": "num_experts_per_tok",
    "norm_eps": "rms_norm_eps",
    "attention_bias": "attention_bias",
    "tie_embeddings": "tie_word_embeddings",
}


@dataclass(frozen=True)
class Family:
    """Attributes:
    keys: `DecoderConfig` fields -> keys of config.json, beyond the common ones.
    defaults: what transformers assumes for a missing key, where `DecoderConfig` differs.
    renames: parts of the decoder's names -> their spellings on disk. The first is written.
    """

    model_type: str
    architecture: str
    keys: dict[str, str]
    defaults: Json
    renames: dict[str, tuple[str, ...]]

    def disk_names(self, name: str) -> list[str]:
        """The names that a module or tensor of the decoder may have in a checkpoint."""
        name = name if name.startswith("lm_head") else f"model.{name}"
        for part, spellings in self.renames.items():
            if part in name:
                return [name.replace(part, spelling) for spelling in spellings]
        return [name]

    def read_config(self, json: Json) -> DecoderConfig:
        rope = json.get("rope_scaling") or json.get("rope_parameters") or {}
        for key, found, supported in (
            ("hidden_act", json.get("hidden_act", "silu"), "silu"),
            ("rope_type", rope.get("rope_type", rope.get("type", "default")), "default"),
        ):
            if found != supported:
                raise ValueError(
                    f"config.json: {key} is {found!r}; only {supported!r} is supported"
                )
        json = json | {"rope_theta": rope.get("rope_theta", json.get("rope_theta"))}
        keys = _COMMON_KEYS | self.keys | {"rope_theta": "rope_theta"}
        values = self.defaults | {f: json[k] for f, k in keys.items() if json.get(k) is not None}
        for field in fields(DecoderConfig):
            if field.name not in values and field.default is MISSING:
                raise ValueError(f"config.json: {keys[field.name]} is missing")
            if not isinstance(value := values.get(field.name, 0), int | float):
                raise ValueError(f"config.json: {keys[field.name]} is {value!r}, not a number")
        return DecoderConfig(**values, model_type=self.model_type)

    def write_config(self, config: DecoderConfig) -> Json:
        if config.attention_scale is None:
            head_dim = config.head_dim or config.hidden_size // config.num_heads
            config = replace(config, attention_scale=head_dim**-0.5)
        values = {key: getattr(config, field) for field, key in (_COMMON_KEYS | self.keys).items()}
        return {key: value for key, value in values.items() if value is not None} | {
            "model_type": self.model_type,
            "architectures": [self.architecture],
            "rope_theta": config.rope_theta,  # transformers 4 reads this one
            "rope_parameters": {"rope_type": "default", "rope_theta": config.rope_theta},
        }


_GRANITE_MOE = Family(
    model_type="granitemoe",
    architecture="GraniteMoeForCausalLM",
    keys={
        "intermediate_size": "intermediate_size",
        "num_experts": "num_local_experts",
        "attention_scale": "attention_multiplier",
        "embedding_scale": "embedding_multiplier",
        "residual_scale": "residual_multiplier",
        "logits_divisor": "logits_scaling",
    },
    defaults={"attention_scale": 1.0},
    renames={
        "mlp.router": ("block_sparse_moe.router.layer", "block_sparse_moe.router"),
        "mlp.experts.gate_up_proj": (
            "block_sparse_moe.input_linear.weight",
            "block_sparse_moe.experts.gate_up_proj",
        ),
        "mlp.experts.down_proj": (
            "block_sparse_moe.output_linear.weight",
            "block_sparse_moe.experts.down_proj",
        ),
        "mlp.experts": ("block_sparse_moe.experts",),
    },
)

_FAMILIES = {family.model_type: family for family in (_GRANITE_MOE,)}


def family_of(model_type: object) -> Family:
    if not isinstance(model_type, str) or model_type not in _FAMILIES:
        raise ValueError(
            f"model_type {model_type!r} is not supported; qmoe loads {', '.join(_FAMILIES)}"
        )
    return _FAMILIES[model_type]
