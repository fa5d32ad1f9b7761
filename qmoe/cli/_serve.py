"""`qmoe serve`."""

import importlib.util
from argparse import Namespace


def serve(args: Namespace) -> None:
    """Run transformers' OpenAI-compatible server, with the model on qmoe's layers."""
    if not all(map(importlib.util.find_spec, ("transformers", "fastapi", "uvicorn", "openai"))):
        raise ImportError("serving needs transformers' server: install qmoe with its serve extra")
    from qmoe.cli._server import run_server

    run_server([args.model, "--host", "127.0.0.1", *args.options])  # a later --host wins
