"""Offloaded experts as ordinary modules. tests/gpu has them beside a card."""

import copy
import math
import pickle
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from support.families import reference_model
from support.helpers import assert_same_model
from support.meta_card import MetaCard, of_experts, on_cpu
from support.tiny import token_ids

import qmoe
from qmoe._runtime import devices
from qmoe.layers import GroupedExperts, OffloadedExperts, QuantGroupedExperts

MAPS = Path("/proc/self/maps")
NAMES = ["layers.0.mlp.experts", "layers.1.mlp.experts"]


def offloaded(model):
    return [name for name, layer in model.named_modules() if isinstance(layer, OffloadedExperts)]


@pytest.mark.parametrize("scheme", [None, "w4a8"])
def test_files_are_those_of_the_plain_model(tiny_folder, scheme, tmp_path):
    plain, model = (qmoe.load(tiny_folder, scheme, experts_device=at) for at in (None, "cpu"))
    assert offloaded(model) == offloaded(pickle.loads(pickle.dumps(model))) == NAMES
    assert model.state_dict().keys() == plain.state_dict().keys()
    for name, each in ("plain", plain), ("offloaded", model):
        qmoe.save(each, folder := tmp_path / name)
        qmoe.save_weights(each, folder / "weights")
        torch.manual_seed(0)
        for factor in qmoe.add_lora(each, 2):
            factor.data.normal_(0, 0.1)
        qmoe.save_lora(each, folder / "adapter")
        qmoe.save_lora(each, folder / "peft", format="peft")
    for name in "model.safetensors", "weights", "adapter", "peft/adapter_model.safetensors":
        ours, theirs = (load_file(tmp_path / each / name) for each in ("offloaded", "plain"))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    qmoe.merge_lora(plain), qmoe.merge_lora(model)
    assert offloaded(model) == NAMES
    assert torch.equal(model(ids := token_ids(1, 5)), plain(ids))


@pytest.mark.parametrize("scheme", [None, "w4a8"])
def test_they_never_reach_the_device(tiny_folder, scheme):
    arrived = []

    class Watching(MetaCard):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if getattr(result, "is_meta", False) and any(getattr(a, "is_cpu", 0) for a in args):
                arrived.append(result.ndim)
            return result

    with Watching():
        model = qmoe.load(tiny_folder, scheme, device="meta", experts_device="cpu")
    assert max(arrived) == 2  # a stack has three dimensions
    assert on_cpu(model) == of_experts(model)


def test_what_fits_leaves_the_host_before_more_is_read(tiny_folder):
    events = []

    class Watching(MetaCard):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if getattr(result, "is_meta", False) and any(getattr(a, "is_cpu", 0) for a in args):
                events.append({2: "matrix", 3: "stack"}.get(result.ndim))
            return result

    with Watching():
        options = {"device": "meta", "progress": lambda *_: events.append("read")}
        qmoe.load(tiny_folder, experts_device="auto", **options)
    last_read = len(events) - events[::-1].index("read")
    assert "matrix" not in events[last_read:]
    assert events[:last_read].count("stack") == events[last_read:].count("stack") == 2


def test_a_cast_reaches_them_and_a_move_does_not():
    layer = OffloadedExperts(QuantGroupedExperts(2, 32, 32, "w8a8", bias=True))
    codes, scale = layer.down_proj.weight.data_ptr(), layer.down_proj.antiquant_scale.dtype
    layer.to("meta", torch.float16)
    assert (layer.device.type, layer.down_proj.bias.dtype) == ("meta", torch.float16)
    assert all(parameter.is_cpu for parameter in layer.parameters())
    assert layer.down_proj.weight.data_ptr() == codes
    assert layer.down_proj.antiquant_scale.dtype == scale
    assert (
        OffloadedExperts(GroupedExperts(2, 8, 8, device="meta"))
        .to_empty(device="cpu")
        .down_proj.is_cpu
    )


def test_they_stay_offloaded_when_they_are_quantized(tiny_folder):
    model = qmoe.load(tiny_folder, experts_device="cpu")
    with pytest.raises(ValueError, match="calibrate first, and offload afterwards"):
        qmoe.quantize(model, "w4a8", calibration="Some text. " * 20)
    qmoe.quantize(model, "w4a8")
    assert offloaded(model) == NAMES
    assert_same_model(model, qmoe.load(tiny_folder, "w4a8", experts_device="cpu"))


def test_the_first_layers_get_the_budget(tiny_folder):
    model = qmoe.load(tiny_folder, "w4a8")
    size = sum(p.nbytes for p in model.get_submodule(NAMES[0]).parameters())
    for budget, left in (size - 1, NAMES), (size, NAMES[1:]), (0, NAMES), (math.inf, []):
        assert qmoe.offload_experts(model, "cpu", budget=budget) == offloaded(model) == left
    assert type(model.get_submodule(NAMES[0])) is QuantGroupedExperts


def test_auto_leaves_room_for_the_rest_and_for_two_layers_in_transit():
    model = torch.nn.Sequential(
        torch.nn.Linear(8, 8, False), *(GroupedExperts(2, 8, 8) for _ in range(5))
    )
    size, needed = 2 * 3 * 64 * 4, 2**30 + 10**9 + 64 * 4
    for room, count in (5 * size, 0), (5 * size - 1, 3), (3 * size, 4), (0, 5):
        with (
            mock.patch.object(devices, "GPU_TYPES", {"meta"}),
            mock.patch.object(torch.cuda, "mem_get_info", return_value=(needed + room, 10**10)),
        ):
            assert len(qmoe.offload_experts(copy.deepcopy(model), "meta", budget="auto")) == count


def test_bad_arguments(tiny_folder):
    class Own(GroupedExperts):
        pass

    model = torch.nn.Sequential(GroupedExperts(2, 8, 8))
    for module, options, message in (
        (torch.nn.Linear(2, 2), {}, "this Linear has none of qmoe's experts"),
        (torch.nn.Sequential(model, Own(2, 8, 8)), {}, "1: .* itself, got Own"),
        (model, {"budget": "8GB"}, "budget: expected a number of bytes"),
        (model, {"budget": 1}, "budget: expected together with the device"),
        (model, {"threshold": -1}, "threshold: expected a number of picks"),
    ):
        with pytest.raises(ValueError, match=message):
            qmoe.offload_experts(module, **options)
    assert not offloaded(model)
    with pytest.raises(ValueError, match="experts_device: expected 'cpu', 'auto' or None"):
        qmoe.load(tiny_folder, experts_device="disk")


def test_a_dense_model_is_refused(tmp_path):
    reference_model("qwen3_moe", mlp_only_layers=[0], num_hidden_layers=1).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="experts_device: this model has no routed experts"):
        qmoe.load(tmp_path, experts_device="cpu")


@pytest.mark.skipif(not MAPS.exists(), reason="only Linux lists them")
def test_mapped_experts_stay_mapped(tiny_folder, tmp_path):
    qmoe.save(qmoe.load(tiny_folder, "w4a8"), tmp_path, target="mmap")
    model = qmoe.load(tmp_path, mmap=True, device="meta", experts_device="cpu").half()
    assert on_cpu(model) == of_experts(model)
    lines = [line for line in MAPS.read_text().splitlines() if str(tmp_path) in line]
    mapped = [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines]
    for name in on_cpu(model):
        assert any(model.get_parameter(name).data_ptr() in pages for pages in mapped)
