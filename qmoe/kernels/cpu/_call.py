"""Packing a struct of src/api.h, field by field, and making the call."""

import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from qmoe.kernels._arguments import as_rows
from qmoe.kernels._backend import current_library
from qmoe.kernels.cpu import _library as library
from qmoe.kernels.cpu._tape import recording

# The enum DType. Bytes and words can stand for several of its members, so callers name those.
_MEMBERS = "f32 f16 bf16 int8 int4 int32 int64 int4_signed fp4 fp8 hif8 e8m0 table4 table3 table2"
DTYPES: dict[torch.dtype | str, int] = {name: i for i, name in enumerate(_MEMBERS.split())}
DTYPES |= {
    torch.float32: DTYPES["f32"],
    torch.float16: DTYPES["f16"],
    torch.bfloat16: DTYPES["bf16"],
    torch.float8_e4m3fn: DTYPES["fp8"],
    torch.int8: DTYPES["int8"],
    torch.int32: DTYPES["int32"],
    torch.int64: DTYPES["int64"],
}


class Call:
    """A struct in the making."""

    __slots__ = ("fields", "tensors")

    def __init__(self, *arrays: Tensor | None, bytes_are: str = "int4") -> None:
        self.fields: list[int] = []
        self.tensors: list[Tensor] = []  # keeps contiguous copies alive too
        self.arrays(arrays, bytes_are)

    def arrays(self, tensors: Sequence[Tensor | None], bytes_are: str = "int4") -> None:
        for tensor in tensors:
            if tensor is None:
                self.fields += (0, 0)
            else:
                dtype = tensor.dtype
                self.array(tensor, bytes_are if dtype == torch.uint8 else dtype)

    def array(self, tensor: Tensor, dtype: torch.dtype | str) -> None:
        self._point_to(tensor.contiguous(), dtype)

    def rows(self, tensor: Tensor | None, dims: int = 1) -> None:
        """The struct Strided, of floats. The last `dims` dimensions make a row."""
        if tensor is None:
            self.fields += (0, 0, 0)
        else:
            tensor, pitch = as_rows(tensor, dims)
            self._point_to(tensor, tensor.dtype)
            self.fields.append(pitch)

    def stepped(self, tensor: Tensor, steps: Sequence[int]) -> None:
        """The struct Stepped."""
        self._point_to(tensor, tensor.dtype)
        self.fields += steps

    def _point_to(self, tensor: Tensor, dtype: torch.dtype | str) -> None:
        self.tensors.append(tensor)
        if not (address := tensor.data_ptr()) and tensor.numel():
            raise ValueError(f"a {list(tensor.shape)} tensor has had its storage freed")
        self.fields += (address, DTYPES[dtype])

    def run(self, kernel: str, *sizes: int, reals: Sequence[float] = ()) -> None:
        """`sizes` and then `reals` close the struct."""
        layout = f"{len(self.fields) + len(sizes)}q{len(reals)}d"
        packed = struct.pack(layout, *self.fields, *sizes, *reals)
        if (tape := recording.get()) is None:
            library.run(current_library(), kernel, packed)
        else:
            tape.append(kernel, packed, self.tensors)
