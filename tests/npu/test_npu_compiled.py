"""Every adapter traces into one graph, which other group lists and lengths can reuse."""

import pytest
import torch

from qmoe import npu


def calls():
    x, codes = torch.randn(12, 16).half(), torch.randint(-8, 8, (3, 16, 24), dtype=torch.int8)
    scale, words = torch.rand(3, 24).half(), npu.npu_convert_weight_to_int4pack(codes[0].int())
    query, key, weights = codes[:, :4, None, :], codes[:, :, None, :], torch.rand(3, 4, 1)
    chosen, packed = torch.zeros(3, 4, 1, 1).int(), npu.npu_trans_quant_param(scale / 99)

    def accumulate(groups):
        grad = torch.ones(48, 16)
        npu.npu_groupmatmul_add_fp32(x, x, groups, grad)
        return npu.npu_grouped_matmul_add(grad, x, x, groups)

    return {
        "quant_gmm": lambda g: npu.npu_quant_gmm(
            x.char(), codes, packed, group_list=g, output_dtype=torch.int8
        ),
        "weight_quant_gmm": lambda g: npu.npu_weight_quant_gmm_v2(x, codes, scale, group_list=g),
        "gmm": lambda g: npu.npu_gmm(x, codes.half(), group_list=g),
        "grouped_matmul": lambda g: npu.npu_grouped_matmul(
            [x.char()], [codes], group_list=g, group_type=0, split_item=3, output_dtype=npu.int32
        ),
        "grouped_matmul_lists": lambda g: npu.npu_grouped_matmul(
            [x],
            list(codes),
            antiquant_scale=list(scale),
            group_list=torch.stack([torch.arange(3), g], 1),
            group_type=0,
            group_list_type=2,
            split_item=2,
        ),
        "grouped_matmul_swiglu": lambda g: npu.npu_grouped_matmul_swiglu_quant(
            x.char(), codes, g, scale, x[:, 0].float()
        ),
        "quant_matmul": lambda g: npu.npu_quant_matmul(
            x.char(), words, packed[:2], offset=scale[0], pertoken_scale=x[:, 0], output_dtype=5
        ),
        "batchmatmul": lambda g: npu.npu_weight_quant_batchmatmul(
            x, words, scale[:2], antiquant_group_size=8
        ),
        "batches": lambda g: npu.npu_weight_quant_batchmatmul(x, codes, scale[0]),
        "swiglu": lambda g: npu.npu_swiglu_quant(
            x, smooth_scales=scale[:, :8], group_index=g, quant_mode=1, dst_type=torch.quint4x2
        ),
        "dequant_swiglu": lambda g: npu.npu_dequant_swiglu_quant(
            x.int(), weight_scale=scale[:, :16], group_index=g, swiglu_mode=1
        ),
        "dynamic_quant": lambda g: npu.npu_dynamic_quant(
            x, smooth_scales=scale[:, :16], group_index=g
        ),
        "float_swiglu": lambda g: (
            npu.npu_swiglu(npu.npu_format_cast(x, npu.Format.FRACTAL_NZ)),
            npu.npu_clipped_swiglu(x, group_index=g, limit=2.0),
        ),
        "mx_quant": lambda g: (
            npu.npu_dynamic_mx_quant(x, axis=0, round_mode="round"),
            npu.npu_dynamic_mx_quant(x, dst_type=npu.float8_e4m3fn, scale_alg=1),
        ),
        "float_codes": lambda g: (
            npu.npu_dynamic_quant(x, dst_type=npu.hifloat8, quant_mode="perchannel"),
            npu.npu_dequant_swiglu_quant(x, dst_type=npu.float4_e2m1fn_x2),
        ),
        "indexer": lambda g: npu.npu_quant_lightning_indexer(
            query,
            key,
            weights,
            weights,
            scale[:, :16, None],
            0,
            0,
            actual_seq_lengths_key=g,
            sparse_count=3,
        ),
        "attention": lambda g: npu.npu_sparse_flash_attention(
            query.half(), key.half(), key.half(), chosen, 0.1, actual_seq_lengths_kv=g
        ),
        "accumulate": accumulate,
    }


@pytest.mark.parametrize("name", calls())
def test_compiles(name):
    torch.compiler.reset()
    call = calls()[name]
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    for groups, stance in (([1, 4, 6], "default"), ([2, 2, 7], "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            results = (f(torch.tensor(groups)) for f in (compiled, call))
            torch.testing.assert_close(*results, rtol=0, atol=0)


def routed(x, logits):
    """Through each of the routing operators."""
    weights, ids, _ = npu.npu_moe_gating_top_k(logits, 2, k_group=2, group_count=4, norm_type=1)
    options = {"expert_num": 8, "active_expert_range": [2, 6], "expert_tokens_num_type": 2}
    codes, index, pairs, scales = npu.npu_moe_init_routing_v2(x, ids, quant_mode=1, **options)
    x = npu.npu_moe_token_unpermute(codes * scales[:, None], index, weights)
    rows, index, _, _ = npu.npu_moe_init_routing_v2(
        x, ids, expert_num=8, drop_pad_mode=1, expert_capacity=2
    )
    x = npu.npu_moe_finalize_routing(rows, x, None, x.new_ones(8, 16), weights, index, ids, 3)
    _, ids, numbers = npu.npu_moe_gating_top_k_softmax(logits, k=2)
    rows, _, in_order = npu.npu_moe_init_routing(x, numbers, ids, len(x))
    rows = npu.npu_moe_token_unpermute(*npu.npu_moe_token_permute(rows, in_order))
    return rows, pairs, npu.npu_moe_compute_expert_tokens(in_order, 8)


def test_routing_compiles_for_any_number_of_tokens():
    torch.compiler.reset()
    compiled = torch.compile(routed, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in ((5, "default"), (11, "fail_on_recompile")):
        inputs = torch.randn(tokens, 16), torch.randn(tokens, 8)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(compiled(*inputs), routed(*inputs), rtol=0, atol=0)


def test_fixed_shapes_among_dynamic_ones():
    """A parameter's shape stays fixed while that of the input does not."""
    x, weight = (
        torch.randn(5, 64).to(torch.float8_e4m3fn),
        torch.randn(64, 8).to(torch.float8_e4m3fn),
    )
    scale = torch.nn.Parameter(torch.randint(125, 130, (1, 8, 2)).byte(), requires_grad=False)
    bias = torch.nn.Parameter(torch.randn(8), requires_grad=False)

    def call(x, weight, x_scale):
        options = {"pertoken_scale": x_scale, "bias": bias, "output_dtype": torch.float32}
        return npu.npu_quant_matmul(x, weight, scale, **options)

    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="eager")
    arguments = x, weight, torch.randint(125, 130, (5, 1, 2)).byte()
    assert torch.equal(compiled(*arguments), call(*arguments))


def test_a_fixed_k_beside_dynamic_weights():
    def call(rows, weights, places):
        return npu.npu_moe_finalize_routing(rows, None, None, None, weights, places, None, k=2)

    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="eager")
    arguments = torch.randn(10, 4), torch.rand(5, 2), torch.randperm(10)
    assert torch.equal(compiled(*arguments), call(*arguments))
