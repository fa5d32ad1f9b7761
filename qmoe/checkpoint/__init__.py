"""Reading and writing models. Only safetensors and JSON are ever read."""

from qmoe.checkpoint._adapters import load_lora, save_lora
from qmoe.checkpoint._load import load
from qmoe.checkpoint._save import save
from qmoe.checkpoint._weights import load_weights, save_weights

# isort: split
# For qmoe's other packages. Only `__all__` is public.
from qmoe.checkpoint._checkpoint import (
    Checkpoint,
    find_checkpoint,
    find_model,
    read_config,
    read_side_files,
)
from qmoe.checkpoint._importer import with_activations
from qmoe.checkpoint._load import open_decoder
from qmoe.checkpoint._source import GENERATION_CONFIG, parse_json
from qmoe.checkpoint._summary import Part, summarize
from qmoe.checkpoint._targets import check_target

__all__ = ["load", "load_lora", "load_weights", "save", "save_lora", "save_weights"]
