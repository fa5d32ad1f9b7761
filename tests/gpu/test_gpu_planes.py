"""The packed instructions that decode weights, and their plain twins, on every 16-bit word."""

import ptx
import pytest
import torch
import triton
import triton.language as tl

from qmoe.formats import CODINGS
from qmoe.kernels.triton._launch import await_inputs, launch
from qmoe.kernels.triton.fast import _planes
from qmoe.kernels.triton.fast._planes import decode_words

FORMATS = {"int4": "int4", "fp4": "mxfp4", "int8": "int8", "fp8": "fp8"}


def every_word(coding):
    """Each word in both halves of a register, and what its planes should be."""
    words = torch.randperm(1 << 16).to(torch.int16)
    words, stored = torch.cat([words, words.roll(1)]), CODINGS[FORMATS[coding]]
    scale = (torch.randn(len(words)) * 2.0 ** torch.randint(-20, 20, words.shape)).bfloat16()
    offset = torch.randint(-120, 120, words.shape).bfloat16() if coding == "int4" else None
    codes = words.view(stored.storage).view(-1, 2)
    values = stored.decode(stored.unpack(codes, 16 // stored.bits)).T
    if coding == "fp8":  # whose NaN reads as the next number after its largest
        values = values.where(~values.isnan(), 480.0 * codes.view(torch.int8).T.sign())
    return words, scale, offset, values if offset is None else values + offset


@pytest.mark.parametrize("coding", FORMATS)
def test_the_instructions_decode_every_word(coding):
    words, scale, offset, values = every_word(coding)
    more = {"int4": lambda: [scale, offset - 136], "fp4": lambda: [scale]}.get(coding, list)()
    planes = ptx.evaluate(getattr(_planes, coding.upper()).value, len(values), words, *more)
    assert torch.equal(torch.stack(planes), (values * scale if more else values).bfloat16())


@triton.jit
def _decode(out, words, scale, offset, CODING: tl.constexpr, PLANES: tl.constexpr):
    await_inputs()
    i, count = tl.program_id(0) * 2048 + tl.arange(0, 2048), tl.num_programs(0) * 2048
    shift = None if offset is None else tl.load(offset + i)
    planes = decode_words(tl.load(words + i), tl.load(scale + i), shift, CODING)
    for j in tl.static_range(PLANES):
        tl.store(out + j * count + i, planes[j])


@pytest.mark.parametrize("coding", FORMATS)
def test_a_kernel_decodes_every_word(running, coding):
    """That is the instructions on a card, and their twin in the interpreter."""
    *inputs, values = every_word(coding)
    out = running.put(torch.empty(values.shape, dtype=torch.bfloat16))
    launch(_decode, (values.shape[1] // 2048,), out, *running.put(inputs), coding, len(values))
    assert torch.equal(out.cpu(), (values * inputs[1]).bfloat16())
