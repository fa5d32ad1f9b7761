"""Filling a transformers model from a checkpoint that qmoe's readers open.

qmoe reads the packed matrices, and transformers' own loader takes every other tensor. The model
keeps its float layers until the end, so transformers initializes and ties as it always does. A
matrix that stays packed gets a stand-in, which has its shape but takes no memory.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.core_model_loading import (
    convert_and_load_state_dict_in_model,
    set_param_for_module,
)

from qmoe.checkpoint import (
    Checkpoint,
    check_as_wanted,
    finished,
    name_some,
    warn_of_expansion,
    with_activations,
)
from qmoe.formats import QuantWeight, Scheme, maps_input
from qmoe.functional import Weight
from qmoe.hf._biases import add_stored_biases
from qmoe.hf._files import device_of
from qmoe.hf._packed import Job, as_the_layer_has_it, fusion_of, plan_job
from qmoe.hf._sources import Renamer, buffer_endings, is_coded, packed_sources
from qmoe.hf._spare import skip_spare
from qmoe.quantization import (
    convertible,
    fused_activation,
    is_hf_experts,
    matrices,
    quantized_layer,
    reasons_to_leave,
)

_CONVERTED = "transformers rearranges it in a way that packed weights cannot follow"
_PARTLY_PACKED = "only one projection of the experts is quantized"


def stand_in(shape: torch.Size, dtype: torch.dtype, device: Any) -> nn.Parameter:
    return nn.Parameter(torch.full((), torch.nan, dtype=dtype, device=device).expand(shape))


class _Lazy(NamedTuple):
    """A tensor that is read when transformers slices it."""

    read: Callable[[str], Tensor]
    name: str

    def __getitem__(self, index: Any) -> Tensor:  # type: ignore[override]
        return self.read(self.name)


class Reading:
    """One load. Making it checks the headers of the packed matrices.

    Args:
        options: transformers' `LoadStateDictConfig`.

    Attributes:
        schemes: by name, those of the layers that will stay packed.
        reasons: by name, why layers stay in float.
    """

    def __init__(
        self, model: Any, files: Checkpoint, options: Any, activations: str | None
    ) -> None:
        self._model, self._files, self._options = model, files, options
        self._activations = activations
        self._device = device_of(options)
        self._ready: dict[Tensor, QuantWeight] = {}

        self._rename = Renamer(model, options.weight_mapping)
        add_stored_biases(model, files, self._rename)
        self.reasons = reasons_to_leave(model)
        sources = packed_sources(model, files, self._rename)
        self._jobs = {name: plan_job(model, files, name, its) for name, its in sources.items()}
        packed = (job for name, job in self._jobs.items() if is_coded(files, sources[name]))
        self._job_of = {target: job for job in packed for target in job.targets}
        self._rest = {name: self._rename(name)[0] for name in files.unused}
        if twice := [name for name, target in self._rest.items() if target in self._job_of]:
            raise ValueError(f"{name_some(twice)}: in the checkpoint beside its quantized form")
        self._sharers = self._follow_ties()
        self.schemes = self._packed_layers()

    def _follow_ties(self) -> dict[str, list[str]]:
        """For each packed matrix, the parameters that will have it. A stored one keeps its own."""
        ties = self._model.all_tied_weights_keys
        stored = {*self._rest.values(), *self._job_of}
        sharers = {name: [name] for name in self._job_of}
        for source in set(ties.values()):
            group = [source, *(target for target in ties if ties[target] == source)]
            if not sharers.keys() & group:
                continue
            first, *others = (name for name in group if name in stored)
            for name in others:
                del ties[name]
            if first in sharers:
                sharers[first] += [name for name in group if name not in stored]
        return sharers

    def _packed_layers(self) -> dict[str, Scheme]:
        found: dict[str, dict[str, Scheme | None]] = defaultdict(dict)
        for target, names in self._sharers.items():
            for path, _, matrix in (name.rpartition(".") for name in names):
                found[path][matrix] = self._job_of[target].scheme
        schemes = {}
        for path, own in found.items():
            layer, reason = self._model.get_submodule(path), self.reasons.get(path)
            if not all(own.values()):
                reason = reason or _CONVERTED
            elif convertible(layer) and own.keys() != set(matrices(layer)):
                reason = reason or _PARTLY_PACKED
            elif is_hf_experts(layer) and fusion_of(layer).interleaved and layer.has_gate:
                reason = reason if fused_activation(layer) else _CONVERTED
            if convertible(layer) and not reason and (scheme := own[matrices(layer)[0]]):
                schemes[path] = with_activations(scheme, self._activations)
            else:
                warn_of_expansion(layer, reason)
        return schemes

    def check_as_wanted(self, wanted: Mapping[str, Scheme | None]) -> None:
        """Refuse a scheme for a layer that is stored in another."""
        for target, job in self._job_of.items():
            if job.scheme and (path := target.rpartition(".")[0]) in wanted:
                check_as_wanted(job.module, job.scheme, wanted.get(target, wanted[path]))

    def run(self) -> Any:
        """Fill the model, and return transformers' account of what is missing or left over."""
        files, model = self._files, self._model
        skip_spare(model, files, self._rest)
        buffers = buffer_endings(model)
        tensors = {
            name: _Lazy(files.read if name.endswith(buffers) else files.read_finite, name)
            for name in files.unused
        }
        account, _ = convert_and_load_state_dict_in_model(model, tensors, self._options)
        for job in self._jobs.values():
            self._place(job, account)
        for name in list(files.unused):
            files.skip(name)  # the account has them
        return account

    def _place(self, job: Job, account: Any) -> None:
        for name, value in job.read().items():
            parameter = self._parameter(name, value)
            set_param_for_module(self._model, name, parameter, account, None)

    def _parameter(self, name: str, value: Weight) -> Tensor:
        (path, _, matrix), old = name.rpartition("."), self._rename.state[name]
        precise = (re.search(p.replace("*", ".*"), name) for p in self._options.dtype_plan)
        dtype, layer = torch.float32 if any(precise) else old.dtype, self._model.get_submodule(path)
        if isinstance(value, Tensor):
            if name in self._sharers and path in self.schemes:
                del self.schemes[path]
                warn_of_expansion(layer, _CONVERTED)
            return value.to(self._device, dtype)
        paths = [sharer.rpartition(".")[0] for sharer in self._sharers[name]]
        if all(path in self.schemes for path in paths):
            empty = as_the_layer_has_it(layer, matrix, torch.empty(value.shape, device="meta"))
            parameter = stand_in(empty.shape, dtype, self._device)
        else:
            floats = as_the_layer_has_it(layer, matrix, value.dequantize(dtype))
            parameter = nn.Parameter(floats.to(self._device))
        if any(path in self.schemes for path in paths):
            if maps_input(value) and isinstance(layer, nn.Embedding):
                raise ValueError(f"{path}: an embedding cannot be {value.scheme}")
            self._ready[parameter] = finished(value, self._activations, self._device)
        return parameter

    def layers(self) -> dict[str, nn.Module]:
        """The quantized layers, by name, once transformers has tied the weights."""
        made = {}
        for path in self.schemes:
            layer = self._model.get_submodule(path)
            weights = (self._ready[getattr(layer, matrix)] for matrix in matrices(layer))
            made[path] = quantized_layer(layer, *weights)
        return made
