"""QuantIndexerAttention against transformers' deepseek_v32, and its paged cache."""

import copy

import pytest
import torch
from support.helpers import assert_near, relative_error
from torch import nn
from transformers import DeepseekV32Config, DeepseekV32Model

import qmoe
from qmoe.layers import IndexerAttentionConfig, PagedKVCache, QuantIndexerAttention

SIZES = {
    "hidden_size": 96,
    "num_attention_heads": 6,
    "q_lora_rank": 64,
    "kv_lora_rank": 40,
    "qk_nope_head_dim": 20,
    "qk_rope_head_dim": 16,
    "v_head_dim": 24,
    "index_n_heads": 32,
    "index_head_dim": 64,
    "index_topk": 24,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 300.0,
    "factor": 8.0,
    "original_max_position_embeddings": 64,
}


def reference(length=100, **changes):
    """transformers' layer, its config for qmoe, and its input, output and chosen keys."""
    options = {
        "vocab_size": 9,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_key_value_heads": 6,
    }
    config = DeepseekV32Config(**SIZES | options | changes, max_position_embeddings=512)
    model, seen = DeepseekV32Model(config).eval().requires_grad_(False), {}
    source = model.layers[0].self_attn
    for name, p in source.named_parameters():
        p.normal_(float("norm.weight" in name), p.shape[-1] ** -0.5)
    source.register_forward_hook(
        lambda _, __, inputs, out: seen.update(x=inputs["hidden_states"], y=out[0]),
        with_kwargs=True,
    )
    source.indexer.register_forward_hook(lambda _, __, out: seen.update(keys=out))
    model(inputs_embeds=torch.randn(2, length, 96), use_cache=False)
    return source, IndexerAttentionConfig.from_dict(config.to_dict()), seen


def random_layer(scheme=None, index_format=None, **changes):
    config = IndexerAttentionConfig(**SIZES | changes)
    source = QuantIndexerAttention(config, None)
    layer = QuantIndexerAttention.from_float(config, source, scheme, index_format=index_format)
    return layer.requires_grad_(False)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"attention_bias": True, "index_topk": 500},
        {"rope_parameters": YARN},
        {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.0, "beta_fast": 4.0}},
    ],
)
def test_unquantized_it_matches_transformers(changes, backend):
    source, config, seen = reference(**changes)
    layer = QuantIndexerAttention(config, scheme=None)
    layer.load_state_dict(source.state_dict())
    assert torch.equal(layer.chosen_keys(seen["x"]).sort().values, seen["keys"].sort().values)
    assert_near(layer(seen["x"]), seen["y"])
    assert_near(layer(seen["x"], PagedKVCache(20, 16)[0]), seen["y"])


def test_gradients_match_transformers():
    source, config, seen = reference(40)
    layer, calls = QuantIndexerAttention.from_float(config, source, None), []
    model = DeepseekV32Model(source.config)
    model.layers[0].self_attn = source.requires_grad_()
    source.register_forward_hook(lambda *_: calls.append(seen.copy()))
    model(inputs_embeds=torch.randn(2, 40, 96), use_cache=False)
    x, expected = calls[0]["x"], calls[0]["y"]
    names = [name for name, _ in layer.named_parameters() if "indexer" not in name]
    found = [
        torch.autograd.grad(y.square().sum(), [x, *map(owner.get_parameter, names)])
        for y, owner in ((layer(x), layer), (expected, source))
    ]
    for pair in zip(*found, strict=True):
        assert relative_error(*pair) < 1e-5


@pytest.mark.parametrize(
    ("scheme", "index_format", "coding"),
    [
        ("w8a8", None, "int8"),
        ("w8a16", "fp8", "fp8"),
        ("w8a8", "hif8", "hif8"),
        (None, "int8", "int8"),
    ],
)
def test_quantized_it_picks_nearly_the_same_keys(scheme, index_format, coding):
    source, config, seen = reference(400, index_topk=100)
    layer = QuantIndexerAttention.from_float(config, source, scheme, index_format=index_format)
    assert layer.indexer.index_format == coding
    ours, theirs = (
        layer.chosen_keys(seen["x"])[:, 100:],
        seen["keys"][:, 100:],
    )  # where it must choose
    assert (ours[..., None] == theirs[..., None, :]).any(-1).float().mean() >= 0.95


def test_with_every_key_chosen_quantization_costs_little():
    source, config, seen = reference(index_topk=100)
    layer = QuantIndexerAttention.from_float(config, source, "w8a8")
    assert relative_error(layer(seen["x"]), seen["y"]) < 0.03


def test_the_indexer_can_pair_neighbours():
    plain, paired = random_layer(), random_layer(index_rope_interleaved=True)
    state, x = copy.deepcopy(plain.state_dict()), torch.randn(1, 60, 96)
    paired.load_state_dict(state)
    assert not torch.equal(paired.chosen_keys(x), plain.chosen_keys(x))
    order = torch.cat([torch.arange(16).view(2, 8).T.flatten(), torch.arange(16, 64)])
    for name in ("wq_b.weight", "wk.weight", "k_norm.weight", "k_norm.bias"):
        tensor = state[f"indexer.{name}"]
        state[f"indexer.{name}"] = tensor.unflatten(0, (-1, 64))[:, order].flatten(0, 1)
    paired.load_state_dict(state)
    assert torch.equal(paired.chosen_keys(x), plain.chosen_keys(x))


def test_quantize_converts_it_as_from_float_does():
    layer, x = random_layer(index_head_dim=24), torch.randn(1, 40, 96)
    expected = QuantIndexerAttention.from_float(layer.config, layer, "w8a8")
    assert list(qmoe.quantize(layer, "w8a8").skipped) == ["indexer.weights_proj"]
    assert torch.equal(layer(x), expected(x))


@pytest.mark.parametrize("scheme", [None, "w8a8", "w4a16", "fp8", "hif8"])
def test_decoding_gives_what_prefill_gives(scheme, backend):
    layer, x, cache = random_layer(scheme), torch.randn(2, 45, 96), PagedKVCache(14, 7)
    layer.extend(x[:, :5], cache[0])
    steps = [layer(part, cache[0]) for part in x[:, 5:].split([15] + [1] * 25, 1)]
    # With int8 activations a last bit can tip a code, which is a hundredth of its block's range.
    assert relative_error(torch.cat(steps, 1), layer(x)[:, 5:]) < (
        2e-3 if scheme == "w8a8" else 1e-5
    )
    assert (cache.lengths, cache.free_blocks) == ([45, 45], 0)


def test_sequences_of_different_lengths_share_and_reuse_blocks():
    layer, cache = random_layer(), PagedKVCache(9, 8, batch_size=3)
    x = torch.randn(4, 41, 96)
    alone = layer(x)
    padded = x[:3, :30].clone()
    padded[1, 3:] = padded[2] = torch.nan
    y = layer(padded, cache[0], lengths=[30, 3, 0])
    assert_near(y[0], alone[0, :30])
    assert_near(y[1, :3], alone[1, :3])
    assert (cache.lengths, cache.free_blocks) == ([30, 3, 0], 4)

    y = layer(torch.stack([x[0, 30:31], x[1, 3:4], x[2, :1]]), cache[0])
    assert_near(y[:, 0], torch.stack([alone[0, 30], alone[1, 3], alone[2, 0]]))
    cache.free(0)
    assert (cache.lengths, cache.free_blocks) == ([0, 4, 1], 7)
    with cache.select([2, 0]):
        y = layer(torch.stack([x[2, 1:], x[3, :40]]), cache[0], torch.tensor([9, 40]))
    assert_near(y[0, :9], alone[2, 1:10])
    assert_near(y[1], alone[3, :40])
    cache.truncate([17, 4, 0])
    assert (cache.lengths, cache.free_blocks) == ([17, 4, 0], 5)
    with cache.select([0]):
        assert_near(layer(x[3:, 17:], cache[0]), alone[3:, 17:])


@pytest.mark.parametrize(
    ("shape", "lengths", "error", "message"),
    [
        ((2, 9, 96), None, qmoe.CacheFullError, "need 2 more blocks of 8, but only 1 of its 3"),
        ((2, 2, 96), [1, 3], ValueError, "lengths: expected values from 0 to 2"),
        ((2, 2, 96), [-1, 1], ValueError, "lengths: "),
        ((2, 2, 96), [1], ValueError, "lengths: expected shape"),
        ((3, 2, 96), None, ValueError, "cache: expected a batch of 2"),
        ((2, 2, 95), None, ValueError, "x: expected shape"),
    ],
)
def test_a_refused_call_leaves_the_cache_as_it_was(shape, lengths, error, message):
    layer, cache, x = random_layer(), PagedKVCache(3, 8), torch.randn(2, 8, 96)
    layer(x[:, :5], cache[0])
    with pytest.raises(error, match=message):
        layer(torch.randn(shape), cache[0], lengths)
    assert (cache.lengths, cache.free_blocks) == ([5, 5], 1)
    assert_near(layer(x[:, 5:], cache[0]), layer(x)[:, 5:])


def test_a_cache_refuses_another_index_format_and_a_gradient():
    cache, x = PagedKVCache(3, 8), torch.randn(1, 2, 96, requires_grad=True)
    y = x + random_layer()(x, cache[0])
    with pytest.raises(RuntimeError, match="no gradient"):
        y.sum().backward()
    with pytest.raises(ValueError, match="another index_format"):
        random_layer("w8a8")(x.repeat(1, 5, 1), cache[0])
    assert cache.free_blocks == 2
    with pytest.raises(TypeError, match="one layer of a cache, got KVCache"):
        random_layer()(x, qmoe.KVCache())


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(50, 96), nn.Linear(96, 50)
        self.layers = nn.ModuleList(random_layer("w8a16", index_topk=6) for _ in range(2))

    def forward(self, input_ids, cache=None):
        x = self.embedding(input_ids)
        for i, layer in enumerate(self.layers):
            x = x + 9 * layer(x, None if cache is None else cache[i])
        return self.head(x)


def test_generate_takes_a_paged_cache():
    model, prompts = Model(), [torch.randint(50, (n,)) for n in (19, 3)]
    cache = PagedKVCache(10, 4)
    steps = torch.stack(list(qmoe.generate(model, prompts, 8, cache=cache)), 1)
    for prompt, new in zip(prompts, steps, strict=True):
        assert torch.equal(model(torch.cat([prompt, new[:-1]])[None])[0, -8:].argmax(-1), new)
    with pytest.raises(qmoe.CacheFullError):
        list(qmoe.generate(model, steps[:, -1:], 8, cache=cache))
    assert cache.lengths == [28, 12]


@pytest.mark.parametrize("scheme", ["w8a8", "fp8", "hif8"])
def test_compiled_decoding_does_not_recompile_as_the_cache_fills(scheme):
    torch.compiler.reset()
    layer, x = random_layer(scheme), torch.randn(2, 40, 96)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    ours, eager = PagedKVCache(12, 7), PagedKVCache(12, 7)
    for i, part in enumerate(x.split([20] + [1] * 20, 1)):
        with torch.compiler.set_stance("default" if i < 2 else "fail_on_recompile"):
            assert torch.equal(compiled(part, ours[0]), layer(part, eager[0]))
    assert ours.lengths == [40, 40]


def test_compiled_it_refuses_a_gradient_too_and_leaves_a_cache_that_can_be_freed():
    torch.compiler.reset()
    compiled = torch.compile(random_layer(), fullgraph=True, backend="aot_eager")
    x, cache = torch.randn(1, 2, 96, requires_grad=True), PagedKVCache(3, 8)
    y = x + compiled(x, PagedKVCache(3, 8)[0])
    with pytest.raises(RuntimeError, match="no gradient"):
        y.sum().backward()
    with torch.inference_mode():
        compiled(x.detach(), cache[0])
    cache.free(0)
    assert (cache.lengths, cache.free_blocks) == ([0], 3)


def test_a_refused_first_batch_does_not_fix_the_size():
    layer, cache, x = random_layer(), PagedKVCache(2, 4), torch.randn(3, 4, 96)
    with pytest.raises(qmoe.CacheFullError):
        layer(x, cache[0])
    assert_near(layer(x[:2], cache[0]), layer(x[:2]))
