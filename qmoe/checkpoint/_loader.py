"""The one way in which files change a module: plan, read, and only then install."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from qmoe._runtime.memory import Device, allocate
from qmoe.checkpoint._tensors import TensorFiles, name_some
from qmoe.formats import QuantWeight
from qmoe.layers import ExactModule, LinearWeightQuant, QuantModule
from qmoe.quantization import swap_modules


class Slot(NamedTuple):
    """A parameter or buffer to fill. If it is on the meta device, its value goes to `device`."""

    owner: nn.Module
    attribute: str
    tensor: Tensor
    device: Device = None

    @property
    def exact(self) -> bool:
        """Whether it holds codes or scales, which a cast would change."""
        return isinstance(self.owner, ExactModule) and self.attribute in self.owner._exact


class Loader:
    """Collects the changes to a module, and makes none until all steps have succeeded.

    Planning claims each tensor by its header, and adds the `steps` that will read it.

    Attributes:
        steps: by the name of what each one fills. It passes what it reads to `assign`, or to:
        layers: the modules that will replace those of these names.
        weights: the new weights of quantized layers that stay in place.
    """

    def __init__(self, root: nn.Module, files: TensorFiles) -> None:
        self.root, self.files = root, files
        self.steps: dict[str, Callable[[], None]] = {}
        self.layers: dict[str, nn.Module] = {}
        self.weights: dict[QuantModule, QuantWeight] = {}
        self._bindings: list[tuple[Slot, Tensor]] = []
        self._copies: dict[Tensor, Tensor | str] = {}  # a name, for a value that is streamed

    def plan_tensor(self, name: str, slots: Sequence[Slot], stream: bool = False) -> None:
        """Have the file's tensor assigned to `slots`.

        Args:
            stream: if it overwrites a tensor, read it only at that moment, so that a model is never
                held twice. Nothing that is read this way can be refused for its values.
        """
        self.files.claim(name)
        if stream and self._fits(slots[0], self.files.shape(name), self.files.dtype(name)):
            self._overwrite(slots, name)
        else:
            self.steps[name] = lambda: self.assign(slots, self.files.read(name))

    def assign(self, slots: Sequence[Slot], value: Tensor) -> None:
        """Have `slots` share one tensor with this value: the first one's own, if it fits.

        A float tensor keeps its dtype and device, or on the meta device takes those of `value`.
        """
        if self._fits(first := slots[0], value.shape, value.dtype):
            return self._overwrite(slots, value)
        old = first.tensor
        device = (first.device or value.device) if old.is_meta else old.device
        if first.exact:
            value = allocate(value.shape, value.dtype, device, huge_pages=True).copy_(value)
        else:
            value = value.to(device, (value if old.is_meta else old).dtype).contiguous()
        if isinstance(old, nn.Parameter):
            value = nn.Parameter(value, old.requires_grad)
        self._bindings += [(slot, value) for slot in slots]

    def _fits(self, slot: Slot, shape: Sequence[int], dtype: torch.dtype) -> bool:
        old = slot.tensor
        available = not old.is_meta and old not in self._copies
        return available and old.shape == shape and (old.dtype == dtype or not slot.exact)

    def _overwrite(self, slots: Sequence[Slot], value: Tensor | str) -> None:
        self._copies[slots[0].tensor] = value
        self._bindings += [(slot, slots[0].tensor) for slot in slots[1:]]

    @torch.no_grad()
    def run(self, wanted: Callable[[str], bool] = lambda name: True) -> None:
        """Take the steps that have a `wanted` name, and install. Another call may take more."""
        self.files.check_all_used()
        for name in list(filter(wanted, self.steps)):
            self.steps.pop(name)()
        self._install()

    def _install(self) -> None:
        for layer, weight in self.weights.items():
            layer._set_weight(weight)
            if isinstance(layer, LinearWeightQuant):
                layer._ascend = False
        swap_modules(self.root, self.layers)
        for slot, tensor in self._bindings:
            setattr(slot.owner, slot.attribute, tensor)
        for tensor, value in self._copies.items():
            tensor.copy_(self.files.read(value) if isinstance(value, str) else value)
        self.layers, self.weights, self._bindings, self._copies = {}, {}, [], {}


def check_buffers(root: nn.Module, state: dict[str, Tensor]) -> None:
    """Refuse a buffer that would stay empty, since no file holds it."""
    saved = set(state.values())
    if empty := [name for name, b in root.named_buffers() if b.is_meta and b not in saved]:
        raise ValueError(
            f"{name_some(empty)}: on the meta device and in no file, since the buffer is not "
            "persistent; create it on a real device"
        )


def real_device(layer: nn.Module) -> torch.device | None:
    """Where a layer's parameters are, unless that is the meta device."""
    return next((p.device for p in layer.parameters() if not p.is_meta), None)
