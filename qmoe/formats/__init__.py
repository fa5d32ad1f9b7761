"""How weights are coded: schemes, packing and data-free rounding."""

from qmoe.formats._packing import pack_int4, unpack_int4
from qmoe.formats._scheme import Scheme
from qmoe.formats._weight import QuantWeight

__all__ = ["QuantWeight", "Scheme", "pack_int4", "unpack_int4"]
