"""`convert` writes what `load` and `save` would, without holding the model."""

import os
import shutil
import signal
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import families, hybrids, tiny
from support.helpers import FIXTURES, edit_tensors

import qmoe
from qmoe.checkpoint import _convert, _save

pytestmark = pytest.mark.filterwarnings("ignore:.*(too few tokens|only qmoe will|for vLLM)")
linux = pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="looks at the mappings")
TOKENS = torch.randint(1, 90, (160,), generator=torch.Generator().manual_seed(0))
CALIBRATION = qmoe.Calibration(TOKENS, window=32)


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(_save, "_SHARD_BYTES", 30_000)
    monkeypatch.setattr(os, "fsync", lambda _: None)  # only a loss of power would show it


def entries(folder):
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


def assert_as_load_and_save(source, tmp_path, scheme=None, target=None, **options):
    report = qmoe.convert(source, tmp_path / "converted", scheme, target=target, **options)
    model = qmoe.load(source, scheme, **options)
    qmoe.save(model, tmp_path / "saved", target=target)
    assert entries(tmp_path / "converted") == entries(tmp_path / "saved")
    assert report.bytes_after == sum(p.nbytes for p in model.parameters())
    return report


@pytest.mark.parametrize(
    ("scheme", "options"),
    [
        (None, {}),
        ("w8a8", {"target": "mmap"}),
        ("w4a8", {"dtype": torch.bfloat16}),
        (
            "w4a16",
            {
                "activations": "int8",
                "overrides": {"*.o_proj": None, "*.experts.down_proj": "w8a16"},
            },
        ),
        ("w8a8", {"overrides": {"layers.1.*.experts": "hif8"}}),  # the last decides the format
    ],
)
def test_the_files_are_those_of_load_and_save(scheme, options, tiny_folder, tmp_path):
    assert_as_load_and_save(tiny_folder, tmp_path, scheme, **options)


@pytest.mark.parametrize(
    ("case", "calibration"),
    [("qwen2_moe", None), ("gpt_oss", None), ("qwen3_next", None), ("deepseek_v32", CALIBRATION)],
)
def test_families_with_a_head_of_their_own(case, calibration, tmp_path):
    cases = families if case in families.CASES else hybrids
    cases.reference_model(case).bfloat16().save_pretrained(source := tmp_path / "float")
    report = assert_as_load_and_save(source, tmp_path, "w4a8", calibration=calibration)
    assert "lm_head" in (report.calibration.calibrated if calibration else report.converted)


def test_smoothing_reaches_the_files(tmp_path):
    model = tiny.reference_model()
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter[::16] *= 30
    model.save_pretrained(source := tmp_path / "float")
    report = assert_as_load_and_save(source, tmp_path, "w4a8", calibration=CALIBRATION)
    assert report.calibration.tokens == len(TOKENS)
    assert '"smoothing"' in (tmp_path / "converted/config.json").read_text()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("awq", {"activations": "int8"}),
        ("gptq-actorder", {}),
        ("fp8-block", {}),
        ("ct-w8a8", {"target": "mmap"}),
        ("ct-w4a16", {"target": "vllm"}),
        ("gpt-oss-mxfp4", {"target": "vllm"}),
    ],
)
def test_packed_sources(name, options, tmp_path):
    assert_as_load_and_save(FIXTURES / name, tmp_path, **options)


def test_an_adapter_is_merged(tiny_folder, tmp_path):
    qmoe.add_lora(model := qmoe.load(tiny_folder), rank=2)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(0, 0.1)
    qmoe.save_lora(model, adapter := tmp_path / "adapter.safetensors")
    assert_as_load_and_save(tiny_folder, tmp_path, "w4a8", merge_lora=adapter)


def test_a_target_gets_in_float_what_it_needs_so(tiny_folder, tmp_path):
    report = qmoe.convert(tiny_folder, tmp_path / "converted", "w4a16", target="vllm")
    model = qmoe.load(tiny_folder, "w4a16", overrides={"embed_tokens": None})
    qmoe.save(model, tmp_path / "saved", target="vllm")
    assert entries(tmp_path / "converted") == entries(tmp_path / "saved")
    assert "embed_tokens" in report.skipped


@pytest.mark.parametrize("calibration", [None, CALIBRATION], ids=["plain", "calibrated"])
def test_progress_rises_once_to_its_total(calibration, tiny_folder, tmp_path):
    calls = []
    qmoe.convert(
        tiny_folder, tmp_path, "w8a8", calibration=calibration, progress=lambda *c: calls.append(c)
    )
    done, totals = zip(*calls, strict=True)
    assert list(done) == sorted(done)
    assert len(set(done)) > 5
    assert set(totals) == {done[-1]}
    assert done.count(done[-1]) == 1


@pytest.fixture
def old(tiny_folder, tmp_path):
    """A folder with a model and a user's file."""
    qmoe.convert(tiny_folder, folder := tmp_path / "model", "w8a8")
    (folder / "notes.txt").write_text("mine")
    return folder


def test_a_failure_changes_nothing(old, tiny_folder, tmp_path):
    source, before = shutil.copytree(tiny_folder, tmp_path / "float"), entries(old)
    edit_tensors(source, {"model.layers.1.input_layernorm.weight": torch.full((64,), torch.nan)})
    for folder in old, tmp_path / "new/model":
        with pytest.raises(ValueError, match=r"layers\.1\.input_layernorm.*NaN"):
            qmoe.convert(source, folder, "w4a8")
    assert entries(old) == before
    assert not (tmp_path / "new").exists()


def test_files_that_cannot_be_removed_hide_no_error(old, tiny_folder, monkeypatch):
    def unlink(path, remove=os.unlink, **options):
        if Path(path).name.startswith("tmp"):  # as on Windows, while it is mapped
            raise PermissionError(path)
        remove(path, **options)

    def interrupt(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    before = entries(old)
    with monkeypatch.context() as patch:
        patch.setattr(os, "unlink", unlink)
        with pytest.raises(KeyboardInterrupt):
            qmoe.convert(tiny_folder, old, "w4a8", progress=interrupt)
    qmoe.convert(tiny_folder, old, "w8a8")
    assert entries(old) == before


@pytest.mark.skipif(os.name != "posix", reason="needs fork")
@pytest.mark.parametrize("share", [0.5, 0.9], ids=["reading", "writing"])
def test_a_kill_leaves_the_old_model(share, old, tiny_folder):
    def die(done, total):
        if done > share * total:
            os.kill(os.getpid(), signal.SIGKILL)

    before = entries(old)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if not child:
        try:
            torch.set_num_threads(1)  # the pool's threads are not in this process
            qmoe.convert(tiny_folder, old, "w4a8", progress=die)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    assert {n: data for n, data in entries(old).items() if not n.startswith(".")} == before
    qmoe.convert(tiny_folder, old, "w8a8")
    assert entries(old) == before


@pytest.mark.skipif(os.name != "posix", reason="needs limits")
def test_a_disk_that_fills_up_is_named(old, tiny_folder):
    import resource

    before, limits = entries(old), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(OSError, match=f"{old}.*could not be written"):
            qmoe.convert(tiny_folder, old, "w4a8")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert entries(old) == before


def unread(done, total):
    raise AssertionError("the long part has begun")


def test_what_can_be_refused_early_is(old, tiny_folder, tmp_path):
    (link := tmp_path / "link").symlink_to(old)
    with pytest.raises(ValueError, match="is the model itself"):
        qmoe.convert(old, link, progress=unread)
    linked = shutil.copytree(old, tmp_path / "linked", copy_function=os.symlink)
    with pytest.raises(ValueError, match="is the model itself"):
        qmoe.convert(linked, old, activations="float", progress=unread)
    with pytest.raises(FileExistsError, match="qmoe did not write"):
        qmoe.convert(old, shutil.copytree(tiny_folder, tmp_path / "theirs"), progress=unread)
    with pytest.raises(ValueError, match="vLLM does not take"):
        qmoe.convert(tiny_folder, old, "w4a8", target="vllm", progress=unread)
    with pytest.raises(ValueError, match="vLLM does not take"):
        qmoe.convert(old, tmp_path / "served", target="vllm", progress=unread)
    with pytest.raises(ValueError, match="target: expected"):
        qmoe.convert(tiny_folder, old, target="gguf", progress=unread)


@pytest.mark.parametrize("scheme", [None, "w8a8", "w4a8"])
def test_the_disk_must_have_room(scheme, tiny_folder, tmp_path, monkeypatch):
    size = qmoe.convert(tiny_folder, tmp_path / "first", scheme).bytes_after
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=size))
    with pytest.raises(OSError, match=r"needs about .* on its disk, which has .* free"):
        qmoe.convert(tiny_folder, tmp_path / "second", scheme, progress=unread)
    assert not (tmp_path / "second").exists()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1.5 * size))
    qmoe.convert(tiny_folder, tmp_path / "second", scheme)


def on_disk(folder):
    """The address ranges that are mapped from files in it."""
    lines = (line for line in Path("/proc/self/maps").read_text().splitlines() if folder in line)
    return [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines]


@linux
@pytest.mark.parametrize("options", [{}, {"calibration": CALIBRATION}, {"target": "vllm"}])
def test_a_layer_waits_on_disk_until_it_is_in_a_shard(options, tmp_path, monkeypatch):
    tiny.reference_model(num_hidden_layers=4).save_pretrained(source := tmp_path / "float")
    saving, write, waiting = _convert.saving, _save.write_tensors, []

    def look(model, target):
        places = on_disk(str(tmp_path))
        assert all(any(p.data_ptr() in place for place in places) for p in model.parameters())
        return saving(model, target)

    def count(path, tensors, **metadata):
        places = on_disk(str(tmp_path))
        assert all(any(t.data_ptr() in place for place in places) for t in tensors.values())
        waiting.append(sum(map(len, places)))
        write(path, tensors, **metadata)

    monkeypatch.setattr(_convert, "saving", look)
    monkeypatch.setattr(_save, "write_tensors", count)
    qmoe.convert(source, tmp_path / "model", "w8a16-g32", **options)
    assert waiting[-1] < waiting[0] / 6
