"""The compiled attention against its PyTorch definition."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from support.helpers import assert_near, dtypes, kernel_and_definition, needs_kernels, seeds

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
