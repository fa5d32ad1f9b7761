"""A bad argument, and running out of memory, give one line that names the cause."""

import pytest
import torch
from support.tiny import VOCAB

import qmoe
from qmoe._runtime.devices import usable_device
from qmoe._runtime.memory import allocate, new_result


@pytest.fixture(scope="module")
def model(tiny_folder):
    return qmoe.load(tiny_folder)


def assert_named(name, call, **arguments):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=rf"\A{name}: [^\n]{{,200}}\Z"):
        call(**arguments)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        *((name, ["0.5", [1, 2]]) for name in ("temperature", "top_p", "min_p")),
        ("repetition_penalty", ["1.1"]),
        ("seed", [2**64]),
        ("stop_tokens", ["</s>", [2.5]]),
        ("input_ids", [[VOCAB], [[1], [-1]], [2**70], [[1, None]]]),
        ("progress", [True]),
    ],
)
def test_generate_names_a_bad_argument_at_the_call(name, values, model):
    for value in values:
        assert_named(name, qmoe.generate, **{"model": model, "input_ids": [1], name: value})


@pytest.mark.parametrize("stops", [VOCAB, [-1]])
def test_a_stop_token_that_cannot_come_is_named(stops, model):
    with pytest.warns(UserWarning, match="stop_tokens: expected ids from 0 to"):
        assert len(list(qmoe.generate(model, [1], 2, stop_tokens=stops))) == 2


@pytest.mark.filterwarnings("error")
def test_a_stop_token_of_the_models_own_may_be_outside_its_vocabulary(model, monkeypatch):
    monkeypatch.setattr(model, "stop_tokens", (VOCAB,))
    assert len(list(qmoe.generate(model, [1], 1, stop_tokens=model.stop_tokens))) == 1


def test_evaluate_names_a_bad_argument(model):
    assert_named("text", qmoe.evaluate, model=model, text=[1, 2, 3, VOCAB], window=4)
    assert_named("progress", qmoe.evaluate, model=model, text=[1] * 4, window=4, progress=True)


def test_a_model_on_the_meta_device_cannot_run(tiny_folder):
    model = qmoe.load(tiny_folder, device="meta")
    assert_named("model", qmoe.generate, model=model, input_ids=[1])
    assert_named("model", qmoe.evaluate, model=model, text=[1] * 4, window=4)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("device", ["cuda:x", "cuda:256", "gpu", "xla", 100, -1, True, 1.5]),
        ("name_or_folder", [None]),
        ("progress", [True]),
        ("dtype", ["bfloat16"]),
    ],
)
def test_load_names_a_bad_argument(name, values, tiny_folder):
    for value in values:
        assert_named(name, qmoe.load, **{"name_or_folder": tiny_folder, name: value})


def test_an_int_numbers_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert usable_device(1) == torch.device("cuda:1")


def test_running_out_of_memory_says_how_much_was_needed():
    shape, message = (10**9, 10**9), r"out of memory: cannot allocate 1,000,000,000\.0 GB for \["
    with pytest.raises(MemoryError, match=message):
        allocate(shape, torch.int8, "cpu")
    with pytest.raises(RuntimeError, match=message):
        new_result(torch.empty(0), shape, torch.int8)
