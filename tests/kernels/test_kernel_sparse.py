"""The indexer and sparse attention, kernel and definition, against a query-by-query formula."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from support.helpers import (
    assert_near,
    dtypes,
    hifloat8_table,
    kernel_and_definition,
    needs_kernels,
    seeds,
)
from support.sequences import CODERS, Layout, visible

from qmoe import functional

pytestmark = needs_kernels

batches = st.lists(st.tuples(st.integers(0, 9), st.integers(0, 150)), min_size=1, max_size=3)
block_sizes = st.sampled_from([0, 0, 1, 7, 16, 128])
head_counts = st.sampled_from([1, 3, 6, 17, 64, 130])


@given(
    seeds,
    batches,
    st.booleans(),
    block_sizes,
    head_counts,
    st.sampled_from([1, 5, 32, 128]),
    st.sampled_from([1, 4, 50, 200]),
    st.booleans(),
    st.sampled_from(list(CODERS)),
)
@example(
    0, [(70, 5000), (2, 2049)], False, 16, 64, 8, 2048, True, "int8"
)  # several passes and tasks
@example(0, [(9, 4)], False, 0, 3, 5, 4, True, "int8")  # more queries than keys
def test_indexer(seed, batch, packed, block_size, heads, dim, top_k, causal, coding):
    """Small whole numbers make every score exact in any order, and make ties common."""
    torch.manual_seed(seed)
    layout = Layout(*zip(*batch, strict=True), packed, block_size)

    def draw(counts, low, high, *shape):
        return [torch.randint(low, high, (n, *shape)).float() for n in counts]

    q, k = draw(layout.query_counts, -3, 4, heads, dim), draw(layout.key_counts, -3, 4, dim)
    weights, q_scale = (
        draw(layout.query_counts, -2, 3, heads),
        draw(layout.query_counts, 0, 3, heads),
    )
    k_scale = draw(layout.key_counts, 0, 3)
    actual, expected = kernel_and_definition(
        functional.lightning_indexer,
        layout.queries([CODERS[coding](t) for t in q]),
        layout.keys([CODERS[coding](t) for t in k]),
        layout.queries(weights).half(),
        top_k,
        query_scale=layout.queries(q_scale),
        key_scale=layout.keys(k_scale).bfloat16(),
        causal=causal,
        **layout.options,
    )
    assert torch.equal(actual, expected)

    parts, padding = layout.split(actual)
    assert (padding == -1).all()
    for b, rows in enumerate(parts):
        for i, row in enumerate(rows):
            scores = (
                (weights[b][i] * q_scale[b][i]) @ (q[b][i] @ k[b].T).relu() * k_scale[b]
            ).tolist()
            order = sorted(range(visible(i, *batch[b], causal)), key=lambda j: (-scores[j], j))
            assert row.tolist() == (order + [-1] * top_k)[:top_k]


@pytest.mark.parametrize("coding", ["int8", "fp8", "hif8"])
@pytest.mark.parametrize("round_fp16", [False, True])
def test_indexer_on_full_range_codes(coding, round_fp16, backend):
    def draw(*shape):
        if coding == "int8":
            codes = torch.randint(-128, 128, shape, dtype=torch.int8)
            return codes, codes.double()
        codes = CODERS[coding]((40 * torch.randn(shape)).clamp(-448, 448))
        return codes, (hifloat8_table()[codes.long()] if coding == "hif8" else codes).double()

    (q, q_values), (k, k_values) = draw(1, 5, 64, 128), draw(1, 3000, 128)
    weights, q_scale, k_scale = torch.randn(1, 5, 64), torch.rand(1, 5, 64), torch.rand(1, 3000)
    options = {"query_scale": q_scale, "key_scale": k_scale, "round_fp16": round_fp16}
    best = functional.lightning_indexer(q, k, weights, 500, causal=False, **options)[0].long()

    dots, factors = (q_values[0] @ k_values[0].T).relu(), (weights * q_scale)[0].double()
    if round_fp16:
        dots, factors = (dots / 1024).half().double(), factors.half().double()
    scores = (factors[..., None] * dots).sum(1) * k_scale
    # Keys whose scores agree to fp32's precision may swap places.
    torch.testing.assert_close(scores.gather(1, best), scores.topk(500).values, rtol=1e-5, atol=0)


def test_indexer_puts_nan_last_and_takes_zeros_as_equal(backend):
    scale = torch.tensor([[torch.nan, -0.0, 0.0, -torch.inf, -0.0, torch.inf, -torch.nan, 1e-45]])
    one = torch.ones(1, 1, 1, 1)
    best = functional.lightning_indexer(one, torch.ones(1, 8, 1), one[0], 9, key_scale=scale)
    assert best.flatten().tolist() == [5, 7, 1, 2, 4, 3, 0, 6, -1]


@given(
    seeds,
    batches,
    st.booleans(),
    block_sizes,
    head_counts,
    st.sampled_from([1, 20, 64]),
    st.sampled_from([0, 3, 16]),
    st.sampled_from([1, 1, 3]),
    st.booleans(),
    dtypes,
)
def test_sparse_attention(seed, batch, packed, block_size, heads, dim, rope, size, causal, dtype):
    torch.manual_seed(seed)
    layout = Layout(*zip(*batch, strict=True), packed, block_size)
    q = [torch.randn(n, heads, dim + rope).to(dtype) for n in layout.query_counts]
    k = [torch.randn(n, dim + rope).to(dtype) for n in layout.key_counts]
    shared = seed % 2 == 0
    v = [t[:, :dim] if shared else torch.randn(len(t), 37).to(dtype) for t in k]
    sinks = torch.randn(heads) if seed % 3 else None
    indices = [torch.full((n, 140), -1) for n in layout.query_counts]
    for rows, (_, keys) in zip(indices, batch, strict=True):
        for row in rows:
            chosen = torch.randperm(-(-keys // size))[: torch.randint(141, ())]
            row[: len(chosen)] = chosen

    query, key = layout.queries(q), layout.keys(k)
    plain = key[..., :dim].contiguous()
    options = {"causal": causal, "keys_per_index": size, "sinks": sinks} | layout.options
    if rope:
        options |= {"query_rope": query[..., dim:], "key_rope": key[..., dim:]}
    arguments = (
        query[..., :dim],
        plain,
        plain if shared else layout.keys(v),
        layout.queries(indices),
    )
    actual, expected = kernel_and_definition(
        functional.sparse_attention, *arguments, 0.3, **options
    )
    assert_near(actual.out, expected.out)
    torch.testing.assert_close(actual[1:], expected[1:], rtol=1e-4, atol=1e-5)

    parts, padding = layout.split(actual.out)
    assert not padding.any()
    for b, rows in enumerate(parts):
        for i, row in enumerate(rows):
            runs = (range(e * size, (e + 1) * size) for e in indices[b][i].tolist() if e >= 0)
            chosen = [j for run in runs for j in run if j < visible(i, *batch[b], causal)]
            odds = (0.3 * q[b][i].double() @ k[b][chosen].double().T).exp()
            total = odds.sum(1) + (0 if sinks is None else sinks.exp())
            assert_near(row, (odds / total[:, None] @ v[b][chosen].double()).to(dtype))
