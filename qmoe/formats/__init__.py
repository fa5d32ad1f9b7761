"""How weights are coded: schemes, packing and data-free rounding."""

from qmoe.formats._minifloats import decode_hifloat8, encode_hifloat8
from qmoe.formats._packing import pack_int4, unpack_int4
from qmoe.formats._scheme import Scheme
from qmoe.formats._weight import QuantWeight

# isort: split
# For qmoe's other packages. Only `__all__` is public.
from qmoe.formats._codings import BLOCK, CODINGS, FP8_BLOCK
from qmoe.formats._compensation import compensate
from qmoe.formats._minifloats import FP8_MAX, HIFLOAT8_FINEST, decode_e2m1, decode_e8m0
from qmoe.formats._packing import join_nibbles, split_nibbles, words_to_bytes
from qmoe.formats._rounding import round_into, row_scales
from qmoe.formats._update import Moments, with_update
from qmoe.formats._weight import (
    TENSORS,
    Weight,
    byte_codes,
    channel_scales,
    codes_of,
    copy_into,
    element_of,
    group_width,
    in_features,
    layout,
    map_tensors,
    maps_input,
    out_features,
    packing_of,
    restacked,
    shifted_codes,
    tensor_specs,
    tensors_of,
)

__all__ = [
    "QuantWeight",
    "Scheme",
    "decode_hifloat8",
    "encode_hifloat8",
    "pack_int4",
    "unpack_int4",
]
