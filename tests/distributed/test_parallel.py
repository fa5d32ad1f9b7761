"""Expert parallelism with two and three processes. The `on_` functions run in each of them."""

import contextlib
import copy
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from support.helpers import FIXTURES, edit_config, edit_tensors, relative_error
from support.ranks import World

import qmoe
from qmoe.distributed import ExpertParallel, ParallelError, ParallelExperts, describe
from qmoe.layers import GroupedExperts, QuantGroupedExperts
from qmoe.layers._experts import Experts

MODES = ["shared", "own"]


@pytest.fixture(scope="module", params=[2, 3])
def world(request, tmp_path_factory):
    with contextlib.closing(World(request.param, tmp_path_factory.mktemp("world"))) as started:
        yield started


def experts(count, scheme="w4a8", dtype=torch.float32):
    torch.manual_seed(1)
    weights = torch.randn(count, 64, 40).to(dtype) / 6, torch.randn(count, 40, 32).to(dtype) / 6
    biases = {"gate_up_bias": torch.randn(count, 64), "down_bias": torch.randn(count, 40)}
    if scheme is None:
        return GroupedExperts.from_float(*weights, **biases)
    return QuantGroupedExperts.from_float(*weights, scheme, **biases)


def routed(seed, tokens, highest, dtype=torch.float32):
    torch.manual_seed(seed)
    picks = torch.randint(highest, (tokens, 3)), torch.rand(tokens, 3)
    return torch.randn(tokens, 40).to(dtype), *picks


def expert_bytes(model):
    layers = (m for m in model.modules() if isinstance(m, Experts))
    return sum(p.untyped_storage().nbytes() for layer in layers for p in layer.parameters())


def on_layer(rank, mode, count, scheme, dtype):
    whole, parallel = experts(count, scheme, dtype), ExpertParallel(mode)
    layer, own = parallel.shard(whole), rank * (mode == "own")
    assert expert_bytes(layer) * count == expert_bytes(whole) * len(layer.share)
    # With skipped picks; none, one or many tokens; then only the first expert's rank receives any.
    for tokens, highest in ((own, count + 2), (1, count), (40 + own, count + 2), (5, 1)):
        inputs = routed(own, tokens, highest, dtype)
        y, expected = layer(*inputs), whole(*inputs)
        if dtype == torch.float32:
            torch.testing.assert_close(y, expected)
        elif tokens:  # each rank's part is rounded
            assert y.dtype == dtype
            assert relative_error(y, expected) < 2**-7
    x, ids, mixing = routed(0, 4, count, dtype)
    assert not layer(x, ids[:, :0], mixing[:, :0]).any()
    strided = x[:1], ids[:1, ::3], mixing[:1, ::3]
    assert relative_error(layer(*strided), whole(*strided)) < 2**-7
    assert layer(x.view(2, 2, 40), ids.view(2, 2, 3).int(), mixing.view(2, 2, 3)).shape == (
        2,
        2,
        40,
    )
    return layer.share


@pytest.mark.parametrize(
    ("count", "scheme", "dtype"),
    [(7, "w4a8", torch.float32), (6, "fp8", torch.bfloat16), (1, None, torch.float32)],
    ids=str,
)
@pytest.mark.parametrize("mode", MODES)
def test_a_layer_matches_one_process(world, mode, count, scheme, dtype):
    shares = world.run(on_layer, mode, count, scheme, dtype)
    assert [e for share in shares for e in share] == list(range(count))
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


def on_other_activations(rank, mode):
    whole = GroupedExperts(4, 40, 32, activation="relu2", gated=False, bias=True)
    qmoe.quantize(model := torch.nn.Sequential(whole), "w8a16")
    parallel, inputs, returned = ExpertParallel(mode), routed(0, 5, 6), []
    for experts in whole.requires_grad_(False), model[0]:
        layer = parallel.shard(experts)
        layer.local.register_forward_hook(lambda _, __, y: returned.append((y, y.clone())))
        torch.testing.assert_close(layer(*inputs), experts(*inputs))
    assert all(torch.equal(*pair) for pair in returned)

    for option, other in ("activation", "gelu"), ("gated", False):
        odd = torch.nn.Sequential(GroupedExperts(4, 40, 32, **{option: other} if rank else {}))
        with pytest.raises(ParallelError, match=rf"about 0\.{option}: .* rank 1 has {other!r}"):
            parallel.shard(odd)
        assert describe(odd, with_experts=False)[f"0.{option}"] == repr(getattr(odd[0], option))
    model[0].up_proj.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match=r"0\.up_proj: is hooked"):
        parallel.shard(model)


@pytest.mark.parametrize("mode", MODES)
def test_experts_of_other_activations(world, mode):
    world.run(on_other_activations, mode)


def on_checkpoints(rank, cases, mmap=False):
    parallel = ExpertParallel()
    for folder, scheme in cases:
        whole = qmoe.load(folder, scheme)
        model = qmoe.load(folder, scheme, mmap=mmap, parallel=parallel)
        count, share = whole.config.num_experts, parallel.share(whole.config.num_experts)
        assert expert_bytes(model) * count == expert_bytes(whole) * len(share), folder
        for name, layer in model.named_modules():
            if isinstance(layer, ParallelExperts) and share:
                expected = whole.get_submodule(name).state_dict()
                expected = {key: t[share.start : share.stop] for key, t in expected.items()}
                torch.testing.assert_close(layer.local.state_dict(), expected, rtol=0, atol=0)
        ids = torch.randint(whole.config.vocab_size, (2, 5))
        assert relative_error(model(ids), whole(ids)) < 1e-2, folder  # an int8 code may tip


def test_each_rank_loads_its_share_of_every_format(world, tiny_folder):
    folders = [path.parent for path in sorted(FIXTURES.glob("*/config.json"))]
    cases = [(folder, None) for folder in folders] + [(tiny_folder, None), (tiny_folder, "w4a8")]
    assert len(cases) > 30
    world.run(on_checkpoints, cases)


def test_each_rank_reads_or_maps_its_share_of_whole_stacks(world, tiny_folder, tmp_path):
    sources = tiny_folder, FIXTURES / "gptq-actorder", FIXTURES / "gpt-oss-mxfp4"
    for source in sources:
        qmoe.save(qmoe.load(source), tmp_path / source.name, target="mmap")
    for mmap in False, True:
        world.run(on_checkpoints, [(tmp_path / source.name, None) for source in sources], mmap)


def on_bytes_read(rank, folder):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    parallel, ends = ExpertParallel(), []
    qmoe.load(folder, parallel=parallel)  # imports read files too
    before = bytes_read()
    model = qmoe.load(folder, parallel=parallel, progress=lambda *done: ends.append(done))
    assert ends[-1][0] == ends[-1][1]
    return bytes_read() - before, expert_bytes(model)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("fused", [True, False])
def test_a_rank_reads_no_other_experts(world, fused, tmp_path):
    from support.tiny import reference_model

    reference_model(intermediate_size=2048).save_pretrained(folder := tmp_path / "model")
    if not fused:
        qmoe.save(qmoe.load(folder, "w8a8"), folder := tmp_path / "quantized")
    rest = (folder / "model.safetensors").stat().st_size - expert_bytes(qmoe.load(folder))
    for read, held in world.run(on_bytes_read, folder):
        assert held <= read < 1.1 * held + rest + 2**17


def on_generation(rank, folder, mode):
    parallel, own = ExpertParallel(mode), rank * (mode == "own")
    prompt = list(range(1, 4 + 5 * own))
    options = {
        "max_new_tokens": 7 - 3 * own,
        "chunk_size": 4,
        "stop_tokens": (),
        "top_k": 9,
        "seed": 3,
    }
    models = qmoe.load(folder, "w8a16"), qmoe.load(folder, "w8a16", parallel=parallel)
    for _ in range(2):
        expected, found = (list(qmoe.generate(model, prompt, **options)) for model in models)
        parallel.join()
        assert found == expected


@pytest.mark.parametrize("mode", MODES)
def test_generation_matches_one_process_though_ranks_finish_apart(world, mode, tiny_folder):
    world.run(on_generation, tiny_folder, mode)


def on_subgroup(rank):
    dist.new_group([0, 1])  # so that the members have joined different numbers of groups
    group = dist.new_group(members := [dist.get_world_size() - 2, dist.get_world_size() - 1])
    if rank in members:
        whole, inputs = experts(4), routed(rank, 3, 4)
        layer = ExpertParallel("own", group=group).shard(whole)
        assert len(layer.share) == 2
        torch.testing.assert_close(layer(*inputs), whole(*inputs))
    else:
        with pytest.raises(ValueError, match="group: expected one that this process belongs to"):
            ExpertParallel(group=group)


def test_a_group_of_some_processes(world):
    world.run(on_subgroup)


def on_loading(rank, usual, odd):
    with pytest.raises((ParallelError, FileNotFoundError, ValueError)) as caught:
        qmoe.load(**(usual | odd if rank == 1 else usual), parallel=ExpertParallel())
    return f"{caught.typename}: {caught.value}"


def test_ranks_that_disagree_about_the_model_all_say_so(world, tiny_folder, tmp_path):
    other = [shutil.copytree(tiny_folder, tmp_path / name) for name in "abcd"]
    edit_config(other[0], lambda config: config.update(num_experts_per_tok=3))
    edit_tensors(other[1], {"model.norm.weight": lambda weight: weight.roll(1)})
    edit_tensors(other[2], {"model.norm.weight": lambda weight: weight * torch.nan})
    [down] = (
        name
        for name in load_file(tiny_folder / "model.safetensors")
        if ".1." in name and "output_linear" in name
    )
    edit_tensors(other[3], {down: lambda stack: torch.cat([stack[:-1], -stack[-1:]])})
    usual = {"name_or_folder": tiny_folder, "scheme": "w8a8"}
    for odd, complaint in (
        ({"name_or_folder": other[0]}, "disagree about top_k: rank 0 has 2, rank 1 has 3"),
        ({"scheme": "w4a8"}, "disagree about layers.0.mlp.experts.gate_up_proj"),
        ({"dtype": torch.bfloat16}, "disagree about layers.0.input_layernorm.weight"),
        ({"name_or_folder": other[1]}, "disagree about norm.weight: rank 0 has torch.float32 [64]"),
        ({"name_or_folder": other[3]}, "disagree about layers.1.mlp.experts"),
        ({"name_or_folder": other[2]}, "model.norm.weight: holds NaN"),
        ({"name_or_folder": tmp_path / "missing"}, "missing"),
        ({"calibration": ["text"]}, "calibration: runs in one process"),
    ):
        errors = world.run(on_loading, usual, odd)
        assert all(complaint in error for error in errors), errors
        assert errors[0].startswith("ParallelError")


def on_disagreeing(rank):
    odd = rank == 1
    with pytest.raises(ParallelError, match="disagree about tokens: rank 0 has 'shared'"):
        ExpertParallel("own" if odd else "shared")
    with pytest.raises(ParallelError, match=r"rank 1 has QuantGroupedExperts\(num_experts=5"):
        ExpertParallel().shard(experts(4 + odd))

    for mode in MODES:
        parallel, whole, (x, ids, mixing) = ExpertParallel(mode), experts(4), routed(0, 3, 4)
        layers = parallel.shard(whole), parallel.shard(whole)
        with pytest.raises(ParallelError, match=r"at different layers|out of step"):
            layers[odd](x, ids, mixing)
        failure = (ValueError, "no negative id") if odd else (ParallelError, "rank 1 failed")
        with pytest.raises(failure[0], match=failure[1]):
            layers[0](x, ids - 9 * odd, mixing)
        if mode == "shared":
            for inputs in (routed(0, 3 + odd, 4), (x.roll(int(odd), 1), ids, mixing)):
                with pytest.raises(ParallelError, match="the ranks hold different tokens"):
                    layers[0](*inputs)
        torch.testing.assert_close(layers[0](x, ids, mixing), whole(x, ids, mixing))


def test_a_step_that_the_ranks_disagree_about_raises_everywhere_and_harms_nothing(world):
    world.run(on_disagreeing)


def on_breaking_off(rank):
    parallel, inputs = ExpertParallel("own", timeout=1), routed(0, 9, 4)
    layer = parallel.shard(experts(4))
    if rank == 1:
        hook = layer.local.register_forward_hook(lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            layer(*inputs)
        hook.remove()
    with pytest.raises(ParallelError, match="broke off a step" if rank == 1 else "lost touch"):
        layer(*inputs)


def test_a_rank_that_breaks_off_a_step_is_not_mistaken_for_its_answer(world):
    world.run(on_breaking_off)


def on_refusals(rank, folder, target):
    parallel = ExpertParallel()
    model = qmoe.load(folder, parallel=parallel)
    with pytest.raises(ValueError, match="model: holds only this rank's experts"):
        qmoe.save(model, target)
    with pytest.raises(ValueError, match="not yet sharded"):
        parallel.shard(model)
    with pytest.raises(ValueError, match="calibration: runs in one process"):
        qmoe.quantize(model, "w8a8", calibration=torch.ones(1, 9).long())
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(model)
    (hooked := experts(4)).register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match="module: is hooked"):
        parallel.shard(hooked)
    ids, models = torch.arange(8), (qmoe.load(folder, "w4a8", parallel=p) for p in (None, parallel))
    sizes = [qmoe.evaluate(model, ids, window=8).bits_per_weight for model in models]
    assert sizes[1] == pytest.approx(sizes[0])
    x, *picks = routed(0, 2, 4)
    layer = parallel.shard(experts(6))
    with pytest.raises(RuntimeError, match="spread over ranks have no gradient"):
        layer(x.requires_grad_(), *picks).sum().backward()
    return set(layer.state_dict())


def test_what_a_share_cannot_do(world, tiny_folder, tmp_path):
    names = world.run(on_refusals, tiny_folder, tmp_path / "saved")
    assert not names[0] & names[1]


def on_losing_a_rank(rank, mode, how):
    layer, inputs = ExpertParallel(mode, timeout=2).shard(experts(4)), routed(0, 3, 4)
    layer(*inputs)
    dist.barrier()
    if rank == 1:
        time.sleep(0.2)
        os.kill(os.getpid(), how)
    for _ in range(2):
        with pytest.raises(ParallelError, match=r"lost touch with another.*within 2 s"):
            layer(*inputs)


@pytest.mark.parametrize(
    ("size", "mode", "how"),
    [(2, "shared", "KILL"), (3, "own", "KILL"), (2, "own", "STOP"), (3, "shared", "STOP")],
)
def test_a_rank_that_dies_or_hangs_gives_the_others_an_error(size, mode, how, tmp_path):
    with contextlib.closing(World(size, tmp_path)) as world:
        answers = world.run(on_losing_a_rank, mode, getattr(signal, f"SIG{how}"), silent=[1])
        assert len(answers) == size - 1


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, RuntimeError, "start the script with torchrun"),
        ({"tokens": "mine"}, ValueError, "tokens: expected 'shared' or 'own'"),
        ({"timeout": 9, "group": object()}, ValueError, "timeout: expected None with a group"),
        ({"timeout": 0}, ValueError, "timeout: expected a positive number"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        ExpertParallel(**options)
