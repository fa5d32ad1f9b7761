"""transformers' models on qmoe's layers. Importing it lets transformers open qmoe's folders."""

from transformers.utils import is_peft_greater_or_equal

from qmoe.hf import _attention, _conversions, _decoding, _patches, _quantizer
from qmoe.hf._config import QmoeConfig
from qmoe.hf._decoding import capture_status
from qmoe.hf._load import from_pretrained

# isort: split
# For qmoe's other packages. Only `__all__` is public.
from qmoe.hf._continuation import Continuation
from qmoe.hf._save import save_model

__all__ = ["QmoeConfig", "capture_status", "from_pretrained"]

_quantizer.register()
_attention.register()
_decoding.register()
_conversions.register()
_patches.apply()
if is_peft_greater_or_equal("0.22"):  # False if it is not installed
    from qmoe.hf import _peft

    _peft.register()
