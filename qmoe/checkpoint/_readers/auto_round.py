"""Intel's auto-round, which borrows the layouts of GPTQ, AWQ, FP8 and compressed-tensors."""

from qmoe._runtime.aliases import Json
from qmoe.checkpoint._readers.awq import Awq
from qmoe.checkpoint._readers.base import Reader, Spec, Stored, Tensors, option, refuse_rotations
from qmoe.checkpoint._readers.compressed import CompressedTensors
from qmoe.checkpoint._readers.fp8 import Fp8
from qmoe.checkpoint._readers.gptq import Gptq
from qmoe.formats import QuantWeight, Scheme

_DEFAULTS: Json = {"bits": 4, "group_size": 128, "sym": True, "data_type": "int"}
_GPTQ_V1 = ("auto_round:auto_gptq", "auto_round:gptq", "auto")
_GPTQ_V2 = ("auto_round:gptqmodel", "auto_round")
_AWQ = ("auto_round:auto_awq", "auto_round:awq")
_FLOAT_PACKINGS = ("auto_round:llm_compressor", "auto_round:fp8", "auto_round:fp8_static")
_INTEGERS = ("int", "int_sym", "int_asym", "int4", "int8")
_FLOATS = ("fp", "fp8", "mx_fp", "mx_fp4", "mx_fp4e2m1", "mx_fp8", "mx_fp8e4m3", "nv_fp", "nv_fp4")


def read_auto_round(options: Json) -> Reader:
    """The reader of the layout that it has borrowed."""
    options = _DEFAULTS | _given(options)
    changes = {key: _given(own) for key, own in options.get("extra_config", {}).items()}
    options["extra_config"] = {k: own for k, own in changes.items() if own.get("bits", 0) < 16}
    floats = option(options, "data_type", [*_INTEGERS, *_FLOATS]) in _FLOATS
    for layer in [options, *(options | own for own in options["extra_config"].values())]:
        refuse_rotations(layer)
        option(layer, "data_type", _FLOATS if floats else _INTEGERS)
        option(layer, "bits", [4, 8])
        if not floats:
            option(layer, "act_bits", [16, 32], 16)
        elif layer.get("act_bits", 16) < 16 and "int" in layer.get("act_data_type", ""):
            option(layer, "act_data_type", _FLOATS)
    if floats:
        option(options, "packing_format", _FLOAT_PACKINGS, _FLOAT_PACKINGS[0])
        return _Floats(options)

    # Before there was a packing_format, the backend named it.
    backend = options.get("backend", "")
    usual = backend if backend.startswith("auto_round:") else _GPTQ_V1[0]
    packing = option(options, "packing_format", [*_GPTQ_V1, *_GPTQ_V2, *_AWQ], usual)
    if packing in _AWQ:
        return Awq(options)
    version = "gptq" if packing in _GPTQ_V1 else "gptq_v2"
    return Gptq(options | {"format": None, "checkpoint_format": version})


def _given(options: Json) -> Json:
    return {key: value for key, value in options.items() if value is not None}


def _fp4_reader(group_size: int) -> Reader:
    weights = {"type": "float", "num_bits": 4, "group_size": group_size}
    group = {"targets": ["Linear"], "weights": weights}
    return CompressedTensors({"format": "naive-quantized", "config_groups": {"all": group}})


class _Floats(Reader):
    """The reader of its FP8, MXFP8, MXFP4 and NVFP4, which a module's tensors tell apart."""

    unneeded = ("input_scale", "input_global_scale")

    def __init__(self, options: Json) -> None:
        size = options["group_size"]
        self._fp8 = Fp8(({"weight_block_size": size} if isinstance(size, list) else {}) | options)
        self._mxfp4, self._nvfp4 = _fp4_reader(32), _fp4_reader(16)

    def _reader(self, stored: Stored) -> Reader:
        if stored.fused and stored.has("weight_packed"):
            raise ValueError(f"{stored.module}: auto-round's fused fp4 stacks are not read")
        if stored.has("weight_global_scale"):
            return self._nvfp4
        return self._mxfp4 if stored.has("weight_packed") else self._fp8

    def scheme(self, stored: Stored) -> Scheme | None:
        return self._reader(stored).scheme(stored)

    def specs(self, stored: Stored, scheme: Scheme, n: int, k: int) -> dict[str, Spec]:
        return self._reader(stored).specs(stored, scheme, n, k)

    def decode(
        self, stored: Stored, tensors: Tensors, scheme: Scheme, n: int, k: int
    ) -> QuantWeight:
        return self._reader(stored).decode(stored, tensors, scheme, n, k)
