"""Quantizing inside `from_pretrained`, one tensor at a time.

The model keeps its float layers until all is loaded, so transformers renames, checks, initializes
and ties as it always does. Each matrix is rounded as it arrives, and its layer gets a stand-in that
has the shape but takes no memory.
"""

import contextlib
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer

from qmoe.checkpoint import read_config
from qmoe.formats import QuantWeight
from qmoe.hf._config import ALREADY_QUANTIZED, METHOD, QmoeConfig
from qmoe.quantization import (
    Plan,
    QuantizeReport,
    carry_out,
    laid_out,
    make_plan,
    matrices,
    refuse_to_save,
    rounded,
)


class RoundOnArrival(ConversionOps):  # type: ignore[misc]
    """The step of transformers' loader that rounds each matrix as it is read.

    Attributes:
        pending: the names of the matrices that are still to come.
        ready: the rounded weights, by their stand-ins.
    """

    def __init__(self, model: Any, plan: Plan) -> None:
        self.plan = plan
        self.ready: dict[Tensor, QuantWeight] = {}
        # Tied weights wait until the end: transformers compares them, and one may stay in float.
        uses = Counter(p for _, p in model.named_parameters(remove_duplicate=False))
        tied = {name for pair in model.all_tied_weights_keys.items() for name in pair}
        names = {f"{n}.{m}" for n in plan.schemes for m in matrices(model.get_submodule(n))}
        self.pending = {name for name in names - tied if uses[model.get_parameter(name)] == 1}

    def convert(self, tensors: dict[str, Any], *, model: nn.Module, **_: Any) -> dict[str, Any]:
        return {
            name: self._round(model, name, value[0] if isinstance(value, list) else value)
            if name in self.pending
            else value
            for name, value in tensors.items()
        }

    def _round(self, model: nn.Module, name: str, weight: Tensor) -> Tensor:
        """A bad weight is passed on, since an error from here would lose its message."""
        self.pending.remove(name)  # transformers checks the shapes of all but pending ones
        path, _, matrix = name.rpartition(".")
        layer = model.get_submodule(path)
        if weight.shape == getattr(layer, matrix).shape:
            with contextlib.suppress(ValueError):
                result = rounded(matrix, laid_out(layer, matrix, weight), self.plan.schemes[path])
                weight = nn.Parameter(weight.new_full((), torch.nan).expand(weight.shape))
                self.ready[weight] = result
        return weight


class QmoeQuantizer(HfQuantizer):  # type: ignore[misc]
    """The quantizer that `from_pretrained` makes for a `QmoeConfig`.

    Attributes:
        report: what was converted and what was left, once the model is loaded.
    """

    requires_calibration = False
    is_trainable = False
    report: QuantizeReport

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        if self.pre_quantized:
            raise ValueError(f"quantization_config: {ALREADY_QUANTIZED}")
        places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if len(places) > 1 or "disk" in places:
            raise ValueError(f"device_map: expected one device for qmoe, got {sorted(places)}")

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: list[str] | None = None, **kwargs: Any
    ) -> None:
        for file in (checkpoint_files or [])[:1]:
            _check_is_float(Path(file).parent)
        config = self.quantization_config
        plan = make_plan(model, config.scheme, config.skip, dict(config.overrides))
        self._rounding = RoundOnArrival(model, plan)

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return hasattr(self, "_rounding") and param_name in self._rounding.pending

    def get_quantize_ops(self) -> RoundOnArrival:
        return self._rounding

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        rounding = self._rounding
        del self._rounding
        if any(type(p.data) is not Tensor for p in model.parameters()):
            raise ValueError("distributed_config: qmoe cannot quantize a model that is sharded")
        self.report = carry_out(model, rounding.plan, rounding.ready)
        rounding.ready.clear()

    def is_serializable(self) -> bool:
        refuse_to_save()


def _check_is_float(folder: Path) -> None:
    """transformers ignores a method that it does not know, and would pass codes on as weights."""
    if (folder / "config.json").is_file() and read_config(folder).get("quantization_config"):
        raise ValueError(f"{folder}: {ALREADY_QUANTIZED}")
    for name in "hf_quant_config.json", "quant_model_description.json":
        if (folder / name).is_file():
            raise ValueError(f"{folder}: {ALREADY_QUANTIZED}")


def register() -> None:
    register_quantization_config(METHOD)(QmoeConfig)
    register_quantizer(METHOD)(QmoeQuantizer)
