"""Reading and writing models. Only safetensors and JSON are ever read."""

from qmoe.checkpoint._adapters import load_lora, save_lora
from qmoe.checkpoint._load import load
from qmoe.checkpoint._save import save
from qmoe.checkpoint._weights import load_weights, save_weights

__all__ = ["load", "load_lora", "load_weights", "save", "save_lora", "save_weights"]
