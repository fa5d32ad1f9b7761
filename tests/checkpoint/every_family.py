"""A tiny model of every family that the decoder has, in sizes that vLLM's kernels take."""

import torch
from models import descendants
from support import families, hybrids

import qmoe
from qmoe.checkpoint._contents import _weights_of
from qmoe.formats import QuantWeight
from qmoe.models import Decoder

CASES = {case: families.COMMON | own for case, own in families.CASES.items()} | descendants.CASES
FAMILIES = [*(case for case in CASES if " " not in case), "qwen3_5_text dense"]
SIZES = {
    **dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size"), 128),
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
}
LATENT = {
    "q_lora_rank": 128,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "attention_bias": False,
}
INDEXED = LATENT | {"index_head_dim": 128, "index_n_heads": 32, "index_topk": 2048}
DELTA_NET = {
    "head_dim": 96,
    "shared_expert_intermediate_size": 128,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}
CHANGES = {
    "qwen2_moe": {"shared_expert_intermediate_size": 256},
    "deepseek_v3": LATENT,
    "deepseek_v32": INDEXED,
    "gpt_oss": {"head_dim": 64},
    "glm4_moe": {"head_dim": 96},
    "glm4_moe_lite": LATENT | {"mlp_layer_types": ["dense", "sparse", "sparse"]},
    "glm_moe_dsa": INDEXED | {"num_hidden_layers": 3, "index_topk_pattern": "FSF"},
    "minimax_m2": {"head_dim": 64, "rotary_dim": 32},
    "gemma4_text": {"head_dim": 64, "global_head_dim": 192},
    "qwen3_5_moe_text": DELTA_NET
    | {"rope_parameters": hybrids.THIRD | {"mrope_section": [6, 5, 5]}},
    "qwen3_5_text dense": DELTA_NET,
    "qwen3_next": DELTA_NET,
    "nemotron_h": {
        "head_dim": 64,
        "mamba_num_heads": 16,
        "mamba_head_dim": 16,
        "ssm_state_size": 64,
        "n_groups": 2,
        "moe_latent_size": 256,
        "moe_shared_expert_intermediate_size": 128,
    },
}


def write_float(case, folder, **changes):
    """As transformers saves it."""
    config = CASES[case] | SIZES | CHANGES.get(case, {}) | {"model_type": case.split()[0]}
    hybrids.randomized(config | changes).save_pretrained(folder)
    return folder


def write_expanded(model, folder):
    """A float checkpoint of the values that `model`'s weights stand for."""
    with torch.device("meta"):
        twin = Decoder(model.config)
    weights = _weights_of(model)
    values = {k: w.dequantize() if isinstance(w, QuantWeight) else w for k, w in weights.items()}
    twin.load_state_dict(values, assign=True)
    twin._side_files = model._side_files
    qmoe.save(twin, folder, target="vllm")
    return folder
