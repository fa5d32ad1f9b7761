import gc
import os
import shutil

import pytest
import torch
from hypothesis import HealthCheck, settings
from support import emulation
from support.helpers import FIXTURES

import qmoe

settings.register_profile(
    "qmoe",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=150,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("qmoe")


def pytest_addoption(parser):
    parser.addoption("--backend", help="the kernels to test, emulated if this processor lacks them")
    parser.addoption(
        "--compile-for",
        type=int,
        metavar="SM",
        help="in tests/gpu, compile the kernels for this architecture, such as 90, and run none",
    )


def pytest_report_header(config):
    return f"qmoe backend: {qmoe.get_backend()}, {config.how_it_runs}"


def pytest_configure(config):
    if config.getoption("numprocesses", None):
        # The workers inherit these. Each has one core, and a spinning thread would take another's.
        os.environ |= {"OMP_NUM_THREADS": "1", "OMP_WAIT_POLICY": "PASSIVE"}
    name = config.getoption("backend")
    config.how_it_runs = emulation.make_default(name) if name else "natively"
    # Triton reads this when it is imported, which torch and transformers may do at any time.
    interpret = not (torch.cuda.is_available() or config.getoption("compile_for"))
    os.environ["TRITON_INTERPRET"] = str(int(interpret))


def pytest_collection_finish():
    # Otherwise each full collection walks all of torch, transformers and the collected tests.
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings report leaks at exit


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        names = [qmoe.get_backend()] + ([] if metafunc.config.getoption("backend") else ["torch"])
        metafunc.parametrize("backend", dict.fromkeys(names), indirect=True)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def backend(request):
    with qmoe.use_backend(request.param):
        yield request.param


@pytest.fixture
def copy(tmp_path):
    """A checkpoint fixture by name, to edit."""
    return lambda name: shutil.copytree(FIXTURES / name, tmp_path / name)


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A float GraniteMoE checkpoint with a tokenizer, as transformers writes it. Read only."""
    from support.tiny import write_checkpoint

    return write_checkpoint(tmp_path_factory.mktemp("tiny"))
