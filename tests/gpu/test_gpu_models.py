"""Whole models on the GPU's path: loading, decode steps, and CUDA graphs."""

import contextlib
import dataclasses
import functools
import importlib

import pytest
import torch
from samples.make import INPUT_IDS
from support import own_models
from support.helpers import FIXTURES, relative_error
from support.own_models import decoder_status

import qmoe
from qmoe.layers import IndexerAttentionConfig, LatentAttentionConfig, SwiGLUClamp, YaRN
from qmoe.models import (
    AttentionConfig,
    Decoder,
    DecoderConfig,
    DeltaNetConfig,
    LayerConfig,
    Mamba2Config,
    ShortConvConfig,
)

SAMPLE = FIXTURES.parent / "samples" / "v1" / "folder"
LATENT = {
    "hidden_size": 32,
    "num_attention_heads": 2,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
}
INDEXER = {"index_topk": 4, "index_n_heads": 2, "index_head_dim": 16}
DELTA = DeltaNetConfig(num_key_heads=1, num_value_heads=2, key_head_dim=8, value_head_dim=16)
MAMBA = Mamba2Config(num_heads=2, head_dim=16, state_size=8, num_groups=2)
GATED = AttentionConfig(num_kv_heads=1, rotary_dim=4, qk_norm="head", output_gate=True)


def hybrid(*layers, **options):
    described = tuple(LayerConfig(mixer=mixer, feed_forward=kind) for mixer, kind in layers)
    return {"layers": described, "num_layers": len(layers), "num_kv_heads": None, **options}


FORMS = {
    "qwen": {"qk_norm": "head", "shared_size": 32, "shared_gate": True, "tie_embeddings": True},
    "gpt-oss": {
        "yarn": YaRN(factor=4, original_max_position_embeddings=16),
        "windows": (3,),
        "sinks": True,
        "expert_bias": True,
        "clamp": SwiGLUClamp(),
    },
    "deepseek": {"latent_attention": LatentAttentionConfig(**LATENT), "scoring": "sigmoid"},
    "sparse": {"latent_attention": IndexerAttentionConfig(**LATENT, **INDEXER)},
    "qwen3.5": hybrid((DELTA, None), (GATED, "experts"), zero_centered_norms=True),
    "qwen3-next": hybrid((dataclasses.replace(DELTA, fused_projections=True), None)),
    "nemotron": hybrid(
        (MAMBA, None),
        (None, "experts"),
        gated=False,
        activation="relu2",
        latent_size=32,
        shared_size=32,
    ),
    "lfm2": hybrid((ShortConvConfig(), "dense"), dense_size=32),
}
# Float activations: int8 ones could round the other way and hide a small fault.
CASES = [("qwen", "w4a16"), ("gpt-oss", "mxfp4"), ("deepseek", "fp8"), ("sparse", "hif8")]
CASES += [(form, "w8a16") for form in ("qwen3.5", "qwen3-next", "nemotron", "lfm2")]


def decoder(form, scheme):
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_layers": 1}
    sizes |= {"num_heads": 2, "num_kv_heads": 1, "num_experts": 3, "top_k": 2}
    qmoe.quantize(model := Decoder(DecoderConfig(**sizes | FORMS[form])), scheme)
    return model.requires_grad_(False)


def in_steps(model, ids, cache, first=3):
    pieces = [ids[:, :first], *ids[:, first:].split(1, 1)]
    return torch.cat([model(piece, cache) for piece in pieces], 1)


@pytest.mark.parametrize(("form", "scheme"), CASES)
def test_decode_steps_are_replayed_as_a_graph(card, form, scheme):
    model, ids, cache = decoder(form, scheme), torch.randint(50, (2, 7)), qmoe.KVCache()
    expected = model(ids)
    if not card.runs:
        with card.on_meta():
            assert in_steps(model.to("meta"), ids[:, :4].to("meta"), cache).shape == (2, 4, 50)
        return
    with card.active():
        logits = in_steps(model.to(card.device), card.put(ids), cache)
    assert decoder_status(model)[0] == "replayed"
    assert cache.lengths == [7, 7]
    assert relative_error(logits.cpu(), expected) < 1e-4


def test_an_int8_cache_is_replayed_as_a_graph(running):
    model, ids = decoder("qwen", "w8a16"), torch.randint(50, (1, 6))
    with qmoe.use_backend("torch"):
        expected = model(ids, qmoe.KVCache(dtype=torch.int8))
    logits = in_steps(model.to(running.device), running.put(ids), qmoe.KVCache(dtype=torch.int8))
    assert decoder_status(model)[0] == "replayed"
    assert relative_error(logits.cpu(), expected) < 1e-4


def test_a_graph_follows_the_cache_and_the_model(running, monkeypatch):
    monkeypatch.setattr("qmoe.cache._stores._GRANULE", 2)
    model, ids = decoder("qwen", "w8a16").to(running.device), running.put(torch.randint(50, (2, 9)))
    expected, cache = model(ids), qmoe.KVCache()
    assert relative_error(in_steps(model, ids, cache), expected) < 1e-4  # it grows on the way
    cache.truncate([5, 6])
    with cache.select([1]):
        assert relative_error(in_steps(model, ids[1:, 6:], cache, 1), expected[1:, 6:]) < 1e-4
        cache.truncate(8)
        model.norm.weight.mul_(2)  # a graph reads the parameters in place
        assert relative_error(model(ids[1:, 8:], cache), 2 * expected[1:, 8:]) < 1e-4
    assert cache.lengths == [5, 9]


def test_a_recurrence_takes_back_the_step_that_ran_ahead(card):
    if not card.runs:
        pytest.skip("nothing runs with --compile-for")
    model, prompts = decoder("qwen3-next", "w8a16"), [[3, 1, 4, 1, 5, 9], [2, 6]]
    model.layers[0].mixer.A_log.fill_(-4)  # so that a wrong state shows

    def stop_early_and_go_on(device):
        steps = qmoe.generate(model.to(device), prompts, 9, cache=(cache := qmoe.KVCache()))
        with contextlib.closing(steps):
            tokens = torch.stack([next(steps) for _ in range(6)], 1).to(device)
        return model(tokens[:, -2:], cache).cpu()

    expected = stop_early_and_go_on("cpu")
    with card.active():
        assert relative_error(stop_early_and_go_on(card.device), expected) < 1e-4


def test_a_graph_of_ones_own_carries_a_recurrence(running):
    model = decoder("qwen3-next", "w8a16").to(running.device)
    ids, cache = running.put(torch.randint(50, (1, 5))), qmoe.KVCache(capacity=8)
    expected, token = model(ids), ids[:, :1].clone()
    model(ids[:, :2], cache)
    graph, logits = capture(lambda: model(token, cache))
    for i in range(2, 5):
        token.copy_(ids[:, i : i + 1])
        graph.replay()
        assert relative_error(logits[:, 0], expected[:, i]) < 1e-4


def test_a_graph_adds_the_biases_of_norms(running):
    model, ids = decoder("qwen", "w8a16"), torch.randint(50, (2, 4))
    for norm in (model.layers[0].input_layernorm, model.layers[0].post_attention_layernorm):
        norm._add_bias()
        norm.bias.requires_grad_(False).normal_()
    with qmoe.use_backend("torch"):
        expected = model(ids)
    logits = in_steps(model.to(running.device), running.put(ids), qmoe.KVCache(), 1)
    assert decoder_status(model)[0] == "replayed"
    assert relative_error(logits.cpu(), expected) < 1e-4


def test_graphs_can_be_switched_off(running, monkeypatch):
    monkeypatch.setenv("QMOE_CUDA_GRAPHS", "0")
    model, ids = decoder("qwen", "w8a16").to(running.device), running.put(torch.randint(50, (1, 3)))
    assert relative_error(in_steps(model, ids, qmoe.KVCache(), 1), model(ids)) < 1e-4
    assert model._replayers[0].status == ("plain", "QMOE_CUDA_GRAPHS is 0")


@pytest.mark.parametrize("form", ["gpt-oss", "sparse"])
def test_the_torch_backend_serves_a_gpu_too(running, form):
    model, ids = decoder(form, "w8a16").to(running.device), running.put(torch.randint(50, (2, 5)))
    with qmoe.use_backend("torch"):
        assert relative_error(in_steps(model, ids, qmoe.KVCache()), model(ids)) < 1e-4
        with pytest.raises(ValueError, match="input_ids: expected ids from 0 to 49"):
            model(ids + 50)


@pytest.mark.parametrize("paged", [False, True])
def test_a_users_model_is_captured(running, paged, monkeypatch):
    monkeypatch.setattr("qmoe.cache._stores._GRANULE", 2)
    model, ids = own_models.Model("conv window own"), own_models.ids(2, 8)
    with qmoe.use_backend("torch"):
        expected = model(ids)
    fast = qmoe.capture(model.to(running.device))
    cache = (
        qmoe.PagedKVCache(4, 4, rolling=True)
        if paged
        else qmoe.KVCache(None, capacity=8, rolling=True)
    )
    assert relative_error(in_steps(fast, running.put(ids), cache, 4).cpu(), expected) < 1e-4
    assert fast.status == ("replayed", None)


def test_a_graph_of_ones_own_keeps_state(running, monkeypatch):
    monkeypatch.setattr("qmoe.cache._stores._GRANULE", 2)
    model = own_models.Model("conv own").to(running.device)
    ids, cache = running.put(own_models.ids(2, 4)), qmoe.KVCache(capacity=4)
    expected, token = model(ids), ids[:, :1].clone()
    model(ids[:, :2], cache)
    graph, logits = capture(lambda: model(token, cache))
    for first in (2, 0):
        cache.truncate(first)
        for i in range(first, 4):
            token.copy_(ids[:, i : i + 1])
            graph.replay()
            assert relative_error(logits[:, 0], expected[:, i]) < 1e-4
    graph.replay()
    assert logits.isnan().all()


def capture(step):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step()
    return graph, result


@pytest.mark.parametrize(
    ("form", "make_cache"),
    [
        ("qwen", functools.partial(qmoe.KVCache, capacity=8)),
        ("deepseek", functools.partial(qmoe.KVCache, capacity=8)),
        ("sparse", functools.partial(qmoe.PagedKVCache, 8, 2)),
        ("qwen", functools.partial(qmoe.PagedKVCache, 8, 2)),
    ],
    ids=["dense", "latent", "paged", "paged rotary"],
)
def test_a_graph_of_ones_own(running, form, make_cache, monkeypatch):
    monkeypatch.setattr("qmoe.cache._stores._GRANULE", 2)
    model, ids = decoder(form, "w4a16").to(running.device), running.put(torch.randint(50, (2, 8)))
    expected, cache, token = model(ids), make_cache(), ids[:, :1].clone()
    in_steps(model, ids[:, :5], cache, 4)
    graph, logits = capture(lambda: model(token, cache))
    assert cache.lengths == [5, 5]
    for i in range(5, 8):
        token.copy_(ids[:, i : i + 1])
        if i == 6:  # steps outside the graph may come between
            found = model(token, cache)
        else:
            graph.replay()
            found = logits
        assert relative_error(found[:, 0], expected[:, i]) < 1e-4
    assert cache.lengths == [8, 8]

    with pytest.raises(qmoe.CacheFullError):
        model(token, cache)
    graph.replay()
    assert logits.isnan().all()


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_cache_cannot_start_inside_a_graph(running):
    model, ids = decoder("qwen", "w8a16").to(running.device), running.put(INPUT_IDS[:, :1] % 50)
    model(ids, qmoe.KVCache())
    with pytest.raises(RuntimeError, match="cache: cannot be made or grow inside a CUDA graph"):
        capture(lambda: model(ids, qmoe.KVCache()))


@pytest.mark.parametrize("scheme", ["w4a8", "w8a8-token", "w4a16-ordered", "w8a8-static"])
def test_the_expert_pass_can_be_captured(running, scheme):
    layer = qmoe.layers.QuantGroupedExperts(3, 32, 32, scheme, device=running.device)
    for projection in layer.children():
        projection.weight.random_(0, 100)
    routed = running.put([torch.randn(2, 32), torch.zeros(2, 1).long(), torch.ones(2, 1)])
    layer(*routed)
    graph, y = capture(lambda: layer(*routed))
    routed[1][0] = 2
    graph.replay()
    assert y.any()
    assert torch.equal(y, layer(*routed))


def test_loading_onto_the_card_and_generating(card):
    if not card.runs:
        pytest.skip("nothing runs with --compile-for")
    options = {"max_new_tokens": 4, "stop_tokens": ()}
    prompts = [INPUT_IDS[0, :3].tolist(), INPUT_IDS[0, :2].tolist()]
    expected = torch.stack(list(qmoe.generate(qmoe.load(SAMPLE), prompts, **options)))
    model = qmoe.load(SAMPLE, device=card.device)
    with card.active():
        assert torch.equal(torch.stack(list(qmoe.generate(model, prompts, **options))), expected)


def benchmark(name, monkeypatch):
    monkeypatch.syspath_prepend(FIXTURES.parents[1])
    importlib.import_module("benchmarks.gpu")
    return importlib.import_module(f"benchmarks.{name}")


def test_the_benchmark_of_experts(running, monkeypatch):
    experts, timing = (benchmark(f"card.{name}", monkeypatch) for name in ("experts", "timing"))
    monkeypatch.setattr(experts, "ROUTINGS", 1)
    rows = experts.measure((2, 128, 128, 1), ["w8a8", "nvfp4"], [4], running.device, span=0)
    table = experts.report(rows, timing.copy_bandwidth(running.device, 64, span=0), bare=True)
    with_figure, without = table.splitlines()[2:]
    assert with_figure.startswith("| `w8a8` | 4 |")
    assert with_figure.endswith("% |")
    assert without.endswith("x |  |")


def test_the_benchmark_of_recurrent_ops(running, monkeypatch):
    module = benchmark("card.recurrent", monkeypatch)
    sizes = {"conv": (8, 3), "delta": (1, 1, 8, 8), "mamba": (1, 1, 8, 8)}
    rows = [
        module.measure(getattr(module, op), shape, 1, 1, running.device, span=0, memory=1)
        for op, shape in sizes.items()
    ]
    assert all(row.seconds > 0 and row.plain_seconds > 0 for row in rows)
    assert module.report(dict.fromkeys(["op"], rows), 1e9).splitlines()[2].startswith("| op | 1 |")


def test_the_benchmark_of_a_model(running, monkeypatch):
    module = benchmark("card.model", monkeypatch)
    sizes = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 32, "num_layers": 2}
    sizes |= {"num_heads": 1, "num_kv_heads": 1, "head_dim": 32, "num_experts": 2, "top_k": 2}
    model = module.build(dataclasses.replace(module.QWEN3, **sizes), "w4a8", running.device)
    module.check(model, running.put(torch.randint(32, (1, 5))))
    assert len(model.layers) == 2
    assert module.report(model, [(1, 2, 2)], rounds=1).splitlines()[2].startswith("| 1 | 2 |")


def test_the_benchmark_of_operators(monkeypatch, capsys):
    """The forms that only a GPU gets, on whatever device there is."""
    operators = benchmark("operators", monkeypatch)
    monkeypatch.setattr(operators, "on_gpu", lambda _: True)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    operators.report_all(benchmark("gpu", monkeypatch).FAMILIES, device, 32, rounds=1, least=0)
    assert len(capsys.readouterr().out.splitlines()) == 2 + 13
