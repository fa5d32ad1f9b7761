"""The positions that a decoder's last layer leaves out, against a call that computes them all."""

import contextlib
import copy
import dataclasses

import pytest
import torch
from support.tiny import VOCAB, token_ids

import qmoe
from qmoe.layers import MoEBlock
from qmoe.models import AttentionConfig, DecoderConfig, DeltaNetConfig, LayerConfig
from qmoe.models._layer import DecoderLayer

ATTENTION = AttentionConfig(num_kv_heads=2, head_dim=8)
LAST_LAYERS = {
    "attention": LayerConfig(mixer=ATTENTION),
    "window": LayerConfig(
        mixer=dataclasses.replace(ATTENTION, window=5, sinks=True), output_norms=True
    ),
    "gated": LayerConfig(
        mixer=dataclasses.replace(ATTENTION, output_gate=True, qk_norm="all"), feed_forward=None
    ),
    "recurrent": LayerConfig(
        mixer=DeltaNetConfig(num_key_heads=2, num_value_heads=2, key_head_dim=8, value_head_dim=8)
    ),
    "no mixer": LayerConfig(mixer=None),
}
CACHES = {
    "none": lambda: None,
    "rolling": lambda: qmoe.KVCache(rolling=True),
    "paged int8": lambda: qmoe.PagedKVCache(200, 4, dtype=torch.int8),
}


def decoder(last="attention"):
    layers = LayerConfig(mixer=ATTENTION), LAST_LAYERS[last]
    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_heads": 4, "num_experts": 4}
    config = DecoderConfig(vocab_size=VOCAB, num_layers=2, top_k=2, layers=layers, **sizes)
    return qmoe.models.Decoder(config)


@pytest.fixture
def skips(monkeypatch):
    """Noted outside the layer's class, since a patched one would skip nothing."""
    found, at_positions = [], qmoe.models._layer.at_positions
    monkeypatch.setattr(
        qmoe.models._layer, "at_positions", lambda *args: found.append(1) or at_positions(*args)
    )
    return found


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("make", CACHES)
@pytest.mark.parametrize("last", LAST_LAYERS)
@torch.no_grad()
def test_logits_and_cache_are_the_same(last, make, padded, skips):
    model, cache = decoder(last), CACHES[make]()
    model(token_ids(2, 230), cache)  # so that a ring wraps around in the next call
    other, ids, at = copy.deepcopy(cache), token_ids(2, 40), [39, 6 if padded else 39]

    def read(cache, **options):
        with cache.padded([40, 7]) if padded and cache else contextlib.nullcontext():
            return model(ids, cache, **options)

    expected = read(other)[[0, 1], at][:, None]
    assert not skips
    options = {"logits_at": torch.tensor(at)} if padded else {"last_only": True}
    torch.testing.assert_close(read(cache, **options), expected, atol=1e-5, rtol=1e-5)
    assert skips
    ids = token_ids(2, 2)
    assert torch.equal(model(ids, cache), model(ids, other))


@pytest.mark.parametrize("how", ["hook", "global hook", "patch", "op", "module", "layer"])
@torch.no_grad()
def test_code_of_ones_own_sees_every_position(how, monkeypatch):
    model, seen, forward = decoder(), [], MoEBlock.forward
    last = model.layers[-1]

    def note(module, x):
        if module is last.mlp:
            seen.append(x.shape[1])
        return x

    def patched(self, x):
        return forward(self, note(self, x))

    with contextlib.ExitStack() as stack:
        if how == "hook":
            last.mlp.router.register_forward_pre_hook(lambda _, args: note(last.mlp, *args))
        elif how == "global hook":
            register = torch.nn.modules.module.register_module_forward_hook
            stack.enter_context(register(lambda m, args, y: (note(m, args[0]), y)[1]))
        elif how == "patch":
            monkeypatch.setattr(MoEBlock, "forward", patched)
        elif how == "op":
            route = qmoe.functional.route

            def noting(x, weight, *args, **options):
                note(weight is last.mlp.router.weight and last.mlp, x)
                return route(x, weight, *args, **options)

            monkeypatch.setattr(qmoe.functional, "route", noting)
        elif how == "module":
            last.mlp.__class__ = type("Own", (MoEBlock,), {"forward": patched})
        else:
            monkeypatch.setattr(DecoderLayer, "forward", lambda s, x, _: note(s.mlp, x))
        model(token_ids(1, 40), qmoe.KVCache(), last_only=True)
    assert seen == [40]
