"""The config keys that DeepSeek's families share with those that descend from them."""

import itertools
from dataclasses import asdict, fields

from qmoe._runtime.aliases import Json
from qmoe.layers import IndexerAttentionConfig, LatentAttentionConfig
from qmoe.models._config import DecoderConfig
from qmoe.models._family import number, per_layer


def read_experts(json: Json, c: DecoderConfig, first_dense: int) -> Json:
    """The shared experts and the dense first layers, of which `first_dense` is the default."""
    shared = number(json, "n_shared_experts", default=0 if "n_shared_experts" in json else 1)
    first = min(number(json, "first_k_dense_replace", default=first_dense), c.num_layers)
    return {"shared_size": shared * c.intermediate_size, "dense_layers": tuple(range(first))}


def write_experts(c: DecoderConfig) -> Json:
    return {
        "n_shared_experts": c.shared_size // c.intermediate_size,
        "first_k_dense_replace": len(c.dense_layers),
    }


def read_latent(
    json: Json, c: DecoderConfig, attention: type[LatentAttentionConfig], first_dense: int = 3
) -> Json:
    """As `read_experts`, with latent attention, and with dense layers that may be listed."""
    for field in fields(attention):
        if json.get(field.name) is not None and field.type in ("int", "int | None"):
            number(json, field.name)
    found = read_experts(json, c, first_dense)
    if dense := per_layer(json, "mlp_layer_types", c, ("dense", "sparse")):
        found["dense_layers"] = tuple(i for i in range(c.num_layers) if dense[i])
    return found | {"latent_attention": attention.from_dict(json)}


def write_latent(c: DecoderConfig) -> Json:
    attention = asdict(c.latent_attention) if c.latent_attention else {}
    attention.pop("yarn", None)
    if (interleaved := attention.pop("index_rope_interleaved", None)) is not None:
        attention["indexer_rope_interleave"] = interleaved
    if interleaved:
        attention["index_rope_interleaved"] = True  # all that an older qmoe reads
    kinds = ["dense" if i in c.dense_layers else "sparse" for i in range(c.num_layers)]
    others = {"num_key_value_heads": c.num_heads, "mlp_layer_types": kinds}
    return attention | write_experts(c) | others


def read_own_indexers(json: Json, c: DecoderConfig) -> Json:
    """As `read_latent`, for a family in which every layer has an indexer."""
    for key, own in (("index_topk_pattern", "F"), ("indexer_types", "full")):
        if any(kind not in (own, "full") for kind in json.get(key) or ()):
            raise ValueError(
                f"{key} has layers reuse another's choice of keys; it is not supported"
            )
    return read_latent(json, c, IndexerAttentionConfig)


def read_shared_indexers(json: Json, c: DecoderConfig) -> Json:
    """As `read_latent`. A list of types outranks a pattern, which outranks a period."""
    key = "index_topk_pattern" if json.get("indexer_types") is None else "indexer_types"
    kinds = ("S", "F") if isinstance(json.get(key), str) else ("shared", "full")
    if listed := per_layer(json, key, c, kinds):
        shared = tuple(i for i in range(c.num_layers) if listed[i])
    else:
        key, period = "index_skip_topk_offset", number(json, "index_topk_freq", default=1)
        shared = _periodic(c, max(period, 1), number(json, key, default=2))
    if 0 in shared:
        raise ValueError(f"{key} leaves the first layer without an indexer")
    return read_latent(json, c, IndexerAttentionConfig) | {"shared_indexer_layers": shared}


def write_shared_indexers(c: DecoderConfig) -> Json:
    """In every spelling, since vLLM goes by the pattern or the period, and not by the list."""
    shared, layers = c.shared_indexer_layers, range(c.num_layers)
    offset = min(shared, default=2)
    period = next(run for run in itertools.count() if offset + run not in shared) + 1
    regular = _periodic(c, period, offset) == shared
    pattern = "".join("S" if i in shared else "F" for i in layers)
    return write_latent(c) | {
        "indexer_types": ["shared" if i in shared else "full" for i in layers],
        "index_topk_pattern": None if regular else pattern,
        "index_topk_freq": period if regular else 1,
        "index_skip_topk_offset": offset,
    }


def _periodic(c: DecoderConfig, period: int, offset: int) -> tuple[int, ...]:
    """The layers without an indexer, if the first `offset` have one, and then every `period`th."""
    return tuple(i for i in range(offset, c.num_layers) if (i - offset + 1) % period)
