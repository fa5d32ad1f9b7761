"""Writes pickled models and caches: python tests/samples/pickles.py tests/samples/v3/pickles.pt

A path that ends in slots.pt gets a cache whose state lies in slots. One in int8.pt gets an
int8 cache.
"""

import copy
import sys
from pathlib import Path

import torch

import qmoe
from qmoe import layers

PROMPT, MORE = torch.tensor([[3, 1, 4], [1, 5, 9]]), torch.tensor([[2, 6, 5], [3, 5, 8]])


def decoder(**options):
    sizes = {"hidden_size": 8, "intermediate_size": 4, "num_layers": 2, "num_heads": 2}
    config = qmoe.models.DecoderConfig(vocab_size=12, num_experts=2, top_k=2, **sizes, **options)
    return qmoe.models.Decoder(config)


def slots(path):
    """A cache alone. Its sequences have an odd and an even length, and so lie in either slot."""
    x, cache = torch.arange(1.0, 7).view(2, 3, 1), qmoe.KVCache()
    with cache.padded([3, 2]):
        state = cache[0].state_slots("inputs", x, (2, 1))
        qmoe.functional.causal_conv(x, torch.ones(1, 1, 3), state=state)
        cache[0].advance(3)
    torch.save(cache, path)


def int8(path):
    """A rotary layer and one's own, with what each gives for one more token."""
    torch.manual_seed(0)
    attention, cache = layers.RotaryAttention(24, 2, 1), qmoe.KVCache(dtype=torch.int8)
    x, keys = torch.randn(1, 4, 24), torch.randn(1, 1, 3, 12)
    attention.requires_grad_(False)(x[:, :3], cache[0])
    cache[1].append(keys, keys)
    cache[1].advance(3)
    expected = attention(x[:, 3:], copy.deepcopy(cache)[0])
    torch.save((attention, cache, x[:, 3:], expected, keys), path)


def main(path):
    torch.manual_seed(0)
    sizes = ["hidden_size", "q_lora_rank", "kv_lora_rank", "index_head_dim"]
    sizes = dict.fromkeys(sizes, 8) | {"qk_nope_head_dim": 4, "qk_rope_head_dim": 4}
    sparse = layers.IndexerAttentionConfig(
        num_attention_heads=2, v_head_dim=4, index_n_heads=2, index_topk=3, **sizes
    )
    yarn = layers.YaRN(factor=4, original_max_position_embeddings=16)
    rotary = decoder(yarn=yarn, num_kv_heads=1, windows=(2, None), qk_norm="head", shared_size=4)
    qmoe.quantize(rotary, "w8a16")
    for parameter in qmoe.add_lora(rotary, 1, targets=["*.experts", "*.o_proj"]):
        parameter.data.normal_(std=0.3)
    latent = decoder(latent_attention=sparse)
    cases = {
        "rotary": (rotary, qmoe.KVCache()),
        "latent": (latent, qmoe.KVCache(dtype=torch.float16)),
        "paged": (latent, qmoe.PagedKVCache(8, 2)),
    }
    saved = {}
    for name, (model, cache) in cases.items():
        model.requires_grad_(False)(PROMPT, cache)
        cache.truncate([3, 2])
        logits = model(MORE, cache)
        cache.truncate([3, 2])
        saved[name] = model, cache, logits
    saved["state"] = cache = qmoe.KVCache(rolling=True)
    keys = torch.arange(600.0).view(2, 1, 300, 1)
    for piece in keys.split(100, 2):
        cache[0].append(piece, piece, window=2)
        cache[0].advance(100, last=piece[:, 0, -1])
    torch.save(saved, path)


if __name__ == "__main__":
    {"slots": slots, "int8": int8}.get(Path(sys.argv[1]).stem, main)(sys.argv[1])
