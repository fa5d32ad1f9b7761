"""The kernels at real models' sizes, compiled for a card that need not be there."""

import re

import pytest
import torch

from qmoe import functional
from qmoe.formats import QuantWeight

BF16 = torch.bfloat16
SHAPES = {"qwen3": (128, 2048, 768), "deepseek": (256, 7168, 2048)}
# The operand type of the instruction, on sm_80 and on sm_90.
OPERANDS = {
    "w8a8": ("s8", "s8"),
    "w8a8-token": ("s8", "s8"),
    "fp8": ("bf16", "bf16"),
    **dict.fromkeys(["w8a16", "w4a8", "w4a16", "mxfp4", "nvfp4", "hif8"], ("bf16", "bf16")),
}


@pytest.fixture
def compiler(card):
    if card.runs:
        pytest.skip("needs --compile-for")
    with card.on_meta():
        yield card


def empty(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta")


def operands(compiler, name):
    """Of the tensor-core instructions in each kernel of this name."""
    pattern = r"\b(?:mma\.sync|wgmma\.mma_async\.sync)\.aligned\.\S*\.[fs]32\.(\w+)\.\1\b"
    kernels = [kernel for kernel in compiler.compiled if kernel.name == name]
    return [set(re.findall(pattern, kernel.asm["ptx"])) for kernel in kernels]


@pytest.mark.parametrize(("shape", "tokens"), [("qwen3", 16), ("qwen3", 4096), ("deepseek", 1)])
@pytest.mark.parametrize("scheme", OPERANDS)
def test_the_expert_pass_is_on_the_tensor_cores(compiler, scheme, shape, tokens):
    count, hidden, inner = SHAPES[shape]
    sizes = (count, 2 * inner, hidden), (count, hidden, inner)
    picks = empty(tokens, 8, dtype=torch.int64), empty(tokens, 8)
    weights = (QuantWeight.zeros(size, scheme, "meta") for size in sizes)
    functional.experts(empty(tokens, hidden), *picks, *weights)
    wanted = [{OPERANDS[scheme][compiler.generation == 9]}]
    assert operands(compiler, "_gate_up") == operands(compiler, "_linear") == wanted


@pytest.mark.parametrize("tokens", [1, 512])
@pytest.mark.parametrize(("scheme", "operand"), [("w8a8", "s8"), ("w4a16", "bf16"), (None, "tf32")])
def test_dense_fp32_is_on_the_tensor_cores(compiler, scheme, operand, tokens):
    x, weight = empty(tokens, 2048, dtype=torch.float32), empty(4096, 2048, dtype=torch.float32)
    functional.linear(x, QuantWeight.zeros(weight.shape, scheme, "meta") if scheme else weight)
    assert operands(compiler, "_linear") == [{operand}]


def test_weight_gradients_are_on_the_tensor_cores(compiler):
    out, ends = empty(128, 1536, 2048, dtype=torch.float32), empty(128, dtype=torch.int64)
    functional.add_grouped_outer_(out, empty(4096, 1536), empty(4096, 2048), ends)
    assert operands(compiler, "_outer") == [{"bf16"}]


@pytest.mark.parametrize("length", [1, 512])
@pytest.mark.parametrize(("dtype", "operand"), [(BF16, "bf16"), (torch.float32, "tf32")], ids=str)
def test_attention_is_on_the_tensor_cores(compiler, dtype, operand, length):
    q, k = (empty(1, length, heads, 128, dtype=dtype) for heads in (32, 4))
    functional.cached_rotary_attention(q, k, k, *empty(2, 1, 4, 4096, 128, dtype=dtype), [7])
    assert operands(compiler, "_attend") == [{operand}]


@pytest.mark.parametrize(
    ("codes", "dtype", "wanted"),
    [(torch.int8, torch.float32, ("s8", "tf32")), (torch.float8_e4m3fn, BF16, ("bf16", "bf16"))],
    ids=str,
)
def test_deepseeks_attention_is_on_the_tensor_cores(compiler, codes, dtype, wanted):
    layout = {"key_lengths": (1,), "block_table": (1, 512)}
    layout = {name: empty(*shape, dtype=torch.int32) for name, shape in layout.items()}
    query, key = empty(1, 1, 64, 128, dtype=codes), empty(512, 128, 128, dtype=codes)
    chosen = functional.lightning_indexer(query, key, empty(1, 1, 64), 2048, **layout)
    query, query_rope = (empty(1, 1, 128, dim, dtype=torch.float32) for dim in (512, 64))
    latent, rope = (empty(512, 128, dim, dtype=dtype) for dim in (512, 64))
    functional.sparse_attention(
        query, latent, latent, chosen, 0.1, query_rope=query_rope, key_rope=rope, **layout
    )
    assert operands(compiler, "_score") + operands(compiler, "_attend") == [{x} for x in wanted]
