"""Reading and writing models. Only safetensors and JSON are ever read."""

from qmoe.checkpoint._load import load
from qmoe.checkpoint._save import save
from qmoe.checkpoint._weights import load_weights, save_weights

__all__ = ["load", "load_weights", "save", "save_weights"]
