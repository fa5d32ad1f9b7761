"""Tiny models of families that only transformers knows, and FP8 checkpoints of them."""

import torch
from safetensors.torch import load_file, save_file
from support.helpers import edit_config
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

TEXT = {
    "vocab_size": 96,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "intermediate_size": 64,
    "pad_token_id": 0,
}
VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
VISION |= {"out_hidden_size": 64, "patch_size": 2}
INDEXED = {"n_routed_experts": 4, "q_lora_rank": 32, "index_head_dim": 32, "index_n_heads": 2}
HYBRID = {"layer_types": ["linear_attention", "indexed_attention"]}
GLM = {"mlp_layer_types": ["dense", "sparse"], "kv_lora_rank": 32, "index_topk": 16}
GLM |= {"qk_nope_head_dim": 32, "v_head_dim": 32, "linear_head_dim": 16, "linear_num_heads": 2}
QWEN = {"num_experts": 4, "head_dim": 32, "shared_expert_intermediate_size": 32, "hc_lowrank": 32}
QWEN |= {f"linear_{kind}_head_dim": 16 for kind in ("key", "value")}
QWEN |= {f"linear_num_{kind}_heads": 2 for kind in ("key", "value")}
QWEN |= {"ple_layer_ids": [1], "ple_embed_dim": 64, "heads_per_ngram": 1, "eos_token_id": 1}
QWEN |= {"ngram_vocab_size_base": 50, "split_ngram_parts": 2, "indexer_n_heads": 2}
QWEN |= {"indexer_kv_heads": 1, "indexer_head_dim": 32, "indexer_budget": 8}
QWEN |= {"indexer_compress_ratio": 2}
DEEPSEEK = {"hidden_size": 256, "num_key_value_heads": 1, "head_dim": 64, "o_groups": 2}
DEEPSEEK |= {"o_lora_rank": 128, "moe_intermediate_size": 64, "index_topk": 4}
DEEPSEEK |= {"compress_ratios": [0, 4], "num_hash_layers": 1}

CONFIGS = {
    "deepseek_v4": TEXT | INDEXED | DEEPSEEK,
    "glm5_next": {
        "text_config": TEXT | INDEXED | HYBRID | GLM,
        "vision_config": VISION | {"projection_intermediate_size": 32},
    },
    "qwen4_exp": {"text_config": TEXT | HYBRID | QWEN, "vision_config": VISION},
    # Its checkpoints have q, k and v as one matrix.
    "sarvam_moe": TEXT | {"num_experts": 4, "head_dim": 32, "first_k_dense_replace": 1},
    # Its experts are outside transformers' interface.
    "llama4_text": TEXT | {"num_local_experts": 4, "head_dim": 32, "intermediate_size_mlp": 64},
}


def build(family):
    config = AutoConfig.for_model(family, **CONFIGS[family])
    auto = AutoModelForImageTextToText if "text_config" in CONFIGS[family] else AutoModelForCausalLM
    model = auto.from_config(config).eval().requires_grad_(False)
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), 4).argsort()[:, :2])
        elif tensor.ndim > 1 and "norm" not in name:
            tensor.normal_(0, 0.1)
    return model


def rewrite(folder, change):
    """Replace each tensor by those that ``change(name, tensor)`` gives by name."""
    old = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    new = {key: t.contiguous() for item in old.items() for key, t in change(*item).items()}
    save_file(new, folder / "model.safetensors", {"format": "pt"})
    return new


def write_fp8(model, packed, expanded):
    """One checkpoint with a scale for each matrix, and a float one that has the same values."""

    def coded(name, weight):
        stack = name.endswith(("gate_up_proj", "down_proj"))
        if not stack and (weight.ndim != 2 or not name.endswith(".weight")):
            return {name: weight}
        scale = torch.tensor([2.0**-8 if "shard" in name else weight.abs().max() / 448])
        # The shards of an n-gram table share their scale.
        owner = name.rpartition(".shard_")[0] + ".weight" if "shard" in name else name
        return {name: (weight / scale).to(torch.float8_e4m3fn), f"{owner}_scale": scale}

    def decoded(name, weight):
        codes, *scale = coded(name, weight).values()
        return {name: codes.float() * scale[0] if scale else weight}

    for folder, change in (packed, coded), (expanded, decoded):
        model.save_pretrained(folder)
        rewrite(folder, change)
    edit_config(packed, lambda config: config.update(quantization_config={"quant_method": "fp8"}))
