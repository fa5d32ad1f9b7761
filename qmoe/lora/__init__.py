"""LoRA on a whole model. `qmoe.save_lora` and `qmoe.load_lora` write and read the adapters."""

from qmoe.lora._adapt import add_lora, remove_lora

# isort: split
# For qmoe's other packages. Only `__all__` is public.
from qmoe.lora._adapt import adaptable, adaptable_routers, adapter_for, adapters_of, install
from qmoe.lora._peft_layout import add_peft_low_rank, experts_from_peft, experts_to_peft
from qmoe.lora._targets import SHARE, SPELLINGS

__all__ = ["add_lora", "remove_lora"]
