"""Tiny random models of each family, made by transformers, with options away from the defaults."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from support.tiny import VOCAB

COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 64,
    "eos_token_id": 0,
    "pad_token_id": None,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 300.0,
    "factor": 4.0,
    "original_max_position_embeddings": 16,
}
LINEAR = {"rope_type": "linear", "rope_theta": 300.0, "factor": 3.0}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 0.5, "high_freq_factor": 2.0}
QWEN = {"num_experts": 5, "moe_intermediate_size": 32}
DEEPSEEK = {
    "num_key_value_heads": 4,
    "moe_intermediate_size": 32,
    "n_routed_experts": 12,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "n_shared_experts": 2,
    "first_k_dense_replace": 1,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 24,
    "rope_parameters": YARN | {"mscale": 0.9, "mscale_all_dim": 0.7},
}
SLIDING = {"use_sliding_window": True, "sliding_window": 5}

# A family's name, then after a space what else the case varies.
CASES = {
    "granitemoe": {"num_local_experts": 4, "rope_parameters": YARN, "logits_scaling": 2.0},
    "mixtral": {"num_local_experts": 4},
    "mixtral sliding": {"num_local_experts": 4, "sliding_window": 6, "head_dim": 24},
    "mixtral linear": {"num_local_experts": 4, "rope_parameters": LINEAR},
    "olmoe llama3": {"num_experts": 4, "rope_parameters": LLAMA3},
    "qwen2_moe": QWEN | {"shared_expert_intermediate_size": 64},
    "qwen2_moe sliding": QWEN
    | SLIDING
    | {"shared_expert_intermediate_size": 32, "decoder_sparse_step": 2, "qkv_bias": False},
    "qwen3_moe": QWEN | {"norm_topk_prob": True, "head_dim": 32},
    "qwen3_moe sliding": QWEN
    | SLIDING
    | {
        "mlp_only_layers": [1],
        "rope_parameters": YARN,
        "tie_word_embeddings": True,
        "attention_bias": True,
    },
    "olmoe": {"num_experts": 6},
    "olmoe clipped": {"num_experts": 6, "clip_qkv": 0.8, "norm_topk_prob": True},
    "deepseek_v3": DEEPSEEK,
    "deepseek_v3 direct": DEEPSEEK
    | {
        "q_lora_rank": None,
        "rope_interleave": False,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": False,
    },
    "deepseek_v32": DEEPSEEK | {"index_topk": 7, "index_n_heads": 16, "index_head_dim": 16},
    "gpt_oss": {
        "num_local_experts": 4,
        "head_dim": 16,
        "sliding_window": 5,
        "swiglu_limit": 1.5,
        "max_position_embeddings": 131072,
    },
}


def reference_model(case, **changes):
    options = COMMON | CASES[case] | changes
    if "rope_parameters" in options:
        options["rope_parameters"] = dict(options["rope_parameters"])
    config = AutoConfig.for_model(case.split()[0], **options)
    model = AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )
    random = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        tensor.normal_(float("norm.weight" in name), 0.15, generator=random)
    return model.requires_grad_(False).eval()
