"""The kernels at real models' sizes, compiled for a card that need not be there."""

import re
from unittest import mock

import machine_code
import pytest
import torch
import triton
from torch.utils._pytree import tree_map_only

import qmoe
from qmoe import functional
from qmoe.formats import QuantWeight
from qmoe.functional import _guard
from qmoe.functional._sliced import sliced_linear
from qmoe.kernels import GpuTape
from qmoe.kernels.triton.fast._tiles import Tile
from qmoe.models import Decoder, family_of

BF16 = torch.bfloat16
MATMULS = {"_gate_up", "_down", "_matmul", "_matvec"}
SHAPES = {"qwen3": (128, 2048, 768), "deepseek": (256, 7168, 2048), "gpt-oss": (32, 2880, 2880)}
# The operand type of the instruction, on sm_80 and on sm_90.
OPERANDS = {
    "w8a8-token": ("s8", "s8"),
    "fp8a8": ("bf16", "e4m3"),
    **dict.fromkeys(["w4a8", "w8a8", "w4a16-g128-asym", "fp8", "mxfp4", "nvfp4"], ("bf16", "bf16")),
}
# Instructions in the main loop of a bare kernel with one of these tiles, whose speed was measured
# on an H200 with triton 3.6. The second figure is the same kernel's with triton 3.9.
LEAN_LOOPS = [
    ("w4a16", Tile(8, 64, 256, 4, 3), (337, 427)),
    ("w4a16", Tile(128, 128, 128, 8, 3), (249, 278)),
    ("mxfp4", Tile(16, 64, 256, 4, 3), (507, 552)),
    ("w8a16", Tile(16, 64, 128, 4, 3), (216, 230)),
    ("w8a8-token", Tile(128, 128, 128, 8, 3), (86, 95)),
    ("fp8a8", Tile(64, 128, 128, 4, 3), (309, 318)),
]


@pytest.fixture
def compiler(card):
    if card.runs:
        pytest.skip("needs --compile-for")
    card.real_sizes = True
    with card.on_meta():
        yield card


def empty(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta")


def operands(compiler, name):
    """Of the tensor-core instructions in each kernel of this name."""
    pattern = r"\b(?:mma\.sync|wgmma\.mma_async\.sync)\.aligned\.\S*\.[fs]32\.(\w+)\.\1\b"
    kernels = [kernel for kernel in compiler.compiled if kernel.name == name]
    return [set(re.findall(pattern, kernel.asm["ptx"])) for kernel in kernels]


def expert_pass(scheme, shape, tokens):
    count, hidden, inner = SHAPES[shape]
    sizes = (count, 2 * inner, hidden), (count, hidden, inner)
    picks = empty(tokens, 8, dtype=torch.int64), empty(tokens, 8, dtype=torch.float32)
    return empty(tokens, hidden), *picks, *(QuantWeight.zeros(s, scheme, "meta") for s in sizes)


@pytest.mark.parametrize(("scheme", "tokens"), [("w4a8-table", 4096), ("w3a8", 1), ("w2a8", 16)])
def test_a_tables_levels_meet_int8_on_the_tensor_cores(compiler, scheme, tokens):
    functional.experts(*expert_pass(scheme, "qwen3", tokens))
    assert operands(compiler, "_gate_up") == [{"s8"}]


@pytest.mark.parametrize(("shape", "tokens"), [("qwen3", 16), ("qwen3", 4096), ("deepseek", 1)])
@pytest.mark.parametrize("scheme", OPERANDS)
def test_the_expert_pass_is_on_the_tensor_cores(compiler, scheme, shape, tokens):
    functional.experts(*expert_pass(scheme, shape, tokens))
    found = operands(compiler, "_gate_up") + operands(compiler, "_down")
    widened = scheme == "fp8a8" and tokens < 64 and found == [{"f16"}] * 2  # by triton 3.6
    assert widened or found == [{OPERANDS[scheme][compiler.generation == 9]}] * 2


@pytest.mark.parametrize(("scheme", "tile", "lengths"), LEAN_LOOPS, ids=str)
def test_the_main_loops_are_lean(compiler, scheme, tile, lengths, monkeypatch):
    if compiler.generation != 9:
        pytest.skip("the figures are Hopper's")
    monkeypatch.setattr("qmoe.kernels.triton.fast._experts.grouped_tile", lambda *_: tile)
    functional.experts(*expert_pass(scheme, "qwen3", 64))
    loops = [machine_code.main_loop(k)[0] for k in compiler.compiled if k.name in MATMULS]
    assert len(loops) == 2
    assert max(loops) <= 1.15 * lengths[not triton.__version__.startswith("3.6")]


def assert_probed_alike(compiler, op, *arguments):
    """The guard's small input gets the very same machine code."""
    found = []

    def check(guard, device, recipes):
        dice, cpu = torch.Generator(), torch.device("cpu")
        small = [r.make(cpu, dice) if hasattr(r, "make") else r for r in recipes]
        found.append(tree_map_only(torch.Tensor, lambda t: t.to(device), type(recipes)(*small)))
        guard._kernels["fast"](guard._outputs(found[0]), found[0])
        return guard._kernels["fast"]

    with (
        mock.patch.object(_guard, "GUARDED_TYPES", {"meta"}),
        mock.patch.object(_guard.Guard, "_check", check),
        mock.patch.dict(op.__globals__["_op"].__self__.guard.trusted, clear=True),
    ):
        op(*arguments)
    matmuls = [kernel.hash for kernel in compiler.compiled if kernel.name in MATMULS]
    assert found
    assert matmuls[: len(matmuls) // 2] == matmuls[len(matmuls) // 2 :] != []


@pytest.mark.parametrize(
    ("scheme", "shape", "tokens"),
    [
        *(("w4a8", "qwen3", tokens) for tokens in (1, 4, 5, 64, 65, 256, 257, 1024, 1025)),
        *(("mxfp4", "gpt-oss", tokens) for tokens in (1, 4096)),
    ],
)
def test_the_guard_checks_the_experts_own_code(compiler, scheme, shape, tokens):
    assert_probed_alike(compiler, functional.experts, *expert_pass(scheme, shape, tokens))


@pytest.mark.parametrize("tokens", [1, 2, 8, 9, 17, 128, 129, 512, 8192])
def test_the_guard_checks_a_dense_layers_own_code(compiler, tokens):
    weight = QuantWeight.zeros((4096, 2048), "w8a8", "meta")
    assert_probed_alike(compiler, functional.linear, empty(tokens, 2048), weight)


@pytest.mark.parametrize("shape", [(4096, 2880), (49155, 1024)], ids=str)
@pytest.mark.parametrize("scheme", ["w4a8", "w8a8", "w8a8-token", "fp8a8"])
def test_a_long_prompt_through_a_ragged_dense_layer(compiler, scheme, shape):
    weight = QuantWeight.zeros(shape, scheme, "meta")
    functional.linear(empty(8192, shape[1]), weight, empty(shape[0]))
    assert operands(compiler, "_matmul") == [{OPERANDS[scheme][compiler.generation == 9]}]


def test_the_guard_keeps_several_large_groups(compiler):
    weight = QuantWeight.zeros((4096, 4096), "w4a16-g512", "meta")
    assert_probed_alike(compiler, functional.linear, empty(2, 4096), weight)


@pytest.mark.parametrize("scheme", ["w4a8", "nvfp4", "fp8"])
def test_the_gradient_of_an_input_is_on_the_tensor_cores(compiler, scheme):
    weight, ends = QuantWeight.zeros((32, 1536, 2880), scheme, "meta"), empty(32, dtype=torch.int64)
    sliced_linear(empty(8192, 1536), weight, ends, transposed=True)
    assert operands(compiler, "_transposed") == [{"bf16"}]


@pytest.mark.parametrize(
    ("scheme", "shape"), [("w4a8", "qwen3"), ("fp8a8", "deepseek"), ("w8a8-token", "gpt-oss")]
)
def test_a_wide_row_is_mixed_summed_normed_and_encoded_at_once(compiler, scheme, shape):
    x, *rest = expert_pass(scheme, shape, 1)
    with (tape := GpuTape()).record():
        y = functional.add_scaled(x, functional.experts(x, *rest), 1.0)
        functional.experts(functional.rms_norm(y, empty(x.shape[1])), *rest)
    tape.play()
    names = [kernel.name for kernel in compiler.compiled]
    assert names[names.index("_down") + 1 :][:2] == ["_residual_norm", "_gate_up"]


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


@pytest.mark.parametrize("length", [1, 512])
@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
def test_attention_on_an_int8_cache_is_on_the_tensor_cores(compiler, dtype, length):
    q, k = (empty(1, length, heads, 128, dtype=dtype) for heads in (32, 4))
    functional.cached_rotary_attention(q, k, k, *empty(2, 1, 4, 4096, 132, dtype=torch.int8), [7])
    assert operands(compiler, "_attend") == [{"bf16"}]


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


# Qwen3.5-35B-A3B, Nemotron 3 Nano and LFM2-8B-A1B, with one layer of each kind.
HYBRIDS = {
    "delta": {
        "model_type": "qwen3_5_moe_text",
        "hidden_size": 2048,
        "layer_types": ["linear_attention", "full_attention"],
        "num_hidden_layers": 2,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
    "mamba": {
        "model_type": "nemotron_h",
        "hidden_size": 2688,
        "hybrid_override_pattern": "ME*",
        "mamba_num_heads": 64,
        "mamba_head_dim": 64,
        "ssm_state_size": 128,
        "n_groups": 8,
        "num_attention_heads": 32,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "n_routed_experts": 128,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 1856,
        "moe_shared_expert_intermediate_size": 3712,
    },
    "short": {
        "model_type": "lfm2_moe",
        "hidden_size": 2048,
        "layer_types": ["conv", "full_attention"],
        "num_hidden_layers": 2,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "num_dense_layers": 1,
        "intermediate_size": 7168,
        "num_experts": 32,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1792,
    },
}


def hybrid(kind, dtype):
    config = HYBRIDS[kind] | {"vocab_size": 4096}
    with torch.device("meta"):
        model = Decoder(family_of(config["model_type"]).read_config(config))
    return model.to(dtype).requires_grad_(False)


@pytest.mark.parametrize("kind", HYBRIDS)
def test_a_hybrid_decoder_reads_a_prompt_and_takes_a_fused_step(compiler, kind):
    qmoe.quantize(model := hybrid(kind, BF16), "w4a8")
    cache = qmoe.KVCache()
    model(empty(1, 512, dtype=torch.int64), cache)
    compiler.compiled.clear()
    with (tape := GpuTape()).record():
        model(empty(1, 1, dtype=torch.int64), cache)
    tape.play()
    names = [kernel.name for kernel in compiler.compiled]
    assert {"_conv", "_append", "_gate_up"} <= set(names)
    assert ("_scan_steps" in names) == (kind != "short")
    assert names.count("_rms_norm") == (kind == "mamba")  # its norm has groups


def recurrent_layer(kind, dtype):
    """Without its projections' matmuls, which have tests of their own."""
    layer = hybrid(kind, dtype).layers[0].mixer
    for linear in (module for name, module in layer.named_children() if "proj" in name):
        linear.forward = lambda x, n=linear.out_features: empty(*x.shape[:2], n, dtype=dtype)
    return lambda *tokens: layer(empty(*tokens, 1, dtype=dtype), qmoe.KVCache()[0])


@pytest.mark.parametrize(("dtype", "operand"), [(BF16, "bf16"), (torch.float32, "tf32")], ids=str)
@pytest.mark.parametrize("kind", ["delta", "mamba"])
def test_a_prompt_is_scanned_on_the_tensor_cores(compiler, kind, dtype, operand):
    recurrent_layer(kind, dtype)(1, 128)
    found = operands(compiler, "_prepare_chunks") + operands(compiler, "_scan_chunks")
    assert found == [{operand, "tf32"} if kind == "delta" else {operand}] * 2


@pytest.mark.parametrize("kind", HYBRIDS)
def test_one_recurrent_kernel_serves_every_prompt(compiler, kind):
    run = recurrent_layer(kind, BF16)
    run(1, 128)
    first = {kernel.hash for kernel in compiler.compiled}
    for length in (5, 32, 33, 4097, 20_000):
        run(1, length)
    assert {kernel.hash for kernel in compiler.compiled} == first


@pytest.mark.parametrize("batch", [1, 16])
@pytest.mark.parametrize("kind", ["delta", "mamba"])
def test_a_recurrent_step_moves_its_state_in_whole_vectors(compiler, kind, batch):
    recurrent_layer(kind, BF16)(batch, 1)
    [ptx] = [kernel.asm["ptx"] for kernel in compiler.compiled if kernel.name == "_scan_steps"]
    assert "ld.global.v4" in ptx
    assert "st.global.v4" in ptx
