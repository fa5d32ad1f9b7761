"""`qmoe serve`."""

import importlib.util
from argparse import Namespace

from qmoe.checkpoint import find_checkpoint, is_hub_name


def serve(args: Namespace) -> None:
    """Run transformers' OpenAI-compatible server, with the model on qmoe's layers."""
    if not all(map(importlib.util.find_spec, ("transformers", "fastapi", "uvicorn", "openai"))):
        raise ImportError("serving needs transformers' server: install qmoe with its serve extra")
    options = [option for option in args.options if option != "--mmap"]
    mmap = args.mmap or options != args.options
    if not is_hub_name(args.model.partition("@")[0]):  # the server would call a typo a bad name
        find_checkpoint(args.model, mmap=mmap)
    from qmoe.cli._server import run_server

    run_server([args.model, "--host", "127.0.0.1", *options], mmap)  # a later --host wins
