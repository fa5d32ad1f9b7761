"""Experts on the CPU beside a card: their results, their graphs, and what the card holds."""

import copy
import math
import weakref
from unittest import mock

import graphs
import pytest
import torch
from samples.make import INPUT_IDS
from support.generation import rows
from support.helpers import random_weight, relative_error
from support.meta_card import MetaCard
from support.own_models import decoder_status
from test_gpu_generation import assert_same_steps
from test_gpu_models import SAMPLE, benchmark, capture, decoder, in_steps
from torch import nn

import qmoe
from qmoe._runtime import devices, link, transfers
from qmoe.layers import GroupedExperts, OffloadedExperts, QuantGroupedExperts, _threshold
from qmoe.models._lookahead import Lookahead


@pytest.fixture
def sent(monkeypatch):
    """For each time that weights went to the card, weak references to their copies."""
    calls, send = [], link.Link.send

    def noting(self, tensors):
        calls.append(list(map(weakref.ref, copies := send(self, tensors))))
        return copies

    monkeypatch.setattr(link.Link, "send", noting)
    return calls


def any_held(sent):
    return any(copy() is not None for call in sent for copy in call)


def experts(scheme="w4a16"):
    if scheme is None:
        return GroupedExperts(3, 32, 32, bias=True).requires_grad_(False)
    weights = random_weight((3, 64, 32), scheme), random_weight((3, 32, 32), scheme)
    return QuantGroupedExperts.from_quant_weight(*weights, down_bias=torch.randn(3, 32))


def routed(tokens):
    return torch.randn(tokens, 32), torch.randint(3, (tokens, 2)), torch.rand(tokens, 2)


def adapt(model, target="experts"):
    for factor in qmoe.add_lora(model, 2, targets=target):
        nn.init.normal_(factor, std=0.2)
    return model


def test_a_decoder_gives_the_logits_of_one_device(running, sent):
    model, options = decoder("qwen", "w8a16"), {"stop_tokens": (), "top_logprobs": 50}
    with qmoe.use_backend("torch"):
        expected = list(qmoe.generate(model, [3, 1], 6, **options))
    qmoe.offload_experts(model, running.device, threshold=4)
    take, taken = Lookahead.take, []
    with mock.patch.object(Lookahead, "take", lambda *a: taken.append(take(*a)) or taken[-1]):
        assert_same_steps(qmoe.generate(model, [3, 1], 6, **options), expected)
    assert decoder_status(model)[0] == "replayed"
    assert taken == [None] * 5  # a step that ran ahead would hold up the token before it
    assert len(sent) == 1  # for the prompt
    assert not any_held(sent)


class Own(nn.Module):
    """Two layers of experts, with few kernels between them."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([experts(), experts(None)])

    def forward(self, x, cache):
        ids = (cache[0].positions(x)[..., None] + torch.arange(2, device=x.device)) % 3
        cache[0].advance(x.shape[1])
        for layer in self.layers:
            x = layer(x, ids, x[..., :2].sigmoid()).tanh()
        return x


def test_replays_keep_the_contract(running):
    model, xs = Own(), torch.randn(12, 2, 1, 32)
    plain, caches = copy.deepcopy(model), (qmoe.KVCache(), qmoe.KVCache())
    qmoe.offload_experts(model, running.device)
    fast, steps = qmoe.capture(model), iter(xs)

    def step(change=lambda model: None):
        change(model), change(plain)
        with qmoe.use_backend("torch"):
            expected = plain(x := next(steps), caches[1])
        assert relative_error(fast(running.put(x), caches[0]).cpu(), expected) < 1e-4
        return fast.status

    assert [step().how for _ in range(5)] == ["plain", "plain", "recorded", *["replayed"] * 2]
    assert step(lambda m: m.layers[1].down_proj.mul_(2)).how == "replayed"
    interrupted = mock.patch.object(transfers.Marker, "wait", side_effect=KeyboardInterrupt)
    with interrupted, pytest.raises(KeyboardInterrupt):
        fast(running.put(xs[0]), caches[0])
    assert step().how == "replayed"
    assert step(lambda m: setattr(m.layers[0], "activation", "gelu")).how == "plain"
    assert step(lambda m: setattr(m.layers[0], "threshold", 0)).how == "plain"
    assert step() == ("plain", "it sends weights to the card")


@pytest.mark.parametrize("adapted", [False, True])
def test_a_step_is_graphs_between_the_expert_calls(running, adapted):
    model, x = Own(), torch.randn(1, 5, 32)
    model = adapt(model, "layers.0").requires_grad_(False) if adapted else model
    with qmoe.use_backend("torch"):
        expected = model(x, qmoe.KVCache())
    qmoe.offload_experts(model, running.device)
    kind = torch.cuda.CUDAGraph
    with mock.patch.object(kind, "replay", autospec=True, side_effect=kind.replay) as replay:
        found = in_steps(qmoe.capture(model), running.put(x), qmoe.KVCache(), 1)
    assert relative_error(found.cpu(), expected) < 1e-4
    assert replay.call_count == 3 + adapted  # an adapter acts on the card, between the projections


@pytest.mark.parametrize("scheme", [None, "w4a16"])
def test_a_long_call_sends_the_weights_in_pieces(running, scheme, sent, monkeypatch):
    monkeypatch.setattr(link, "_PIECE", 500)
    layer, short, long = experts(scheme), routed(2), routed(3)
    with qmoe.use_backend("torch"):
        expected = layer(*short), layer(*long)
    layer = OffloadedExperts(layer, threshold=6).to(running.device)
    with running.launches() as kernels:
        assert relative_error(running.run(layer, *short), expected[0]) < 1e-5
    assert kernels == sent == []
    assert relative_error(running.run(layer, *long), expected[1]) < 1e-4
    assert len(sent) == 1
    assert not any_held(sent)


def test_a_full_card_leaves_the_work_to_the_cpu(running):
    layer, inputs = OffloadedExperts(experts(), threshold=math.inf), routed(3)
    expected, layer.threshold = running.run(layer, *inputs), 0
    with mock.patch.object(link.Link, "send", side_effect=torch.OutOfMemoryError):
        assert torch.equal(running.run(layer, *inputs), expected)


def test_a_hooked_projection_runs_on_the_host(running, sent):
    layer, inputs, seen = experts(), routed(2), []
    layer.down_proj.register_forward_hook(lambda _, args, y: seen.append(y.device.type) or 2 * y)
    with qmoe.use_backend("torch"):
        expected = layer(*inputs)
    found = running.run(OffloadedExperts(layer, threshold=0), *inputs)
    assert relative_error(found, expected) < 1e-4
    assert (seen, len(sent)) == (["cpu", "cpu"], 1)


def test_the_threshold_follows_the_speeds(running, sent, monkeypatch):
    monkeypatch.setattr(_threshold, "_rows_per_expert", {})
    # The start and the end of each round: 8 s for the CPU at best, and 1 s for the link.
    clock = iter([0, 50, 0, 8, 0, 9, 0, 70, 0, 2, 0, 1])
    monkeypatch.setattr(_threshold, "time", mock.Mock(perf_counter=clock.__next__))
    layer = OffloadedExperts(experts())
    running.run(layer, *routed(3))
    assert not sent  # a step measures nothing
    for tokens, sends in (5, 3), (6, 4):  # 32 rows * 1 s / 8 s for each of 3 experts are 12 picks
        running.run(layer, *routed(tokens))
        assert len(sent) == sends


@pytest.mark.parametrize(("threshold", "adapted"), [(0, False), (0, True), (math.inf, True)])
def test_training_keeps_no_expert_on_the_card(running, threshold, adapted, sent):
    model, (x, ids, mixing) = nn.ModuleDict({"experts": experts()}), routed(3)
    model = adapt(model) if adapted else model

    def backward(x, ids, mixing):
        inputs = [t.clone().requires_grad_() for t in (x, mixing)]
        y = model.experts(inputs[0], ids, inputs[1])
        assert not any_held(sent)
        trained = [p for p in model.parameters() if p.requires_grad]
        return torch.autograd.grad(y.square().sum(), inputs + trained)

    with qmoe.use_backend("torch"):
        expected = backward(x, ids, mixing)
    qmoe.offload_experts(model, running.device, threshold=threshold)
    with qmoe.use_backend("torch" if adapted else None):  # adapters are slow in the interpreter
        found = running.run(backward, x, ids, mixing)
    assert max(map(relative_error, found, expected)) < 1e-4
    assert len(sent) == (0 if threshold else 2 + 2 * adapted)
    assert not any_held(sent)


def test_weights_that_are_trained_are_not_sent(running, sent):
    layer, inputs = experts(None).requires_grad_(), routed(3)
    with qmoe.use_backend("torch"):
        [expected] = torch.autograd.grad(layer(*inputs).sum(), layer.down_proj)
    OffloadedExperts(layer, threshold=0)(*running.put(inputs)).sum().backward()
    assert relative_error(layer.down_proj.grad, expected) < 1e-4
    assert not sent


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_graph_of_ones_own_is_refused(running):
    layer, inputs = OffloadedExperts(experts()), running.put(routed(1))
    with pytest.raises(RuntimeError, match="experts on the CPU cannot be part of a CUDA graph"):
        capture(lambda: layer(*inputs))


def test_loading_and_generating(card):
    if not card.runs:
        pytest.skip("nothing runs with --compile-for")
    prompt = [INPUT_IDS[0, :2].tolist()]
    expected = rows(qmoe.load(SAMPLE), prompt, 2)
    model = qmoe.load(SAMPLE, device=card.device, experts_device="cpu")
    for name, parameter in model.named_parameters():
        assert parameter.device.type == ("cpu" if ".experts." in name else card.device)
    with card.active(), qmoe.use_backend("torch"):
        assert rows(model, prompt, 2) == expected


@pytest.mark.parametrize("threshold", [0, math.inf])
@pytest.mark.parametrize("adapted", [False, True])
def test_every_tensor_is_on_the_device_that_its_op_expects(threshold, adapted, sent):
    model = decoder("gpt-oss", "w4a16")
    qmoe.offload_experts(model, "meta", threshold=threshold)
    factors = qmoe.add_lora(model, 2) if adapted else []
    with mock.patch.object(devices, "GPU_TYPES", {"meta"}), graphs.simulated(), MetaCard():
        logits = model(torch.zeros(2, 3, dtype=torch.int64, device="meta"))
        if adapted:
            logits.sum().backward()
    assert logits.is_meta
    assert all(factor.grad.is_meta for factor in factors)
    assert bool(sent) == (threshold == 0)


def test_the_benchmark(running, monkeypatch):
    module = benchmark("card.offload", monkeypatch)
    with qmoe.use_backend("torch"):
        table = module.report(decoder("qwen", "w8a16"), running.device, [4], new=2, rounds=1)
    assert table.splitlines()[-1].count("|") == 5
