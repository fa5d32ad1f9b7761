"""Finding a checkpoint's packed matrices, and the parameter that transformers would give each."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import nn
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    apply_renamings,
    dot_natural_key,
    rename_source_key,
)

from qmoe.checkpoint import SPELLINGS, Checkpoint, Stored, is_whole_stack, locate

_FUSED = re.compile(r"(.*experts\.(?:gate_up|up|down)_proj)(?:[._]|$)")
_EXPERT = re.compile(r"(.*)\.\d+\.(\w+)")
# An expert's projection -> the stacks that it may be part of.
_PROJECTIONS = {
    part: [matrix for matrix, ways in SPELLINGS.items() if any(part in parts for parts in ways)]
    for ways in SPELLINGS.values()
    for parts in ways
    for part in parts
}


class Source(NamedTuple):
    """A stored matrix.

    Attributes:
        converter: what transformers does to it besides renaming, and `pattern` is how it matched.
        experts: if it is one expert's, the name on disk that all of them share.
    """

    stored: Stored
    converter: Any = None
    pattern: str | None = None
    experts: str | None = None


class Renamer:
    """From a checkpoint's names to a model's, by transformers' own rules."""

    def __init__(self, model: Any, mapping: Sequence[Any]) -> None:
        self.state, self._root = model.state_dict(), model.base_model_prefix
        self._renamings = [rule for rule in mapping if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in mapping if isinstance(rule, WeightConverter)]

    def __call__(self, name: str) -> tuple[str, Any, str | None]:
        """The model's name, which may not exist, with the converter and pattern that led there."""
        rules = self._renamings, self._converters
        target, pattern = rename_source_key(name, *rules, self._root, self.state)
        if target not in self.state and name in self.state:
            return name, None, None
        converter = next((c for c in self._converters[::-1] if pattern in c.source_patterns), None)
        return target, converter, pattern

    def stack_of(self, module: str) -> str | None:
        """The parameter that holds all experts, if `module` is a projection of one of them."""
        if not (match := _EXPERT.fullmatch(module)) or match[2] not in _PROJECTIONS:
            return None
        target, converter, _ = self(name := f"{module}.weight")
        if target in self.state:
            return target if converter and len(converter.target_patterns) == 1 else None
        # transformers has no rule for it in the families whose float checkpoints are fused.
        paths = (n.rsplit(".", 3)[0] for n in (apply_renamings(name, self._renamings), name))
        names = (f"{path}.{matrix}" for path in paths for matrix in _PROJECTIONS[match[2]])
        stacks = (rename_source_key(n, [], [], self._root, self.state)[0] for n in names)
        return next((stack for stack in stacks if stack in self.state), None)

    def whole_stack_of(self, module: str) -> str | None:
        """As `stack_of`, for a stack that a folder for mapping holds whole."""
        experts, _, matrix = module.rpartition(".")
        stacks = (self.stack_of(f"{experts}.0.{parts[0]}") for parts in SPELLINGS.get(matrix, ()))
        return next((stack for stack in stacks if stack and stack.endswith(f".{matrix}")), None)


def packed_sources(model: Any, files: Checkpoint, rename: Renamer) -> dict[str, list[Source]]:
    """By the name of a parameter. Of a converter's several results, that is the first.

    Float experts are among them, if they are stored in a way that transformers has no rule for.
    """
    found: dict[str, list[Source]] = defaultdict(list)
    for module, key in _matrices(files):
        target, converter, pattern = rename(key)
        if is_whole_stack(files, module):
            if stack := rename.whole_stack_of(module):
                found[stack].append(
                    Source(Stored(files, module), experts=module.rpartition(".")[0])
                )
        elif stack := rename.stack_of(module):
            found[stack].append(Source(Stored(files, module), experts=module.rsplit(".", 2)[0]))
        elif target in rename.state and rename.state[target].ndim > 1:
            fused = rename.state[target].ndim == 3 and not _EXPERT.fullmatch(module)
            layer = model.get_submodule(target.rpartition(".")[0])
            kind = "Embedding" if isinstance(layer, nn.Embedding) else "Linear"
            found[target].append(Source(Stored(files, module, fused, kind), converter, pattern))
    return {
        target: sources
        for target, sources in found.items()
        if is_coded(files, sources) or rename(sources[0].stored.name("weight"))[0] != target
    }


def is_coded(files: Checkpoint, sources: list[Source]) -> bool:
    return any(files.scheme(source.stored) for source in sources)


def _matrices(files: Checkpoint) -> Iterator[tuple[str, str]]:
    """Each module on disk that has a weight, and the name that this would have in float."""
    modules: dict[str, bool] = {}
    for name in sorted(files.unused, key=dot_natural_key):
        fused = _FUSED.match(name)
        if fused and "shared_experts." in name and fused[1] not in files:  # mostly one plain MLP
            fused = None
        modules[fused[1] if fused else name.rpartition(".")[0]] = bool(fused)
    for module, is_fused in modules.items():
        stored = is_whole_stack(files, module) or locate(files, [module], fused=is_fused)
        if stored and f"{module}.shard_0" not in modules:
            yield module, module if is_fused else f"{module}.weight"


def buffer_endings(model: nn.Module) -> tuple[str, ...]:
    """How the names of the tensors end that may well be masks of infinities."""
    return tuple({"." + name.rpartition(".")[2] for name, _ in model.named_buffers()})
