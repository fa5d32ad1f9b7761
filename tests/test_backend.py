import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import needs_kernels

import qmoe
from qmoe.kernels.cpu import _library

PROGRAM = """
import sys, torch, qmoe
print("imported", file=sys.stderr)
layer = qmoe.layers.LinearWeightQuant(8, 8, scheme="w4a8")
layer(layer(torch.ones(8)))
print(qmoe.get_backend(), "transformers" in sys.modules or "huggingface_hub" in sys.modules)
"""


def run(folder, **environment):
    environment = {k: v for k, v in os.environ.items() if k != "QMOE_BACKEND"} | environment
    command = [sys.executable, "-W", "always", "-c", PROGRAM]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the kernels are for x86-64")
def test_the_kernels_were_built():
    """A failed build only warns, and the kernel tests would all be skipped."""
    assert "avx2" in qmoe.available_backends() or "need AVX2" in _library.why_unavailable()


@needs_kernels
def test_forcing_a_backend(monkeypatch):
    calls = []
    monkeypatch.setattr(_library, "run", lambda kernel, _: calls.append(kernel))
    with qmoe.use_backend("avx2"):
        with qmoe.use_backend("torch"):
            qmoe.layers.RMSNorm(4)(torch.ones(4))
            assert (qmoe.get_backend(), calls) == ("torch", [])
        qmoe.layers.RMSNorm(4)(torch.ones(4))
        assert (qmoe.get_backend(), calls) == ("avx2", ["qmoe_rms_norm"])
    with pytest.raises(ValueError, match="backend: expected 'avx2' or 'torch', got 'neon'"):
        qmoe.set_backend("neon")


@needs_kernels
@pytest.mark.parametrize("cause", ["need AVX2", "not built", "other sources", "failed to load"])
def test_the_slow_path_runs_and_says_why_once(cause, tmp_path):
    cpu = shutil.copytree(Path(qmoe.__file__).parent, tmp_path / "qmoe") / "kernels" / "cpu"
    [library] = cpu.glob("_avx2*")
    if cause == "not built":
        library.unlink()
    elif cause == "other sources":
        (cpu / "src" / "api.h").write_text("")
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
