"""The compiled attention against its PyTorch definition."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.helpers import (
    assert_near,
    dtypes,
    kernel_and_definition,
    needs_kernels,
    relative_error,
    seeds,
    threads,
)

import qmoe
from qmoe import functional

pytestmark = needs_kernels

lengths = st.integers(0, 20) | st.sampled_from([63, 64, 65, 150])
heads = st.tuples(st.integers(1, 3), st.sampled_from([1, 2, 3, 7, 20]))
dims = st.sampled_from([2, 6, 16, 32, 34, 64, 80])


def random_qkv(batch, length, heads, dim, dtype):
    kv_heads, sharing = heads
    counts = kv_heads * sharing, kv_heads, kv_heads
    return [torch.randn(batch, length, count, dim).to(dtype) for count in counts]


@given(seeds, st.integers(0, 2), lengths, heads, dims, dtypes, st.sampled_from([None, 0.5]))
def test_without_a_cache(seed, batch, length, heads, dim, dtype, scale):
    torch.manual_seed(seed)
    qkv = random_qkv(batch, length, heads, dim, dtype)
    assert_near(
        *kernel_and_definition(functional.rotary_attention, *qkv, rope_theta=500.0, scale=scale)
    )


@given(
    seeds, lengths, lengths, heads, dims, st.sampled_from([None, 1, 2, 17, 64, 70]), st.booleans()
)
def test_windows_sinks_and_given_frequencies(seed, start, length, heads, dim, window, sinks):
    torch.manual_seed(seed)
    qkv = random_qkv(1, start + length, heads, dim, torch.float32)
    sinks = 4 * torch.randn(qkv[0].shape[2]) if sinks else None
    options = {"window": window, "sinks": sinks, "frequencies": torch.rand(dim // 2)}
    actual, expected = kernel_and_definition(functional.rotary_attention, *qkv, **options)
    assert_near(actual, expected)
    cache = torch.full((2, 1, heads[0], start + length, dim), torch.nan)
    for first, count in ((0, start), (start, length)):
        part = [t[:, first : first + count] for t in qkv]
        out = functional.cached_rotary_attention(*part, *cache, [first], **options)
    assert_near(out, expected[:, start:])


@given(seeds, st.lists(lengths, min_size=1, max_size=3), lengths, heads, dims, dtypes, dtypes)
def test_with_a_cache(seed, starts, length, heads, dim, dtype, cache_dtype):
    torch.manual_seed(seed)
    qkv = random_qkv(len(starts), length, heads, dim, dtype)
    slots = torch.randperm(4)[: len(starts)].tolist()
    # Whatever lies beyond a sequence's end must never be looked at.
    cache = torch.full((2, 4, heads[0], max(starts) + length, dim), torch.nan, dtype=cache_dtype)
    for slot, start in zip(slots, starts, strict=True):
        cache[:, slot, :, :start].normal_()

    def run(backend):
        keys, values = cache.clone()
        with qmoe.use_backend(backend):
            out = functional.cached_rotary_attention(*qkv, keys, values, starts, slots)
        return out, keys, values

    (out, keys, values), (expected, expected_keys, expected_values) = run(None), run("torch")
    torch.testing.assert_close(values, expected_values, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(keys.isnan(), expected_keys.isnan())
    assert_near(keys.nan_to_num(), expected_keys.nan_to_num())
    # A key that rounds the other way in a 16-bit cache moves each score by at most this much.
    apart = (keys.float() - expected_keys.float()).nan_to_num().abs().sum(-1)
    shift = apart.max() * qkv[0].abs().max().float() * (2 / dim) ** 0.5 if length else 0
    slack = (
        2 * shift * values.nan_to_num().abs().max()
        if length and cache_dtype != torch.float32
        else 0
    )
    assert_near(out, expected, slack)


@given(
    seeds,
    st.sampled_from([0, 5, 130, 511, 800]),
    st.sampled_from([1, 1, 2, 9]),
    heads,
    dims,
    dtypes | st.just(torch.int8),
    st.sampled_from([None, 70, 600]),
)
def test_spans_of_keys_in_each_format(seed, start, length, heads, dim, dtype, window):
    """The expected result is from the kernel's own cache, where a key may round the other way."""
    torch.manual_seed(seed)
    (q, k, v), end = random_qkv(1, length, heads, dim, torch.float32), start + length
    options = {"window": window, "sinks": torch.randn(q.shape[2]), "rotary_dim": 0}
    old = torch.randn(2, 1, heads[0], end + 3, dim) * torch.rand(end + 3, 1)
    old[..., start:, :] = torch.nan
    cache = functional.to_cached(old, dtype, keys=False)
    out = functional.cached_rotary_attention(q, k, v, *cache, [start], **options)

    floats = torch.stack([functional.from_cached(t, keys=i == 0) for i, t in enumerate(cache)])
    kept = floats[..., start:end, :].transpose(2, 3).float().clone()
    for found, given_ in zip(kept, (k, v), strict=True):
        assert relative_error(found, given_) < 0.015
    with qmoe.use_backend("torch"):
        expected = functional.cached_rotary_attention(q, *kept, *floats.float(), [start], **options)
    assert_near(out, expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.int8], ids=str)
@pytest.mark.parametrize("sharing", [2, 8, 20])
def test_a_long_sequence_has_the_same_bits_with_any_threads_blocks_or_batch(sharing, dtype):
    qkv, starts = random_qkv(2, 1, (2, sharing), 64, torch.float32), torch.tensor([1100, 1500])
    cache = functional.to_cached(torch.randn(2, 2, 2, 1536, 64), dtype, keys=False)
    blocks = cache.unflatten(3, (32, 48)).transpose(2, 3).flatten(1, 2).contiguous()
    with threads(1):
        alone = functional.cached_rotary_attention(*(t[:1] for t in qkv), *cache, starts[:1])
    with threads(5):
        both = functional.paged_rotary_attention(
            *qkv, *blocks, torch.arange(64).view(2, 32), starts
        )
    assert torch.equal(both[:1], alone)


@pytest.mark.parametrize("window", [None, 70])
def test_a_prompt_whose_tasks_take_several_panels(window):
    qkv = random_qkv(1, 203, (8, 8), 8, torch.float32)
    assert_near(*kernel_and_definition(functional.rotary_attention, *qkv, window=window))


@given(seeds, lengths, heads, dims, st.floats(0, 1), st.sampled_from([1.0, 1.3]))
def test_partial_rotary(seed, length, heads, dim, share, amplitude):
    torch.manual_seed(seed)
    qkv = random_qkv(2, length, heads, dim, torch.float32)
    options = {"rotary_dim": int(dim * share) // 2 * 2, "amplitude": amplitude}
    assert_near(*kernel_and_definition(functional.rotary_attention, *qkv, **options))


@given(seeds, heads, dims, st.sampled_from([1, 7, 16, 100]), st.sampled_from([None, 1, 30, 70]))
def test_blocks_and_rings_give_the_bits_of_one_long_block(seed, heads, dim, size, window):
    torch.manual_seed(seed)
    qkv, pieces = random_qkv(2, 150, heads, dim, torch.float32), [40, 1, 1, 37, 40, 1, 30]

    def run(size, width, backend=None):
        cache = torch.full((2, 2 * width, heads[0], size, dim), torch.nan)
        table, starts, outs = torch.randperm(2 * width).view(2, -1), torch.zeros(2).long(), []
        for part in zip(*(t.split(pieces, 1) for t in qkv), strict=True):
            places = *cache, table, starts, size * width < 150
            with qmoe.use_backend(backend):
                outs.append(functional.paged_rotary_attention(*part, *places, window=window))
            starts += part[0].shape[1]
        return torch.cat(outs, 1)

    width = -(-(150 if window is None else window + 39) // size)
    found = run(size, width)
    assert torch.equal(found, run(150, 1))
    assert_near(found, run(size, width, "torch"))


@pytest.mark.parametrize(
    ("table", "start", "rolling", "message"),
    [
        ([0, 2], 3, False, "block_table: expected blocks from 0 to 1"),
        ([-1, 1], 0, False, "block_table: "),
        ([0, 1], 7, False, "starts: .* cache of 8"),
        ([0, 1], -1, True, "starts: "),
        ([0, 1], 20, True, "starts: "),  # the window and the new tokens do not fit
    ],
)
def test_a_bad_place_is_refused_before_anything_is_written(table, start, rolling, message, backend):
    qkv, cache = random_qkv(1, 2, (1, 1), 2, torch.float32), torch.zeros(2, 2, 1, 4, 2)
    places = *cache, torch.tensor([table]), torch.tensor([start]), rolling
    with pytest.raises(ValueError, match=message):
        functional.paged_rotary_attention(*qkv, *places, window=8)
    assert not cache.any()
