"""The C++ kernels in src/, and their binding."""

__all__: list[str] = []
