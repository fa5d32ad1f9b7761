"""Calibrating whole models."""

import copy
import gc
import weakref

import pytest
import torch
from hf import test_hf
from samples.make import OwnModel
from support import families
from support.helpers import FIXTURES, assert_same_model, relative_error, threads
from support.tiny import token_ids
from support.unrounded import smooth_alone
from torch import nn

import qmoe
from qmoe import Calibration, functional, layers
from qmoe.checkpoint import _load

pytestmark = pytest.mark.filterwarnings("ignore:.*too few tokens")


@pytest.fixture(scope="module", params=families.CASES)
def family_folder(request, tmp_path_factory):
    """With a few channels far larger than the rest, as real models have."""
    model = families.reference_model(request.param)
    for name, tensor in model.state_dict().items():
        if name.endswith("layernorm.weight") or name == "model.norm.weight":
            tensor[3::29] *= 8
            tensor /= 2
    model.save_pretrained(folder := tmp_path_factory.mktemp("family"))
    return folder


def data(tokens=1024):
    return Calibration(token_ids(tokens), window=64)


def test_every_family_gains_and_is_saved(family_folder, tmp_path):
    given, held_out = data(), token_ids(1024)
    model = qmoe.load(family_folder, "w4a8-token", calibration=given)

    def loss(model):
        found = qmoe.evaluate(model, held_out, family_folder, window=64, per_layer=True)
        return sum(layer.attention + layer.feed_forward for layer in found.layers)

    assert loss(model) < 0.9 * loss(qmoe.load(family_folder, "w4a8-token"))
    qmoe.quantize(in_place := qmoe.load(family_folder), "w4a8-token", calibration=given)
    assert_same_model(in_place, model)
    qmoe.save(model, tmp_path)
    assert_same_model(qmoe.load(tmp_path), model)


@pytest.mark.parametrize("left", [{}, {"*.v_proj": None, "*.k_proj": None}, {"*.experts": None}])
def test_smoothing_alone_changes_nothing(left, family_folder, monkeypatch):
    model, ids = qmoe.load(family_folder), token_ids(2, 12)
    if "*.v_proj" in left and model.config.latent_attention:
        left = {"*.kv_a_proj_with_mqa": None}
    before, expected = copy.deepcopy(model.state_dict()), model(ids)
    smooth_alone(monkeypatch, model, overrides=left, calibration=data(256))
    changed = [name for name, t in model.state_dict().items() if not t.equal(before[name])]
    assert any(name.endswith("input_layernorm.weight") for name in changed)
    assert relative_error(model(ids), expected) < 1e-4


def moe(inner=64, **options):
    block = layers.MoEBlock(
        layers.TopKRouter(64, 4, 2), layers.GroupedExperts(4, 64, inner, **options)
    )
    return block.requires_grad_(False)


def test_smooth_scales_are_those_of_swiglu_quant():
    block, x = moe(256), torch.randn(2000, 64)
    block.experts.gate_up_proj[:, 256::37] *= 40
    block.experts.down_proj[..., ::37] /= 10
    errors, (gate_up, down) = {}, block.experts._weights()
    for smooth in (False, True):
        model = copy.deepcopy(block)
        report = qmoe.quantize(model, "w8a8-token", calibration=Calibration(x, smooth=smooth))
        errors[smooth] = (model(x) - block(x)).norm()
        assert bool(report.calibration.smooth_scales) == smooth
    assert errors[True] < 0.5 * errors[False]

    scales, (ids, weights) = report.calibration.smooth_scales["experts"], block.router(x)
    rows, ends, places = functional.sort_by_expert(x, ids, 4)
    codes, scale = layers.SwiGLUQuant.from_float(scales)(
        functional.grouped_linear(rows, gate_up, ends), ends
    )
    second = layers.QuantGroupedLinear.from_float(down / scales[:, None], scheme="w8a8-token")
    y = functional.unsort_and_mix(second(codes, ends, scale), places, weights)
    assert (y - block(x)).norm() < 0.5 * errors[False]


@pytest.mark.parametrize(
    "scheme", ["w4a8", "w4a16-asym", "fp8", "hif8", "mxfp4", "nvfp4", "nvfp4a8", "w3a8"]
)
def test_experts_with_few_tokens_are_rounded_without_data(scheme):
    model, x = nn.ModuleDict({"experts": moe().experts}), torch.randn(500, 64)
    model.forward = lambda *arguments: model.experts(*arguments)
    ids = torch.tensor([0] * 400 + [1] * 5 + [4] * 95)[:, None]  # 4 means "skip"
    qmoe.quantize(plain := nn.ModuleDict({"experts": copy.deepcopy(model.experts)}), scheme)
    report = qmoe.quantize(model, scheme, calibration=[(x, ids, torch.ones(500, 1))])

    assert report.calibration.calibrated == {"experts.0": 400}
    assert report.calibration.starved == {"experts.1": 5, "experts.2": 0, "experts.3": 0}
    assert "3 of 4 layers and experts got too few tokens" in str(report)
    for ours, theirs in zip(model.experts._weights(), plain.experts._weights(), strict=True):
        assert torch.equal(ours.dequantize()[1:], theirs.dequantize()[1:])
        assert not torch.equal(ours.dequantize()[0], theirs.dequantize()[0])


def test_load_warns_of_starved_experts(tiny_folder):
    with pytest.warns(
        UserWarning, match=r"too few tokens to be calibrated: layers\.0\.mlp\.experts"
    ):
        model = qmoe.load(
            tiny_folder, "w4a8", calibration=["A short text, with forty tokens or so."]
        )
    assert (model.calibration.tokens, bool(model.calibration.starved)) == (38, True)
    assert model(token_ids(2, 40)).isfinite().all()


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss", "mixtral", "nemotron_h", "qwen2_moe"])
def test_experts_of_transformers_gain(family):
    model, ids = test_hf.build(family), token_ids(8, 64)
    name, experts = next((n, m) for n, m in model.named_modules() if n.endswith(".experts"))
    seen = []
    with experts.register_forward_hook(lambda _, args, y: seen.extend([args, y])):
        model(ids)
    qmoe.quantize(plain := copy.deepcopy(model), "w4a16")
    report = qmoe.quantize(model, "w4a16", calibration={"input_ids": ids})
    assert f"{name}.0" in report.calibration.calibrated
    ours, theirs = ((m.get_submodule(name)(*seen[0]) - seen[1]).norm() for m in (model, plain))
    assert ours < 0.95 * theirs


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_of_ones_own(dtype, tmp_path):
    model, ids, steps = OwnModel().to(dtype), torch.randint(12, (6, 40)), []
    model.attention.eval()
    expected = model(ids)
    report = qmoe.quantize(
        model, "w8a8", calibration=iter(ids), progress=lambda *s: steps.append(s)
    )
    assert (model.training, model.attention.training) == (True, False)
    assert model.head.weight is model.embedding.weight
    assert "head" not in report.calibration.calibrated
    assert steps == [(i + 1, len(steps)) for i in range(len(steps))]
    assert (model(ids) - expected).norm() < 0.03 * expected.norm()
    qmoe.save_weights(model, tmp_path / "own")
    qmoe.load_weights(again := OwnModel().to(dtype), tmp_path / "own")
    assert torch.equal(again(ids), model(ids))


def test_padding_is_left_out():
    ids, mask = token_ids(2, 90), torch.arange(90) < torch.tensor([[70], [30]])
    plain = copy.deepcopy(padded := test_hf.build("mixtral"))
    qmoe.quantize(padded, "w4a8", calibration={"input_ids": ids, "attention_mask": mask})
    rows = [ids[0, :70].tolist(), ids[1, :30].tolist()]
    report = qmoe.quantize(plain, "w4a8", calibration=rows)
    assert report.calibration.calibrated["lm_head"] == 100
    test_hf.assert_same_tensors(padded, plain)


def test_a_layer_that_the_decoder_never_calls_is_reported(tiny_folder):
    (model := qmoe.load(tiny_folder)).extra = nn.Linear(7, 3)
    assert (
        qmoe.quantize(model, "w8a8", calibration=token_ids(512)).calibration.starved["extra"] == 0
    )


def test_adapters_come_after_calibration(tiny_folder):
    qmoe.add_lora(model := qmoe.load(tiny_folder))
    with pytest.raises(ValueError, match="has adapters; calibrate it first"):
        qmoe.quantize(model, "w4a8", calibration=token_ids(99))


def test_the_end_of_a_short_text_is_used(tiny_folder):
    assert qmoe.load(tiny_folder, "w8a8", calibration=token_ids(1000)).calibration.tokens == 1000


def test_one_float_layer_is_in_memory_at_a_time(tiny_folder, monkeypatch):
    earlier, carry_out = [], _load.carry_out_fit

    def watch(model, plan, fit):
        gc.collect()
        assert not any(ref() is not None for ref in earlier)
        floats = [m for m in model.modules() if type(m) is layers.GroupedExperts]
        present = [m.down_proj for m in floats if not m.down_proj.is_meta]
        assert len(present) <= 1
        earlier.extend(map(weakref.ref, present))
        carry_out(model, plan, fit)

    monkeypatch.setattr(_load, "carry_out_fit", watch)
    qmoe.load(tiny_folder, "w4a8", calibration=data(256))
    assert len(earlier) == 2


def test_the_same_inputs_give_the_same_files(tiny_folder, tmp_path):
    given, files = data(), []
    for count in (1, 2):
        torch.manual_seed(count)
        with threads(count):
            qmoe.save(qmoe.load(tiny_folder, "w4a8", calibration=given), tmp_path / str(count))
        files.append({path.name: path.read_bytes() for path in (tmp_path / str(count)).iterdir()})
    assert files[0] == files[1]


def test_saving_again_gives_the_same_bytes(tiny_folder, tmp_path):
    model, seen = qmoe.load(tiny_folder, "w4a8"), set()
    for _ in range(12):  # safetensors orders its metadata by chance
        qmoe.save(model, tmp_path / "folder")
        qmoe.save_weights(model, tmp_path / "file")
        seen.add(tuple((tmp_path / n).read_bytes() for n in ("folder/model.safetensors", "file")))
    assert len(seen) == 1


def test_windows_are_spread_over_the_text(tiny_folder, monkeypatch):
    seen, embed = [], qmoe.models.Decoder._embed
    monkeypatch.setattr(
        qmoe.models.Decoder, "_embed", lambda self, ids: embed(self, seen.append(ids) or ids)
    )
    qmoe.load(tiny_folder, "w8a8", calibration=Calibration(range(256), tokens=64, window=16))
    assert [int(ids[0, 0]) for ids in seen[:4]] == [0, 64, 128, 192]
    assert len(seen) == 5  # and one of random tokens


def test_options_of_load_apply(tiny_folder):
    options = {"activations": "int8", "dtype": torch.bfloat16, "overrides": {"layers.0": None}}
    model = qmoe.load(tiny_folder, "w4a16", calibration=data(256), **options)
    assert str(model.layers[1].mlp.experts.scheme) == "w4a8"
    test_hf.assert_same_tensors(
        model.layers[0], qmoe.load(tiny_folder, dtype=torch.bfloat16).layers[0]
    )
    assert model(token_ids(1, 5)).dtype == torch.bfloat16


def test_weights_that_arrive_quantized_are_kept():
    folder, ids = FIXTURES / "gpt-oss-mxfp4", torch.randint(16, (256,))
    model = qmoe.load(folder, "mxfp4", calibration=ids)
    test_hf.assert_same_tensors(model.layers[0].mlp, qmoe.load(folder).layers[0].mlp)
    assert "layers.0.self_attn.q_proj" in model.calibration.calibrated


@pytest.mark.parametrize(
    "broken",
    ["layers.1.mlp.experts.down_proj", "layers.0.mlp.router.weight", "embed_tokens.weight"],
)
def test_a_failure_changes_nothing(broken, tiny_folder):
    model = qmoe.load(tiny_folder)
    model.layers[0].input_layernorm.weight[::9] *= 30  # so that smoothing has begun
    model.get_parameter(broken)[0] = torch.nan
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=r"^(layers|embed_tokens).*NaN or infinity"):
        qmoe.quantize(model, "w8a8-token", calibration=token_ids(200))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0, equal_nan=True)
    assert not any(m._forward_hooks for m in model.modules())


@pytest.mark.parametrize(
    ("scheme", "calibration", "error", "message"),
    [
        (None, [1] * 99, ValueError, "together with a scheme"),
        ("w4a8", [], ValueError, "gives 0 tokens"),
        ("w4a8", ["Too short"], ValueError, "gives 9 tokens, and calibration needs at least 32"),
        ("w4a8", "Some text " * 99, FileNotFoundError, "expected a file of text"),
        ("w4a8", torch.rand(99), ValueError, "calibration: expected dtype"),
        ("w4a8", [999] * 99, ValueError, "input_ids"),
        ("w4a8", 5, TypeError, "expected a path, a list of strings or token ids"),
        ("w4a8", b"bytes" * 99, TypeError, "got bytes"),
        ("w4a8", ["Some text", None], TypeError, "expected only strings, got NoneType at 1"),
        ("w4a8", [__file__], ValueError, "is a file; pass it alone"),
        ("w8a8-static", [1] * 99, ValueError, "only a checkpoint can bring it"),
    ],
)
def test_bad_data_for_a_decoder(scheme, calibration, error, message, tiny_folder):
    with pytest.raises(error, match=message):
        qmoe.load(tiny_folder, scheme, calibration=calibration)


@pytest.mark.parametrize(
    ("calibration", "error", "message"),
    [
        ("sample.txt", TypeError, "only qmoe's Decoder reads text"),
        ([], ValueError, "at least one batch"),
        (torch.ones(3, 64), ValueError, "4 of 4 layers and experts got too few tokens"),
        (torch.full((99, 64), torch.inf), ValueError, "experts: .* NaN or infinity"),
        (Calibration(torch.ones(99, 64), tokens=9), ValueError, "apply only to qmoe's Decoder"),
    ],
)
def test_bad_data_for_another_module(calibration, error, message):
    with pytest.raises(error, match=message):
        qmoe.quantize(moe(), "w4a8", calibration=calibration)


@pytest.mark.filterwarnings("error:.*trained on other weights")
def test_an_adapter_notices_that_its_base_was_smoothed(tiny_folder, tmp_path):
    def base(scheme, **options):
        model = qmoe.load(tiny_folder)
        model.layers[0].input_layernorm.weight[::9] *= 30
        qmoe.quantize(model, scheme, **options)
        return model

    qmoe.add_lora(trained := base("w8a16"))
    qmoe.save_lora(trained, path := tmp_path / "lora")
    qmoe.load_lora(base("mxfp4"), path)
    qmoe.load_lora(base("w4a8", calibration=Calibration(token_ids(512), smooth=False)), path)
    with pytest.warns(UserWarning, match=r"trained on other weights in .*layers.0.self_attn"):
        qmoe.load_lora(base("w4a8", calibration=token_ids(512)), path)
