"""Folders for vLLM. What it takes is as of its release 0.36, on NVIDIA's GPUs."""

from qmoe.checkpoint._vllm.export import export_for_vllm
from qmoe.checkpoint._vllm.planning import overrides_for_target
from qmoe.checkpoint._vllm.rules import is_vllm

__all__ = ["export_for_vllm", "is_vllm", "overrides_for_target"]
