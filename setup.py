"""Builds the CPU kernels, a library per instruction set. The metadata is in setup.cfg."""

import copy
import os
import platform
import sys
import sysconfig
import zlib
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("qmoe/kernels/cpu/src")

# Options for GCC and Clang, then for MSVC. Python's -fwrapv would hinder the loop optimizer.
COMMON = "-std=c++17 -O3 -g0 -fno-wrapv -fvisibility=hidden", "/std:c++17 /O2 /EHsc"
X86 = {
    "avx2": ("-mavx2 -mfma -mf16c", "/arch:AVX2"),
    "avxvnni": ("-mavx2 -mfma -mf16c -mavxvnni", "/arch:AVX2"),
    "avx512": ("-mfma -mf16c -mavx512f -mavx512bw -mavx512dq -mavx512vnni", "/arch:AVX512"),
}
ARM = {"neon": ("-march=armv8.2-a+dotprod", "/arch:armv8.2")}
MACHINES = {"x86_64": "x86_64", "amd64": "x86_64", "aarch64": "arm64", "arm64": "arm64"}


def machine() -> str:
    """The processor that is built for. A macOS Python for several gets kernels for this one."""
    for target in (os.environ.get("ARCHFLAGS", ""), sysconfig.get_platform(), platform.machine()):
        found = {MACHINES[word] for word in MACHINES if word in target.lower()}
        if len(found) == 1:
            return found.pop()
    return ""


class BuildKernels(build_ext):
    """Builds plain shared libraries, which ctypes loads only on a processor that can run them."""

    def build_extensions(self) -> None:
        self.msvc = self.compiler.compiler_type == "msvc"
        self.parallel = self.parallel or not self.msvc  # which sets itself up on first use
        super().build_extensions()

    def build_extension(self, ext: Extension) -> None:
        name = ext.name.rpartition("._")[2]
        extra = os.environ.get("QMOE_CXXFLAGS", "").split()
        extra += ["-arch", machine()] if sys.platform == "darwin" else []
        options = f"{COMMON[self.msvc]} {(X86 | ARM)[name][self.msvc]}"
        ext.extra_compile_args, ext.extra_link_args = options.split() + extra, extra
        own = copy.copy(self)  # the libraries share their sources, but not their object files
        own.build_temp = os.path.join(self.build_temp, name)
        build_ext.build_extension(own, ext)

    def get_export_symbols(self, ext: Extension) -> list[str]:
        return []  # there is no PyInit function


def kernels(name: str) -> Extension:
    checksum = zlib.crc32((SOURCES / "api.h").read_bytes())
    return Extension(
        f"qmoe.kernels.cpu._{name}",
        sources=sorted(path.as_posix() for path in SOURCES.glob("*.cpp")),
        depends=sorted(path.as_posix() for path in SOURCES.glob("*.h")),
        define_macros=[("QMOE_API_CHECKSUM", f"{checksum}u"), (f"QMOE_{name.upper()}", "1")],
        py_limited_api=True,
        optional=True,  # what a compiler cannot build, a slower backend stands in for
    )


names = list({"x86_64": X86, "arm64": ARM}.get(machine(), {}))
if wanted := os.environ.get("QMOE_BUILD", "").replace(",", " ").split():
    if unknown := set(wanted) - set(names):
        sys.exit(f"QMOE_BUILD: expected some of {names}, got {sorted(unknown)}")
    names = wanted

setup(ext_modules=list(map(kernels, names)), cmdclass={"build_ext": BuildKernels})
