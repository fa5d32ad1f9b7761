"""Evaluating the few PTX instructions that decode weights, by NVIDIA's definitions of them."""

import re

import torch

WORD = 0xFFFFFFFF


def halves(register):
    """The two bf16 in each 32-bit register, the low one first."""
    return register.to(torch.int32).view(torch.bfloat16)


def packed(values):
    """Pairs of 16-bit values as registers."""
    return values.contiguous().view(torch.int32).long() & WORD


def fma(a, b, c):
    """fp64 holds the product exactly, and the sum too wherever these kernels add."""
    a, b, c = (halves(x).double() for x in torch.broadcast_tensors(a, b, c))
    return packed((a * b + c).bfloat16())


def lop3(a, b, c, table):
    result = torch.zeros_like(a)
    for row in (row for row in range(8) if int(table) >> row & 1):
        result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return result


INSTRUCTIONS = {
    "mov.b32": lambda a: a,
    "and.b32": torch.bitwise_and,
    "shl.b32": torch.bitwise_left_shift,
    "shr.u32": torch.bitwise_right_shift,
    "mul.lo.u32": torch.mul,
    "lop3.b32": lop3,
    "fma.rn.bf16x2": fma,
}


def evaluate(source, outputs, *inputs):
    """The bf16 results of inline assembly whose 16-bit inputs are packed in twos."""
    registers = {f"${outputs + i}": packed(values) for i, values in enumerate(inputs)}
    for name, operands in re.findall(r"([\w.]+) ([^;]+);", source):
        if name != ".reg":
            target, *sources = operands.split(", ")
            values = [
                torch.tensor([int(s, 0)]) if s[0].isdigit() else registers[s] for s in sources
            ]
            registers[target] = INSTRUCTIONS[name](*values) & WORD
    return [halves(registers[f"${i}"]) for i in range(outputs)]
