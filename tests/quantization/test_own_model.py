"""qmoe.quantize, save_weights and load_weights, on a model that a user assembled."""

import copy
import os

import pytest
import torch
from safetensors.torch import load_file, save_file
from samples.make import OwnModel
from support.helpers import relative_error
from torch import nn

import qmoe
from qmoe.layers import GroupedExperts, LinearWeightQuant

IDS = torch.arange(12).view(2, 6)


def assert_same_state(actual, expected):
    assert repr(actual) == repr(expected)
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_quantize_gives_experts_four_bits_and_keeps_ties():
    model = OwnModel()
    expected, report = model(IDS).detach(), qmoe.quantize(model, "w4a8")
    schemes = {name: scheme.name for name, scheme in report.converted.items()}
    assert schemes.pop("moe.experts") == "w4a8"
    assert set(schemes.values()) == {"w8a8"}
    assert report.skipped == {"moe.router": "a router"}
    assert report.bytes_after < 0.35 * report.bytes_before
    assert "Left in float (a router): moe.router" in str(report)
    assert model.head.weight is model.embedding.weight
    assert model.head.antiquant_scale is model.embedding.antiquant_scale
    assert relative_error(model(IDS).detach(), expected) < 0.03


def test_without_experts_four_bits_apply_to_every_linear():
    shared = nn.Linear(8, 8)
    model = nn.Sequential(shared, nn.ReLU(), shared, nn.Conv1d(1, 1, 3)).eval()
    report = qmoe.quantize(model, "w4a16")
    assert model[0] is model[2]
    assert (model[0].scheme.name, model[0].training) == ("w4a16", False)
    assert report.skipped == {"3": "no quantized form of Conv1d"}


def test_quantize_leaves_what_it_would_break():
    hooked = nn.Linear(8, 8)
    hooked.register_forward_hook(lambda *_: None)
    model = nn.ModuleDict(
        {
            "gate": nn.Linear(8, 3),
            "experts": GroupedExperts(3, 8, 4),
            "hooked": hooked,
            "encoder": nn.TransformerEncoderLayer(8, 2, 4),
            "renormed": nn.Embedding(4, 8, max_norm=1),
            "asked": nn.Sequential(nn.Linear(8, 8)),
        }
    )
    report = qmoe.quantize(model, "w8a8", skip="ask*")
    assert list(report.converted) == ["experts"]
    assert (report.skipped["gate"], report.skipped["asked.0"]) == ("a router", "skipped on request")


def test_a_failed_quantize_changes_nothing():
    model = OwnModel()
    model.moe.experts.down_proj.data[1, 2, 3] = torch.inf
    before = copy.deepcopy(model)
    with pytest.raises(ValueError, match=r"moe\.experts: weight: holds NaN or infinity"):
        qmoe.quantize(model, "w8a8")
    with pytest.raises(ValueError, match="skip: no module's name matches 'haed'"):
        qmoe.quantize(model, "w8a8", skip="haed")
    assert_same_state(model, before)
    with pytest.raises(ValueError, match="from_float"):
        qmoe.quantize(nn.Linear(4, 4), "w8a8")


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("built_as", [None, "w4a8-asym", "w8a16"])
@pytest.mark.parametrize("tied", [True, False])
def test_weights_load_into_any_form_of_the_model(device, built_as, tied, tmp_path):
    model, path = OwnModel(), tmp_path / "model.safetensors"
    qmoe.quantize(model, "w4a8-asym")
    qmoe.save_weights(model, path)
    assert "head.weight" not in load_file(path)
    with torch.device(device):
        fresh = OwnModel(tied)
    if built_as:
        qmoe.quantize(fresh, built_as)
    qmoe.load_weights(fresh, path)
    assert_same_state(fresh, model)
    assert torch.equal(fresh(IDS), model(IDS))
    assert fresh.head.weight is fresh.embedding.weight
    assert [p.requires_grad for p in fresh.parameters()] == [
        p.requires_grad for p in model.parameters()
    ]


def test_float_weights_load_in_place_and_untie_if_the_file_is_untied(tmp_path):
    model, fresh = OwnModel(tied=False), OwnModel(tied=True)
    qmoe.save_weights(model, tmp_path / "w")
    held_by_an_optimizer = fresh.moe.router.weight
    qmoe.load_weights(fresh, tmp_path / "w")
    assert_same_state(fresh, model)
    assert fresh.moe.router.weight is held_by_an_optimizer


def test_a_meta_model_takes_the_files_dtype(tmp_path):
    model = OwnModel().bfloat16()
    qmoe.quantize(model, "w8a8")
    qmoe.save_weights(model, tmp_path / "w")
    with torch.device("meta"):
        fresh = OwnModel()
    qmoe.load_weights(fresh, tmp_path / "w")
    torch.testing.assert_close(fresh(IDS), model(IDS), rtol=0, atol=0)


def test_single_layers_and_plain_state_dicts_load(tmp_path):
    ascend = LinearWeightQuant(8, 4)
    ascend.weight.data = torch.randint(-128, 128, (8, 4), dtype=torch.int8).T
    ascend.antiquant_scale.data = torch.tensor([0.5]).half()
    qmoe.save_weights(ascend, tmp_path / "w")
    qmoe.load_weights(fresh := LinearWeightQuant(8, 4), tmp_path / "w")
    assert_same_state(fresh, ascend)

    layer = LinearWeightQuant.from_float(nn.Linear(8, 4), "w4a8")
    save_file(layer.state_dict(), tmp_path / "w")
    qmoe.load_weights(fresh := LinearWeightQuant(8, 4, scheme="w4a8"), tmp_path / "w")
    assert_same_state(fresh, layer)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda m: m.add_module("more", nn.Linear(1, 1)),
            r"more\.bias, more\.weight: in the model",
        ),
        (lambda m: delattr(m, "norm"), r"norm\.weight: in the file but not"),
        (lambda m: setattr(m, "head", nn.Identity()), "head: the file has a w8a8 layer here"),
        (
            lambda m: setattr(m, "head", nn.Linear(32, 99, bias=False)),
            r"head\.weight: expected shape",
        ),
        (
            lambda m: setattr(m.moe, "experts", GroupedExperts(3, 32, 7)),
            "expected 7 input features",
        ),
        (lambda m: m.register_buffer("b", torch.ones(1, device="meta"), False), "b: on the meta"),
    ],
)
def test_a_file_that_does_not_fit_changes_nothing(change, message, tmp_path):
    model, fresh = OwnModel(), OwnModel()
    qmoe.quantize(model, "w4a8")
    qmoe.save_weights(model, tmp_path / "w")
    change(fresh)
    before = copy.deepcopy(fresh)
    with pytest.raises(ValueError, match=message):
        qmoe.load_weights(fresh, tmp_path / "w")
    assert_same_state(fresh, before)


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    qmoe.save_weights(OwnModel(), tmp_path / "w")
    before = (tmp_path / "w").read_bytes()
    with pytest.raises(ValueError, match="nothing to save"):
        qmoe.save_weights(OwnModel().to("meta"), tmp_path / "w")
    monkeypatch.setattr(os, "fsync", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        qmoe.save_weights(OwnModel(), tmp_path / "w")
    assert (tmp_path / "w").read_bytes() == before
    assert os.listdir(tmp_path) == ["w"]


@pytest.mark.parametrize(
    ("saved", "other", "message"),
    [
        (
            LinearWeightQuant(64, 8, antiquant_group_size=32),
            LinearWeightQuant(64, 8, antiquant_group_size=48),
            "antiquant_group_size = 32",
        ),
        (LinearWeightQuant(8, 8, weight_dtype=290), LinearWeightQuant(8, 8), "hifloat8 = True"),
        (qmoe.layers.SwiGLUQuant(4, gate="second"), qmoe.layers.SwiGLUQuant(4), "gate = second"),
        (
            nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)),
            nn.Sequential(*[nn.Linear(2, 2)] * 2),
            "shares this layer",
        ),
    ],
)
def test_tensors_that_would_mean_something_else_are_refused(saved, other, message, tmp_path):
    qmoe.save_weights(saved, tmp_path / "file")
    with pytest.raises(ValueError, match=message):
        qmoe.load_weights(other, tmp_path / "file")


@pytest.mark.parametrize("scheme", [None, "w4a8"])
def test_assigned_words_reload(scheme, tmp_path):
    layer, fresh = (LinearWeightQuant(16, 3, scheme=scheme) for _ in range(2))
    layer.weight.data, x = torch.randint(2**31, (3, 2)).int(), torch.randn(2, 16)
    qmoe.save_weights(layer, tmp_path / "file")
    qmoe.load_weights(fresh, tmp_path / "file")
    assert torch.equal(fresh(x), layer(x))


def test_quantize_leaves_a_layer_whose_forward_was_replaced():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model[0].forward = lambda x: x
    assert "forward was replaced" in qmoe.quantize(model, "w8a8").skipped["0"]
