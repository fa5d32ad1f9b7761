"""Which schemes vLLM runs as qmoe does, for which matrices, and the nearest where it does not."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from qmoe.checkpoint._schemes import with_activations
from qmoe.checkpoint._writer import is_embedding, is_expert
from qmoe.formats import Scheme

# vLLM joins each of these into one matrix, in this order.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
_IN_EXPERTS = (("up_proj", "down_proj"), ("w1", "w2"))  # one kernel runs both projections
_GROUP_SIZES = (128, 64, 32)
_TILE = 128  # of Marlin, and FP8's block


class Layer(NamedTuple):
    """One matrix of a checkpoint. Its `scheme` is None if it is in float."""

    scheme: Scheme | None
    n: int
    k: int


def is_vllm(target: object) -> bool:
    if target not in (None, "vllm", "mmap"):
        raise ValueError(f"target: expected 'vllm', 'mmap' or None, got {target!r}")
    return target == "vllm"


def stays_float(model_type: str, module: str) -> bool:
    """Whether vLLM must get this module in float, whatever its scheme."""
    if model_type == "gpt_oss":
        return not is_expert(module)
    # Only some of its models can quantize an embedding or a head, and none an indexer's keys.
    return is_embedding(module) or f".{module}".endswith((".lm_head", ".head", ".indexer.wk"))


def check_layers(model_type: str, layers: Mapping[str, Layer]) -> None:
    """Refuse what vLLM would refuse, or would compute otherwise. The keys are names on disk."""
    if model_type == "gpt_oss":
        schemes = {layer.scheme for name, layer in layers.items() if is_expert(name)}
        if None in schemes and len(schemes) > 1:
            raise ValueError("target: vLLM takes gpt-oss with mxfp4 experts in all layers or none")
    # A scheme is named for all the matrices that have it, and the experts' comes first.
    alike: dict[tuple[bool, Scheme], dict[tuple[str, int, int], str]] = defaultdict(dict)
    for name, (scheme, n, k) in layers.items():
        if scheme and not stays_float(model_type, name):
            alike[is_expert(name), scheme].setdefault((name.rpartition(".")[2], n, k), name)
    for (_, scheme), names in sorted(alike.items(), key=lambda item: not item[0][0]):
        check_scheme(model_type, scheme, {name: layers[name] for name in names.values()})
    _check_fused(layers)


def check_scheme(model_type: str, scheme: Scheme, layers: Mapping[str, Layer]) -> None:
    """Refuse `scheme` unless vLLM takes it for all of these, and name the nearest that it takes."""

    def objections(tried: Scheme) -> Iterator[str]:
        for name, (_, n, k) in layers.items():
            if reason := _objection(model_type, name, tried, n, k):
                yield f"{name} as {tried}, since {reason}"

    if not (objection := next(objections(scheme), None)):
        return
    taken = [other for other in _neighbours(scheme) if not any(objections(other))]
    advice = f"the nearest scheme that it takes is {taken[0]}" if taken else "leave it in float"
    for activations in ("float", "fp8"):
        if (same := with_activations(scheme, activations)) in taken:
            advice += f". Loaded with activations={activations!r}, these same weights are {same}"
    raise ValueError(f"target: vLLM does not take {objection}; {advice}")


def _objection(model_type: str, name: str, scheme: Scheme, n: int, k: int) -> str | None:
    expert, size, part = is_expert(name), scheme.group_size, name.rpartition(".")[2]
    if model_type == "gpt_oss" and scheme.weights != "mxfp4":
        return "it reads gpt-oss's experts only as OpenAI stores them"
    if scheme.weights == "hif8" or scheme.coding.levels or scheme.ordered or scheme.static:
        return "only qmoe's own format holds that"
    if scheme.activations == "int8":
        if not scheme.per_token or scheme.bits != 8 or size or scheme.offsets:
            return "its int8 activations need a scale per token, and symmetric int8 per channel"
        return None if n % 16 == k % 16 == 0 else "its int8 products need multiples of 16"
    if scheme.weights == "fp8":
        if expert and scheme.activations != "fp8":
            return "it always rounds the activations of FP8 experts"
        if size != _TILE and (size or scheme.activations == "fp8"):
            return f"its FP8 activations in groups need weights in blocks of {_TILE}"
        leads = any(part in parts[:-1] for parts in _FUSED)
        if size and (k % _TILE or (n % _TILE and (expert or leads))):
            return f"[{n}, {k}] is not made of whole blocks"
        return None
    if not scheme.coding.integer and not expert:
        return "it may round such a layer's activations, or join layers under one global scale"
    if scheme.coding.integer and size not in (0, *_GROUP_SIZES):
        return "its kernels have groups of 32, 64 and 128"
    if k % (size or 32 // scheme.bits):
        return f"its {k} inputs are not a multiple of {size or 32 // scheme.bits}"
    if scheme.offsets and (scheme.bits == 8 or n % 8):
        return "only its int4 kernels have offsets, for a multiple of 8 outputs"
    hidden = n if part in ("down_proj", "w2") else k
    if expert and not size and hidden % _TILE:
        return f"experts with a scale per channel need a hidden size that {_TILE} divides"
    return None


def _neighbours(scheme: Scheme) -> Iterator[Scheme]:
    """Nearest first: other activations, other groups, no offsets, and then other codings."""
    plain = replace(scheme, ordered=False, static=False)
    if plain.activations == "int8":
        yield replace(plain, per_token=True)
    if plain.weights == "fp8":
        yield Scheme.parse("fp8a8")
    yield (plain := with_activations(plain, "float"))
    if plain.coding.levels or not plain.coding.integer:
        plain = Scheme.parse(f"w{max(plain.bits, 4)}a16")
    sizes = sorted(_GROUP_SIZES, key=lambda size: abs(size - (plain.group_size or _TILE)))
    for offsets in (plain.offsets, False):
        yield from (
            replace(plain, group_size=g, offsets=offsets) for g in (plain.group_size, *sizes)
        )
    yield from map(Scheme.parse, ("w8a16", "w8a8-token", "mxfp4"))


def _check_fused(layers: Mapping[str, Layer]) -> None:
    for name, layer in layers.items():
        parent, _, part = name.rpartition(".")
        joined = _FUSED + _IN_EXPERTS if is_expert(name) else _FUSED
        for other in (other for first, *rest in joined if first == part for other in rest):
            if (scheme := layers.get(f"{parent}.{other}", layer).scheme) != layer.scheme:
                raise ValueError(
                    f"target: vLLM joins {name}, which is {layer.scheme or 'float'}, and {other}, "
                    f"which is {scheme or 'float'}; give them one scheme"
                )
