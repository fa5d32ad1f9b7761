"""The check of each matmul at its first use on a card."""

import warnings
from unittest import mock

import pytest
import torch
import triton
from support.helpers import pack_words, random_weight, relative_error, strided
from test_gpu_fusion import Model, steps, usual
from test_gpu_models import capture

import qmoe
from qmoe import functional
from qmoe.formats import QuantWeight, Scheme, pack_int4
from qmoe.functional import _guard, _op
from qmoe.functional._sliced import sliced_linear
from qmoe.kernels.triton import _fusion, _linear, _residual, fast

BF16 = torch.bfloat16


@pytest.fixture
def guarded(running, monkeypatch):
    """A card on which nothing has been checked yet."""
    monkeypatch.setattr(_guard, "GUARDED_TYPES", {running.device})
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "this card")
    for op in (op for op in _op._OPS.values() if op.guard):
        monkeypatch.setattr(op.guard, "trusted", {})
        monkeypatch.setattr(op, "_shortcuts", {})
    with warnings.catch_warnings():
        warnings.simplefilter("error", qmoe.SlowPathWarning)
        yield running


def verdicts():
    return [kernel for op in _op._OPS.values() if op.guard for kernel in op.guard.trusted.values()]


def floats(*shape):
    return torch.randn(shape).to(BF16)


def routed(kind, tokens):
    picks = torch.randint(4, (tokens, 2)), torch.rand(tokens, 2)
    return floats(tokens, 128), *picks, *(random_weight((4, n, 128), kind) for n in (256, 128))


def in_words(along_outputs):
    values = torch.randint(-8, 8, (24, 64))
    words = pack_words(values.T).T if along_outputs else pack_words(values)
    return floats(2, 64), QuantWeight(words, torch.rand(24, 2), None, Scheme.parse("w4a16"), 64)


def on_codes(x, weight, ends, scale, bias=None, **options):
    return functional.grouped_linear(x, weight, ends, bias, x_scale=scale, **options)


def coded(kind, pack=lambda codes: codes.to(torch.int8)):
    x = pack(torch.randint(-8, 8, (3, 64)))
    return x, random_weight((2, 16, 64), kind), torch.tensor([1, 3]), torch.rand(3)


CALLS = {
    "matvec": lambda: (functional.linear, floats(128), random_weight((16, 128), "nvfp4")),
    "zero points": lambda: (
        functional.linear,
        floats(3, 128),
        random_weight((9, 128), "w4a8-asym"),
    ),
    "strided": lambda: (functional.linear, floats(3, 70), strided(random_weight((9, 70), "fp8"))),
    "words": lambda: (functional.linear, *in_words(False)),
    "words along N": lambda: (functional.linear, *in_words(True)),
    "int8 codes": lambda: (on_codes, *coded("w8a8"), torch.ones(2, 16, dtype=torch.int32)),
    "int4 codes": lambda: (on_codes, *coded("w4a8", pack_int4)),
    "experts": lambda: (functional.experts, *routed("w4a8", 1)),
    "fp8 experts": lambda: (functional.experts, *routed("fp8a8", 9)),
    "route": lambda: (functional.route, floats(2, 128), floats(8, 128), 1),
    "gradient": lambda: (
        lambda *arguments: sliced_linear(*arguments, (3, 20), transposed=True),
        *(floats(3, 20), random_weight((2, 30, 128), "mxfp4"), torch.tensor([1, 3])),
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_sound_kernel_is_checked_once_and_in_silence(guarded, name):
    op, *arguments = guarded.put(CALLS[name]())
    dice = torch.get_rng_state()
    with guarded.launches() as first:
        op(*arguments)
    with guarded.launches() as second:
        op(*arguments)
    assert len(first) == 2 * len(second)
    assert len(verdicts()) == 1
    assert torch.equal(torch.get_rng_state(), dice)


def spoiled(owner, name, result):
    """The kernel gets one column of its result wrong."""
    sound = getattr(owner, name)

    def faulty(*args, **options):
        sound(*args, **options)
        result(args)[..., 5] *= -1

    return mock.patch.object(owner, name, faulty)


def fast_fault():
    return spoiled(fast, "matvec", lambda args: args[0][0].out)


@pytest.mark.parametrize(
    ("faults", "message"),
    [
        (lambda: [fast_fault()], "fast kernel had a relative error of 0.* slower general kernel"),
        (
            lambda: [mock.patch.object(fast, "matvec", side_effect=RuntimeError("no room"))],
            "fast kernel did not compile or start .RuntimeError: no room",
        ),
        (
            lambda: [fast_fault(), spoiled(_linear, "multiply", lambda args: args[0])],
            "and the general kernel had .* plain PyTorch",
        ),
    ],
    ids=["wrong", "refused", "both wrong"],
)
def test_a_faulty_kernel_is_never_used(guarded, faults, message, request):
    for fault in faults():
        fault.start()
        request.addfinalizer(fault.stop)
    x, weight = guarded.put((floats(1, 128), random_weight((24, 128), "w4a16")))
    with pytest.warns(qmoe.SlowPathWarning, match=message) as caught:
        results = [functional.linear(x, weight) for _ in range(2)]
    [warning] = caught
    assert f"torch {torch.__version__}" in str(warning.message)
    assert f"triton {triton.__version__}" in str(warning.message)

    class Model(torch.nn.Module):
        def forward(self, tokens, cache):
            cache[0].positions(tokens)
            cache[0].advance(1)
            return functional.linear(tokens, weight)

    model, cache = qmoe.capture(Model()), qmoe.KVCache()
    with torch.no_grad():
        results += [model(x[None], cache)[0] for _ in range(5)]
    assert model.status.how == "replayed"
    assert max(relative_error(y, x.float() @ weight.dequantize().T) for y in results) < 2**-8


def test_one_unlucky_input_does_not_condemn_a_kernel(guarded):
    sound, calls = fast.matvec, []

    def unlucky(projections, *rest):
        sound(projections, *rest)
        calls.append(projections[0].out.mul_(1 if calls else 1.05))

    with mock.patch.object(fast, "matvec", unlucky):
        functional.linear(*guarded.put((floats(1, 128), random_weight((24, 128), "w4a16"))))
    assert len(calls) > 2


def test_the_check_needs_no_kernels_for_the_cpu(guarded):
    x, weight = guarded.put((floats(1, 128), random_weight((24, 128), "w4a8")))
    with mock.patch("qmoe.functional._round.get_backend", side_effect=AssertionError):
        functional.linear(x, weight)
    assert len(verdicts()) == 1


@pytest.mark.parametrize("wrong", [False, True])
def test_a_norm_that_rounds_activations_is_checked_too(running, wrong, monkeypatch, recwarn):
    def faulty(*arguments):
        if (rows := _residual.residual_norm(*arguments)) and wrong:
            rows.data.view(torch.uint8)[..., ::2] = 0
        return rows

    monkeypatch.setattr(_fusion, "residual_norm", faulty)
    monkeypatch.setattr(_residual, "GUARDED_TYPES", {running.device})
    monkeypatch.setattr(_residual, "_trusted", {})
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "this card")
    steps(running, Model(usual, "fp8a8"), 2, replays=1)
    assert set(_residual._trusted.values()) == {not wrong}
    assert any("rounds activations on this card" in str(w.message) for w in recwarn) == wrong


def test_nothing_is_checked_or_trusted_inside_a_graph(guarded):
    x, weight = guarded.put((floats(1, 128), random_weight((24, 128), "w4a16")))
    with mock.patch.object(_guard, "GUARDED_TYPES", set()), guarded.unprepared():
        functional.linear(x, weight)  # which compiles it
    capture(lambda: functional.linear(x, weight))
    assert not verdicts()
    functional.linear(x, weight)
    assert len(verdicts()) == 1
