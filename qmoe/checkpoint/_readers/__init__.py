"""One small reader for each format on disk, and telling which a checkpoint has."""

import re
from collections.abc import Callable
from pathlib import Path

from qmoe._runtime.aliases import Json
from qmoe.checkpoint._readers.awq import Awq
from qmoe.checkpoint._readers.base import Reader, option
from qmoe.checkpoint._readers.compressed import CompressedTensors
from qmoe.checkpoint._readers.fp8 import Fp8
from qmoe.checkpoint._readers.gpt_oss import GptOssMxfp4
from qmoe.checkpoint._readers.gptq import Gptq
from qmoe.checkpoint._readers.modelopt import ModelOpt
from qmoe.checkpoint._readers.modelslim import ModelSlim
from qmoe.checkpoint._readers.native import Native
from qmoe.checkpoint._source import CONFIG, QUANTIZATION_FILES, read_json


def _auto_round(options: Json) -> Reader:
    """It borrows a layout. Of its names for GPTQ's, only the first means v1's zero points."""
    names = ["auto_round:auto_gptq", "auto_round:gptqmodel", "auto_round", "auto_round:auto_awq"]
    packing = option(options, "packing_format", names)
    option(options, "act_bits", [16], 16)
    if packing == names[3]:
        return Awq(options)
    return Gptq(
        options
        | {"format": None, "checkpoint_format": "gptq" if packing == names[0] else "gptq_v2"}
    )


_READERS: dict[str, Callable[[Json], Reader]] = {
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "mxfp4": GptOssMxfp4,
    "gptq": Gptq,
    "awq": Awq,
    "auto-round": _auto_round,
    "modelopt": ModelOpt,
    "msmodelslim": ModelSlim,
    "qmoe": Native,
}


def find_reader(folder: Path, config: Json) -> tuple[str | None, Reader | None]:
    """The checkpoint's method and its reader; None for one that is not quantized."""
    origin, method, options = CONFIG, None, {}
    for pattern, its_method in QUANTIZATION_FILES.items():
        if path := min(folder.glob(pattern), default=None):
            origin, method, options = path.name, its_method, read_json(path)
            break
    try:
        # msModelSlim's description outranks a config that it inherited from an fp8 model.
        if method != "msmodelslim" and (inline := _inline_options(config)):
            completes = method == "gptq" == inline.get("quant_method")
            origin, options = CONFIG, (options | inline if completes else inline)
        elif method is None:
            return None, None
        method = option(options, "quant_method", _READERS, method)
        if method == "compressed-tensors" and config.get("qmoe", {}).get("format_version", 1) > 1:
            # Published files declare FP8 activations in the same words, and stay in float.
            return method, CompressedTensors(options, fp8_activations=True)
        return method, _READERS[method](options)
    except ValueError as error:
        raise ValueError(f"{origin}: {error}") from error
    except (AttributeError, LookupError, TypeError, re.error) as error:
        raise ValueError(f"{origin}: its quantization options are malformed ({error!r})") from error


def _inline_options(config: Json) -> Json | None:
    options = config.get("quantization_config") or config.get("compression_config")
    return options or (config.get("text_config") or {}).get("quantization_config")
