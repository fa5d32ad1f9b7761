"""Folders for mapping: the same model, on the files' own pages, which nothing ever changes."""

import copy
import gc
import io
import json
import os
import re
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import families, hybrids
from support.fixtures import version
from support.helpers import FIXTURES, assert_same_model, edit_config, edit_tensors, needs_kernels
from support.tiny import token_ids

import qmoe
from qmoe.checkpoint import _checkpoint
from qmoe.hf import from_pretrained
from qmoe.models import Decoder, DecoderConfig

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
STACK = "model.layers.0.block_sparse_moe.experts.gate_up_proj"


@pytest.fixture
def model(tiny_folder):
    return qmoe.load(tiny_folder, "w4a8")


@pytest.fixture
def folder(model, tmp_path):
    qmoe.save(model, tmp_path / "mappable", target="mmap")
    return tmp_path / "mappable"


def mappings(folder):
    """The addresses of each, and how many of its bytes the process has touched."""
    pattern = rf"(?m)^(\w+)-(\w+) .* {re.escape(str(folder))}/.*\n(?:.*\n)*?Rss: +(\d+)"
    found = re.findall(pattern, Path("/proc/self/smaps").read_text())
    return {range(int(a, 16), int(b, 16)): 1024 * int(size) for a, b, size in found}


def unmapped(model, folder):
    spans = mappings(folder)
    return [n for n, p in model.named_parameters() if not any(p.data_ptr() in s for s in spans)]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("source", "scheme"),
    [
        ("gpt_oss", None),  # whose own stacks are transposed and interleaved
        ("gpt_oss", "mxfp4"),
        ("mixtral", "nvfp4a8"),
        ("nemotron_h", "w4a16-asym"),
        ("gptq-actorder", None),
        ("msmodelslim-shifted", None),
    ],
)
def test_it_opens_as_the_same_model_on_every_route(source, scheme, tmp_path):
    if not (origin := FIXTURES / source).exists():
        maker = families if source in families.CASES else hybrids
        maker.reference_model(source).save_pretrained(origin := tmp_path / "float")
    qmoe.save(model := qmoe.load(origin, scheme), folder := tmp_path / "mappable", target="mmap")
    qmoe.save(mapped := qmoe.load(folder, mmap=True), ordinary := tmp_path / "ordinary")
    for again in mapped, qmoe.load(folder), qmoe.load(ordinary):
        assert_same_model(again, model)
    assert (version(folder), version(ordinary) < 3) == (3, True)

    expected = from_pretrained(ordinary).state_dict()
    found = from_pretrained(folder, mmap=True)
    torch.testing.assert_close(found.state_dict(), expected, rtol=0, atol=0)
    if scheme:
        qmoe.save(found, folder, target="mmap")
        torch.testing.assert_close(from_pretrained(folder).state_dict(), expected, rtol=0, atol=0)


@linux
def test_the_parameters_are_the_files_pages_until_the_model_goes(folder, tmp_path):
    qmoe.save(from_pretrained(folder), other := tmp_path / "other", target="mmap")
    assert not mappings(folder)
    model = qmoe.load(folder, mmap=True, activations="float")
    assert unmapped(model, folder) == []
    assert all(p.data_ptr() % 64 == 0 for p in model.parameters() if p.nbytes % 64 == 0)
    qmoe.offload_experts(model, "cpu")
    assert unmapped(model, folder) == []
    del model
    gc.collect()
    assert not mappings(folder)
    assert unmapped(from_pretrained(other, mmap=True), other) == []


def save_many_experts(folder, scheme):
    """192 of them, each of 3 * 256 * 256 weights. Every token takes the same one."""
    sizes = {"vocab_size": 12, "hidden_size": 256, "intermediate_size": 256, "num_heads": 4}
    with torch.device("meta"):
        model = Decoder(DecoderConfig(**sizes, num_layers=1, num_experts=192, top_k=1))
    if scheme:
        qmoe.quantize(model, scheme)
    for parameter in model.bfloat16().to_empty(device="cpu").requires_grad_(False).parameters():
        parameter.zero_()
    qmoe.save(model, folder, target="mmap")


@linux
@pytest.mark.parametrize("scheme", ["w8a8", None])
def test_idle_experts_are_never_touched(scheme, tmp_path):
    save_many_experts(tmp_path, scheme)
    mapped = qmoe.load(tmp_path, mmap=True)
    assert len(list(qmoe.generate(mapped, [1, 2, 3], 6, stop_tokens=()))) == 6
    spans = mappings(tmp_path)
    # A touch may bring in 2 MB around it.
    assert 0 < sum(spans.values()) < sum(map(len, spans)) / 3


@linux
@needs_kernels
@pytest.mark.parametrize("scheme", ["w4a8-asym", "nvfp4", "w3a8", None])
def test_the_chosen_experts_come_from_disk_without_their_neighbours(scheme, tmp_path):
    def bytes_read():
        return int(re.findall(r"read_bytes: (\d+)", Path("/proc/self/io").read_text())[0])

    def run(expert):
        experts(torch.ones(1, 256), torch.tensor([[expert]]), torch.ones(1, 1))

    def evict():
        """Also what the system has read ahead, which varies with the disk."""
        with (tmp_path / "model.safetensors").open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    save_many_experts(tmp_path, scheme)
    evict()
    experts = qmoe.load(tmp_path, mmap=True).layers[0].mlp.experts
    evict()
    for _ in range(9):  # in which the kernels notice a page fault
        run(0)
    evict()
    before = bytes_read()
    for expert in (chosen := range(72, 136, 8)):
        run(expert)
    if not (found := bytes_read() - before):
        pytest.skip("this file system is in memory")
    assert found < 1.2 * len(chosen) * sum(p[0].nbytes for p in experts.parameters())


def test_writing_to_the_model_never_changes_the_files(model, folder):
    before, ids = contents(folder), token_ids(1, 5)
    mapped, witness = qmoe.load(folder, mmap=True), qmoe.load(folder, mmap=True)
    expected = model(ids)
    for each in model, mapped:
        torch.manual_seed(0)
        optimizer = torch.optim.SGD(qmoe.add_lora(each, 2), lr=1)
        each(ids).square().sum().backward()
        optimizer.step()
        qmoe.merge_lora(each)
    assert_same_model(mapped, model)
    assert not torch.equal(mapped(ids), expected)

    mapped = qmoe.load(folder, mmap=True)
    for parameter in mapped.parameters():
        parameter.zero_()
    assert not mapped(ids).any()
    mapped.load_state_dict(model.state_dict())
    assert_same_model(mapped, model)
    assert contents(folder) == before
    assert torch.equal(witness(ids), expected)


@pytest.mark.skipif(sys.platform == "win32", reason="a mapped file cannot be replaced there")
@pytest.mark.parametrize("target", ["mmap", None])
def test_saving_over_a_mapped_folder_does_not_harm_its_model(target, model, folder, tiny_folder):
    mapped, other = qmoe.load(folder, mmap=True), qmoe.load(tiny_folder, "w8a8")
    qmoe.save(other, folder, target=target)  # before any expert has been touched
    assert_same_model(qmoe.load(folder), other)
    assert_same_model(mapped, model)
    qmoe.save(mapped, folder, target="mmap")
    qmoe.save(again := qmoe.load(folder, mmap=True), folder, target=target)
    assert_same_model(again, model)


def test_converting_writes_the_same_folder(folder, tiny_folder, tmp_path):
    qmoe.convert(tiny_folder, tmp_path / "converted", "w4a8", target="mmap")
    assert contents(tmp_path / "converted") == contents(folder)


@pytest.mark.filterwarnings("ignore:.*too few tokens")
def test_a_float_folder_is_calibrated_inside_transformers(tiny_folder, tmp_path):
    qmoe.convert(tiny_folder, tmp_path, target="mmap")
    options = {"scheme": "w4a8", "calibration": [{"input_ids": token_ids(2, 64)}]}
    found, expected = (from_pretrained(f, **options).state_dict() for f in (tmp_path, tiny_folder))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_mapped_model_is_copied_and_pickled_like_another(model, folder):
    mapped = qmoe.load(folder, mmap=True)
    assert all(p.untyped_storage().nbytes() == p.nbytes for p in mapped.parameters())
    torch.save(mapped, file := io.BytesIO())
    for again in copy.deepcopy(mapped), torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        assert_same_model(again, model)


def test_the_files_are_ordinary_safetensors(model, folder):
    tensors, stack = load_file(folder / "model.safetensors"), model.layers[0].mlp.experts
    assert torch.equal(tensors[f"{STACK}.codes"], stack.gate_up_proj.weight)
    edit_tensors(folder, {})  # which safetensors itself writes, in its own order
    assert_same_model(qmoe.load(folder, mmap=True), model)


@pytest.mark.parametrize("load", [qmoe.load, from_pretrained])
def test_another_folder_is_refused_with_the_way_to_convert_it(load, model, tiny_folder, tmp_path):
    qmoe.save(model, tmp_path)
    for source in tiny_folder, tmp_path:
        with pytest.raises(ValueError, match=f"qmoe quantize {source} NEW_FOLDER --target mmap"):
            load(source, mmap=True)
    with pytest.raises(ValueError, match="mmap: expected"):
        load(tmp_path, mmap="no")


def test_readers_that_lack_the_layout_refuse_it(tiny_folder, tmp_path, monkeypatch):
    qmoe.save(qmoe.load(tiny_folder), tmp_path, target="mmap")
    config = json.loads((tmp_path / "config.json").read_text())
    assert "import qmoe.hf" in config["experts_implementation"]
    edit_config(tmp_path, lambda config: config["quantization_config"].update(layout="tiled"))
    with pytest.raises(ValueError, match="layout = 'tiled' is not supported"):
        qmoe.load(tmp_path)
    monkeypatch.setattr(_checkpoint, "FORMAT_VERSION", 2)
    with pytest.raises(ValueError, match="has format version 3"):
        qmoe.load(tmp_path)


def test_stacks_are_read_right_if_the_config_has_lost_its_layout(tmp_path):
    model = qmoe.load(FIXTURES / "gpt-oss-mxfp4")  # whose own stacks are interleaved
    qmoe.save(model, tmp_path, target="mmap")
    edit_config(tmp_path, lambda config: config["quantization_config"].pop("layout"))
    assert_same_model(qmoe.load(tmp_path), model)


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{STACK}.codes": lambda codes: codes[1:]}, r"codes: expected shape \[5, 192, 32\]"),
        ({f"{STACK}.scale": torch.Tensor.float}, "scale: expected dtype"),
        ({f"{STACK}.scale": None}, "scale: missing"),
        ({f"{STACK}.bias": torch.ones(5, 192)}, "bias: in the checkpoint but not in the model"),
        ({"model.norm.weight": lambda weight: weight / 0}, "holds NaN or infinity"),
    ],
)
def test_a_damaged_folder_is_refused(changes, message, mmap, folder):
    edit_tensors(folder, changes)
    with pytest.raises(ValueError, match=message):
        qmoe.load(folder, mmap=mmap)


def test_the_experts_values_are_checked_on_saving_and_on_reading(model, folder):
    model.layers[0].mlp.experts.gate_up_proj.antiquant_scale[4, 0] = torch.nan
    with pytest.raises(ValueError, match=r"gate_up_proj\.scale: stands for NaN"):
        qmoe.save(model, folder, target="mmap")
    edit_tensors(folder, {f"{STACK}.scale": lambda scale: scale / 0})
    with pytest.raises(ValueError, match=r"gate_up_proj\.scale: holds NaN"):
        qmoe.load(folder)


def test_a_file_that_was_cut_short_is_refused_and_not_mapped(folder):
    (path := folder / "model.safetensors").write_bytes(path.read_bytes()[:-8])
    with pytest.raises(ValueError, match="not a whole safetensors file"):
        qmoe.load(folder, mmap=True)
