"""The decoder against transformers, and its replayed decode step against the plain one."""

import copy
from dataclasses import replace

import pytest
import torch
from support.helpers import PRESETS, needs_kernels, relative_error, threads
from support.tiny import reference_model, token_ids
from torch import nn

import qmoe
from qmoe.kernels.cpu._tape import Tape
from qmoe.layers import RMSNorm


def assert_matches(logits, expected):
    assert (logits - expected).abs().max() <= 1e-4 * expected.abs().max()


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"tie_word_embeddings": False, "attention_bias": True},
        {
            "hidden_size": 42,
            "intermediate_size": 19,
            "num_attention_heads": 3,
            "num_key_value_heads": 1,
        },
    ],
)
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_logits_match_transformers(changes, stored, backend, tmp_path):
    reference, ids = reference_model(**changes), token_ids(2, 70)
    for parameter in reference.parameters():
        parameter.data = parameter.data.to(stored)
    reference.save_pretrained(tmp_path, max_shard_size="100kB")
    model, expected = qmoe.load(tmp_path), reference.float()(ids).logits
    assert model.layers[0].mlp.experts.down_proj.dtype == stored
    assert_matches(model(ids), expected)

    cache = qmoe.KVCache()
    pieces = [model(piece, cache) for piece in ids.split([60, 1, 1, 5, 1, 1, 1], dim=1)]
    assert_matches(torch.cat(pieces, 1), expected)


def test_gradients_match_transformers(tiny_folder):
    reference, model = reference_model().requires_grad_(), qmoe.load(tiny_folder).requires_grad_()
    ids = token_ids(2, 9)
    reference(ids).logits.square().sum().backward()
    model(ids).square().sum().backward()
    expected = dict(reference.model.named_parameters())
    for name, parameter in model.named_parameters():
        assert_matches(parameter.grad, expected[name.replace("mlp", "block_sparse_moe")].grad)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scheme", PRESETS)
def test_quantized_logits_are_near(scheme, dtype, tiny_folder):
    ids = token_ids(4, 30)
    logits = qmoe.load(tiny_folder, scheme, dtype=dtype)(ids)
    assert logits.dtype == dtype
    errors = [
        relative_error(*pair)
        for pair in zip(
            logits.flatten(0, 1), reference_model()(ids).logits.flatten(0, 1), strict=True
        )
    ]
    # The median, because a token whose routing tips over is far off.
    assert torch.tensor(errors).median() < (0.05 if "w8" in scheme else 0.25)


def test_the_decoder_compiles_and_exports(tiny_folder):
    model, ids = qmoe.load(tiny_folder, "w4a8"), token_ids(2, 9)
    assert torch.equal(torch.export.export(model, (ids,)).module()(ids), model(ids))
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    assert torch.equal(compiled(ids), model(ids))
    steps = [torch.stack(list(qmoe.generate(m, ids, 5, stop_tokens=()))) for m in (compiled, model)]
    assert torch.equal(*steps)


@pytest.fixture
def replays(monkeypatch):
    played, play = [], Tape.play
    monkeypatch.setattr(Tape, "play", lambda *args: played.append(play(*args)))
    return played


def plain_step(model, ids, cache):
    """A copy of a cache has no recording, so this step goes through Python."""
    return model(ids, copy.deepcopy(cache))


@needs_kernels
@pytest.mark.parametrize("count", [1, 2, 5])
@pytest.mark.parametrize("scheme", [None, "w4a8"])
def test_replay_gives_the_same_bits_as_the_cache_grows(scheme, count, replays):
    # Wide enough that the kernels share their work out.
    config = qmoe.models.DecoderConfig(
        vocab_size=257,
        hidden_size=256,
        intermediate_size=128,
        num_layers=2,
        num_heads=4,
        num_experts=4,
        top_k=2,
    )
    model, cache = qmoe.models.Decoder(config).requires_grad_(False), qmoe.KVCache()
    if scheme:
        qmoe.quantize(model, scheme)
    for piece in token_ids(2, 250).split(125, dim=1):
        model(piece, cache)
    size = cache.nbytes
    with threads(count):
        for ids in token_ids(12, 2, 1):
            expected = plain_step(model, ids, cache)
            assert torch.equal(model(ids, cache), expected)
    assert cache.nbytes > size
    assert len(replays) == 9


class Doubled(RMSNorm):
    def forward(self, x):
        return super().forward(x).mul_(2)


def swap_data(layer, transform):
    weight = layer.self_attn.o_proj.weight
    weight.data = transform(weight.data)


CHANGES = {
    "values": lambda layer: layer.self_attn.v_proj.antiquant_scale.mul_(2),
    "data": lambda layer: swap_data(layer, lambda w: w.flip(0)),
    "transposed data": lambda layer: swap_data(layer, torch.t),
    "parameter": lambda layer: setattr(
        layer.input_layernorm, "weight", nn.Parameter(torch.ones(64), False)
    ),
    "new bias": lambda layer: setattr(
        layer.self_attn.o_proj, "bias", nn.Parameter(torch.ones(64), False)
    ),
    "attribute": lambda layer: setattr(layer.mlp.router, "top_k", 1),
    "module": lambda layer: setattr(layer, "input_layernorm", Doubled(64).requires_grad_(False)),
    "shared experts": lambda layer: setattr(
        layer.mlp, "shared_experts", qmoe.layers.SwiGLUMLP(64, 8).requires_grad_(False)
    ),
    "forward": lambda layer: setattr(layer.mlp, "forward", torch.zeros_like),
    "hook": lambda layer: layer.mlp.register_forward_hook(lambda _, __, y: y.mul_(2)),
}


def assert_replay_notices(change, folder, replays):
    model, cache = qmoe.load(folder, "w8a8"), qmoe.KVCache()
    for ids in token_ids(3, 1, 1):
        model(ids, cache)
    assert len(replays) == 2
    stale = plain_step(model, ids, cache)
    change(model)
    assert not torch.equal(plain_step(model, ids, cache), stale)
    for ids in token_ids(3, 1, 1):
        expected = plain_step(model, ids, cache)
        assert torch.equal(model(ids, cache), expected)


@needs_kernels
@pytest.mark.parametrize("change", CHANGES)
def test_replay_notices_a_changed_model(change, tiny_folder, replays):
    assert_replay_notices(lambda model: CHANGES[change](model.layers[1]), tiny_folder, replays)


END_CHANGES = {
    "config": lambda model: setattr(model, "config", replace(model.config, embedding_scale=3.3)),
    "norm": lambda model: setattr(model, "norm", Doubled(64).requires_grad_(False)),
    "eps": lambda model: setattr(model.norm, "eps", 9.0),
    "head": lambda model: setattr(model, "lm_head", nn.Linear(64, model.config.vocab_size)),
    "trained": lambda model: model.norm.weight.mul_(2).requires_grad_(),
    "strided": lambda model: setattr(model.norm.weight, "data", torch.randn(128)[::2]),
    "hook": lambda model: model.embed_tokens.register_forward_hook(lambda _, __, y: y.neg()),
}


@needs_kernels
@pytest.mark.parametrize("change", END_CHANGES)
def test_replay_goes_on_between_changed_ends(change, tiny_folder, replays):
    assert_replay_notices(END_CHANGES[change], tiny_folder, replays)
    assert len(replays) == 4


@pytest.mark.parametrize("scale", [1e-8, 0.1, 12.0])
def test_the_embedding_scale_is_a_plain_product(scale, tiny_folder, backend):
    model, ids = qmoe.load(tiny_folder), token_ids(1, 3)
    model.config = replace(model.config, embedding_scale=scale)
    assert torch.equal(model._embed(ids), model.embed_tokens(ids).float() * scale)


@needs_kernels
def test_replay_refuses_a_token_outside_the_vocabulary(tiny_folder, replays):
    model, cache, ids = qmoe.load(tiny_folder, "w8a8"), qmoe.KVCache(), token_ids(1, 1)
    model(ids, cache), model(ids, cache)
    with pytest.raises(ValueError, match="99999"):
        model(torch.tensor([[99999]]), cache)
    assert cache.lengths == [2]
    expected = plain_step(model, ids, cache)
    assert torch.equal(model(ids, cache), expected)
    assert len(replays) == 2


@needs_kernels
def test_replay_follows_the_cache(tiny_folder, replays):
    model, cache = qmoe.load(tiny_folder, "w8a8"), qmoe.KVCache(3)
    for rows in ([0, 1], [0, 1], [1, 0], [2], [2], [2], [0, 2], [0, 2]):
        with cache.select(rows):
            cache.truncate(2)
            ids = token_ids(len(rows), 1)
            expected = plain_step(model, ids, cache)
            assert torch.equal(model(ids, cache), expected)
    assert len(replays) == 4


@pytest.mark.parametrize("filled", [0, 4])
def test_an_interrupted_call_can_be_repeated(filled, tiny_folder):
    def interrupt(*_):
        raise KeyboardInterrupt

    model, ids, cache = qmoe.load(tiny_folder), token_ids(1, 9), qmoe.KVCache()
    if filled:
        model(ids[:, :filled], cache)
    with model.layers[1].register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(ids[:, filled:], cache)
    assert_matches(model(ids[:, filled:], cache), model(ids)[:, filled:])


@pytest.mark.parametrize("scheme", [None, "w8a8"])
def test_a_hook_on_the_embedding_runs(scheme, tiny_folder):
    model = qmoe.load(tiny_folder, scheme)
    model.embed_tokens.register_forward_hook(lambda _, __, out: out * 0)
    assert not model(token_ids(1, 3)).any()
