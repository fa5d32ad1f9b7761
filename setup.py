"""Builds the CPU kernels. The package's metadata is in setup.cfg."""

import os
import platform
import zlib
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("qmoe/kernels/cpu/src")
FLAGS = {
    "msvc": ["/std:c++17", "/O2", "/EHsc", "/arch:AVX2"],
    # Python's own -fwrapv is undone because it hinders the loop optimizer.
    "unix": "-std=c++17 -O3 -g0 -fno-wrapv -fvisibility=hidden -mavx2 -mfma -mf16c".split(),  # noqa: SIM905
}


class BuildKernels(build_ext):
    """Builds a plain shared library, which ctypes loads only on a processor that can run it."""

    def build_extension(self, ext: Extension) -> None:
        extra = os.environ.get("QMOE_CXXFLAGS", "").split()
        ext.extra_compile_args = FLAGS.get(self.compiler.compiler_type, FLAGS["unix"]) + extra
        ext.extra_link_args = extra
        super().build_extension(ext)

    def get_export_symbols(self, ext: Extension) -> list[str]:
        return []  # there is no PyInit function


kernels = Extension(
    "qmoe.kernels.cpu._avx2",
    sources=sorted(path.as_posix() for path in SOURCES.glob("*.cpp")),
    depends=sorted(path.as_posix() for path in SOURCES.glob("*.h")),
    define_macros=[("QMOE_API_CHECKSUM", f"{zlib.crc32((SOURCES / 'api.h').read_bytes())}u")],
    py_limited_api=True,
    optional=True,  # without a compiler the package runs on its PyTorch definitions
)

setup(
    ext_modules=[kernels] if platform.machine().lower() in ("x86_64", "amd64") else [],
    cmdclass={"build_ext": BuildKernels},
)
