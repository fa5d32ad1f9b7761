"""The transformers integration. Importing it registers the quantizer and rules for experts."""

from transformers.utils import is_peft_greater_or_equal

from qmoe.hf import _conversions, _patches, _quantizer
from qmoe.hf._config import QmoeConfig
from qmoe.hf._load import from_pretrained

__all__ = ["QmoeConfig", "from_pretrained"]

_quantizer.register()
_conversions.register()
_patches.apply()
if is_peft_greater_or_equal("0.22"):  # False if it is not installed
    from qmoe.hf import _peft

    _peft.register()
