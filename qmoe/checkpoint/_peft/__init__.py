"""PEFT's folders of LoRA adapters. Neither PEFT nor transformers is imported."""

from qmoe.checkpoint._peft.folder import PEFT_PREFIX, SMOOTHING_KEY, find_peft
from qmoe.checkpoint._peft.read import read_peft
from qmoe.checkpoint._peft.write import write_peft

__all__ = ["PEFT_PREFIX", "SMOOTHING_KEY", "find_peft", "read_peft", "write_peft"]
