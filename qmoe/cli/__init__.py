"""The `qmoe` command."""

from qmoe.cli._main import main

__all__ = ["main"]
