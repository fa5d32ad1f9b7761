"""The quantizer that transformers calls before, for and after the loading of a model's weights."""

import warnings
from collections.abc import Callable, Container
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer

from qmoe._runtime.checks import first_few
from qmoe.checkpoint import check_activations, is_quantized, name_some, with_activations
from qmoe.hf._calibration import Batches, as_batches, calibrate
from qmoe.hf._config import METHOD, QmoeConfig, Request
from qmoe.hf._files import folder_of, is_packed, open_checkpoint
from qmoe.hf._reading import Reading
from qmoe.hf._rounding import RoundOnArrival
from qmoe.layers import replace_modules
from qmoe.quantization import (
    REQUESTED,
    Plan,
    QuantizeReport,
    carry_out,
    is_hf_experts,
    make_plan,
    restricted,
)


class QmoeQuantizer(HfQuantizer):  # type: ignore[misc]
    """The quantizer that `from_pretrained` makes for a `QmoeConfig`.

    Attributes:
        report: what is quantized and what is not, once the model is loaded.
        is_loading: whether its model's weights are still to be read.
        expects_packed: whether the model's config came with a method of quantization.
    """

    requires_calibration = False
    is_trainable = True  # through adapters; Trainer refuses a quantized model that has none
    report: QuantizeReport

    # What lasts only while a model loads.
    is_loading = expects_packed = False
    _request: Request | None = None
    _rounding: RoundOnArrival | None = None
    _reading: Reading | None = None
    _batches: Batches | None = None
    _account: Any = None

    def __init__(self, quantization_config: QmoeConfig, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self._request, quantization_config._request = quantization_config._request, None
        self.is_loading = True

    def update_device_map(self, device_map: Any) -> Any:
        """transformers would spread the model by its size in float."""
        if isinstance(device_map, str):
            return {"": torch.accelerator.current_accelerator(check_available=True) or "cpu"}
        places = set(map(str, (device_map or {}).values()))
        if len(places) > 1 or "disk" in places:
            raise ValueError(f"device_map: expected one device for qmoe, got {sorted(places)}")
        return device_map

    def load(
        self, model: Any, paths: list[str] | None, options: Any, own: Callable[[], Any]
    ) -> Any:
        """Fill the model, in place of transformers' `own` loader."""
        self.is_loading, config, request = False, self.quantization_config, self._request
        if any(type(p.data) is not Tensor for p in model.parameters()):
            raise ValueError("distributed_config: qmoe cannot quantize a model that is sharded")
        plan = Plan({}, {})
        if config.scheme or config.overrides:
            plan = make_plan(model, config.scheme, config.skip, dict(config.overrides))
        elif config.skip:
            raise ValueError("skip: expected together with a scheme to quantize to")
        folder = folder_of(paths, options) if paths else None
        packed = bool(folder and is_packed(folder))
        if self.expects_packed and not packed:
            raise ValueError("config: says that the weights are quantized, but no config.json does")
        ours = request or packed or config.mmap
        if not (paths and folder and ours):  # as lenient as transformers
            self._plan_rounding(model, plan)
            self._account, offloaded = own()
            return self._account, offloaded

        if request and request.calibration:
            if packed and is_quantized(folder):
                raise ValueError("calibration: expected a float checkpoint, and this is quantized")
            self._batches = as_batches(model, request.calibration, folder, options)
        progress = request.progress if request and not request.calibration else None
        with open_checkpoint(folder, paths, options, progress, config.mmap) as files:
            self._reading = Reading(model, files, options, config.activations)
            skipped = {name: None for name, why in plan.reasons.items() if why == REQUESTED}
            self._reading.check_as_wanted(skipped | plan.schemes)
            self._plan_rounding(model, plan)
            self._account = self._reading.run()
        _check_shapes(self._account, options.ignore_mismatched_sizes)
        return self._account, None

    def _plan_rounding(self, model: Any, plan: Plan) -> None:
        activations = self.quantization_config.activations
        packed = self._reading.schemes if self._reading else {}
        floats = restricted(plan.schemes, lambda name: name not in packed)
        floats = {name: with_activations(scheme, activations) for name, scheme in floats.items()}
        check_activations(activations, [*packed.values(), *floats.values()])
        if self._request and self._request.offloading:
            check_experts_quantized(model, packed | floats)
        self._rounding = RoundOnArrival(model, plan._replace(schemes=floats))
        if self._batches:
            self._rounding.pending.clear()

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return self._rounding is not None and param_name in self._rounding.pending

    def get_quantize_ops(self) -> RoundOnArrival | None:
        return self._rounding

    def postprocess_model(self, model: Any, **kwargs: Any) -> None:
        """Put the quantized layers in place. A model that gets none is an ordinary one."""
        rounding, reading = self._rounding, self._reading
        request, batches = self._request, self._batches
        assert rounding is not None
        _check_complete(model, self._account, strict=reading is not None)
        self._rounding = self._reading = self._request = self._batches = self._account = None
        packed = reading.schemes if reading else {}
        if not (packed or rounding.plan.schemes):
            conversions = model._weight_conversions
            self.remove_quantization_config(model)
            model._weight_conversions = conversions
            return
        super().postprocess_model(model, **kwargs)
        if batches and request:
            self.report = calibrate(model, self.quantization_config, batches, request.progress)
            return
        floats = sum(p.nbytes for p in model.parameters())
        replace_modules(model, reading.layers() if reading else {})
        plan = rounding.plan._replace(
            reasons=(reading.reasons if reading else {}) | rounding.plan.reasons
        )
        report = carry_out(model, plan, rounding.ready)
        self.report = replace(report, converted=packed | report.converted, bytes_before=floats)
        rounding.ready.clear()

    def is_serializable(self) -> bool:
        return True


def check_experts_quantized(model: Any, planned: Container[str] = ()) -> None:
    """transformers' own experts cannot be offloaded, unless they are `planned` to be replaced."""
    experts = (path for path, layer in model.named_modules() if is_hf_experts(layer))
    if floats := [path for path in experts if path not in planned]:
        raise ValueError(
            f"experts_device: needs quantized experts, but {first_few(floats)} would stay in "
            "float; give them a scheme"
        )


def _check_shapes(account: Any, lenient: bool) -> None:
    """transformers' own errors for these name no tensor."""
    if account.conversion_errors:
        name, error = min(account.conversion_errors.items())
        raise ValueError(f"{name}: could not be put together from the checkpoint\n{error}")
    if account.mismatched_keys and not lenient:
        name, found, expected = min(account.mismatched_keys)
        raise ValueError(f"{name}: expected shape {list(expected)}, got {list(found)}")


def _check_complete(model: Any, account: Any, strict: bool) -> None:
    """transformers only logs these. A model for another task may have a new head, as there.

    Args:
        strict: if False, a missing tensor only warns, since the caller may go on to fill it.
    """
    root = "" if model.can_generate() else f"{model.base_model_prefix}."
    if model.base_model is model:
        account.unexpected_keys -= {n for n in account.unexpected_keys if n.startswith("lm_head.")}
        root = ""
    if missing := [name for name in account.missing_keys if name.startswith(root)]:
        message = f"{name_some(missing)}: missing from the checkpoint"
        if strict:
            raise ValueError(message)
        warnings.warn(f"{message}, so the model has made-up values there", stacklevel=1)
    if strict and (unused := [name for name in account.unexpected_keys if name.startswith(root)]):
        raise ValueError(f"{name_some(unused)}: in the checkpoint but not in the model")


def register() -> None:
    register_quantization_config(METHOD)(QmoeConfig)
    register_quantizer(METHOD)(QmoeQuantizer)
