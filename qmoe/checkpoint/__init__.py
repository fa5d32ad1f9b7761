"""Reading and writing models. Only safetensors and JSON are ever read."""

from qmoe.checkpoint._adapters import load_lora, save_lora
from qmoe.checkpoint._convert import convert
from qmoe.checkpoint._load import load
from qmoe.checkpoint._save import save
from qmoe.checkpoint._size import plan_size
from qmoe.checkpoint._weights import load_weights, save_weights

# isort: split
# For qmoe's other packages. Only `__all__` is public.
from qmoe.checkpoint._caveats import GUARD, GUARD_KEY, MISREADING
from qmoe.checkpoint._checkpoint import (
    Checkpoint,
    find_checkpoint,
    find_model,
    is_hub_name,
    is_quantized,
    local_folder,
    read_config,
    read_side_files,
)
from qmoe.checkpoint._contents import alternating
from qmoe.checkpoint._convert import check_destination
from qmoe.checkpoint._folder import listing_of, processor_files, weight_files
from qmoe.checkpoint._load import open_decoder, saved_dtype
from qmoe.checkpoint._matrix import Fusion, Matrix
from qmoe.checkpoint._peft import PEFT_PREFIX, SMOOTHING_KEY, find_peft
from qmoe.checkpoint._readers import find_reader
from qmoe.checkpoint._readers.base import Stored
from qmoe.checkpoint._readers.native import MMAP
from qmoe.checkpoint._save import check_has_values, check_no_adapters, stamp, write_checkpoint
from qmoe.checkpoint._saved_adapters import warn_of_smoothing
from qmoe.checkpoint._schemes import (
    ACTIVATIONS,
    check_activations,
    check_as_wanted,
    finished,
    warn_of_expansion,
    with_activations,
)
from qmoe.checkpoint._source import (
    CONFIG,
    GENERATION_CONFIG,
    QUANTIZATION_FILES,
    parse_json,
    read_json,
)
from qmoe.checkpoint._spare import prediction_layers
from qmoe.checkpoint._stacks import SPELLINGS, for_kernels, locate, stacked
from qmoe.checkpoint._stop_tokens import read_stop_tokens
from qmoe.checkpoint._summary import Part, summarize
from qmoe.checkpoint._targets import check_target
from qmoe.checkpoint._tensors import name_some
from qmoe.checkpoint._vllm import check_packed_for_target, overrides_for_target
from qmoe.checkpoint._whole_stacks import is_whole_stack, open_stack, whole_stack
from qmoe.checkpoint._writer import Writer

__all__ = [
    "convert",
    "load",
    "load_lora",
    "load_weights",
    "plan_size",
    "save",
    "save_lora",
    "save_weights",
]
