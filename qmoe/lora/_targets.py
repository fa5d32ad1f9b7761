"""Which layers, and which projections of stacked experts, the patterns in `targets` name."""

import re
import warnings
from collections.abc import Iterable
from fnmatch import fnmatchcase

from torch import nn

from qmoe._runtime.checks import first_few
from qmoe.layers import Experts, LoRAExperts, QuantGroupedLinear, expert_projections
from qmoe.models import warn_of_renamed

# What checkpoints and transformers call an expert's matrices -> the projections that each holds.
SPELLINGS = {
    "gate_proj": {"gate_proj"},
    "up_proj": {"up_proj"},
    "down_proj": {"down_proj"},
    "w1": {"gate_proj"},
    "w3": {"up_proj"},
    "w2": {"down_proj"},
    "gate_up_proj": {"gate_proj", "up_proj"},
}
SHARE = re.compile(r"\.from_\d+_to_\d+$")  # what expert parallelism adds to the experts' name


def match_targets(
    module: nn.Module, layers: dict[str, nn.Module], targets: str | Iterable[str]
) -> dict[str, set[str]]:
    """The names among `layers` that match, each with its projections if it holds experts."""
    patterns = (
        list(targets)
        if isinstance(targets, Iterable) and not isinstance(targets, str)
        else [targets]
    )
    found: dict[str, set[str]] = {}
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"targets: expected patterns such as '*.q_proj', got {pattern!r}")
        matches: dict[str, set[str]] = {}
        for name, layer in layers.items():
            if not isinstance(layer, Experts):
                matches |= {name: set()} if fnmatchcase(name, pattern) else {}
            elif projections := _projections(pattern, name, layer):
                matches[name] = projections
        missed = _out_of_reach(module, pattern)
        if not matches:
            raise ValueError(
                f"targets: no layer that can take an adapter matches {pattern!r}"
                + (f"; {missed}" if missed else "")
            )
        if missed:
            warnings.warn(f"targets: {pattern!r} is not applied to all; {missed}", stacklevel=3)
        for name, projections in matches.items():
            found.setdefault(name, set()).update(projections)
    warn_of_renamed("targets", patterns, module, (name for name in layers if name not in found))
    return found


def _projections(pattern: str, name: str, experts: Experts) -> set[str]:
    known = set(expert_projections(experts))
    if _is_named(pattern, name):
        return known
    found: set[str] = set()
    for spelling, held in SPELLINGS.items():
        if held <= known and _matches(pattern, name, spelling, experts.num_experts):
            found |= held
    return found


def _is_named(pattern: str, name: str, suffix: str = "") -> bool:
    """A rank's share also answers to the name of all the layer's experts."""
    return any(fnmatchcase(its + suffix, pattern) for its in (name, SHARE.sub("", name)))


def _matches(pattern: str, name: str, spelling: str, count: int) -> bool:
    """As a stack, ``experts.w1``, or as a checkpoint has them, ``experts.0.w1`` and so on."""
    if _is_named(pattern, name, f".{spelling}"):
        return True
    if f"{name.rpartition('.')[2]}." not in pattern:  # "*.1.*" means a layer, not an expert
        return False
    each = [fnmatchcase(f"{name}.{i}.{spelling}", pattern) for i in range(count)]
    if any(each) and not all(each):
        raise ValueError(
            f"targets: {pattern!r} matches only some experts of {name}, which are adapted together"
        )
    return all(each)


def _out_of_reach(module: nn.Module, pattern: str) -> str:
    """Says which routed experts `pattern` names in vain, if there are any."""
    adapted, foreign = [], []
    for name, layer in module.named_modules():
        if isinstance(layer, LoRAExperts):
            if _projections(pattern, name, layer.base) - set(layer.targets):
                adapted.append(name)
        elif _stacks_experts(layer) and any(_matches(pattern, name, s, 1) for s in SPELLINGS):
            foreign.append(name)
    if adapted:
        return f"the experts in {first_few(adapted)} have adapters on other projections already"
    return f"the experts in {first_few(foreign)} can take no adapter" if foreign else ""


def _stacks_experts(layer: nn.Module) -> bool:
    """Whether it has routed experts of a class other than qmoe's two, as transformers' are."""
    down = getattr(layer, "down_proj", None)
    stacked = isinstance(down, QuantGroupedLinear) or getattr(down, "ndim", 0) == 3
    return stacked and not isinstance(layer, Experts)
