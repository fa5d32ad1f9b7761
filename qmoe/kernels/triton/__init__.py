"""The Triton kernels, for NVIDIA GPUs. `_ops.py` lists them."""

__all__: list[str] = []
