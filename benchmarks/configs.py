"""The shapes of Granite 3.1 1B-A400M and Qwen3-30B-A3B, for models with random weights."""

from qmoe.models import DecoderConfig

GRANITE = DecoderConfig(
    vocab_size=49155,
    hidden_size=1024,
    intermediate_size=512,
    num_layers=24,
    num_heads=16,
    num_kv_heads=8,
    num_experts=32,
    top_k=8,
    logits_divisor=6,
    tie_embeddings=True,
)
QWEN3 = DecoderConfig(
    vocab_size=151936,
    hidden_size=2048,
    intermediate_size=768,
    num_layers=48,
    num_heads=32,
    num_kv_heads=4,
    head_dim=128,
    num_experts=128,
    top_k=8,
    qk_norm="head",
)
