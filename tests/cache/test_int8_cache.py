"""A cache of int8 keys and values, against one of floats."""

import pytest
import torch
from support.helpers import relative_error
from support.own_models import Model, assert_logits, ids

import qmoe
from qmoe import functional


def in_steps(model, tokens, cache):
    return torch.cat([model(part, cache) for part in tokens.split([7, 1, 1, 1], 1)], 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", ["rotary", "window", "own"])
def test_it_rounds_a_little(kind, dtype, backend):
    model, tokens = Model(kind).to(dtype), ids(2, 10)
    found, expected = (
        in_steps(model, tokens, qmoe.KVCache(dtype=stored)) for stored in (torch.int8, None)
    )
    assert found.dtype == dtype
    assert 0 < relative_error(found, expected) < 0.01


def test_a_head_takes_a_byte_for_each_channel_and_four_more():
    cache = qmoe.PagedKVCache(3, 5, dtype=torch.int8)
    qmoe.layers.RotaryAttention(8, 4, 2, 64)(torch.randn(1, 2, 8), cache[0])
    assert cache.nbytes == 3 * 5 * 2 * 2 * (64 + 4)


@pytest.mark.parametrize("kinds", ["latent conv", "sparse"])
def test_latents_are_kept_in_bf16_and_states_as_they_are(kinds):
    model, tokens = Model(kinds), ids(2, 10)
    caches = [qmoe.KVCache(dtype=dtype) for dtype in (torch.int8, torch.bfloat16)]
    assert torch.equal(*(in_steps(model, tokens, cache) for cache in caches))


def test_a_large_channel_of_the_keys_does_not_set_the_step_for_all():
    keys = torch.randn(1, 1, 50, 64).index_fill(3, torch.tensor(5), 100)
    mixed, plain, _ = qmoe.KVCache(dtype=torch.int8)[0].append(keys, keys)
    assert 5 * relative_error(mixed, keys) < relative_error(plain, keys)


def test_a_layer_may_keep_only_keys():
    keys = torch.randn(2, 3, 5, 7)
    found, values, _ = qmoe.KVCache(dtype=torch.int8)[0].append(keys, keys[..., :0])
    assert relative_error(found, keys) < 0.01
    assert values.shape == (2, 3, 5, 0)


def test_large_keys_survive_fp16_autocast():
    keys = 3000 * torch.randn(1, 1, 50, 128)
    with torch.autocast("cpu", torch.float16):
        found = qmoe.KVCache(dtype=torch.int8)[0].append(keys, keys)[0]
    assert relative_error(found, keys) < 0.01


@pytest.mark.parametrize("length", [1, 20])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("where", [1, 2], ids=["key", "value"])
def test_what_has_no_code_stays_visible(where, bad, length, backend):
    qkv, cache = torch.randn(3, 1, length, 1, 64), torch.zeros(2, 1, 1, 20, 68, dtype=torch.int8)
    qkv[where, 0, 0, 0, 3] = bad
    assert functional.cached_rotary_attention(*qkv, *cache, [0]).isnan().all()


def test_compiled():
    model, tokens = Model("rotary own"), ids(2, 10)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    with torch.no_grad():
        caches = [qmoe.PagedKVCache(8, 4, dtype=torch.int8) for _ in range(2)]
        for cache in caches:
            model(tokens, cache)
        assert_logits(compiled(tokens[:, :1], caches[0]), model(tokens[:, :1], caches[1]))


def test_refusals():
    with pytest.raises(ValueError, match=r"dtype: .*torch.int8, got torch.uint8"):
        qmoe.KVCache(dtype=torch.uint8)
    qkv, codes = torch.randn(3, 1, 1, 1, 8), torch.zeros(1, 1, 4, 12, dtype=torch.int8)
    with pytest.raises(ValueError, match=r"key_cache: expected shape \[1, 1, 4, 12\]"):
        functional.cached_rotary_attention(*qkv, codes[..., :8].clone(), codes, [0])
    with pytest.raises(ValueError, match="value_cache: expected int8"):
        functional.cached_rotary_attention(*qkv, codes, torch.zeros(1, 1, 4, 8), [0])
