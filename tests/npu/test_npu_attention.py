"""Ascend's indexer and sparse attention. Case D is that of its own test suite."""

import pytest
import torch
from support.helpers import assert_near
from support.sequences import Layout

from qmoe import functional, npu
from qmoe.formats import encode_hifloat8


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
@pytest.mark.parametrize("count", [2048, 100])
def test_case_d(dtype, count, backend):
    """With 2048 every key is chosen, as upstream has it. 100 tests the ranking too."""
    query, key = (
        torch.empty(s).uniform_(-128, 127).to(dtype) for s in ((24, 4, 64, 128), (96, 128, 1, 128))
    )
    weights = (torch.rand(24, 4, 64) / 100).half()
    q_scale, k_scale = (10 * torch.rand(24, 4, 64)).half(), (10 * torch.rand(96, 128, 1)).half()
    best = npu.npu_quant_lightning_indexer(
        query,
        key,
        weights,
        q_scale,
        k_scale,
        0,
        0,
        actual_seq_lengths_query=torch.full((24,), 4).int(),
        actual_seq_lengths_key=torch.full((24,), 512).int(),
        block_table=torch.arange(96).int().view(24, 4),
        layout_key="PA_BSND",
        sparse_count=count,
        sparse_mode=0,
    )
    assert (best.shape, best.dtype) == ((24, 4, 1, count), torch.int32)
    dots = (query.float() @ key.float().view(24, 1, 512, 128).mT).relu().div(1024).half().float()
    scores = ((weights * q_scale).float()[..., None] * dots).sum(2) * k_scale.view(24, 1, 512)
    expected = torch.cat([scores.argsort(descending=True), torch.full((24, 4, 1536), -1)], -1)[
        ..., :count
    ]
    if count == 2048:
        assert (best[:, :, 0].sort().values == expected.sort().values).float().mean() >= 0.999
    else:
        assert (best.mT == expected[:, :, None]).any(-1).float().mean() >= 0.999


def case(packed, block_size):
    layout = Layout([3, 0, 5], [40, 9, 3], packed, block_size)
    q, k = (
        [torch.randn(n, 4, 24) for n in layout.query_counts],
        [torch.randn(n, 24) for n in layout.key_counts],
    )
    options = {
        "actual_seq_lengths_query": layout.options["query_lengths"],
        "block_table": layout.table,
        "layout_query": "TND" if packed else "BSND",
    }
    name = "PA_BSND" if block_size else options["layout_query"]
    return layout, layout.queries(q), layout.keys(k), options, name, layout.options["key_lengths"]


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("block_size", [0, 16])
@pytest.mark.parametrize("mode", [0, 3])
def test_both_follow_the_functional_ops_in_every_layout(packed, block_size, mode):
    layout, query, key, options, name, lengths = case(packed, block_size)
    q, k, weights, k_scale = (
        encode_hifloat8(query),
        encode_hifloat8(key),
        query[..., 0],
        key[..., 0].abs(),
    )
    best = npu.npu_quant_lightning_indexer(
        q.view(torch.int8),
        k.unsqueeze(-2),
        weights,
        weights.abs(),
        k_scale[..., None],
        0,
        0,
        actual_seq_lengths_key=lengths,
        layout_key=name,
        sparse_count=6,
        sparse_mode=mode,
        query_dtype=npu.hifloat8,
        key_dtype=npu.hifloat8,
        **options,
    )
    plain = layout.options | {"causal": mode == 3}
    chosen = functional.lightning_indexer(
        q, k, weights, 6, query_scale=weights.abs(), key_scale=k_scale, **plain
    )
    assert torch.equal(best, chosen.unsqueeze(-2))

    (q, q_rope), (k, k_rope), sinks = (
        query.half().split([16, 8], -1),
        key.half().split([16, 8], -1),
        torch.randn(4),
    )
    out, peak, total = npu.npu_sparse_flash_attention(
        q,
        k.unsqueeze(-2),
        k.unsqueeze(-2),
        best,
        0.2,
        query_rope=q_rope,
        key_rope=k_rope.unsqueeze(-2),
        actual_seq_lengths_kv=lengths,
        layout_kv=name,
        sparse_mode=mode,
        attention_mode=2,
        return_softmax_lse=True,
        sinks=sinks,
        **options,
    )
    expected = functional.sparse_attention(
        q, k, k, chosen, 0.2, query_rope=q_rope, key_rope=k_rope, sinks=sinks, **plain
    )
    assert_near(out, expected.out)
    assert peak.shape == total.shape == ((1, 10, 4) if packed else (3, 1, 6, 4))
    torch.testing.assert_close((peak.squeeze(-3), total.squeeze(-3)), expected[1:])


def test_the_statistics_give_the_log_of_the_denominator(backend):
    q, k, sinks = torch.randn(1, 1, 7, 8), torch.randn(1, 90, 1, 8), 5 * torch.randn(7)
    arguments = q, k, k, torch.arange(90).int().view(1, 1, 1, 90), 0.5
    _, peak, total = npu.npu_sparse_flash_attention(
        *arguments, return_softmax_lse=True, sinks=sinks
    )
    scores = torch.cat([q[0, 0] @ k[0, :, 0].T / 2, sinks[:, None]], 1)
    assert_near((peak + total.log()).flatten(), scores.logsumexp(1))
    assert [t.numel() for t in npu.npu_sparse_flash_attention(*arguments)] == [56, 0, 0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"actual_seq_lengths_key": torch.tensor([40, 9, 49])}, "actual_seq_lengths_key: "),
        (
            {"actual_seq_lengths_query": torch.tensor([3, 2, 8])},
            "actual_seq_lengths_query: .* ends",
        ),
        ({"actual_seq_lengths_query": None}, "actual_seq_lengths_query: "),
        ({"actual_seq_lengths_key": torch.tensor([40, 17, 3])}, "block_table: "),
        ({"block_table": None}, "block_table: "),
        ({"layout_key": "BSND"}, "layout_key: "),
        ({"layout_query": "BSND"}, "query: expected shape"),
        ({"sparse_mode": 1}, "sparse_mode: "),
        ({"sparse_count": 0}, "sparse_count: "),
        ({"pre_tokens": 5}, "pre_tokens: "),
        ({"key_quant_mode": 1}, "key_quant_mode: "),
        ({"key": torch.ones(11, 16, 2, 24).char()}, "key: expected shape"),
        ({"key": torch.ones(11, 16, 1, 24).byte()}, r"key \(without key_dtype\)"),
        ({"key_dequant_scale": torch.ones(11, 15, 1)}, "key_dequant_scale: "),
    ],
)
def test_refusals(changes, message):
    _, query, key, options, name, lengths = case(True, 16)
    good = options | {
        "query": query.char(),
        "key": key.char()[:, :, None],
        "weights": query[..., 0],
        "query_dequant_scale": query[..., 0],
        "key_dequant_scale": key[..., :1],
        "query_quant_mode": 0,
        "key_quant_mode": 0,
        "layout_key": name,
        "actual_seq_lengths_key": lengths,
    }
    with pytest.raises(ValueError, match=f"^{message}"):
        npu.npu_quant_lightning_indexer(**good | changes)
