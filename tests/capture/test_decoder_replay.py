"""The steps that the decoder replays by itself, against its plain ones."""

import copy
import gc
import pickle
import weakref
from dataclasses import replace

import pytest
import torch
from support.helpers import needs_kernels, threads
from support.own_models import decoder_status
from support.tiny import token_ids
from torch import nn

import qmoe
from qmoe.capture._recording import Recording
from qmoe.layers import MoEBlock, RMSNorm

pytestmark = needs_kernels


@pytest.fixture
def replays(monkeypatch):
    played, replay = [], Recording.replay

    def counted(*args):
        result = replay(*args)
        played.append(True)
        return result

    monkeypatch.setattr(Recording, "replay", counted)
    return played


def plain_step(model, ids, cache):
    return model._logits(ids, copy.deepcopy(cache), False, None)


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
    assert len(replays) == 10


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
    for ids in token_ids(5, 1, 1):
        model(ids, cache)
    assert len(replays) == 2
    stale = plain_step(model, ids, cache)
    change(model)
    assert not torch.equal(plain_step(model, ids, cache), stale)
    for ids in token_ids(3, 1, 1):
        expected = plain_step(model, ids, cache)
        assert torch.equal(model(ids, cache), expected)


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


@pytest.mark.parametrize("change", END_CHANGES)
def test_replay_goes_on_between_changed_ends(change, tiny_folder, replays):
    assert_replay_notices(END_CHANGES[change], tiny_folder, replays)
    assert len(replays) == 3


def test_replay_refuses_a_token_outside_the_vocabulary(tiny_folder, replays):
    model, cache, ids = qmoe.load(tiny_folder, "w8a8"), qmoe.KVCache(), token_ids(1, 1)
    for _ in range(4):
        model(ids, cache)
    with pytest.raises(ValueError, match="99999"):
        model(torch.tensor([[99999]]), cache)
    assert cache.lengths == [4]
    expected = plain_step(model, ids, cache)
    assert torch.equal(model(ids, cache), expected)
    assert len(replays) == 2


def test_replay_follows_the_cache(tiny_folder, replays):
    model, cache = qmoe.load(tiny_folder, "w8a8"), qmoe.KVCache(3)
    for rows in ([0, 1], [0, 1], [1, 0], [2], [2], [2], [0, 2], [0, 2]):
        with cache.select(rows):
            cache.truncate(2)
            ids = token_ids(len(rows), 1)
            expected = plain_step(model, ids, cache)
            assert torch.equal(model(ids, cache), expected)
    assert len(replays) == 3


@pytest.mark.parametrize("when", ["before", "between"])
@pytest.mark.parametrize("how", ["patched", "in place", "assigned", "attribute"])
def test_it_replays_only_its_own_python(how, when, tiny_folder, monkeypatch):
    """What a patch does, such as counting its calls here, may be out of a watch's reach."""
    model, cache, forward = qmoe.load(tiny_folder), qmoe.KVCache(), MoEBlock.forward
    calls = iter(range(1, 99))

    def steered(self, x):
        y = forward(self, x)
        return y.add_(next(calls)) if how == "in place" else y + next(calls)

    for ids in token_ids(4 if when == "between" else 0, 1, 1):
        model(ids, cache)
    block = model.layers[1].mlp
    if how == "assigned":
        block.__class__ = type("Steered", (MoEBlock,), {"forward": steered})
    elif how == "attribute":
        block.forward = steered.__get__(block)
    else:
        monkeypatch.setattr(MoEBlock, "forward", steered)
    for ids in token_ids(4, 1, 1):
        model(ids, cache)
    assert next(calls) == (5 if how in ("assigned", "attribute") else 9)


def test_a_tensor_in_place_of_a_number_is_read_at_each_step(tiny_folder):
    model, cache = qmoe.load(tiny_folder), qmoe.KVCache()
    model.layers[0].residual_scale = torch.tensor(1.0)
    for ids in token_ids(6, 1, 1):
        model.layers[0].residual_scale.add_(1)
        expected = plain_step(model, ids, cache)
        assert torch.equal(model(ids, cache), expected)


def test_recordings_hold_no_memory_for_long(tiny_folder):
    model, cache = qmoe.load(tiny_folder), qmoe.KVCache()
    for ids in token_ids(4, 1, 1):
        model(ids, cache)
    assert decoder_status(model)[0] == "replayed"
    assert b"Replayer" not in pickle.dumps(model)
    old = weakref.ref(model.layers[0].mlp.experts.down_proj)
    qmoe.quantize(model, "w8a8")
    gc.collect()
    model(token_ids(1, 2), qmoe.KVCache())
    assert old() is None

    for ids in token_ids(4, 1, 1):
        model(ids, cache)
    old = weakref.ref(model.layers[0].mlp.experts.down_proj.weight)
    gc.disable()
    try:
        del model
        assert old() is None
    finally:
        gc.enable()
