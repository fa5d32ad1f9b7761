"""The transformers integration. Importing it registers the quantizer and rules for experts."""

from qmoe.hf import _conversions, _quantizer
from qmoe.hf._config import QmoeConfig

__all__ = ["QmoeConfig"]

_quantizer.register()
_conversions.register()
