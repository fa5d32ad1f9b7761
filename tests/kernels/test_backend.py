import os
import re
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
from support.helpers import needs_kernels

import qmoe
from qmoe.kernels import _backend
from qmoe.kernels.cpu import _library

on_x86 = pytest.mark.skipif("avx2" not in qmoe.available_backends(), reason="needs AVX2")

PROGRAM = """
import sys, torch, qmoe
print("imported", file=sys.stderr)
layer = qmoe.layers.LinearWeightQuant(8, 8, scheme="w4a8")
layer(layer(torch.ones(8)))
print(qmoe.get_backend(), bool({"transformers", "huggingface_hub", "triton"} & sys.modules.keys()))
"""


def run(folder, **environment):
    environment = {k: v for k, v in os.environ.items() if k != "QMOE_BACKEND"} | environment
    command = [sys.executable, "-W", "always", "-c", PROGRAM]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("name", _library.INSTRUCTION_SETS)
def test_the_kernels_were_built(name):
    """A failed build only warns, and the kernel tests would be skipped or emulated."""
    assert name in qmoe.available_backends() or "kernels need" in _library.why_unavailable(name)


@needs_kernels
def test_forcing_a_backend(monkeypatch):
    calls, name = [], qmoe.available_backends()[-2]
    monkeypatch.setattr(_library, "run", lambda library, kernel, _: calls.append((library, kernel)))
    with qmoe.use_backend(name):
        with qmoe.use_backend("torch"):
            qmoe.layers.RMSNorm(4)(torch.ones(4))
            assert (qmoe.get_backend(), calls) == ("torch", [])
        qmoe.layers.RMSNorm(4)(torch.ones(4))
        assert (qmoe.get_backend(), calls) == (name, [(_library.load(name), "qmoe_rms_norm")])
    with pytest.raises(ValueError, match=r"backend: expected one of avx512, .*, torch, got 'sve'"):
        qmoe.set_backend("sve")
    foreign = "avx2" if _library.BASELINE == "neon" else "neon"
    with pytest.raises(RuntimeError, match=f"{foreign} is unavailable because its kernels need"):
        qmoe.set_backend(foreign)


@needs_kernels
def test_a_block_does_not_disturb_other_threads(monkeypatch):
    default, norm, callers = qmoe.get_backend(), qmoe.layers.RMSNorm(4).requires_grad_(False), []
    monkeypatch.setattr(_library, "run", lambda *_: callers.append(threading.get_ident()))
    theirs = qmoe.use_backend("torch")
    with ThreadPoolExecutor(1) as other:
        with qmoe.use_backend("torch"):
            for _ in range(2):  # the second call finds what the first has prepared
                other.submit(norm, torch.ones(4)).result()
                norm(torch.ones(4))
            assert callers == [other.submit(threading.get_ident).result()] * 2
            other.submit(theirs.__enter__).result()
        assert (qmoe.get_backend(), other.submit(qmoe.get_backend).result()) == (default, "torch")
        other.submit(theirs.__exit__, None, None, None).result()
        assert qmoe.get_backend() == other.submit(qmoe.get_backend).result() == default


@needs_kernels
def test_set_backend_holds_for_all_threads_outside_their_blocks(monkeypatch):
    default = qmoe.get_backend()
    monkeypatch.setattr(_backend, "_forced", None)  # which undoes what follows
    with ThreadPoolExecutor(1) as other:
        with qmoe.use_backend(None):
            other.submit(qmoe.set_backend, "torch").result()
            assert qmoe.get_backend() == default
        assert qmoe.get_backend() == "torch"
        with qmoe.use_backend("torch"):
            qmoe.set_backend(None)
            assert qmoe.get_backend() == default
        assert qmoe.get_backend() == other.submit(qmoe.get_backend).result() == "torch"


def test_a_backward_pass_stays_in_the_thread_of_its_block():
    with qmoe.use_backend("torch"):
        assert not torch.autograd.is_multithreading_enabled()
    assert torch.autograd.is_multithreading_enabled()


SKYLAKE = "avx2 avx512_f avx512_bw avx512_dq"


@pytest.mark.parametrize(
    ("level", "features", "expected"),
    [
        ("AVX2", "avx2", "avx2"),
        ("AVX2", "avx2 avx_vnni", "avxvnni avx2"),
        ("AVX512", SKYLAKE, "avx2"),
        ("AVX512", f"{SKYLAKE} avx512_vnni", "avx512 avx2"),
        ("AVX512", f"{SKYLAKE} avx512_vnni avx_vnni", "avx512 avxvnni avx2"),
        ("AVX2", f"{SKYLAKE} avx512_vnni", "avx2"),  # held back by ATEN_CPU_CAPABILITY
        ("DEFAULT", "avx2 avx_vnni", ""),
        ("DEFAULT", "neon dot", "neon"),
        ("SVE256", "neon dot sve", "neon"),
        ("DEFAULT", "neon", ""),
        ("AVX512", None, "avx2"),  # a torch that cannot list the features
        ("DEFAULT", None, ""),
    ],
)
def test_a_processor_gets_the_kernels_that_it_can_run(level, features, expected, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: level)
    monkeypatch.delattr(torch.cpu, "get_capabilities", raising=False)
    if features:
        known = dict.fromkeys(torch_names(), False) | dict.fromkeys(features.split(), True)
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: known, raising=False)
    found = _library._features()
    usable = [name for name, (_, needs) in _library.INSTRUCTION_SETS.items() if needs <= found]
    assert usable == expected.split()


def torch_names():
    return set().union(*(needs for _, needs in _library.INSTRUCTION_SETS.values()))


@pytest.mark.skipif(not hasattr(torch.cpu, "get_capabilities"), reason="torch is too old")
def test_the_features_are_spelled_as_torch_spells_them():
    assert torch_names() <= set(re.findall(r"\w+", torch.cpu.get_capabilities.__doc__))


@needs_kernels
def test_a_recorded_step_follows_the_backend(tiny_folder):
    model, cache, ids = qmoe.load(tiny_folder, "w8a8"), qmoe.KVCache(), torch.ones(1, 1).long()
    model(ids, cache), model(ids, cache)
    with mock.patch.object(_library, "run", wraps=_library.run) as run:
        with qmoe.use_backend("torch"):
            model(ids, cache)
        assert not run.called
        with qmoe.use_backend(name := qmoe.available_backends()[-2]):
            model(ids, cache)
    assert {call.args[0] for call in run.call_args_list} == {_library.load(name)}


@on_x86
@pytest.mark.parametrize("cause", ["need AVX2", "not built", "other sources", "failed to load"])
def test_the_slow_path_runs_and_says_why_once(cause, tmp_path):
    cpu = shutil.copytree(Path(qmoe.__file__).parent, tmp_path / "qmoe") / "kernels" / "cpu"
    if cause == "other sources":
        (cpu / "src" / "api.h").write_text("")
    for library in cpu.glob("_avx*"):
        if cause == "not built":
            library.unlink()
        elif cause == "failed to load":
            library.write_text("")
    done = run(tmp_path, **{"ATEN_CPU_CAPABILITY": "default"} if cause == "need AVX2" else {})
    assert done.stdout == "torch False\n"
    assert done.stderr.startswith("imported\n")
    assert done.stderr.count("slow PyTorch path") == 1
    assert cause in done.stderr


def test_the_environment_forces_a_backend_in_silence(tmp_path):
    done = run(tmp_path, QMOE_BACKEND="torch")
    assert (done.stdout, done.stderr) == ("torch False\n", "imported\n")
    done = run(tmp_path, QMOE_BACKEND="avx2", ATEN_CPU_CAPABILITY="default")
    assert "QMOE_BACKEND: avx2 is unavailable because" in done.stderr


@pytest.mark.parametrize(
    ("capability", "version", "reason"),
    [
        ((9, 0), "3.10.0+git1", None),
        ((7, 5), "3.6.0", "compute capability 8.0, and this GPU has 7.5"),
        ((8, 0), "3.5.1", "triton 3.6, not 3.5.1"),
        ((8, 0), "3.6.0", "Failed to find C compiler"),
        ((8, 0), None, "install qmoe's gpu extra"),
    ],
)
def test_a_gpu_gets_triton_or_is_told_why_not(capability, version, reason, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    triton = mock.Mock(__version__=version)
    if reason == "Failed to find C compiler":
        triton.runtime.driver.active.get_current_target.side_effect = RuntimeError(reason)
    monkeypatch.setitem(sys.modules, "triton", version and triton)
    monkeypatch.setattr(_backend, "_default_on_gpu", _backend._default_on_gpu.__wrapped__)
    monkeypatch.delenv("QMOE_BACKEND", raising=False)
    if reason:
        with pytest.warns(qmoe.SlowPathWarning, match=f"on cuda:1 because .*{reason}"):
            assert [qmoe.get_backend("cuda:1")] == qmoe.available_backends("cuda:1") == ["torch"]
    else:
        assert qmoe.get_backend("cuda") == qmoe.available_backends("cuda")[0] == "triton"
    with qmoe.use_backend("torch"):
        assert qmoe.get_backend("cuda") == qmoe.get_backend("mps") == "torch"
