"""How weights are coded: schemes, packing and data-free rounding."""

from qmoe.formats._minifloats import decode_hifloat8, encode_hifloat8
from qmoe.formats._packing import pack_int4, unpack_int4
from qmoe.formats._scheme import Scheme
from qmoe.formats._weight import QuantWeight

__all__ = [
    "QuantWeight",
    "Scheme",
    "decode_hifloat8",
    "encode_hifloat8",
    "pack_int4",
    "unpack_int4",
]
