"""Choosing schemes to meet a size."""

import itertools
import os
import random
import re
import shutil
from types import SimpleNamespace

import pytest
import torch
from support import families, hybrids, tiny
from support.helpers import FIXTURES

import qmoe
from qmoe._runtime.sizes import parse_size
from qmoe.checkpoint import _size
from qmoe.cli import main
from qmoe.quantization import Choice

pytestmark = pytest.mark.filterwarnings("ignore:.*(too few tokens|only qmoe will)")
TOKENS = torch.randint(1, 90, (128,), generator=torch.Generator().manual_seed(0))
TEXT = qmoe.Calibration(TOKENS, window=64)
EXPERTS = "layers.1.mlp.experts"


@pytest.fixture(scope="module")
def plan(tiny_folder):
    return qmoe.plan_size(tiny_folder, "190kB", TEXT)


def saved_bytes(folder):
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def saved(model, folder, **options):
    qmoe.save(model, folder, **options)
    return saved_bytes(folder)


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [("620MB", 620e6), ("4.1 gb", 41e8), ("4GiB", 2**32), (".5kiB", 512), ("77", 77), (5, 5)],
)
def test_sizes(text, nbytes):
    assert parse_size(text) == nbytes


@pytest.mark.parametrize("text", ["", "620M", "4,5GB", "4.5", "-1GB", "1e9", "GB", -1, 6e8, True])
def test_what_is_no_size(text):
    with pytest.raises((ValueError, TypeError), match=r"size: expected .*'620MB'"):
        parse_size(text)


def test_the_estimate_follows_the_divergence_of_each_matrix(tmp_path, monkeypatch):
    """Tokens go to all experts, since in so small a model a changed route would outweigh all."""
    monkeypatch.setattr(_size, "fittable", lambda *_: ())
    tiny.reference_model(num_local_experts=2, num_hidden_layers=1).save_pretrained(tmp_path)
    ids = tiny.token_ids(4, 256)
    plan = qmoe.plan_size(tmp_path, "1MB", qmoe.Calibration(ids, window=256), schemes="w8a16")
    model = qmoe.load(tmp_path)
    expected = model(ids).double().log_softmax(-1)
    assert len(plan._choices) == 7
    for name, (choice,) in plan._choices.items():
        weight = model.get_parameter(_size._weight_name(model, name))
        before, weight.data = (
            weight.data,
            qmoe.functional.quantize_weight(weight, "w8a16").dequantize(),
        )
        found = model(ids).double().log_softmax(-1)
        weight.data = before
        assert 0.7 < choice.kl / (expected.exp() * (expected - found)).sum(-1).mean() < 1.4, name


def test_bytes_go_to_the_matrices_that_matter(tmp_path):
    model = tiny.reference_model()
    model.model.layers[0].block_sparse_moe.experts.down_proj *= 0.01
    model.half().save_pretrained(tmp_path)
    with torch.inference_mode():
        chosen = qmoe.plan_size(tmp_path, "200kB", TEXT).overrides
    assert chosen["layers.0.mlp.experts.gate_up_proj"] == "w2a8"
    assert chosen["layers.0.mlp.experts.down_proj"] == "w2a8"
    assert chosen[f"{EXPERTS}.down_proj"] == "w8a8"


def test_the_choice_is_the_best():
    for seed in range(5):
        draw, choices = random.Random(seed), {}
        for name in "abcdef":
            n, kl = draw.randrange(5, 20), draw.uniform(1, 9)
            choices[name] = [Choice(None, n * bits, kl / 4**bits) for bits in (2, 3, 4)]
        size = sum(own[1].nbytes for own in choices.values())
        plan = qmoe.SizePlan(size=size, _choices=choices, _fixed=0)
        fits = [cs for cs in itertools.product(*choices.values()) if sum(c[1] for c in cs) <= size]
        assert plan.nbytes <= size
        assert plan.kl == pytest.approx(min(sum(c.kl for c in cs) for cs in fits))


def test_files_stay_within_the_size_and_come_close(tmp_path):
    """The model is wider than the tiny one, a tenth of which is headers."""
    tiny.reference_model(hidden_size=256, intermediate_size=128).save_pretrained(tmp_path)
    plan = qmoe.plan_size(tmp_path, "1MB", TEXT)
    for size, target in ((800_000, None), (1_100_000, "mmap")):
        model = qmoe.load(tmp_path, overrides=(resized := plan.resized(size)).overrides)
        assert 0.95 * size < saved(model, tmp_path / "q", target=target) <= resized.nbytes <= size


def test_too_small_a_size_names_the_least(plan, tiny_folder, monkeypatch):
    monkeypatch.setattr(_size, "measure", None)  # before the long part
    with pytest.raises(ValueError, match=r"10.0 kB cannot be met") as error:
        qmoe.plan_size(tiny_folder, "10kB", TEXT)
    least = parse_size(str(error.value).split()[-1])
    assert plan.resized(least).kl > plan.kl > plan.resized("1GB").kl
    assert set(plan.resized("1GB").overrides.values()) == {"w8a8"}
    with pytest.raises(ValueError, match="cannot be met"):
        plan.resized(least - 1000)


def test_overrides_are_kept_and_counted(tiny_folder, tmp_path):
    given = {"layers.0.mlp": None, "*.q_proj": "w4a16-asym", f"{EXPERTS}.down_proj": "fp8"}
    plan = qmoe.plan_size(tiny_folder, "500kB", TEXT, overrides=given, schemes=["w4a8", "w8a8"])
    assert plan.overrides["layers.0.mlp.experts.down_proj"] is None
    assert plan.overrides["layers.1.self_attn.q_proj"] == "w4a16-asym"
    assert plan.overrides[f"{EXPERTS}.down_proj"] == "fp8"
    assert re.search(r"down_proj +float in layer 0\n +fp8 in layer 1", str(plan))
    assert 0.95 * plan.nbytes < saved(qmoe.load(tiny_folder, overrides=plan.overrides), tmp_path)
    assert saved_bytes(tmp_path) <= plan.nbytes


@pytest.mark.parametrize("case", ["deepseek_v32", "gpt_oss", "qwen3_next", "nemotron_h"])
def test_other_families(case, tmp_path):
    (families if case in families.CASES else hybrids).reference_model(case).save_pretrained(
        tmp_path
    )
    text = qmoe.Calibration(TOKENS[:32])
    plan = qmoe.plan_size(tmp_path, "1GB", text, schemes=["w4a8", "w8a8"])
    for name, (*others, finest) in plan._choices.items():
        assert not others if "indexer" in name else others[0].kl > finest.kl > 0, name
    assert saved(qmoe.load(tmp_path, overrides=plan.overrides), tmp_path / "q") <= plan.nbytes


def test_one_part_is_in_memory_at_a_time(tiny_folder, monkeypatch):
    backward, held = torch.Tensor.backward, []
    reading = _size._Parts.reading

    def noting(parts, prefix):
        monkeypatch.setattr(torch.Tensor, "backward", lambda loss: look(parts, loss))
        return reading(parts, prefix)

    def look(parts, loss):
        names = [n for n, p in parts._model.named_parameters() if p.numel() and not p.is_meta]
        held.append(set(map(qmoe.models.part_of, names)))
        backward(loss)

    monkeypatch.setattr(_size._Parts, "reading", noting)
    qmoe.plan_size(tiny_folder, "1MB", qmoe.Calibration(TOKENS), schemes="w8a8")
    assert held == [{""}, {"layers.1."}, {"layers.0."}, {""}]


def test_an_adapter_is_merged_before_it_is_measured(plan, tiny_folder, tmp_path):
    qmoe.add_lora(model := qmoe.load(tiny_folder), 2)
    torch.nn.init.normal_(model.layers[1].mlp.experts.down_B, std=5)
    qmoe.save_lora(model, path := tmp_path / "adapter.safetensors")
    adapted = qmoe.plan_size(tiny_folder, "1MB", TEXT, merge_lora=path)
    before, after = (p._choices[f"{EXPERTS}.gate_up_proj"][0].kl for p in (plan, adapted))
    assert after > 1.5 * before


def test_convert_follows_the_plan_and_reads_a_generator_twice(plan, tiny_folder, tmp_path):
    text, steps = qmoe.Calibration(iter(TOKENS.tolist()), window=64), []
    report = qmoe.convert(
        tiny_folder, tmp_path, size="190kB", calibration=text, progress=lambda *s: steps.append(s)
    )
    assert report.size_plan == plan
    assert str(plan) in str(report)
    assert report.calibration.tokens == len(TOKENS)
    assert saved_bytes(tmp_path) <= 190_000
    model = qmoe.load(tmp_path)
    assert {n: str(model.get_submodule(n).scheme) for n in plan.overrides} == plan.overrides
    assert steps == sorted(steps)
    assert steps[-1][0] == steps[-1][1]


def test_the_command_prints_what_it_chose(tiny_folder, tmp_path, capsys):
    (text := tmp_path / "text.txt").write_text("Pack my box with five dozen liquor jugs. " * 2)
    options = "--size", "170kB", "--calibrate", str(text), "--override", "*.v_proj=w8a16"
    main(["quantize", str(tiny_folder), str(tmp_path / "q"), *options])
    out = capsys.readouterr().out
    assert "of the 170.0 kB allowed" in out
    assert re.search(r"self_attn.v_proj +w8a16\n", out)
    assert saved_bytes(tmp_path / "q") <= 170_000


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scheme": "w4a8"}, "either it or a scheme"),
        ({"calibration": None}, "needs calibration text"),
        ({"target": "vllm"}, "vLLM does not take"),
        ({"overrides": {"*.q_proj": "w8a8-static"}}, "only a checkpoint can bring it"),
        ({"name_or_folder": FIXTURES / "awq"}, "needs a float checkpoint"),
    ],
)
def test_mistakes_are_named(options, message, tiny_folder, tmp_path):
    usual = {"name_or_folder": tiny_folder, "size": "1MB", "calibration": TEXT}
    with pytest.raises(ValueError, match=message):
        qmoe.convert(folder=tmp_path / "q", **usual | options)
    assert not os.listdir(tmp_path)


def test_a_full_disk_is_noticed_before_measuring(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    monkeypatch.setattr(_size, "measure", None)
    with pytest.raises(OSError, match="needs about"):
        qmoe.convert(tiny_folder, tmp_path, size="190kB", calibration=TEXT)
