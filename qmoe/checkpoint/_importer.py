"""Planning and reading a checkpoint's tensors for a module."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from qmoe._runtime.checks import FLOATS, check_choice
from qmoe._runtime.memory import Device
from qmoe.checkpoint._checkpoint import Checkpoint
from qmoe.checkpoint._loader import Loader, Slot, check_buffers, real_device
from qmoe.checkpoint._matrix import Matrix, equal_weights, errors_in
from qmoe.checkpoint._readers.base import Stored
from qmoe.checkpoint._schemes import (
    ACTIVATIONS,
    check_activations,
    check_as_wanted,
    finished,
    warn_of_expansion,
    with_activations,
)
from qmoe.checkpoint._stacks import ExpertStack, Names, for_kernels, locate
from qmoe.checkpoint._whole_stacks import WholeStack, open_stack
from qmoe.formats import QuantWeight, Scheme, maps_input
from qmoe.functional import Weight
from qmoe.layers import (
    Experts,
    QuantEmbedding,
    QuantGroupedExperts,
    QuantModule,
)
from qmoe.quantization import (
    convertible,
    quantized_layer,
    reasons_to_leave,
    rounded,
)


class Importer(Loader):
    """The loader of a checkpoint. Making one checks all headers, and claims the tensors.

    Args:
        wanted: by name, the schemes that float matrices should get. Quantized ones must have them.
        keep_floats: leave it to the caller to give them those schemes.
        share: of so many experts, those to read. Their layers are left for the caller to resize.
    """

    files: Checkpoint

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
        check_choice("activations", activations, ACTIVATIONS)
        super().__init__(root, files)
        self._wanted, self._activations, self._keep_floats = wanted, activations, keep_floats
        self._names, self._share = names, share
        self._experts: dict[str, tuple[ExpertStack | WholeStack, Scheme | None]] = {}
        self._schemes: set[Scheme] = set()
        self._device: Device = None
        self._claimed: set[Tensor | None] = set()
        self._slots: dict[Tensor, list[Slot]] = defaultdict(list)
        self._converting: dict[nn.Module, tuple[list[QuantWeight], list[str]]] = {}

        modules = dict(root.named_modules(remove_duplicate=False))
        self._reasons = reasons_to_leave(root)
        self._packable = {
            name
            for name, layer in modules.items()
            if isinstance(layer, QuantModule | QuantGroupedExperts)
            or (convertible(layer) and name not in self._reasons)
        }
        self._plan(modules)
        check_activations(activations, self._schemes)

    def run(self, wanted: Callable[[str], bool] = lambda name: True, device: Device = None) -> None:
        """As `Loader.run`. Each matrix goes to `device` as soon as it has been read."""
        self._device = device
        self.files.skip_unneeded()
        super().run(wanted)

    def describe_experts(self) -> dict[str, str]:
        """For each stack, whatever the share: how it is stored, and what it will become."""
        return {
            name: f"{stack.storage} as {to or 'stored'}, checksum {stack.checksum():08x}"
            for name, (stack, to) in self._experts.items()
        }

    def _plan(self, modules: dict[str, nn.Module]) -> None:
        sharing: dict[object, dict[str, nn.Module]] = defaultdict(dict)
        for name, layer in modules.items():
            for attribute, tensor in (layer._parameters | layer._buffers).items():
                if tensor is not None:
                    self._slots[tensor].append(Slot(layer, attribute, tensor))
            weight = layer._parameters.get("weight")
            if isinstance(layer, Experts):
                sharing[layer][name] = layer
            elif weight is not None and weight.ndim == 2:
                sharing[weight][name] = layer
        for shared, layers in sharing.items():
            (self._plan_matrix if isinstance(shared, Tensor) else self._plan_experts)(layers)

        tied: dict[Tensor, list[str]] = defaultdict(list)
        for name, tensor in (state := self.root.state_dict(keep_vars=True)).items():
            if tensor not in self._claimed:
                tied[tensor].append(name)
        for tensor, its_names in tied.items():
            self._plan_tensor(tensor, its_names)
        check_buffers(self.root, state)

    def _scheme_to_give(
        self, name: str, layer: nn.Module, module: str, found: Scheme | None, matrix: str = "weight"
    ) -> Scheme | None:
        """The scheme that a float matrix is to be quantized with, if any."""
        wanted = self._wanted.get(f"{name}.{matrix}", self._wanted.get(name, found))
        if found:
            check_as_wanted(module, found, wanted)
        scheme = found or wanted
        holder = getattr(layer, matrix) if isinstance(layer, QuantGroupedExperts) else layer
        if not scheme and isinstance(holder, QuantModule):
            scheme = holder.scheme or Scheme.parse("w8a16")
        if scheme and name in self._packable:
            self._schemes.add(with_activations(scheme, self._activations))
        elif found:
            warn_of_expansion(layer, self._reasons.get(name))
        return None if found or self._keep_floats else scheme

    def _plan_matrix(self, layers: dict[str, Any]) -> None:
        """Of layers that share a weight, the checkpoint need have only one."""
        sources: dict[str, Matrix] = {}
        for name, layer in layers.items():
            kind = "Embedding" if isinstance(layer, nn.Embedding | QuantEmbedding) else "Linear"
            if stored := locate(self.files, self._names(name), kind=kind):
                quantized = isinstance(layer, QuantModule)
                n, k = layer.quant_weight.shape if quantized else layer.weight.shape
                bias = layer._parameters.get("bias")
                sources[name] = Matrix(self.files, stored, (n, k), bias is not None)
                self._claimed.add(bias)
            exact = QuantModule._exact if isinstance(layer, QuantModule) else ["weight"]
            self._claimed.update(layer._parameters[part] for part in exact)
        if not sources:
            missing = Stored(self.files, self._names(next(iter(layers)))[0])
            raise ValueError(f"{missing.name('weight')}: missing from the checkpoint")
        (first_name, first), *_ = sources.items()
        module = first.stored.module
        scheme = self._scheme_to_give(first_name, layers[first_name], module, first.scheme)
        packable = {
            n: m for n, m in layers.items() if n in self._packable and (scheme or first.scheme)
        }

        def step() -> None:
            found = {name: next(source.read()) for name, source in sources.items()}
            weight = found[first_name].weight
            for name, (other, _) in found.items():
                if other is not weight and not equal_weights(other, weight):
                    raise ValueError(
                        f"{sources[name].stored.module}.weight: differs from {module}.weight, "
                        "but the model ties them"
                    )
            if packable:
                if isinstance(weight, QuantWeight):
                    packed = for_kernels(weight, self.files)
                elif scheme:
                    with errors_in(module):
                        packed = rounded("weight", weight, scheme)
                self._give_weights(packable, [packed])
            for name, layer in layers.items():
                if name not in packable:  # a router, say, even if it arrives quantized
                    self._fill(layer.weight, weight, self._device)
                elif maps_input(packed) and isinstance(layer, nn.Embedding | QuantEmbedding):
                    raise ValueError(f"{module}: an embedding cannot be {packed.scheme}")
                if name in found:
                    self._fill(layer._parameters.get("bias"), found[name].bias, self._device)

        self.steps[f"{first_name}.weight"] = step

    def _plan_experts(self, layers: dict[str, Any]) -> None:
        (name, layer), *_ = layers.items()
        share = self._share(layer.num_experts)
        stacks = [
            open_stack(self.files, self._names, name, layer, m, share) for m in layer.projections
        ]
        if (stacks[0].scheme is None) != (stacks[1].scheme is None):
            plain, coded = sorted(stacks, key=lambda stack: stack.scheme is not None)
            raise ValueError(
                f"{plain.module}: is float, but {coded.module} is {coded.scheme}; "
                "a layer's experts must be all float or all quantized"
            )
        schemes = [
            self._scheme_to_give(name, layer, stack.module, stack.scheme, matrix)
            for matrix, stack in zip(layer.projections, stacks, strict=True)
        ]
        self._claimed.update(layer.parameters())
        for matrix, stack, to in zip(layer.projections, stacks, schemes, strict=True):
            self._experts[f"{name}.{matrix}"] = stack, to
        if not share:
            return

        def step() -> None:
            found = [stack.read(to) for stack, to in zip(stacks, schemes, strict=True)]
            packed = [weight for weight, _ in found if isinstance(weight, QuantWeight)]
            if packed and name in self._packable:
                self._give_weights(layers, packed)
            else:
                for matrix, (weight, _) in zip(layer.projections, found, strict=True):
                    self._fill(getattr(layer, matrix), weight, self._device)
            for old, (_, bias) in zip(layer._biases(), found, strict=True):
                self._fill(old, bias, self._device)

        self.steps[f"{name}.{layer.projections[0]}"] = step

    def _plan_tensor(self, tensor: Tensor, names: list[str]) -> None:
        candidates = [on_disk for name in names for on_disk in self._names(name)]
        present = [name for name in candidates if name in self.files] or candidates[:1]
        for name in present:
            self.files.claim(
                name, tensor.shape, FLOATS if tensor.is_floating_point() else [tensor.dtype]
            )

        def step() -> None:
            # A buffer may well be a mask of infinities.
            read = self.files.read_finite if isinstance(tensor, nn.Parameter) else self.files.read
            value = read(present[0])
            for name in present[1:]:
                if not read(name).equal(value):
                    raise ValueError(f"{name}: differs from {present[0]}, but the model ties them")
            self._fill(tensor, value, None)

        self.steps[names[0]] = step

    def _fill(self, old: Tensor | None, value: Weight | None, device: Device) -> None:
        """Give a float value to all that hold `old`."""
        if old is not None and value is not None and (slots := self._slots.pop(old, None)):
            value = value if isinstance(value, Tensor) else value.dequantize()
            self.assign(slots, value.to(device, old.dtype if slots[0].exact else value.dtype))

    def _give_weights(self, layers: dict[str, nn.Module], weights: list[QuantWeight]) -> None:
        """Layers that are quantized already take these weights, and the others are replaced."""
        device = real_device(next(iter(layers.values()))) or self._device
        weights = [finished(weight, self._activations, device) for weight in weights]
        for name, layer in layers.items():
            if isinstance(layer, QuantModule | QuantGroupedExperts):
                holders = [layer] if isinstance(layer, QuantModule) else layer._layers()
                self.weights |= zip(holders, weights, strict=True)
            else:  # a shared layer stays shared
                self._converting.setdefault(layer, (weights, []))[1].append(name)

    def _install(self) -> None:
        """A quantized layer copies the float one's biases, so it is made once those are filled."""
        super()._install()
        for layer, (weights, names) in self._converting.items():
            self.layers |= dict.fromkeys(names, quantized_layer(layer, *weights))
        self._converting = {}
        super()._install()
