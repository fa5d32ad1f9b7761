"""`merge_lora` with qmoe's own adapters. Those of PEFT are in tests/hf."""

import copy
import gc
import weakref
from pathlib import Path

import pytest
import torch
from support.helpers import relative_error
from support.tiny import token_ids
from torch import nn

import qmoe
from qmoe.formats import Moments, QuantWeight, with_update
from qmoe.functional import quantize_gate_up, quantize_weight
from qmoe.layers import GroupedExperts, LinearWeightQuant, MoEBlock, QuantModule, TopKRouter
from qmoe.quantization._merge import data, fold

SCHEMES = ["w4a8", "w4a16-g64-asym", "w4a16-channel", "w8a8", "w8a16-asym", "fp8", "hif8"]
SCHEMES += ["mxfp4", "nvfp4", "mxfp4a8", "w4a8-table", "w2a8"]


def merged(weight, update, moments=None, nearest=False, parts=1):
    random = None if nearest else torch.Generator().manual_seed(7)
    return with_update(weight, update, random, moments, parts=parts)


def share(change, update):
    return float((change * update).sum() / update.square().sum())


def weight_and_update(scheme, steps, shape=(2, 128, 200)):
    """An update of rank 4, whose typical entry is this share of the grid's step."""
    floats = torch.randn(shape)
    weight = quantize_weight(floats, scheme)
    step = (weight.dequantize() - floats).std() * 12**0.5
    return weight, steps * step / 2 * torch.randn(*shape[:2], 4) @ torch.randn(
        shape[0], 4, shape[2]
    )


def correlated(*shape):
    """Inputs that mostly lie in a few directions, as a model's do."""
    random = torch.Generator().manual_seed(1)
    basis = torch.randn(6, shape[-1], generator=random)
    return torch.randn(*shape[:-1], 6) @ basis / 2 + 0.1 * torch.randn(shape)


def moments_of(x):
    hessian = x.mT @ x
    return Moments(hessian, 0.03 * hessian.diagonal(dim1=1, dim2=2))


def nudged(model, size=0.01, **options):
    """With adapters that do something."""
    qmoe.add_lora(model, rank=4, **options)
    for name, parameter in model.named_parameters():
        if name.endswith("_B"):
            parameter.data.normal_(0, size)
    return model


def block(scheme=None, **options):
    layer = MoEBlock(TopKRouter(64, 4, top_k=2), GroupedExperts(4, 64, 96, **options))
    model = nn.Sequential(nn.Linear(64, 64), layer)
    if scheme:
        qmoe.quantize(model, scheme)
    return model


def batches(count=8):
    return list(correlated(count, 128, 64))


def schemes_of(model):
    return [layer.scheme for layer in model.modules() if isinstance(layer, QuantModule)]


def snapshot(model):
    tensors = {name: t.float().clone() for name, t in model.state_dict().items()}
    return [(name, layer, layer.training) for name, layer in model.named_modules()], tensors


def assert_unchanged(model, before):
    layers, tensors = snapshot(model)
    assert layers == before[0]
    torch.testing.assert_close(tensors, before[1], rtol=0, atol=0)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_small_update_survives_where_plain_rounding_loses_it(scheme):
    weight, update = weight_and_update(scheme, 0.08)
    old, x = weight.dequantize(), correlated(2, 400, 200)
    plain, free, fitted = (
        merged(weight, update, **options).dequantize() - old
        for options in ({"nearest": True}, {}, {"moments": moments_of(x)})
    )
    assert share(plain, update) < 0.5
    # A code at the end of its range cannot move outwards, and fp4 has many of those. Of
    # two-bit codes, a third are there, and half of those would have to.
    kept = 0.92 if "fp4" in scheme else 5 / 6 if scheme == "w2a8" else 1
    assert share(free, update) == pytest.approx(kept, abs=0.06)
    unseen = correlated(2, 400, 200)
    errors = [relative_error(unseen @ c.mT, unseen @ update.mT) for c in (fitted, free)]
    assert errors[0] < 0.5 * errors[1]
    assert torch.equal(weight.dequantize(), old)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_large_update_gets_new_scales(scheme):
    weight, update = weight_and_update(scheme, 1)
    update *= 0.7 / update.std()
    update[:, :, :64] += weight.dequantize()[:, :, :64] / 4
    wanted = weight.dequantize() + update
    afresh = relative_error(quantize_weight(wanted, scheme).dequantize(), wanted)
    assert relative_error(merged(weight, update).dequantize(), wanted) < 1.2 * afresh


def test_data_that_is_unlike_the_adapters_does_not_lose_the_update():
    weight, update = weight_and_update("w4a8", 0.08)
    change = merged(weight, update, moments_of(correlated(2, 400, 200))).dequantize()
    assert share(change - weight.dequantize(), update) > 0.85


@pytest.mark.parametrize("scale", [0, 1])
def test_groups_of_zeros_take_an_update_and_positive_scales_stay_so(scale):
    weight, update = QuantWeight.zeros((1, 8, 64), "w4a16"), 1e-3 * torch.randn(1, 8, 64)
    weight.scale.fill_(scale)
    result = merged(weight, update)
    assert relative_error(result.dequantize(), update) < 0.15
    assert (result.scale > 0).all()


def test_fractional_offsets_keep_their_codes():
    weight = quantize_weight(torch.randn(1, 8, 64), "w4a16-asym")
    weight = weight._replace(offset=weight.offset + torch.rand(weight.offset.shape) - 0.5)
    result = merged(weight, torch.zeros(1, 8, 64), moments_of(correlated(1, 99, 64)))
    assert torch.equal(result.dequantize(), weight.dequantize())


def test_fp8_keeps_its_squares_and_gate_and_up_apart():
    weight = quantize_gate_up(torch.randn(1, 2 * 160, 128), "fp8")
    update = torch.randn(1, 320, 128) * torch.linspace(1, 9, 320)[:, None]
    scale = merged(weight, update, parts=2).scale.flatten()
    assert scale.unique_consecutive(return_counts=True)[1].tolist() == [128, 32, 128, 32]


def test_an_order_and_a_static_scale_are_kept():
    plain, update = weight_and_update("w8a8-g32", 0.08, (2, 32, 64))
    orders = torch.rand(2, 2, 64).argsort().int()
    weight = plain._replace(
        scheme=qmoe.Scheme.parse("w8a8-g32-static-ordered"),
        order=orders,
        input_scale=torch.rand(2, 2, 1),
        input_offset=torch.rand(2, 2, 1),
    )
    x = correlated(2, 400, 64)
    free, fitted = (merged(weight, update, m, parts=2) for m in (None, moments_of(x)))
    changes = [w.dequantize() - weight.dequantize() for w in (free, fitted)]
    assert share(changes[0], update) == pytest.approx(1, abs=0.1)
    errors = [relative_error(x @ change.mT, x @ update.mT) for change in changes]
    assert errors[1] < 0.7 * errors[0]
    assert fitted.scheme == weight.scheme
    assert all(map(torch.equal, fitted[-3:], weight[-3:]))


@pytest.mark.parametrize("targets", [None, "*.up_proj", "*.gate_proj", "*.down_proj"])
@pytest.mark.parametrize("scheme", [None, "w8a16"])
def test_each_projection_is_merged_where_it_belongs(scheme, targets):
    model, x = nudged(block(scheme, bias=True), 0.1, targets=targets), torch.randn(50, 64)
    adapted = model(x)
    report = qmoe.merge_lora(model, held_out=x)
    assert not any("LoRA" in type(layer).__name__ for layer in model.modules())
    assert report.kept > (0.98 if scheme else 1 - 1e-9)
    if scheme is None:
        assert relative_error(model(x), adapted) < 1e-5


def test_a_bf16_weight_is_rounded_once_and_a_loss_is_reported():
    model = nudged(nn.Sequential(nn.Linear(64, 64, dtype=torch.bfloat16)), 1e-5)
    layer = model[0]
    expected = (layer.base.weight.float() + 2 * layer.lora_B @ layer.lora_A).bfloat16()
    with pytest.warns(UserWarning, match=r"only part of the update was kept in 0 \(\d+%\)"):
        qmoe.merge_lora(model)
    assert torch.equal(model[0].weight, expected)


@pytest.mark.parametrize("options", [{}, {"gated": False, "activation": "relu2", "bias": True}])
def test_the_report_gives_what_is_measured(options):
    model, x = block("w4a16", **options), correlated(256, 64)
    base, schemes = model(x), schemes_of(model)
    adapted = nudged(model, targets="*.experts")(x).detach()
    plain, free, calls = copy.deepcopy(model), copy.deepcopy(model), []

    report = qmoe.merge_lora(
        model, calibration=batches(), held_out=x, progress=lambda *done: calls.append(done)
    )
    kept = 1 - (model(x) - adapted).square().sum() / (base - adapted).square().sum()
    assert report.kept == pytest.approx(kept.item(), abs=1e-4)
    assert report.kept > 0.8
    assert (report.tokens, report.held_out_tokens, report.metric) == (1024, 256, "squared error")
    assert f"{report.kept:.1%} of the adapters' effect" in str(report)
    assert schemes_of(model) == schemes
    assert calls == [(i, 9) for i in range(1, 10)]

    with pytest.warns(UserWarning, match="only .*% of the adapters' effect"):
        assert qmoe.merge_lora(plain, held_out=x, rounding="nearest").kept < report.kept / 4
    factors = list(free[1].experts.parameters(recurse=False))
    updates = [2 * b.detach() @ a.detach() for a, b in (factors[:2], factors[2:])]
    olds = [weight.dequantize() for weight in free[1].experts.base._weights()]
    report = qmoe.merge_lora(free)
    assert report.kept is None
    assert "not measured" in str(report)
    changes = (w.dequantize() - o for w, o in zip(free[1].experts._weights(), olds, strict=True))
    found = share(*(torch.cat([t.flatten() for t in ts]) for ts in (changes, updates)))
    assert report.weights_kept == pytest.approx(found, abs=1e-4)


@pytest.mark.filterwarnings("ignore:merge_lora")
def test_calibration_that_measures_worse_is_not_kept(monkeypatch):
    def spoiled(weight, update, random, moments, parts):
        return with_update(weight, -update if moments else update, random, parts=parts)

    monkeypatch.setattr(fold, "with_update", spoiled)
    model = nudged(block("w4a16"), 0.03, targets="*.experts")
    free, x = copy.deepcopy(model), batches(1)
    assert qmoe.merge_lora(model, calibration=batches(2), held_out=x).tokens == 0
    qmoe.merge_lora(free)
    assert torch.equal(model(x[0]), free(x[0]))


def test_held_out_data_is_not_fitted_to():
    model, given = nudged(block("w4a16"), 0.03), batches(9)
    twin = copy.deepcopy(model)
    report = qmoe.merge_lora(model, calibration=given)
    assert (report.tokens, report.held_out_tokens) == (7 * 128, 2 * 128)
    assert qmoe.merge_lora(twin, calibration=given[1:8], held_out=given[::-8]) == report


@pytest.mark.parametrize(("shape", "held_out"), [((1, 64), 8), ((16, 4), 8), ((2, 32), 32)])
def test_a_single_batch_of_ids_is_divided(shape, held_out):
    model = nudged(nn.Sequential(nn.Embedding(300, 8), nn.Linear(8, 8)))
    report = qmoe.merge_lora(model, calibration=token_ids(*shape))
    assert (report.tokens, report.held_out_tokens) == (64 - held_out, held_out)


def test_layers_are_recorded_in_groups_that_fit_in_memory(monkeypatch):
    monkeypatch.setattr(data, "_MOST_RECORDED", 1)
    model, calls = nudged(block("w4a16"), 0.03), []
    model.register_forward_hook(lambda *_: calls.append(1))
    assert qmoe.merge_lora(model, calibration=batches(), held_out=batches(1)).kept > 0.8
    assert len(calls) == 2 * 8 + 4


def test_an_expert_without_tokens_is_merged_as_without_data():
    model = nudged(block("w4a16"), targets="*.experts")
    free, x = copy.deepcopy(model), torch.randn(1, 64)
    _, [picks], _ = model[1](model[0](x), return_logits=True)
    qmoe.merge_lora(model, calibration=x)
    qmoe.merge_lora(free)
    ours, theirs = (m[1].experts.down_proj.weight for m in (model, free))
    assert [e for e in range(4) if not torch.equal(ours[e], theirs[e])] == sorted(picks.tolist())


def test_a_decoder_learns_is_merged_and_is_saved(tiny_folder, tmp_path):
    model, ids = qmoe.load(tiny_folder, "w4a8"), token_ids(1, 24).repeat(1, 4)

    def loss(model):
        return nn.functional.cross_entropy(model(ids)[0, :-1], ids[0, 1:])

    before = loss(model).item()
    optimizer = torch.optim.Adam(qmoe.add_lora(model, targets="*.experts"), lr=1e-3)
    for _ in range(8):
        optimizer.zero_grad()
        loss(model).backward()
        optimizer.step()
    fall, plain = before - loss(model).item(), copy.deepcopy(model)
    report = qmoe.merge_lora(model, calibration=qmoe.Calibration(ids.repeat(1, 3), window=96))
    assert (report.held_out_tokens, report.metric) == (96, "KL divergence")
    qmoe.save(model, tmp_path / "merged")
    assert before - loss(qmoe.load(tmp_path / "merged")) > 0.8 * fall
    with pytest.warns(UserWarning, match="only part of the update"):
        qmoe.merge_lora(plain, rounding="nearest")
    assert before - loss(plain) < 0.2 * fall


@pytest.mark.parametrize(
    ("form", "scheme", "calibrated"),
    [("qmoe", None, False), ("peft", "w4a8", False), ("qmoe", "w4a8", True)],
)
def test_load_merges_before_it_quantizes(form, scheme, calibrated, tiny_folder, tmp_path):
    options = {"calibration": token_ids(1, 500)} if calibrated else {}
    qmoe.save_lora(model := nudged(qmoe.load(tiny_folder)), tmp_path / "lora", format=form)
    qmoe.merge_lora(model)
    if scheme:
        qmoe.quantize(model, scheme, **options)
    loaded = qmoe.load(tiny_folder, scheme, merge_lora=tmp_path / "lora", **options)
    torch.testing.assert_close(snapshot(loaded)[1], snapshot(model)[1], rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*only qmoe")
@pytest.mark.parametrize("name", ["gptq-actorder", "ct-w8a8-static", "fp8-block", "gpt-oss-mxfp4"])
def test_other_libraries_weights_are_merged_and_saved(name, tmp_path):
    model, ids = (
        qmoe.load(Path(__file__).parents[1] / "fixtures" / name),
        torch.randint(32, (1, 128)),
    )
    schemes = schemes_of(model)
    report = qmoe.merge_lora(nudged(model, 0.2), calibration=qmoe.Calibration(ids, window=64))
    assert report.kept > 0.8
    qmoe.save(model, tmp_path / "merged")
    loaded = qmoe.load(tmp_path / "merged")
    assert schemes_of(loaded) == schemes
    assert torch.equal(loaded(ids), model(ids))


def test_load_merges_into_a_packed_checkpoint(tiny_folder, tmp_path):
    qmoe.save(model := qmoe.load(tiny_folder, "w8a16"), tmp_path / "packed")
    base = model(ids := token_ids(1, 20))
    qmoe.save_lora(nudged(model, 0.05), tmp_path / "lora")
    loaded = qmoe.load(tmp_path / "packed", merge_lora=tmp_path / "lora")
    assert schemes_of(loaded) == schemes_of(model)
    assert relative_error(loaded(ids) - base, model(ids) - base) < 0.3


@pytest.mark.parametrize("scheme", [None, "w8a16"])
def test_a_tied_head_leaves_the_embedding_as_it_is(scheme):
    model = nn.Sequential(nn.Embedding(40, 64), nn.Linear(64, 40, bias=False))
    model[1].weight = model[0].weight
    if scheme:
        qmoe.quantize(model, scheme)
    ids = torch.arange(40)
    table, adapted = model[0](ids), nudged(model, 0.3)(ids)
    qmoe.merge_lora(model)
    assert torch.equal(model[0](ids), table)
    assert relative_error(model(ids), adapted) < 0.01


def test_a_shared_layer_is_merged_once():
    layer, x = nn.Linear(8, 8), torch.randn(3, 8)
    model = nudged(nn.Sequential(layer, layer), 0.3)
    adapted = model(x)
    qmoe.merge_lora(model)
    assert model[0] is model[1] is layer
    assert relative_error(model(x), adapted) < 1e-5
    with pytest.raises(ValueError, match=r"0: cannot be merged, .* also used without"):
        qmoe.merge_lora(nudged(model, targets="0"))


def test_old_weights_are_freed_and_a_failure_brings_them_back():
    model = nudged(block("w4a8"))
    model[1].eval()
    before, held = snapshot(model), model[0].base.weight
    old = weakref.ref(model[1].experts.base.down_proj.weight)

    def interrupt(done, total):
        if done == total:
            gc.collect(0)
            assert old() is None
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        qmoe.merge_lora(model, calibration=batches(2), progress=interrupt)
    assert_unchanged(model, before)
    assert model[0].base.weight is held


def test_untrained_adapters_change_nothing_even_in_inference_mode():
    with torch.inference_mode():
        model = block("w4a8")
        before = snapshot(model)
        qmoe.add_lora(model)
        assert qmoe.merge_lora(model, calibration=batches(2)).kept == 1
    assert_unchanged(model, before)


def test_what_cannot_be_merged_is_refused_by_name():
    with pytest.raises(ValueError, match="has no LoRA adapters"):
        qmoe.merge_lora(block())
    with pytest.raises(ValueError, match=r"0: cannot be merged, .* Ascend's layout"):
        qmoe.merge_lora(nudged(nn.Sequential(LinearWeightQuant(8, 8))))
    model = nudged(block("w4a8"))
    with pytest.raises(ValueError, match="rounding"):
        qmoe.merge_lora(model, rounding="up")
    with pytest.raises(TypeError, match="held_out: expected batches"):
        qmoe.merge_lora(model, held_out=["text"])
    model[1].experts.down_B.data[0, 0, 0] = torch.nan
    with pytest.raises(ValueError, match=r"1.experts: cannot be merged, .* NaN"):
        qmoe.merge_lora(model)
