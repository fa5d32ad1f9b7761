"""The Triton kernels: on a GPU if there is one, else in the interpreter, or only compiled."""

import importlib.util

import pytest

collect_ignore_glob = [] if importlib.util.find_spec("triton") else ["test_*.py"]


@pytest.fixture
def card(request):
    import cards

    if architecture := request.config.getoption("compile_for"):
        return cards.Compiler(architecture)
    return cards.Real() if cards.torch.cuda.is_available() else cards.Interpreter()


@pytest.fixture
def running(card):
    """For tests that need a kernel's own results, and stay on the card throughout."""
    if not card.runs:
        pytest.skip("nothing runs with --compile-for")
    with card.active():
        yield card
