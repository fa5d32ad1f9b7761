"""Deciding which layers of a model are converted, and to what scheme."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import nn

from qmoe._runtime.reads import direct_reads
from qmoe.formats import Scheme
from qmoe.functional import check_data_free
from qmoe.layers import (
    Experts,
    GroupedExperts,
    Linear,
    MoEBlock,
    QuantIndexerAttention,
    QuantStepwiseExperts,
    TopKRouter,
    has_hooks,
    plain_class,
)
from qmoe.models import warn_of_renamed
from qmoe.quantization._hf_experts import fused_activation, is_hf_experts
from qmoe.quantization._matrices import matrices

# Exact types: a subclass may compute something else with its weight.
CONVERTIBLE = (nn.Linear, Linear, nn.Embedding, GroupedExperts)
ROUTER, HEAD_WEIGHTS = "a router", "it weighs the indexer's heads"
STATE_GATES = "it gates a recurrent state, in which errors last"
_LISTS = (nn.ModuleList, nn.ModuleDict)
REQUESTED = "skipped on request"

Overrides = Mapping[str, str | Scheme | None]  # a pattern of names -> a scheme, or None for float


class Plan(NamedTuple):
    """By module name: the scheme of each layer to convert, and the reasons to leave others.

    Experts whose `down_proj` has another scheme than their first projection list that one too.
    """

    schemes: dict[str, Scheme]
    reasons: dict[str, str]


def planned_layers(schemes: Mapping[str, Scheme]) -> list[str]:
    """The names in a plan that are layers', and not projections'."""
    return [name for name in schemes if name.rpartition(".")[0] not in schemes]


def scheme_of(schemes: Mapping[str, Scheme], layer: str, matrix: str) -> Scheme:
    """What a plan gives one matrix of a layer."""
    return schemes.get(f"{layer}.{matrix}", schemes[layer])


def restricted(schemes: Mapping[str, Scheme], wanted: Callable[[str], bool]) -> dict[str, Scheme]:
    """The part of a plan that is for the `wanted` layers."""
    kept = set(filter(wanted, planned_layers(schemes)))
    return {name: s for name, s in schemes.items() if {name, name.rpartition(".")[0]} & kept}


def convertible(layer: nn.Module | None) -> bool:
    """Whether `layer` is of a kind that has a quantized form."""
    return plain_class(layer) in CONVERTIBLE or is_hf_experts(layer)


def scheme_for(layer: nn.Module, scheme: Scheme) -> Scheme:
    """In an MoE model 4 bits are for the experts: the rest is small, and loses far more by them."""
    if scheme.bits >= 8 or isinstance(layer, Experts) or is_hf_experts(layer):
        return scheme
    return replace(
        Scheme.parse("w8a16"), activations=scheme.activations, per_token=scheme.per_token
    )


def reasons_to_leave(root: nn.Module, skip: Iterable[str] = ()) -> dict[str, str]:
    """By name, the modules that stay in float whatever their kind."""
    modules = dict(root.named_modules(remove_duplicate=False))
    trees = [*_unfit(root), *_routers(root), *_state_gates(root), *_requested(modules, skip)]
    left = {layer: reason for tree, reason in trees for layer in tree.modules()}
    reasons = {name: left[layer] for name, layer in modules.items() if layer in left}
    return {"": "only the modules inside the model are replaced"} | reasons


def parse_overrides(overrides: Overrides | None) -> dict[str, Scheme | None]:
    if overrides is None:
        return {}
    if not isinstance(overrides, Mapping) or not all(isinstance(key, str) for key in overrides):
        raise TypeError(
            f"overrides: expected a dict such as {{'*.self_attn': 'w8a8'}}, got {overrides!r}"
        )
    return {p: None if s is None or s == "float" else Scheme.parse(s) for p, s in overrides.items()}


def make_plan(
    root: nn.Module,
    scheme: str | Scheme | None,
    skip: str | Iterable[str] = (),
    overrides: Overrides | None = None,
) -> Plan:
    """Needs no values, so `root` may be on the meta device. Raises if nothing can be converted."""
    skip = [skip] if isinstance(skip, str) else list(skip)
    modules = dict(root.named_modules(remove_duplicate=False))
    reasons = reasons_to_leave(root, skip)
    experts = [layer for name, layer in modules.items() if _holds_experts(name, layer)]
    listed = {layer for each in experts if isinstance(each, _LISTS) for layer in each.modules()}
    layers = {name: m for name, m in modules.items() if convertible(m) and name not in reasons}
    given = _overridden(modules, layers, parse_overrides(overrides))
    named = {layer for layer, _ in given}
    missed = [name for name, layer in layers.items() if layer not in named]
    warn_of_renamed("skip", skip, root, missed)
    warn_of_renamed("overrides", overrides or (), root, missed)
    if scheme is None and not overrides:
        raise TypeError("scheme: expected a name such as 'w4a8' or a Scheme, got None")
    default = None if scheme is None else Scheme.parse(scheme)
    schemes = {}
    for name, layer in layers.items():
        mixed = experts and layer not in listed
        usual = scheme_for(layer, default) if default and mixed else default
        found = {matrix: given.get((layer, matrix), usual) for matrix in matrices(layer)}
        if own := {f"{name}.{matrix}": s for matrix, s in found.items() if s}:
            if floats := [matrix for matrix in found if not found[matrix]]:
                raise ValueError(
                    f"overrides: they leave {name}.{floats[0]} in float but not {next(iter(own))}; "
                    "a layer's experts must be all float or all quantized"
                )
            schemes[name] = next(iter(own.values()))
            schemes |= {key: s for key, s in own.items() if s != schemes[name]}
        else:
            reasons[name] = REQUESTED if layer in named else "no override matches it"
    if layers and not schemes:
        raise ValueError("overrides: they leave every layer in float")
    if not schemes:
        raise ValueError(
            "module: found no float nn.Linear, nn.Embedding or experts to quantize inside "
            f"this {type(root).__name__}; a single layer is converted with from_float"
        )
    return Plan(schemes, reasons)


def check_roundable(schemes: Mapping[str, Scheme]) -> None:
    """Before work that takes long."""
    for scheme in schemes.values():
        check_data_free(scheme)


def _overridden(
    modules: dict[str, nn.Module], layers: dict[str, nn.Module], wanted: dict[str, Scheme | None]
) -> dict[tuple[nn.Module, str], Scheme | None]:
    """By layer and matrix. A pattern covers all inside the modules it names, and the last wins."""
    given: dict[tuple[nn.Module, str], Scheme | None] = {}
    every = {f"{name}.{m}": (layer, m) for name, layer in layers.items() for m in matrices(layer)}
    projections = {name: pair for name, pair in every.items() if pair[1] != "weight"}
    for pattern, scheme in wanted.items():
        trees = [tree for name, tree in modules.items() if fnmatchcase(name, pattern)]
        inside = {layer for tree in trees for layer in tree.modules()}
        found = [pair for pair in every.values() if pair[0] in inside]
        found += [pair for name, pair in projections.items() if _spells_out(pattern, name)]
        if not found and (scheme or not inside):
            names = [*layers, *projections]
            kinds = dict.fromkeys(re.sub(r"(?<![^.])\d+(?![^.])", "*", name) for name in names)
            raise ValueError(
                f"overrides: {pattern!r} matches no layer that can be quantized; "
                f"there are {', '.join(kinds) or 'none'}"
            )
        given |= dict.fromkeys(found, scheme)
    return given


def _spells_out(pattern: str, projection: str) -> bool:
    """It must name the experts too, since ``"*.down_proj"`` and ``"*_proj"`` mean linear layers."""
    return pattern.split(".")[-2:] == projection.split(".")[-2:] and fnmatchcase(
        projection, pattern
    )


def _holds_experts(name: str, layer: nn.Module) -> bool:
    """Of any kind, convertible or not. A mistake here costs bytes or accuracy, not correctness."""
    return (
        isinstance(layer, Experts | QuantStepwiseExperts)
        or is_hf_experts(layer)
        or name.rpartition(".")[2] == "experts"
        or type(layer).__name__.endswith("Experts")
    )


def _unfit(root: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """The layers that would not compute the same once converted, or that must stay precise."""
    layers = {layer for layer in root.modules() if convertible(layer)}
    yield from direct_reads(root, layers).items()
    for layer in root.modules():
        if isinstance(layer, QuantIndexerAttention):
            yield layer.indexer.weights_proj, HEAD_WEIGHTS
        elif isinstance(layer, nn.TransformerEncoderLayer):
            yield layer, "torch reads these weights directly"
        elif isinstance(layer, nn.Embedding) and layer.max_norm is not None:
            yield layer, "it has a max_norm"
        elif layer in layers and "forward" in vars(layer):
            yield layer, "its forward was replaced, and that would be lost"
        elif layer in layers and has_hooks(layer):
            kind = "forward" if layer._forward_hooks or layer._forward_pre_hooks else "backward"
            yield layer, f"it has {kind} hooks, which would be lost"
        elif is_hf_experts(layer) and (part := _hooked_part(layer)) and fused_activation(layer):
            yield layer, f"its {part} has hooks, which the fused pass would lose"
        elif type(layer) in (nn.Linear, nn.Embedding) and (
            layer.state_dict().keys() - {"weight", "bias"}
        ):
            yield layer, "it has further tensors, such as scales, which would be lost"

    precise = [
        pattern.replace("*", ".*")
        for attribute in ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")
        for pattern in getattr(root, attribute, None) or ()
    ]
    for name, layer in root.named_modules() if precise else ():
        if layer in layers and re.search("|".join(precise), f"{name}.weight"):
            yield layer, "transformers keeps it in fp32"


def _hooked_part(layer: nn.Module) -> str | None:
    return next((name for name, part in layer.named_modules() if name and has_hooks(part)), None)


def _routers(root: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    for parent in root.modules():
        children = dict(parent.named_children())
        experts = [child for name, child in children.items() if _holds_experts(name, child)]
        counts = [
            len(e) if isinstance(e, _LISTS) else getattr(e, "num_experts", 0) for e in experts
        ]
        if isinstance(parent, TopKRouter):
            yield parent, ROUTER
        for name, child in children.items():
            # Beside experts, one output for each is their router's, and one is a shared expert's.
            gates = name == "gate" or getattr(child, "out_features", None) in (1, *counts)
            named = name == "router" or name.startswith("router_")
            own = isinstance(parent, MoEBlock) and name == "shared_expert_gate"
            if named or own or (experts and gates):
                yield child, ROUTER


def _state_gates(root: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """A delta net's, here and in transformers. They are small, and their errors outlive a token."""
    for parent in root.modules():
        for name, child in parent.named_children():
            if name in ("in_proj_a", "in_proj_b", "in_proj_ba") and hasattr(parent, "A_log"):
                yield child, STATE_GATES


def _requested(
    modules: dict[str, nn.Module], skip: Iterable[str]
) -> Iterator[tuple[nn.Module, str]]:
    for pattern in skip:
        if not (matches := [m for name, m in modules.items() if fnmatchcase(name, pattern)]):
            raise ValueError(f"skip: no module's name matches {pattern!r}")
        yield from ((layer, REQUESTED) for layer in matches)
