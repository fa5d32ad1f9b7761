"""One small reader for each format on disk, and telling which a checkpoint has."""

import re
from collections.abc import Callable
from pathlib import Path

from qmoe._runtime.aliases import Json
from qmoe.checkpoint._readers.auto_round import read_auto_round
from qmoe.checkpoint._readers.awq import Awq
from qmoe.checkpoint._readers.base import Reader, option, refuse_rotations
from qmoe.checkpoint._readers.compressed import CompressedTensors
from qmoe.checkpoint._readers.fp8 import Fp8
from qmoe.checkpoint._readers.gpt_oss import GptOssMxfp4
from qmoe.checkpoint._readers.gptq import Gptq
from qmoe.checkpoint._readers.modelopt import ModelOpt
from qmoe.checkpoint._readers.modelslim import ModelSlim
from qmoe.checkpoint._readers.native import Native
from qmoe.checkpoint._source import CONFIG, QUANTIZATION_FILES, read_json

_READERS: dict[str, Callable[[Json], Reader]] = {
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "mxfp8": Fp8,
    "mxfp4": GptOssMxfp4,
    "gptq": Gptq,
    "awq": Awq,
    "auto-round": read_auto_round,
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
            inline = inline | {"quant_method": _method_of(inline) or method}
            completes = method == inline["quant_method"]
            origin, options = CONFIG, (options | inline if completes else inline)
        refuse_rotations({"spinquant_config": config.get("spinquant_config")} | options)
        if method is None and not options:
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


def _method_of(options: Json) -> str | None:
    """ModelOpt's earlier releases name no method, and vLLM has several names for it."""
    method = options.get("quant_method") or ("modelopt" if "quant_algo" in options else None)
    return "modelopt" if str(method).startswith("modelopt") else method


def _inline_options(config: Json) -> Json | None:
    options = config.get("quantization_config") or config.get("compression_config")
    return options or (config.get("text_config") or {}).get("quantization_config")
