"""``qmoe quantize --target``."""

import json

import pytest
from support.helpers import assert_same_model

import qmoe

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def packed(tiny_folder, tmp_path):
    qmoe.save(qmoe.load(tiny_folder, "w4a8", overrides={"embed_tokens": None}), tmp_path / "packed")
    return tmp_path / "packed"


def test_a_float_and_a_packed_checkpoint_give_the_same(run, tiny_folder, packed, tmp_path):
    qmoe.save(qmoe.load(packed, activations="float"), tmp_path / "expected", target="vllm")
    for source, flag in (tiny_folder, "--scheme=w4a16"), (packed, "--activations=float"):
        status, _, err = run("quantize", source, tmp_path / "out", flag, "--target=vllm")
        assert status == 0, err
        assert_same_model(qmoe.load(tmp_path / "out"), qmoe.load(tmp_path / "expected"))


def test_a_folder_for_mapping(run, tiny_folder, packed, tmp_path):
    generate = "generate", "--prompt=Hi", "--max-new-tokens=4"
    status, _, err = run(*generate, packed, "--mmap")
    assert (status, f"qmoe quantize {packed} NEW_FOLDER --target mmap" in err) == (1, True), err
    floats = tiny_folder, "--scheme=w4a8", "--override=embed_tokens=float"
    for source, *flags in floats, [packed]:
        status, _, err = run(
            "quantize", source, folder := tmp_path / "out", *flags, "--target=mmap"
        )
        assert status == 0, err
        assert_same_model(qmoe.load(folder, mmap=True), qmoe.load(packed))
    assert run(*generate, folder, "--mmap")[:2] == run(*generate, packed)[:2]
    ours, theirs = (json.loads(run("inspect", each, "--json")[1]) for each in (folder, packed))
    for kind, part in theirs["parts"].items():
        assert all(ours["parts"][kind][key] == part[key] for key in ("formats", "weights"))


def test_a_float_folder_for_mapping_is_quantized_as_any_other(run, tiny_folder, tmp_path):
    qmoe.convert(tiny_folder, source := tmp_path / "float", target="mmap")
    qmoe.add_lora(model := qmoe.load(source), rank=2)
    model.layers[0].mlp.experts.down_B.data.normal_()
    qmoe.save_lora(model, adapter := tmp_path / "adapter.safetensors")
    status, _, err = run("quantize", source, tmp_path / "out", "--lora", adapter)
    assert status == 0, err
    expected = qmoe.load(tiny_folder, "w8a8", merge_lora=adapter)
    assert_same_model(qmoe.load(tmp_path / "out"), expected)


def test_an_unfit_scheme_is_refused_before_loading(run, tiny_folder, packed, tmp_path, monkeypatch):
    monkeypatch.delattr(qmoe, "load")
    for source, flag, message in [
        (tiny_folder, "--scheme=w4a8", "the nearest scheme that it takes is w4a16"),
        (packed, "--lora=a.safetensors", "the nearest scheme that it takes is w4a16"),
        (tiny_folder, "--activations=float", "--activations: is for a packed checkpoint"),
    ]:
        status, _, err = run("quantize", source, tmp_path / "out", flag, "--target=vllm")
        assert (status, message in err) == (1, True), err
    assert not (tmp_path / "out").exists()
