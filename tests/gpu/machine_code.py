"""Reading a compiled kernel: the signs of known miscompilations, its spills, and its main loop."""

import functools
import re
import subprocess
import tempfile
from typing import NamedTuple

import triton


class Instruction(NamedTuple):
    address: int
    name: str
    operands: list[str]


@functools.cache
def disassembled(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        listing = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "--dump-sass", cubin.name], text=True
        )
    return parse(listing)


def parse(listing):
    lines = re.finditer(r"^\s*/\*(\w+)\*/\s+(?:@\S+\s+)?(\w+)\S*([^;]*);", listing, re.MULTILINE)
    return [Instruction(int(m[1], 16), m[2], m[3].replace(",", " ").split()) for m in lines]


def converts_the_stack_pointer(code):
    """ptxas 12.8 does this to E4M3 codes that a kernel makes and then converts back."""
    return any(i.name == "F2FP" and "R1" in i.operands[1:] for i in code)


def has_a_shallow_product(ttgir):
    """Triton 3.6 gives a product of interleaved bf16 a layout that may be deeper than it is."""
    left = r"(\d+)xbf16, #ttg\.dot_op<\{opIdx = 0,[^}]*kWidth = (\d+)\}>> \*"
    return any(int(depth) < 4 * int(width) for depth, width in re.findall(left, ttgir))


def spills(kernel):
    """Sine and cosine keep a table on the stack for large angles, which is no spill."""
    return "__local_depot" not in kernel.asm["ptx"] and any(
        i.name == "STL" for i in disassembled(kernel)
    )


def reads_too_early(code):
    """A dependent launch may touch no memory before it has waited for the kernel ahead of it."""
    names = [i.name for i in code if i.name in ("ACQBULK", "LDG", "LDGSTS", "STG", "LD", "ST")]
    return names[:1] != ["ACQBULK"]


def faults(kernel, lean=True):
    early = kernel.metadata.launch_pdl and reads_too_early(disassembled(kernel))
    signs = {
        "a conversion reads the stack pointer": converts_the_stack_pointer(disassembled(kernel)),
        "a product is shallower than its layout": has_a_shallow_product(kernel.asm["ttgir"]),
        "it spills registers": lean and spills(kernel),
        "it does not wait for its inputs": early,
    }
    return [sign for sign, seen in signs.items() if seen]


def main_loop(kernel):
    """Of the loop with the most matrix instructions: its length, and their number."""
    code, sizes = disassembled(kernel), []
    for jump in (i for i in code if i.name == "BRA"):
        loop = [i for i in code if int(jump.operands[-1], 16) <= i.address <= jump.address]
        sizes.append((sum(i.name.endswith("MMA") for i in loop), len(loop)))
    return max(sizes)[::-1]
