"""The steps of `generate` that pass the model's own call by, against those that do not."""

import pytest
import torch
from support.helpers import needs_kernels
from support.own_models import Model
from support.tiny import token_ids
from torch import nn

import qmoe
from qmoe.capture._recording import Recording
from qmoe.kernels import Fingerprint
from qmoe.models._shortcut import Shortcut

pytestmark = needs_kernels


@pytest.fixture
def shortcuts(monkeypatch):
    taken, replay = [], Recording.replay_tokens
    monkeypatch.setattr(Recording, "replay_tokens", lambda *args: taken.append(replay(*args)))
    return taken


def with_and_without(run, monkeypatch):
    found = run()
    with monkeypatch.context() as patch:
        patch.setattr(Shortcut, "replay", lambda *_: None)
        patch.setattr(Fingerprint, "available", lambda: False)
        assert found == run()
    return found


@pytest.mark.parametrize("options", [{}, {"top_k": 5, "seed": 0}, {"repetition_penalty": 2.0}])
@pytest.mark.parametrize("make", [lambda: None, lambda: qmoe.PagedKVCache(40, 4)])
@pytest.mark.parametrize("own", [False, True])
def test_it_gives_the_same_tokens(own, make, options, tiny_folder, shortcuts, monkeypatch):
    model = qmoe.capture(Model("rotary conv")) if own else qmoe.load(tiny_folder, "w8a8")
    prompts = [[1, 2, 3], [4], [5, 6]]

    def run():
        cache = make()
        steps = qmoe.generate(model, prompts, [14, 7, 14], stop_tokens=(), cache=cache, **options)
        return [tokens.tolist() for tokens in steps], cache and cache.lengths

    with_and_without(run, monkeypatch)
    assert len(shortcuts) >= 6


def hook_a_new_dict(model, step):
    layer = model.layers[1]
    if step == 6:
        layer._forward_hooks = type(layer._forward_hooks)()
    if step == 8:
        layer.register_forward_hook(lambda _, __, y: -y)


def at_step_8(change):
    return lambda model, step: step == 8 and change(model)


def swap(weight):
    torch.utils.swap_tensors(weight, nn.Parameter(-weight, requires_grad=False))


CHANGES = {
    "values": at_step_8(lambda m: m.norm.weight.neg_()),
    "data": at_step_8(lambda m: setattr(m.norm.weight, "data", -m.norm.weight)),
    "swapped": at_step_8(lambda m: swap(m.norm.weight)),
    "attribute": at_step_8(lambda m: vars(m.layers[1]).update(residual_scale=-9.0)),
    "hook on the model": at_step_8(lambda m: m.register_forward_hook(lambda _, __, y: -y)),
    "hook on a layer": at_step_8(lambda m: m.layers[1].register_forward_hook(lambda _, __, y: -y)),
    "hook in a new dict": hook_a_new_dict,
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_between_two_tokens_takes_effect(name, tiny_folder, shortcuts, monkeypatch):
    def run(change=CHANGES[name]):
        model, found = qmoe.load(tiny_folder, "w8a8"), []
        for step, tokens in enumerate(qmoe.generate(model, [1, 2, 3], 14, stop_tokens=())):
            found += tokens.tolist()
            change(model, step)
        return found

    changed = with_and_without(run, monkeypatch)
    assert len(shortcuts) >= 5
    unchanged = run(lambda *_: None)
    assert changed[:9] == unchanged[:9]
    assert changed[9] != unchanged[9]


@pytest.mark.parametrize("options", [{}, {"temperature": 1.0}])
def test_nan_is_refused_and_the_cache_stays(options, tiny_folder, shortcuts):
    model, cache = qmoe.load(tiny_folder, "w8a8"), qmoe.KVCache()
    steps = qmoe.generate(model, token_ids(3), 9, stop_tokens=(), cache=cache, **options)
    for _ in range(6):
        next(steps)
    model.norm.weight[0] = torch.nan
    with pytest.raises(RuntimeError, match="NaN"):
        next(steps)
    assert (len(shortcuts), cache.lengths) == (3, [8])


def test_a_token_that_the_embedding_lacks_raises_the_models_error(tiny_folder, shortcuts):
    model = qmoe.load(tiny_folder, "w8a8")
    vocab = model.config.vocab_size
    model.lm_head = nn.Linear(64, vocab + 1)
    model.lm_head.bias.data[vocab] = -1e4
    steps = qmoe.generate(model, [1, 2], 9, stop_tokens=())
    for _ in range(5):
        next(steps)
    model.lm_head.bias.data[vocab] = 1e4
    assert next(steps).tolist() == [vocab]
    assert len(shortcuts) == 2
    with pytest.raises(ValueError, match=str(vocab)):
        next(steps)


def test_an_unchanged_model_is_not_compared_in_python(tiny_folder, monkeypatch):
    model, held, holds = qmoe.load(tiny_folder, "w8a8"), [], Fingerprint.holds
    monkeypatch.setattr(Fingerprint, "holds", lambda self: held.append(holds(self)) or held[-1])
    for step, _ in enumerate(qmoe.generate(model, [1, 2], 14, stop_tokens=())):
        if step == 6:
            model.norm.eps += 0.0  # another object, and no change
    assert held == [True] * 4 + [False] + [True] * 6
