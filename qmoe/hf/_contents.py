"""What the checkpoint of a transformers model holds, under the names that its family has there."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Inkling2UnpadVocab,
    PrefixChange,
    WeightConverter,
    WeightRenaming,
    apply_converters,
    apply_renamings,
    revert_weight_conversion,
)

from qmoe.checkpoint import SPELLINGS, name_some, whole_stack
from qmoe.formats import TENSORS, QuantWeight, restacked
from qmoe.functional import Weight
from qmoe.hf._packed import fusion_of
from qmoe.hf._sources import Renamer
from qmoe.layers import QuantGroupedLinear, QuantModule, QuantStepwiseExperts


class Contents(NamedTuple):
    """All by their names on disk.

    Attributes:
        weights: float tensors by their own names, and quantized ones by their modules'.
        float_layers: the modules with a matrix that is not quantized.
        added_biases: the modules that have a bias which transformers' model lacks.
    """

    weights: dict[str, Weight]
    float_layers: list[str]
    added_biases: list[str]


def contents_of(model: Any, blank: Any, state: Mapping[str, Tensor], mappable: bool) -> Contents:
    """`blank` is the float model that its config describes, on the meta device.

    Args:
        mappable: keep the packed stacks of experts whole.
    """
    weights, expected = _weights_of(model, state), blank.state_dict()
    added = [name for name in weights.keys() - expected.keys() if name.endswith(".bias")]
    _check_shapes({n: w for n, w in weights.items() if n not in added}, blank)
    names = DiskNames(model, blank)
    tied = _tied(model)
    for name in *tied, *(model._keys_to_ignore_on_save or ()):
        weights.pop(name, None)

    found: dict[str, Weight] = {}
    taken = []
    for name in [name for name, weight in weights.items() if isinstance(weight, QuantWeight)]:
        weight: Any = weights.pop(name)
        stacked = len(weight.shape) == 3
        bias_name = f"{name}_bias" if stacked else name.removesuffix("weight") + "bias"
        modules = names.experts(name, weight.shape[0]) if stacked else [names.module(name)]
        bias: Any = weights.pop(bias_name, None)
        taken += [name, bias_name]
        if stacked and mappable:
            experts, matrix = modules[0].rsplit(".", 2)[0], name.rpartition(".")[2]
            found |= whole_stack(f"{experts}.{matrix}", weight, bias)
            continue
        pieces = restacked(weight, len(modules))
        found |= {module: pieces.select(i) for i, module in enumerate(modules)}
        if isinstance(bias, Tensor):
            rows = bias.reshape(len(modules), -1)
            found |= {f"{module}.bias": row for module, row in zip(modules, rows, strict=True)}
    found |= names.floats(weights, taken)

    matrices = (n for n, w in found.items() if isinstance(w, Tensor) and w.ndim == 2)
    layers = [name.removesuffix(".weight") for name in matrices if name.endswith(".weight")]
    heads = [names.module(name) for name in tied if name.endswith(".weight")]
    return Contents(found, layers + heads, sorted(name.removesuffix(".bias") for name in added))


def _weights_of(model: Any, state: Mapping[str, Tensor]) -> dict[str, Weight]:
    """The state_dict that the model would have in float, with quantized weights in their places."""
    if odd := model.state_dict().keys() ^ state.keys():
        raise ValueError(f"state_dict: expected the model's own names, unlike {name_some(odd)}")
    weights: dict[str, Weight] = dict(state)
    for path, layer in model.named_modules(remove_duplicate=False):
        if isinstance(layer, QuantStepwiseExperts):
            if layer.steps.has_gate and fusion_of(layer.steps).interleaved:
                raise ValueError(f"{path}: no checkpoint holds these; use qmoe.save_weights")
            for name in layer.steps.state_dict():
                weights[f"{path}.{name}"] = weights.pop(f"{path}.steps.{name}")
        elif isinstance(layer, QuantModule):
            parts = zip(TENSORS, QuantModule._exact, strict=True)
            fields: Any = {field: weights.pop(f"{path}.{part}", None) for field, part in parts}
            stack = isinstance(layer, QuantGroupedLinear)
            weights[path if stack else f"{path}.weight"] = layer.quant_weight._replace(**fields)
            if stack and f"{path}.bias" in weights:
                weights[f"{path}_bias"] = weights.pop(f"{path}.bias")
    return weights


def _check_shapes(weights: Mapping[str, Weight], blank: Any) -> None:
    def shape(name: str, weight: Weight) -> tuple[int, ...]:
        if isinstance(weight, Tensor) or len(weight.shape) < 3 or name not in expected:
            return tuple(weight.shape)
        count, n, k = weight.shape
        transposed = fusion_of(blank.get_submodule(name.rpartition(".")[0])).transposed
        return (count, k, n) if transposed else (count, n, k)

    expected = {name: tuple(tensor.shape) for name, tensor in blank.state_dict().items()}
    found = {name: shape(name, weight) for name, weight in weights.items()}
    if changed := {name for name, _ in found.items() ^ expected.items()}:
        raise ValueError(
            f"{name_some(changed)}: not as model.config describes, so the folder would load as "
            "another model; save a changed model with qmoe.save_weights"
        )


def _tied(model: Any) -> list[str]:
    """The parameters that loading will take from others."""
    own: dict[str, nn.Parameter] = dict(model.named_parameters(remove_duplicate=False))
    ties = model.get_expanded_tied_weights_keys(all_submodels=True).items()
    return [name for name, source in ties if name in own and own[name] is own.get(source)]


class DiskNames:
    """The names that the model was loaded from, wherever they would lead back to it.

    A packed matrix is never joined or cut as transformers does it, so such a one keeps its name.
    """

    def __init__(self, model: Any, blank: Any) -> None:
        self._blank, self._rename = blank, Renamer(blank, get_model_conversion_mapping(blank))
        used = getattr(model, "_weight_conversions", None)
        if used is None:
            rules = get_model_conversion_mapping(blank, add_legacy=False)
            used = [rule for rule in rules if not isinstance(rule, PrefixChange)]
        blank._weight_conversions = used
        undone = [rule.reverse_transform() for rule in used[::-1]]
        self._renamings = [rule for rule in undone if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in undone if isinstance(rule, WeightConverter)]

    def _candidates(self, name: str) -> tuple[str, str]:
        return apply_renamings(name, self._renamings), name

    def _tensor(self, name: str) -> str:
        """One under which transformers will take the tensor as it is."""
        for candidate in self._candidates(name):
            target, converter, _ = self._rename(candidate)
            steps = converter.operations if converter else ()
            unchanged = all(isinstance(step, Inkling2UnpadVocab) for step in steps)
            if unchanged and (target == name or name not in self._rename.state):
                return candidate
        raise ValueError(f"{name}: transformers would rearrange it as it loads; skip that layer")

    def module(self, weight: str) -> str:
        """That of a quantized weight."""
        name = self._tensor(weight)
        return (name if name.endswith(".weight") else weight).removesuffix(".weight")

    def experts(self, stack: str, count: int) -> list[str]:
        """Those of each expert's projections in turn."""
        path, _, matrix = stack.rpartition(".")

        def ways() -> Iterator[tuple[bool, str, tuple[str, ...]]]:
            for parts in SPELLINGS[matrix]:
                for name in self._candidates(f"{path}.0.{parts[0]}.weight"):
                    if self._rename.stack_of(name.removesuffix(".weight")) == stack:
                        yield self._rename(name)[0] == stack, name.rsplit(".", 3)[0], parts

        # A spelling that transformers has a rule for is the family's own.
        _, prefix, parts = max(ways(), key=lambda way: way[0])
        return [f"{prefix}.{e}.{part}" for e in range(count) for part in parts]

    def floats(self, tensors: Mapping[str, Weight], taken: list[str]) -> dict[str, Weight]:
        """As transformers saves them, but for those that it would join with any of `taken`."""
        joined = {apply_converters(name, self._converters)[0] for name in taken}
        apart = {name for name in tensors if apply_converters(name, self._converters)[0] in joined}
        usual = {name: tensor for name, tensor in tensors.items() if name not in apart}
        found = {self._tensor(name): tensors[name] for name in sorted(apart)}
        return found | revert_weight_conversion(self._blank, usual)
