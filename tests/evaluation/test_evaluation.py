"""`qmoe.evaluate`, against figures computed directly from transformers' logits."""

import dataclasses
import gc
import shutil
import weakref

import numpy
import pytest
import torch
from support import families
from support.helpers import edit_config
from support.own_models import Model
from support.tiny import reference_model, token_ids
from torch.nn.functional import cross_entropy, kl_div

import qmoe
from qmoe.evaluation import _evaluate
from qmoe.layers import GroupedExperts


@pytest.mark.parametrize("window", [32, 7])
def test_the_figures(window, tiny_folder):
    ids, theirs, model = token_ids(20, window), reference_model(), qmoe.load(tiny_folder, "w4a8")
    p, q = (
        logits[:, window // 2 : -1].flatten(0, 1) for logits in (theirs(ids).logits, model(ids))
    )
    targets = ids[:, window // 2 + 1 :].flatten()
    kl = kl_div(
        *(t.double().log_softmax(1) for t in (q, p)), reduction="none", log_target=True
    ).sum(1)
    expected = {
        "tokens": len(targets),
        "windows": 20,
        "bits_per_weight": 8 * sum(t.nbytes for t in model.parameters()) / theirs.num_parameters(),
        "perplexity": cross_entropy(q, targets).exp().item(),
        "reference_perplexity": cross_entropy(p, targets).exp().item(),
        "mean_kl": kl.mean().item(),
        "mean_kl_error": kl.std().item() / len(kl) ** 0.5,
        "p99_kl": numpy.percentile(kl, 99, method="inverted_cdf"),
        "top1_agreement": (p.argmax(1) == q.argmax(1)).double().mean().item(),
    }
    text = [*ids.flatten().tolist(), 1, 2]  # the rest, less than a window, is left out
    for reference in (tiny_folder, qmoe.load(tiny_folder), theirs):
        found = qmoe.evaluate(model, text, reference, window=window)
        assert {name: getattr(found, name) for name in expected} == pytest.approx(
            expected, rel=1e-3
        )


def test_what_a_cache_loses(tiny_folder):
    ids, model = token_ids(2, 16), qmoe.load(tiny_folder)
    exact, half, int8 = (
        qmoe.evaluate(model, ids, model, window=16, cache_dtype=dtype).mean_kl
        for dtype in (torch.float32, torch.float16, torch.int8)
    )
    assert exact == 0
    assert abs(half) < int8 < 1e-3
    for message, scored, options in [
        ("cache_dtype: expected dtype", model, {"cache_dtype": "int8"}),
        ("per_layer: ", model, {"cache_dtype": torch.int8, "per_layer": True}),
        ("cache_dtype: the model is transformers'", reference_model(), {"cache_dtype": torch.int8}),
        ("cache_dtype: the model does not use", Model(""), {"cache_dtype": torch.int8}),
    ]:
        with pytest.raises(ValueError, match=message):
            qmoe.evaluate(scored, ids % 30, window=16, **options)


def test_without_a_reference(tiny_folder):
    ids = token_ids(3, 16)
    found = qmoe.evaluate(qmoe.load(tiny_folder), ids, window=16, max_windows=2)
    labels = ids[:2].index_fill(1, torch.arange(9), -100)
    loss = reference_model()(ids[:2], labels=labels).loss
    assert found.perplexity == pytest.approx(loss.exp().item(), rel=1e-5)
    assert (found.bits_per_weight, found.mean_kl, "KL" in str(found)) == (32, None, False)


@pytest.mark.parametrize("case", [case for case in families.CASES if " " not in case])
def test_a_model_equals_its_own_files(case, tmp_path):
    families.reference_model(case).save_pretrained(tmp_path / "float")
    qmoe.save(model := qmoe.load(tmp_path / "float", "w4a8"), tmp_path / "packed")
    found = qmoe.evaluate(model, token_ids(32), tmp_path / "packed", window=16, per_layer=True)
    assert (found.mean_kl, found.top1_agreement) == pytest.approx((0, 1), abs=1e-9)
    for i, layer in enumerate(found.layers):
        assert layer == (0, 0, 0, None if i in model.config.dense_layers else 0)


def test_the_report_shows_where_error_arises(tiny_folder, tmp_path):
    model, ids = qmoe.load(tiny_folder, overrides={"layers.0.mlp": "w4a8"}), token_ids(8, 32)
    found = qmoe.evaluate(model, ids, tiny_folder, window=32, per_layer=True)
    first, second = found.layers
    assert (first.attention, first.routing_changed, second.attention, second.feed_forward) == (
        0,
    ) * 4
    assert first.feed_forward == pytest.approx(first.accumulated, rel=1e-4)

    seen = []
    for each in (model, qmoe.load(tiny_folder)):
        each.layers[1].mlp.router.register_forward_hook(lambda *a: seen.append(a[2][0].sort()[0]))
        each.layers[1].register_forward_hook(lambda *a: seen.append(a[2]))
        each(ids)
    picks, out, exact_picks, exact = (tensor[:, 16:-1] for tensor in seen)
    assert 0 < second.routing_changed == (picks != exact_picks).any(-1).double().mean()
    error = ((out - exact).norm(dim=-1) / exact.norm(dim=-1)).mean()
    assert second.accumulated == pytest.approx(error.item(), rel=1e-4)
    found.plot(tmp_path / "layers.png")
    assert (tmp_path / "layers.png").read_bytes().startswith(b"\x89PNG")


def test_the_report_follows_a_layers_own_forward(tiny_folder):
    model, reference, ids = qmoe.load(tiny_folder), qmoe.load(tiny_folder), token_ids(2, 16)
    model.layers[1].register_forward_hook(lambda layer, inputs, out: 1.5 * out)
    first, second = qmoe.evaluate(model, ids, reference, window=16, per_layer=True).layers
    assert (first.accumulated, second.accumulated) == (0, pytest.approx(0.5))
    assert (second.attention, second.feed_forward) == (0, 0)
    assert not any(part._forward_hooks or part._forward_pre_hooks for part in reference.modules())


def test_a_reference_is_read_a_layer_at_a_time(tiny_folder, monkeypatch):
    model, ids, steps = qmoe.load(tiny_folder, "w4a8"), token_ids(3, 16), []
    expected = qmoe.evaluate(model, ids, tiny_folder, window=16, per_layer=True)
    seen, forward = [], GroupedExperts.forward

    def watched(self, *arguments):
        gc.collect()
        assert all(ref() is None or ref() is self.down_proj or ref().is_meta for ref in seen)
        seen.append(weakref.ref(self.down_proj))
        return forward(self, *arguments)

    monkeypatch.setattr(GroupedExperts, "forward", watched)
    monkeypatch.setattr(_evaluate, "_TOKENS_AT_ONCE", 32)
    options = {"window": 16, "per_layer": True, "progress": lambda *step: steps.append(step)}
    assert qmoe.evaluate(model, ids, tiny_folder, **options) == expected
    assert (len(seen), steps, steps[-1][0]) == (6, sorted(steps), steps[-1][1])


def test_mistakes_are_named(tiny_folder, tmp_path):
    model, ids = qmoe.load(tiny_folder), token_ids(600)
    other = shutil.copytree(tiny_folder, tmp_path / "other")

    def swap_two_tokens(tokenizer):
        vocab = tokenizer["model"]["vocab"]
        vocab["a"], vocab["b"] = vocab["b"], vocab["a"]

    edit_config(other, swap_two_tokens, "tokenizer.json")
    (broken := reference_model()).model.norm.weight[0] = torch.nan
    shallow = qmoe.models.Decoder(dataclasses.replace(model.config, num_layers=1))
    for message, call in {
        "text: is too short, with 9 tokens where a window has 512": (model, ["Too short"]),
        "is the model itself": (model, ids, model),
        "has another tokenizer": (model, ids, other),
        "has a vocabulary of 300": (model, ids, reference_model(vocab_size=300)),
        "reference: its logits hold NaN": (model, ids, broken),
        "takes only token ids": (shallow, ["Some text"]),
        "expected it to give logits": (torch.nn.Identity(), ids),
    }.items():
        with pytest.raises(ValueError, match=message):
            qmoe.evaluate(*call)
    for message, reference in {"needs a reference": None, "num_layers = 1": shallow}.items():
        with pytest.raises(ValueError, match=message):
            qmoe.evaluate(model, ids, reference, per_layer=True)
