"""Finding in one call to C++ that some Python objects and tensors are as they were."""

from __future__ import annotations

import ctypes
import functools
import gc
import struct
from array import array
from collections.abc import Sequence

from torch import Tensor

from qmoe.kernels.cpu import _library as library

_IMPL = "_cdata"  # the address of a tensor's C++ part
_TRAVERSE = 71  # Py_tp_traverse, of Python's stable interface
_slot_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(
    ("PyType_GetSlot", ctypes.pythonapi)
)


@functools.cache
def _lent_functions() -> list[int | None]:
    python, torch = ctypes.pythonapi, library.torch_library()
    functions = (
        *(python.PyObject_GetAttr, python.PyLong_AsVoidPtr, python.Py_DecRef),
        *(torch.aoti_torch_get_data_ptr, torch.aoti_torch_get_numel),
        torch.aoti_torch_is_contiguous,
    )
    return [ctypes.cast(function, ctypes.c_void_p).value for function in functions]


class Fingerprint:
    """The identities of each object's `gc.get_referents`, and where each tensor's values lie.

    Args:
        objects: of types that the collector follows, such as dicts and instances of classes.
    """

    def __init__(self, objects: Sequence[object], tensors: Sequence[Tensor]) -> None:
        self.tensors, self._alive = tensors, [*objects]  # so that no other object gets their ids
        self._tables = of_objects, of_referents, of_tensors = array("Q"), array("Q"), array("Q")
        for value in objects:
            self._alive += (own := gc.get_referents(value))
            of_objects.extend((id(value), _slot_of(type(value), _TRAVERSE), len(own)))
            of_referents.extend(map(id, own))
        for t in tensors:
            of_tensors.extend((id(t), t._cdata, t.data_ptr(), t.numel(), t.is_contiguous()))
        tables = [table.buffer_info()[0] for table in self._tables]
        fields = *tables, len(objects), len(tensors), id(_IMPL), *_lent_functions()
        self._arguments = struct.pack(f"{len(fields)}Q", *fields)
        # Unlike the kernels, it must keep the interpreter's lock.
        self._check = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_char_p)(
            ("qmoe_fingerprint", library.load(library.BASELINE))
        )

    @staticmethod
    def available() -> bool:
        return library.why_unavailable(library.BASELINE) is None

    def holds(self) -> bool:
        return not self._check(self._arguments)
