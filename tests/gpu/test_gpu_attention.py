"""Dense attention, the indexer, sparse attention and cache writes against their definitions."""

from unittest import mock

import pytest
import torch
from support.helpers import assert_near, relative_error, strided
from support.sequences import CODERS, Layout

from qmoe import functional
from qmoe.kernels.triton import _indexer

BF16, FP32 = torch.bfloat16, torch.float32
# Queries and keys of each sequence, whether they are packed, and the size of a block.
LAYOUTS = {
    "padded": ([2, 0, 3], [140, 9, 2], False, 0),
    "packed": ([2, 0, 3], [140, 9, 0], True, 0),
    "paged": ([1, 2], [300, 5], False, 7),
    "packed and paged": ([2, 1], [30, 16], True, 16),
}


def assert_attention(actual, expected):
    """In bf16 the turned queries and the softmax's weights are rounded for the tensor cores."""
    if actual.dtype == BF16:
        assert relative_error(actual, expected) < 2**-7
    else:
        assert_near(actual, expected)


def random_qkv(batch, length, heads, kv_heads, dim, dtype):
    return [torch.randn(batch, length, n, dim).to(dtype) for n in (heads, kv_heads, kv_heads)]


@pytest.mark.parametrize(
    ("sizes", "dtype", "window"),
    [
        ((2, 5, 9, 3, 6), FP32, None),
        ((1, 150, 2, 1, 64), BF16, None),
        ((1, 140, 1, 1, 34), torch.half, 17),
        ((1, 200, 2, 1, 128), BF16, None),
        ((1, 100, 1, 1, 128), FP32, None),
        ((1, 3, 2, 2, 160), FP32, 1),
        ((1, 9, 2, 1, 256), BF16, None),
        ((0, 3, 2, 2, 8), FP32, None),
    ],
    ids=str,
)
def test_without_a_cache(card, sizes, dtype, window):
    options = {"rope_theta": 500.0, "window": window}
    if window:
        options |= {"sinks": 4 * torch.randn(sizes[2]), "frequencies": torch.rand(sizes[4] // 2)}
    qkv = map(strided, random_qkv(*sizes, dtype))
    assert_attention(*card.and_definition(functional.rotary_attention, *qkv, **options))


@pytest.mark.parametrize("as_tensor", [False, True])
@pytest.mark.parametrize(("length", "dtype"), [(1, BF16), (1, FP32), (20, FP32)], ids=str)
def test_with_a_cache(card, length, dtype, as_tensor):
    starts, slots = [300, 0], [2, 0]
    # Whatever lies beyond a sequence's end must never be looked at.
    cache = torch.full((2, 3, 2, 330, 16), torch.nan, dtype=dtype)
    cache[:, 2, :, :300].normal_()

    def attend(cache, *qkv):
        given = torch.tensor(starts, device=cache.device) if as_tensor else starts
        return functional.cached_rotary_attention(*qkv, *cache, given, slots), cache

    actual, expected = card.and_definition(attend, cache, *random_qkv(2, length, 4, 2, 16, dtype))
    assert_attention(actual[0], expected[0])
    assert torch.equal(actual[1].isnan(), expected[1].isnan())
    assert_near(actual[1].nan_to_num(), expected[1].nan_to_num())


@pytest.mark.parametrize(
    ("table", "window", "rotary_dim"), [([[3, 0, 2], [1, -1, 9]], None, 6), ([[2], [0]], 9, 0)]
)
def test_blocks_rings_and_partial_rotary(card, table, window, rotary_dim):
    def attend(cache, *arguments):
        options = {"window": window, "rotary_dim": rotary_dim, "amplitude": 1.2}
        *qkv, table, starts = arguments
        places = *cache, table, starts, window is not None
        return functional.paged_rotary_attention(*qkv, *places, **options), cache

    inputs = *random_qkv(2, 3, 4, 2, 20, FP32), torch.tensor(table), torch.tensor([23, 1])
    actual, expected = card.and_definition(attend, torch.randn(2, 4, 2, 12, 20), *inputs)
    for pair in zip(actual, expected, strict=True):
        assert_near(*pair)


@pytest.mark.parametrize(
    ("length", "dim", "dtype", "table"),
    [(1, 128, BF16, [[2], [0]]), (20, 24, FP32, [[3, 0], [1, 2]]), (1, 34, FP32, [[2], [0]])],
    ids=str,
)
def test_an_int8_cache(card, length, dim, dtype, table):
    def attend(cache, *arguments):
        return functional.paged_rotary_attention(*arguments[:3], *cache, *arguments[3:]), cache

    old = torch.randn(2, 4, 2, 150, dim) * torch.rand(150, 1)
    inputs = *random_qkv(2, length, 4, 2, dim, dtype), torch.tensor(table), torch.tensor([140, 0])
    cache = functional.to_cached(old, torch.int8, keys=False)
    actual, expected = card.and_definition(attend, cache, *inputs)
    # A key may round the other way, which moves one of its channels by 1/127 of the largest.
    assert relative_error(actual[0], expected[0]) < (2**-7 if dtype == BF16 else 2**-10)
    assert (actual[1][..., :dim].int() - expected[1][..., :dim]).abs().max() <= 1
    assert_near(*(t[1][..., dim:].clone().view(FP32) for t in (actual, expected)))


def test_a_bad_block_gives_nan_and_is_not_written(running):
    qkv, cache = running.put([random_qkv(2, 1, 2, 1, 8, FP32), torch.zeros(2, 3, 1, 4, 8)])
    places = running.put([torch.tensor([[0, 1], [2, 3]]), torch.tensor([5, 5])])
    out = functional.paged_rotary_attention(*qkv, *cache, *places)
    assert out[0].isfinite().all()
    assert out[1].isnan().all()
    assert not cache[:, 2].any()


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_a_decode_step_of_a_large_model(card, dtype):
    qkv, cache = random_qkv(1, 1, 8, 1, 128, dtype), torch.randn(2, 1, 1, 4096, 128).to(dtype)
    assert_attention(*card.and_definition(functional.cached_rotary_attention, *qkv, *cache, [4000]))


@pytest.mark.parametrize(
    ("layout", "coding", "heads", "dim", "top_k"),
    [
        ("padded", "int8", 64, 128, 50),
        ("packed", "fp8", 3, 5, 200),
        ("paged", "hif8", 70, 32, 4),
        ("packed and paged", "bf16", 6, 130, 1),
        ("paged", "int8", 1, 200, 400),
    ],
)
@pytest.mark.parametrize("causal", [False, True])
def test_indexer(card, layout, coding, heads, dim, top_k, causal, monkeypatch):
    """Small whole numbers make every score exact in any order, and make ties common."""
    monkeypatch.setattr(_indexer, "_RANKS_AT_ONCE", 1000)
    layout = Layout(*LAYOUTS[layout])

    def draw(counts, low, high, *shape, code=torch.Tensor.float):
        return [code(torch.randint(low, high, (n, *shape)).float()) for n in counts]

    queries, keys = layout.query_counts, layout.key_counts
    results = card.and_definition(
        functional.lightning_indexer,
        layout.queries(draw(queries, -3, 4, heads, dim, code=CODERS[coding])),
        layout.keys(draw(keys, -3, 4, dim, code=CODERS[coding])),
        layout.queries(draw(queries, -2, 3, heads)).half(),
        top_k,
        query_scale=layout.queries(draw(queries, 0, 3, heads)),
        key_scale=layout.keys(draw(keys, 0, 3)).bfloat16(),
        causal=causal,
        round_fp16=heads == 1,
        **layout.options,
    )
    assert torch.equal(*results)


def test_indexer_scores_only_the_keys_that_there_can_be(card, monkeypatch):
    launch = mock.Mock(wraps=_indexer.launch)
    monkeypatch.setattr(_indexer, "launch", launch)
    query, key = (torch.randint(-3, 4, shape).float() for shape in [(2, 3, 2, 8), (2, 9, 8)])
    arguments = query, key, torch.ones(2, 3, 2), 5000
    assert torch.equal(*card.and_definition(functional.lightning_indexer, *arguments))
    assert [call.args[1] for call in launch.call_args_list] == [(6,)]  # a program for each query


def test_indexer_puts_nan_last_and_takes_zeros_as_equal(card):
    scale = torch.tensor([[torch.nan, -0.0, 0.0, -torch.inf, -0.0, torch.inf, -torch.nan, 1e-45]])
    one = torch.ones(1, 1, 1, 1)
    arguments = one, torch.ones(1, 8, 1), one[0], 9
    best, _ = card.and_definition(functional.lightning_indexer, *arguments, key_scale=scale)
    assert best.flatten().tolist() == [5, 7, 1, 2, 4, 3, 0, 6, -1]


@pytest.mark.parametrize(
    ("layout", "dtypes", "heads", "dim", "rope", "width", "size"),
    [
        ("padded", (FP32, FP32), 3, 20, 3, 37, 1),
        ("packed", (BF16, BF16), 17, 64, 0, 64, 3),
        ("paged", (FP32, BF16), 2, 130, 16, 520, 1),
        ("packed and paged", (torch.half, torch.half), 1, 1, 0, 1, 1),
        ("paged", (FP32, BF16), 16, 512, 64, 512, 1),
        ("paged", (FP32, FP32), 2, 16, 8, 16, 1 << 31),
    ],
    ids=str,
)
@pytest.mark.parametrize("causal", [False, True])
def test_sparse_attention(card, layout, dtypes, heads, dim, rope, width, size, causal):
    layout = Layout(*LAYOUTS[layout])
    query = layout.queries([torch.randn(n, heads, dim + rope) for n in layout.query_counts])
    key, value = (
        layout.keys([torch.randn(n, d) for n in layout.key_counts]) for d in (dim + rope, width)
    )
    indices = [torch.full((n, 140), -1) for n in layout.query_counts]
    for rows, keys in zip(indices, layout.key_counts, strict=True):
        for row in rows:
            chosen = torch.randperm(-(-keys // size))[: torch.randint(100, 141, ())]
            row[: len(chosen)] = chosen

    query, key, value = query.to(dtypes[0]), key.to(dtypes[1]), value.to(dtypes[1])
    options = {"causal": causal, "keys_per_index": size} | layout.options
    options |= {"sinks": torch.randn(heads)} if causal else {}
    options |= {"query_rope": query[..., dim:], "key_rope": key[..., dim:]} if rope else {}
    arguments = query[..., :dim], key[..., :dim], value, layout.queries(indices), 0.3
    actual, expected = card.and_definition(functional.sparse_attention, *arguments, **options)
    assert_attention(actual.out, expected.out)
    torch.testing.assert_close(actual[1:], expected[1:], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("lengths", [None, torch.tensor([3, 0])], ids=["whole", "padded"])
def test_write_paged(card, lengths):
    caches = [
        strided(torch.randn(5, 2, 1100).bfloat16()),
        torch.randn(5, 2).to(torch.float8_e4m3fn),
    ]
    values = [torch.randn(2, 3, 1100), torch.randn(2, 3).to(torch.float8_e4m3fn)]

    def write(caches, *rest):
        functional.write_paged(caches, *rest)
        return [cache.float() for cache in caches]

    places = torch.tensor([[4, 1], [0, 3]]).int(), torch.tensor([1, 0]), lengths
    torch.testing.assert_close(*card.and_definition(write, caches, values, *places), rtol=0, atol=0)
