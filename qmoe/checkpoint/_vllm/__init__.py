"""Folders for vLLM. What it takes is as of its release 0.36, on NVIDIA's GPUs."""

from qmoe.checkpoint._vllm.export import export_for_vllm
from qmoe.checkpoint._vllm.planning import check_packed_for_target, overrides_for_target
from qmoe.checkpoint._vllm.rules import is_vllm

__all__ = ["check_packed_for_target", "export_for_vllm", "is_vllm", "overrides_for_target"]
