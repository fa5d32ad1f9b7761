"""Finding the compiled libraries, lending them torch's thread pool, and calling them."""

import ctypes
import functools
import platform
import zlib
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import torch

_HERE = Path(__file__).parent
_BAD_VALUE, _OUT_OF_MEMORY = 1, 2

# Fastest first: what each is called, and the features it needs, under torch's names.
INSTRUCTION_SETS = {
    "avx512": ("AVX-512 VNNI", {"avx512_f", "avx512_bw", "avx512_dq", "avx512_vnni"}),
    "avxvnni": ("AVX-VNNI", {"avx2", "avx_vnni"}),
    "avx2": ("AVX2", {"avx2"}),
    "neon": ("NEON dot products", {"neon", "dot"}),
}
# The one that asks least of this kind of processor, so its absence explains the others'.
BASELINE = "neon" if platform.machine().lower() in ("aarch64", "arm64") else "avx2"


class BadValueError(ValueError):
    """A kernel refused an index that is out of range, or a weight that is not finite."""


class _UnavailableError(Exception):
    pass


@functools.cache
def why_unavailable(name: str) -> str | None:
    try:
        load(name)
    except _UnavailableError as error:
        return str(error)
    except (OSError, AttributeError) as error:
        return f"its kernels failed to load ({error})"
    return None


@functools.cache
def load(name: str) -> ctypes.CDLL:
    # A whole library is compiled for its instructions, so this is checked before any of it runs.
    title, needs = INSTRUCTION_SETS[name]
    if not needs <= _features():
        advice = "" if hasattr(torch.cpu, "get_capabilities") else " (a newer torch detects more)"
        raise _UnavailableError(
            f"its kernels need {title}, which torch does not find on this processor{advice}"
        )
    built = [path for end in EXTENSION_SUFFIXES if (path := _HERE / f"_{name}{end}").exists()]
    if not built:
        raise _UnavailableError("its kernels were not built (reinstall with a C++17 compiler)")
    return open_library(built[0])


def open_library(path: Path) -> ctypes.CDLL:
    library = ctypes.CDLL(str(path))
    library.qmoe_api_checksum.restype = ctypes.c_uint32
    # An editable install can outlive its sources, and a changed struct would be misread.
    if library.qmoe_api_checksum() != zlib.crc32((_HERE / "src" / "api.h").read_bytes()):
        raise _UnavailableError("its kernels were built from other sources (reinstall it)")

    pool = torch_library()
    library.qmoe_use_pool(pool.torch_parallel_for, pool.torch_get_num_threads)
    return library


def run(library: ctypes.CDLL, kernel: str, arguments: bytes) -> None:
    if status := getattr(library, kernel)(arguments):
        if status == _BAD_VALUE:
            raise BadValueError(f"{kernel}: a value is out of range")
        if status == _OUT_OF_MEMORY:
            raise MemoryError(f"{kernel}: out of memory")
        raise RuntimeError(f"{kernel} failed")


def _features() -> set[str]:
    """What the processor has, less what ATEN_CPU_CAPABILITY keeps torch itself from using."""
    level = torch.backends.cpu.get_cpu_capability()
    reported = getattr(torch.cpu, "get_capabilities", lambda: {"avx2": True})()
    barred = () if level == "AVX512" else ("avx512",) if level == "AVX2" else ("avx",)
    return {name for name, present in reported.items() if present and not name.startswith(barred)}


def torch_library() -> ctypes.CDLL:
    for name in ("libtorch_cpu.so", "libtorch_cpu.dylib", "torch_cpu.dll"):
        if (path := Path(torch.__file__).parent / "lib" / name).exists():
            return ctypes.CDLL(str(path))
    # A distribution's torch: symbols are found through its dependencies.
    return ctypes.CDLL(torch._C.__file__)
