"""Finding the compiled library, lending it torch's thread pool, and calling it."""

import ctypes
import functools
import zlib
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import torch

_HERE = Path(__file__).parent
_BAD_VALUE, _OUT_OF_MEMORY = 1, 2


class BadValueError(ValueError):
    """A kernel refused an index that is out of range, or a weight that is not finite."""


class _UnavailableError(Exception):
    pass


@functools.cache
def why_unavailable() -> str | None:
    try:
        load()
    except _UnavailableError as error:
        return str(error)
    except (OSError, AttributeError) as error:
        return f"its kernels failed to load ({error})"
    return None


@functools.cache
def load() -> ctypes.CDLL:
    # The whole library is compiled for AVX2, so this has to be known before any of it runs.
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        raise _UnavailableError(
            "its kernels need AVX2, which torch does not find on this processor"
        )
    built = [path for end in EXTENSION_SUFFIXES if (path := _HERE / f"_avx2{end}").exists()]
    if not built:
        raise _UnavailableError("its kernels were not built (reinstall with a C++17 compiler)")

    library = ctypes.CDLL(str(built[0]))
    library.qmoe_api_checksum.restype = ctypes.c_uint32
    # An editable install can outlive its sources, and a changed struct would be misread.
    if library.qmoe_api_checksum() != zlib.crc32((_HERE / "src" / "api.h").read_bytes()):
        raise _UnavailableError("its kernels were built from other sources (reinstall it)")

    pool = ctypes.CDLL(_torch_cpu_library())
    library.qmoe_use_pool(pool.torch_parallel_for, pool.torch_get_num_threads)
    return library


def run(kernel: str, arguments: bytes) -> None:
    if status := getattr(load(), kernel)(arguments):
        if status == _BAD_VALUE:
            raise BadValueError(f"{kernel}: a value is out of range")
        if status == _OUT_OF_MEMORY:
            raise MemoryError(f"{kernel}: out of memory")
        raise RuntimeError(f"{kernel} failed")


def _torch_cpu_library() -> str:
    for name in ("libtorch_cpu.so", "libtorch_cpu.dylib", "torch_cpu.dll"):
        if (path := Path(torch.__file__).parent / "lib" / name).exists():
            return str(path)
    return torch._C.__file__  # a distribution's torch: symbols are found through its dependencies
