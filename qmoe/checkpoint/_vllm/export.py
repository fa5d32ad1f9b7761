"""Changing a checkpoint's contents and config to the forms that vLLM reads."""

import contextlib
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from qmoe._runtime.aliases import Json
from qmoe.checkpoint._contents import Contents
from qmoe.checkpoint._matrix import check_values, errors_in
from qmoe.checkpoint._spill import Gather
from qmoe.checkpoint._vllm.rules import Layer, check_layers, stays_float
from qmoe.checkpoint._writer import Writer, has_square_blocks, is_expert
from qmoe.formats import QuantWeight, byte_codes
from qmoe.models import FAMILIES

_UP = {"gate_proj": "up_proj", "w1": "w3"}
_OPENAI_FLOATS = (
    "model.layers.*.self_attn",
    "model.layers.*.mlp.router",
    "model.embed_tokens",
    "lm_head",
)


def export_for_vllm(
    contents: Contents,
    config: Json,
    floats: Sequence[str],
    added_biases: Sequence[str],
    gather: Gather,
) -> tuple[Contents, Writer, Json]:
    """The same model as vLLM takes it, its writer and its config; or else an error.

    Args:
        contents: are used up.
        floats: the linear modules that are not quantized.
        gather: for the tensors that are made here.
    """
    model_type = config["model_type"]
    quantized = {name: w for name, w in contents.items() if isinstance(w, QuantWeight)}
    layers = {name: Layer(None, 0, 0) for name in floats}
    layers |= {name: Layer(w.scheme, *w.shape) for name, w in quantized.items()}
    check_layers(model_type, layers)
    if added_biases:
        raise ValueError(
            f"target: vLLM would leave out the bias that {added_biases[0]} has and its family "
            "lacks; start from the float checkpoint"
        )

    expanded = [name for name in quantized if stays_float(model_type, name)]
    for name in expanded:
        del contents[name]
        contents |= gather([(f"{name}.weight", _checked(name, quantized.pop(name)).dequantize())])
    config = dict(_spelled_out(config))
    if model_type == "gpt_oss" and quantized:
        openai = {"quant_method": "mxfp4", "modules_to_not_convert": list(_OPENAI_FLOATS)}
        quantized.clear()  # so that each is freed once it is in its stack
        return _as_openai(contents, gather), Writer({}), config | {"quantization_config": openai}

    writer = Writer(quantized, unpacked_int8=True)
    if misfit := writer.obstacle or next(_misfits(quantized), None):
        raise ValueError(
            f"target: {misfit}, which vLLM cannot follow; quantize the float checkpoint instead"
        )
    config.pop("quantization_config", None)
    if quantized:
        options = writer.config([*floats, *expanded])
        if model_type == "minimax_m2":  # vLLM looks its experts up under another name
            for group in options["config_groups"].values():
                own = [target for target in group["targets"] if "block_sparse_moe" in target]
                group["targets"] += [target.replace("block_sparse_moe", "mlp") for target in own]
        config = config | {"quantization_config": options}
    return contents, writer, config


def _spelled_out(config: Json) -> Json:
    """With the keys that transformers takes for granted, and vLLM does not."""
    family = FAMILIES.get(config["model_type"])
    if family and not family.wrapper_of(config):
        with contextlib.suppress(ValueError):  # a variant that only transformers has
            return family.required | family.write_config(family.read_config(config), config)
    warnings.warn(
        f"target: the schemes suit vLLM, but qmoe does not know how it names and joins the layers "
        f"of this {config['model_type']} model, so compare its output there with the model's",
        stacklevel=5,
    )
    return config


def _checked(name: str, weight: QuantWeight) -> QuantWeight:
    with errors_in(name):
        check_values(weight)
    return weight


def _misfits(weights: dict[str, QuantWeight]) -> Iterator[str]:
    """What a checkpoint may have brought, though qmoe's own rounding never makes it."""
    for name, weight in weights.items():
        scheme, (module, _, part) = weight.scheme, name.rpartition(".")
        if scheme.coding.square_groups and scheme.group_size and not has_square_blocks(weight):
            yield f"{name} has scales by rows rather than by blocks"
        if weight.row_scale is not None and part in _UP:
            up = weights[f"{module}.{_UP[part]}"].row_scale
            if up is None or not up.equal(weight.row_scale):
                yield f"{module} has different global scales for gate and up"


def _as_openai(contents: Contents, gather: Gather) -> Contents:
    """gpt-oss's mxfp4 experts as stacks of blocks, in which gate's and up's rows alternate."""
    result: Contents = {}
    stacks: dict[str, dict[int, dict[str, Tensor]]] = defaultdict(lambda: defaultdict(dict))
    for name in list(contents):
        value = contents.pop(name)
        if not is_expert(name):
            result[name] = value
            continue
        layer, expert, part = re.split(r"\.(\d+)\.(?=\w+_proj)", name.removesuffix(".bias"))
        stack = f"{layer}.{'down' if part == 'down_proj' else 'gate_up'}_proj"
        if isinstance(value, QuantWeight):
            blocks = byte_codes(_checked(name, value)).unflatten(1, (-1, 16))
            pieces = {"blocks": blocks, "scales": value.scale}
        else:
            pieces = {"bias": value}
        for suffix, piece in pieces.items():
            stacks[f"{stack}_{suffix}"][int(expert)][part] = piece
    for name in list(stacks):
        experts = stacks.pop(name)
        rows = [[parts[part] for part in sorted(parts)] for _, parts in sorted(experts.items())]
        result |= gather([(name, torch.stack([torch.stack(row, 1).flatten(0, 1) for row in rows]))])
    return result
