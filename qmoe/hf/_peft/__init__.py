"""PEFT's LoRA on packed layers. Only imported if peft is installed."""

from qmoe.hf._peft.patches import register

__all__ = ["register"]
