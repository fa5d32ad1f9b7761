"""What a reader is: it says which tensors stand for a matrix, and turns them into one weight."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qmoe._runtime.aliases import Json
from qmoe._runtime.checks import FLOATS
from qmoe._runtime.sizes import ceil_div
from qmoe.checkpoint._tensors import TensorFiles
from qmoe.formats import QuantWeight, Scheme, decode_e8m0, tensor_specs, words_to_bytes

Tensors = dict[str, Tensor]  # by suffix
EXPONENTS = (torch.float8_e8m0fnu, torch.uint8)  # scales that are powers of two
# GPTQModel's key and auto-round's. The input must be rotated at run time, and no tensor shows it.
_ROTATIONS = ("rotation", "rotation_config", "hadamard_config", "spinquant_config")


@dataclass(frozen=True)
class Stored:
    """The tensors under one module's name. `fused` ones hold a matrix for each expert."""

    files: TensorFiles
    module: str
    fused: bool = False
    kind: str = "Linear"

    def name(self, suffix: str) -> str:
        usual = f"{self.module}.{suffix}".lstrip(".")  # a file may hold one layer, without a name
        table, is_shard, _ = self.module.rpartition(".shard_")
        if is_shard and suffix == "weight_scale" and usual not in self.files:
            return f"{table}.{suffix}"  # the shards of Qwen4's n-gram table have one among them
        if not self.fused or usual in self.files:
            return usual
        if suffix == "weight":
            return self.module
        short = f"{self.module}_{suffix.removeprefix('weight_')}"
        return short if short in self.files else f"{self.module}_{suffix}"

    def has(self, *suffixes: str) -> bool:
        return any(self.name(suffix) in self.files for suffix in suffixes)

    def dtype(self, suffix: str) -> torch.dtype:
        return self.files.dtype(self.name(suffix))

    def shape(self, suffix: str) -> tuple[int, ...]:
        return self.files.shape(self.name(suffix))

    def scale_dtype(self, suffix: str) -> torch.dtype:
        self.files.claim(self.name(suffix), dtypes=FLOATS)
        return self.dtype(suffix)

    def fp8_scale_dtype(self, suffix: str) -> torch.dtype:
        """As `scale_dtype`, for scales that go through `without_exponents`."""
        return torch.bfloat16 if self.dtype(suffix) in EXPONENTS else self.scale_dtype(suffix)

    @property
    def has_codes(self) -> bool:
        """Whether `weight` is there, and is not what a float layer would hold."""
        return self.has("weight") and self.dtype("weight").itemsize == 1


class Spec(NamedTuple):
    """A tensor of one matrix. If it is `per_tensor`, fused gate and up may each have their own."""

    shape: tuple[int, ...]
    dtypes: Sequence[torch.dtype] = FLOATS
    per_tensor: bool = False


SCALAR = Spec((1,), per_tensor=True)


class Reader(ABC):
    """One format. It goes by the tensors that are there, and never by a config's skip list."""

    unneeded: tuple[str, ...] = ()  # suffixes that serve only arithmetic which qmoe does in float
    codes_parts_apart = False  # whether fused gate and up were coded as two matrices
    adds_biases = False  # whether norms and projections may have biases that the config denies
    mappable = False  # whether all tensors, the experts' too, are as the kernels read them
    only_floats = False  # whether its options give no module a scheme

    @abstractmethod
    def __init__(self, options: Json) -> None:
        """Refuse the options that qmoe cannot honour."""

    @abstractmethod
    def scheme(self, stored: Stored) -> Scheme | None:
        """None if the matrix is not quantized. `decode` may correct `offsets` and `ordered`."""

    @abstractmethod
    def specs(self, stored: Stored, scheme: Scheme, n: int, k: int) -> dict[str, Spec]:
        """By suffix, the tensors that an ``[n, k]`` matrix is stored as."""

    @abstractmethod
    def decode(
        self, stored: Stored, tensors: Tensors, scheme: Scheme, n: int, k: int
    ) -> QuantWeight:
        """The ``[n, k]`` weight. It may be strided, and may use up `tensors`."""

    def folded_bias(self, tensors: Tensors) -> Tensor | None:
        """The layer's bias, if the format has folded it into a tensor of its own."""
        return None

    def count(self, stored: Stored, scheme: Scheme) -> int:
        """How many weights there are, padding included."""
        names = map(stored.name, ("weight_packed", "qweight", "blocks", "codes", "weight"))
        name = next((name for name in names if name in stored.files), stored.name("weight"))
        return stored.files.nbytes(name) * 8 // scheme.bits


def option(options: Json, key: str, supported: Iterable[object], default: object = None) -> Any:
    """A config's value for `key`, which must be one of those that qmoe supports."""
    value = default if options.get(key) is None else options[key]
    if value not in supported:
        raise ValueError(
            f"quantization with {key} = {value!r} is not supported; "
            f"expected {' or '.join(map(repr, supported))}"
        )
    return value


def refuse_rotations(options: Json) -> None:
    """Refuse weights that expect a rotated input."""
    for key in filter(options.get, _ROTATIONS):
        raise ValueError(
            f"quantization with {key} is not supported, since qmoe does not rotate a layer's input"
        )


def group_size(options: Json) -> int:
    """As `Scheme` has it: 0 for a single group, which configs spell -1."""
    size = options["group_size"]
    if type(size) is not int or size < -1:
        raise ValueError(f"quantization has group_size = {size!r}; expected -1 or a positive int")
    return max(size, 0)


def block_size(sizes: Any) -> tuple[int, int]:
    """The rows and columns that share a scale."""
    if not (
        isinstance(sizes, list) and len(sizes) == 2 and all(type(n) is int and n > 0 for n in sizes)
    ):
        raise ValueError(f"quantization has blocks of {sizes!r}; expected two positive ints")
    return sizes[0], sizes[1]


def words_for(count: int, scheme: Scheme) -> int:
    """How many int32 words hold `count` codes."""
    return ceil_div(count * scheme.bits, 32)


def codes_from_words(words: Tensor, scheme: Scheme, count: int) -> Tensor:
    """Rows of int32 words, offset binary and low bits first, as codes. It reuses their memory."""
    data = words_to_bytes(words, signed=False)[:, : ceil_div(count * scheme.bits, 8)]
    return data.bitwise_xor_(0x80).view(torch.int8) if scheme.coding.storage.is_signed else data


def values_from_words(words: Tensor, scheme: Scheme, count: int) -> Tensor:
    """As `codes_from_words`, with an int8 for each value."""
    return scheme.coding.unpack(codes_from_words(words, scheme, count), count)


def without_exponents(scale: Tensor) -> Tensor:
    """E8M0 scales as bf16, which holds every one. Others are returned as they are."""
    return decode_e8m0(scale.view(torch.uint8)).bfloat16() if scale.dtype in EXPONENTS else scale


def spread_rows(scale: Tensor, n: int, rows: int = 0) -> Tensor:
    """``[n, G]`` from one row of scales for each run of `rows`, or from per-tensor scales."""
    if not rows:
        scale, rows = scale.reshape(-1, 1), n // scale.numel()
    return scale.repeat_interleave(min(rows, n), dim=0)[:n]


def with_zero_points(weight: QuantWeight, zero: Tensor) -> QuantWeight:
    """For ``W = (q - zero) * scale``."""
    scheme = replace(weight.scheme, offsets=True)
    offset = -zero.float()
    narrow = offset.to(tensor_specs(scheme, 1, 1)["offset"][1])
    return weight._replace(scheme=scheme, offset=narrow if narrow.float().equal(offset) else offset)


def with_any_zero_points(weight: QuantWeight, zero: Tensor) -> QuantWeight:
    """For formats that store them even if they are all zero, when they would only cost time."""
    symmetric = weight._replace(scheme=replace(weight.scheme, offsets=False))
    return with_zero_points(weight, zero) if zero.any() else symmetric


def with_group_index(weight: QuantWeight, groups: Tensor | None) -> QuantWeight:
    """Sort the columns, of which column `k` is in ``groups[k]``, so that each group is a run."""
    k, scheme = weight.in_features, replace(weight.scheme, ordered=False)
    runs = torch.arange(k) // (scheme.group_size or k)
    if groups is None or groups.long().equal(runs):
        return weight._replace(scheme=scheme)
    in_order, order = groups.long().sort(stable=True)
    if not in_order.equal(runs):
        raise ValueError(
            f"g_idx: expected groups 0 to {int(runs[-1])}, of {scheme.group_size or k} columns each"
        )
    codes = scheme.coding.pack(scheme.coding.unpack(weight.codes, k)[:, order])
    return weight._replace(
        codes=codes, scheme=replace(scheme, ordered=True), order=order[None].int()
    )


def with_static_input(weight: QuantWeight, scale: Tensor, offset: Tensor | None) -> QuantWeight:
    """For inputs that are rounded with a fixed scale and offset."""
    scale = scale.float().reshape(-1, 1)
    if not (scale > 0).all():
        raise ValueError(f"input_scale: expected a positive number, got {float(scale.min())}")
    offset = scale.new_zeros(()) if offset is None else offset.float().reshape(-1, 1)
    return weight._replace(input_scale=scale, input_offset=offset.expand_as(scale))
