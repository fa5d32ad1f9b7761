"""Decode with DeepSeek-V3.2's sparse attention over a long paged cache. The weights are random."""

import argparse
import time

import torch

import qmoe
from qmoe.layers import IndexerAttentionConfig, QuantIndexerAttention

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--tokens", type=int, default=32768, help="in the long sequence")
parser.add_argument("--steps", type=int, default=32)
args = parser.parse_args()
if args.tokens < 1 or args.steps < 1:
    parser.error("--tokens and --steps must be positive")

torch.manual_seed(0)
torch.set_grad_enabled(False)
config = IndexerAttentionConfig(hidden_size=1024, num_attention_heads=16, q_lora_rank=512)
attention = QuantIndexerAttention(config, scheme=None)
qmoe.quantize(attention, "w8a8")

# Two sequences draw on one pool of blocks.
SHORT, BLOCK = 300, 128
blocks = sum(-(-(tokens + args.steps) // BLOCK) for tokens in (args.tokens, SHORT))
cache = qmoe.PagedKVCache(blocks, BLOCK, batch_size=2, dtype=torch.bfloat16)


def tokens(batch: int, length: int) -> torch.Tensor:
    return torch.randn(batch, length, config.hidden_size)


for row, length in enumerate((args.tokens, SHORT)):
    with cache.select([row]):
        for start in range(0, length, 1024):
            # A model needs the prompt's outputs too, and would call attention(x, cache[0]).
            attention.extend(tokens(1, min(1024, length - start)), cache[0])
print(f"{cache}: {cache.nbytes / 1e6:.0f} MB")

began = time.perf_counter()
for _ in range(args.steps):
    attention(tokens(2, 1), cache[0])
milliseconds = 1000 * (time.perf_counter() - began) / args.steps
print(f"{milliseconds:.1f} ms a step; each token attends to at most {config.index_topk} keys")

try:
    attention(tokens(2, BLOCK), cache[0])
except qmoe.CacheFullError as error:
    print(f"Refused: {error}")
cache.free(1)
attention(tokens(2, BLOCK), cache[0])
print(f"After freeing the short sequence: {cache}")
