"""The transformers integration. Importing it registers the quantizer and Granite's conversions."""

from qmoe.hf import _granite, _quantizer
from qmoe.hf._config import QmoeConfig

__all__ = ["QmoeConfig"]

_quantizer.register()
_granite.register()
