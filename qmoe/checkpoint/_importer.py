"""Filling a module from a checkpoint: check every header, then read, and only then change it."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from qmoe._runtime.checks import FLOATS, check_choice
from qmoe._runtime.memory import Device
from qmoe.checkpoint._checkpoint import Checkpoint
from qmoe.checkpoint._matrix import Affine, Matrix, blaming
from qmoe.checkpoint._readers.base import Stored
from qmoe.checkpoint._stacks import ExpertStack, Names, locate, stacked
from qmoe.formats import BLOCK, QuantWeight, Scheme, map_tensors, maps_input, tensors_of
from qmoe.functional import Weight
from qmoe.layers import (
    PROJECTIONS,
    ExactModule,
    GroupedExperts,
    LinearWeightQuant,
    QuantEmbedding,
    QuantGroupedExperts,
    QuantModule,
    as_parameters,
)
from qmoe.quantization import (
    HEAD_WEIGHTS,
    ROUTER,
    convertible,
    quantized_layer,
    reasons_to_leave,
    rounded,
    swap_modules,
)


def with_activations(scheme: Scheme, activations: str | None) -> Scheme:
    """The scheme with dynamic int8 or with float activations, if its kernels have that choice."""
    able = scheme.weights in ("int8", "int4") and scheme.group_size % BLOCK == 0
    if not able or activations is None or (activations == "int8" and scheme.per_token):
        return scheme
    return replace(scheme, activations=activations, per_token=False, static=False)


class Importer:
    """Making one checks all headers and claims the tensors; `run` reads them.

    Args:
        wanted: by name, the schemes that float matrices should get. Quantized ones must have them.
        keep_floats: leave it to the caller to give them those schemes.
        share: of so many experts, those to read. Their layers are left for the caller to resize.
    """

    def __init__(
        self,
        root: nn.Module,
        files: Checkpoint,
        names: Names,
        wanted: Mapping[str, Scheme | None],
        activations: str | None,
        keep_floats: bool = False,
        share: Callable[[int], range] = range,
    ) -> None:
        check_choice("activations", activations, (None, "int8", "float"))
        self._root, self._files, self._names = root, files, names
        self._wanted, self._activations, self._keep_floats = wanted, activations, keep_floats
        self._share = share
        self._experts: dict[str, tuple[ExpertStack, Scheme | None]] = {}
        self._schemes: set[Scheme] = set()
        self._steps: dict[str, Callable[[], None]] = {}  # by the name of what each one fills
        self._values: dict[Tensor, Tensor] = {}  # for the tensors that stay float
        self._weights: dict[str, list[QuantWeight]] = {}  # for the layers that are quantized
        self._claimed: set[Tensor | None] = set()
        self._device: Device = None

        modules = dict(root.named_modules(remove_duplicate=False))
        self._reasons = reasons_to_leave(root)
        self._packable = {
            name
            for name, layer in modules.items()
            if type(layer) in (LinearWeightQuant, QuantEmbedding, QuantGroupedExperts)
            or (convertible(layer) and name not in self._reasons)
        }
        self._plan(modules)
        if activations == "int8" and not any(s.activations == "int8" for s in self._schemes):
            found = ", ".join(sorted(map(str, self._schemes))) or "float weights"
            raise ValueError(
                f"activations: int8 needs integer weights in groups of a multiple of {BLOCK}, "
                f"and this checkpoint has {found}"
            )

    def describe_experts(self) -> dict[str, str]:
        """For each stack, whatever the share: how it is stored, and what it will become."""
        return {
            name: f"{stack.storage} as {to or 'stored'}, checksum {stack.checksum():08x}"
            for name, (stack, to) in self._experts.items()
        }

    def _plan(self, modules: dict[str, nn.Module]) -> None:
        sharing: dict[object, dict[str, nn.Module]] = defaultdict(dict)
        for name, layer in modules.items():
            weight = layer._parameters.get("weight")
            if isinstance(layer, GroupedExperts | QuantGroupedExperts):
                sharing[layer][name] = layer
            elif weight is not None and weight.ndim == 2:
                sharing[weight][name] = layer
        for shared, layers in sharing.items():
            (self._plan_matrix if isinstance(shared, Tensor) else self._plan_experts)(layers)

        tied: dict[Tensor, list[str]] = defaultdict(list)
        for name, tensor in self._root.state_dict(keep_vars=True).items():
            if tensor not in self._claimed:
                tied[tensor].append(name)
        for tensor, its_names in tied.items():
            self._plan_tensor(tensor, its_names)
        if empty := [n for n, b in self._root.named_buffers() if b.is_meta and b not in tied]:
            raise ValueError(
                f"{empty[0]}: on the meta device and in no checkpoint, since the buffer is not "
                "persistent; create it on a real device"
            )

    def _scheme_to_give(
        self, name: str, layer: nn.Module, module: str, found: Scheme | None
    ) -> Scheme | None:
        """The scheme that a float matrix is to be quantized with, if any."""
        if found and (wanted := self._wanted.get(name, found)) != found:
            raise ValueError(
                f"scheme: {wanted or 'float'} was asked for, but {module} is already quantized "
                f"as {found}; load it without a scheme, or start from the float checkpoint"
            )
        scheme = found or self._wanted.get(name)
        if not scheme and isinstance(layer, QuantModule | QuantGroupedExperts):
            scheme = layer.scheme or Scheme.parse("w8a16")
        if scheme and name in self._packable:
            self._schemes.add(with_activations(scheme, self._activations))
        elif found and (why := self._reasons.get(name)) not in (ROUTER, HEAD_WEIGHTS):
            why = why or f"no quantized form of {type(layer).__name__}"
            warnings.warn(f"some quantized weights are expanded to float ({why})", stacklevel=1)
        return None if found or self._keep_floats else scheme

    def _plan_matrix(self, layers: dict[str, Any]) -> None:
        """Of layers that share a weight, the checkpoint need have only one."""
        sources: dict[str, Matrix] = {}
        for name, layer in layers.items():
            kind = "Embedding" if isinstance(layer, nn.Embedding | QuantEmbedding) else "Linear"
            if stored := locate(self._files, self._names(name), kind=kind):
                quantized = isinstance(layer, QuantModule)
                n, k = layer.quant_weight.shape if quantized else layer.weight.shape
                bias = layer._parameters.get("bias")
                sources[name] = Matrix(self._files, stored, (n, k), bias is not None)
                self._claimed.add(bias)
            exact = QuantModule._exact if isinstance(layer, QuantModule) else ["weight"]
            self._claimed.update(layer._parameters[part] for part in exact)
        if not sources:
            missing = Stored(self._files, self._names(next(iter(layers)))[0])
            raise ValueError(f"{missing.name('weight')}: missing from the checkpoint")
        (first_name, first), *_ = sources.items()
        module = first.stored.module
        scheme = self._scheme_to_give(first_name, layers[first_name], module, first.scheme)

        def step() -> None:
            found = {name: next(source.read()) for name, source in sources.items()}
            weight = found[first_name].weight
            for name, (other, bias) in found.items():
                if other is not weight and not _equal(other, weight):
                    raise ValueError(
                        f"{sources[name].stored.module}.weight: differs from {module}.weight, "
                        "but the model ties them"
                    )
                if bias is not None:
                    self._values[layers[name].bias] = bias
            packed = None
            for name, layer in layers.items():
                if name in self._packable and (scheme or first.scheme):
                    packed = packed or self._packed(weight, scheme, module)
                    if maps_input(packed) and isinstance(layer, nn.Embedding | QuantEmbedding):
                        raise ValueError(f"{module}: an embedding cannot be {packed.scheme}")
                    self._weights[name] = [packed]
                else:  # a router, say, even if it arrives quantized
                    self._values[layer.weight] = _floats(weight).to(self._device)

        self._steps[f"{first_name}.weight"] = step

    def _packed(self, weight: Weight, scheme: Any, module: str) -> QuantWeight:
        if isinstance(weight, QuantWeight):
            return self._finished(stacked([weight], 1).select(0))
        with blaming(module):
            return self._finished(rounded("weight", weight, scheme))

    def _finished(self, weight: QuantWeight) -> QuantWeight:
        weight = weight._replace(scheme=with_activations(weight.scheme, self._activations))
        if not weight.scheme.static:
            weight = weight._replace(input_scale=None, input_offset=None)
        return as_parameters(map_tensors(weight, lambda tensor: tensor.to(self._device)))

    def _plan_experts(self, layers: dict[str, Any]) -> None:
        (name, layer), *_ = layers.items()
        share = self._share(layer.num_experts)
        stacks = [ExpertStack(self._files, self._names, name, layer, m, share) for m in PROJECTIONS]
        if (stacks[0].scheme is None) != (stacks[1].scheme is None):
            plain, coded = sorted(stacks, key=lambda stack: stack.scheme is not None)
            raise ValueError(
                f"{plain.module}: is float, but {coded.module} is {coded.scheme}; "
                "a layer's experts must be all float or all quantized"
            )
        schemes = [self._scheme_to_give(name, layer, s.module, s.scheme) for s in stacks]
        self._claimed.update(layer.parameters())
        for matrix, stack, to in zip(PROJECTIONS, stacks, schemes, strict=True):
            self._experts[f"{name}.{matrix}"] = stack, to
        if not share:
            return

        def step() -> None:
            found: list[Affine] = [s.read(to) for s, to in zip(stacks, schemes, strict=True)]
            packed = []
            for matrix, own_bias, (weight, bias) in zip(
                PROJECTIONS, layer._biases(), found, strict=True
            ):
                if bias is not None:
                    self._values[own_bias] = bias
                if isinstance(weight, QuantWeight) and name in self._packable:
                    packed.append(self._finished(weight))
                else:
                    self._values[getattr(layer, matrix)] = _floats(weight).to(self._device)
            self._weights |= dict.fromkeys(layers, packed) if packed else {}

        self._steps[f"{name}.{PROJECTIONS[0]}"] = step

    def _plan_tensor(self, tensor: Tensor, names: list[str]) -> None:
        candidates = [on_disk for name in names for on_disk in self._names(name)]
        present = [name for name in candidates if name in self._files] or candidates[:1]
        for name in present:
            self._files.claim(
                name, tensor.shape, FLOATS if tensor.is_floating_point() else [tensor.dtype]
            )

        def step() -> None:
            # A buffer may well be a mask of infinities.
            read = self._files.read_finite if isinstance(tensor, nn.Parameter) else self._files.read
            self._values[tensor] = value = read(present[0])
            for name in present[1:]:
                if not read(name).equal(value):
                    raise ValueError(f"{name}: differs from {present[0]}, but the model ties them")

        self._steps[names[0]] = step

    @torch.no_grad()
    def run(self, wanted: Callable[[str], bool] = lambda name: True, device: Device = None) -> None:
        """Fill the tensors that have a `wanted` name. Another call may fill more.

        Args:
            device: where each matrix goes as soon as it has been read.
        """
        self._device = device
        self._files.skip_unneeded()
        self._files.check_all_used()
        for name in list(filter(wanted, self._steps)):
            self._steps.pop(name)()
        self._assign_values()
        made: dict[nn.Module, nn.Module] = {}  # a shared layer stays shared
        layers = {name: self._root.get_submodule(name) for name in self._weights}
        for name, layer in layers.items():
            made[layer] = made.get(layer) or _holding(layer, self._weights[name])
        swap_modules(
            self._root, {n: made[old] for n, old in layers.items() if made[old] is not old}
        )
        self._values, self._weights = {}, {}

    def _assign_values(self) -> None:
        """A tensor keeps its dtype and device, or on the meta device takes the file's."""
        fresh: dict[Tensor, Tensor] = {}
        for layer in self._root.modules():
            slots: Any
            for slots in (layer._parameters, layer._buffers):
                for attribute, old in slots.items():
                    if (value := self._values.get(old)) is None:
                        continue
                    if not old.is_meta:
                        old.copy_(value)
                        continue
                    if isinstance(layer, ExactModule) and attribute in layer._exact:
                        value = value.to(old.dtype)
                    if isinstance(old, nn.Parameter):
                        value = nn.Parameter(value.contiguous(), old.requires_grad)
                    slots[attribute] = fresh.setdefault(old, value)


def _holding(layer: nn.Module, weights: list[QuantWeight]) -> nn.Module:
    """`layer` around these weights if it is quantized already, or else its counterpart."""
    device = next(layer.parameters()).device
    if device.type not in ("cpu", "meta"):
        weights = [map_tensors(weight, lambda tensor: tensor.to(device)) for weight in weights]
    if isinstance(layer, QuantGroupedExperts):
        layer.gate_up_proj._set_weight(weights[0])
        layer.down_proj._set_weight(weights[1])
    elif isinstance(layer, QuantModule):
        layer._set_weight(weights[0])
        if isinstance(layer, LinearWeightQuant):
            layer._ascend = False
    else:
        return quantized_layer(layer, *weights)
    return layer


def _floats(weight: Weight) -> Tensor:
    return weight if isinstance(weight, Tensor) else weight.dequantize()


def _equal(a: Weight, b: Weight) -> bool:
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return isinstance(a, Tensor) and isinstance(b, Tensor) and a.equal(b.to(a.dtype))
    pairs = zip(tensors_of(a).values(), tensors_of(b).values(), strict=False)
    return a.scheme == b.scheme and all(x.equal(y) for x, y in pairs)
