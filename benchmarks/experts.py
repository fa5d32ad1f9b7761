"""The expert pass alone, against the machine's limits and transformers' float experts."""

import math
from collections.abc import Callable
from statistics import median
from typing import NamedTuple

import torch
from machine import Limits, seconds
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from qmoe import Scheme
from qmoe._runtime.memory import allocate
from qmoe.kernels.cpu._tape import Tape
from qmoe.layers import QuantGroupedExperts


class Shape(NamedTuple):
    experts: int
    hidden: int
    inner: int
    top_k: int

    @property
    def expert_weights(self) -> int:
        return 3 * self.hidden * self.inner

    @property
    def layers(self) -> int:
        return math.ceil(FEWEST_WEIGHTS / (self.experts * self.expert_weights))


SHAPES = {
    "Granite": Shape(32, 1024, 512, 8),
    "Qwen3-30B-A3B": Shape(128, 2048, 768, 8),
    "gpt-oss-20b": Shape(32, 2880, 2880, 4),
    "DeepSeek-V3-16": Shape(16, 7168, 2048, 8),  # 16 of its 256 experts
}
SCHEMES = ("w8a8", "w4a8", "w8a16", "w4a16", "fp8", "mxfp4", "mxfp4a8", "nvfp4", "nvfp4a8")
TOKENS = (1, 8, 64, 512)
TOKENS_PER_EXPERT = (2, 4, 8)
FEWEST_WEIGHTS = 600_000_000  # in all of a form's layers, which take turns; no cache holds them
FLOAT_FORMS = [
    (dtype, how)
    for dtype in (torch.float32, torch.bfloat16, torch.float16)
    for how in ("eager", "grouped_mm")
]

Routed = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


def repeated(expert: torch.Tensor, count: int) -> torch.nn.Parameter:
    stack = allocate((count, *expert.shape[1:]), expert.dtype, "cpu", huge_pages=True)
    return torch.nn.Parameter(stack.copy_(expert), requires_grad=False)


def quantized_layers(shape: Shape, scheme: str, floats: list) -> list:
    one = QuantGroupedExperts.from_float(*floats, scheme).state_dict()
    layers = [QuantGroupedExperts(*shape[:3], scheme, device="meta") for _ in range(shape.layers)]
    for layer in layers:
        layer.load_state_dict({k: repeated(t, shape.experts) for k, t in one.items()}, assign=True)
    return layers


def float_layers(shape: Shape, dtype: torch.dtype, floats: list) -> list:
    config = Qwen3MoeConfig(
        num_experts=shape.experts, hidden_size=shape.hidden, moe_intermediate_size=shape.inner
    )
    with torch.device("meta"):
        layers = [Qwen3MoeExperts(config) for _ in range(shape.layers)]
    for layer in layers:
        layer.gate_up_proj, layer.down_proj = (repeated(t.to(dtype), shape.experts) for t in floats)
    return layers


def one_expert(shape: Shape) -> list[torch.Tensor]:
    sizes = (2 * shape.inner, shape.hidden), (shape.hidden, shape.inner)
    return [torch.randn(1, n, k) * k**-0.5 for n, k in sizes]


def routed(shape: Shape, tokens: int) -> Routed:
    ids = torch.rand(tokens, shape.experts).topk(shape.top_k).indices
    return torch.randn(tokens, shape.hidden), ids, torch.rand(ids.shape)


def time_layers(layers: list, inputs: list[Routed], form: tuple | None = None) -> float:
    """Seconds for a pass, as the mean over the inputs, with the layers taking turns."""
    if form:
        inputs = [(x.to(form[0]), ids, mixing.to(form[0])) for x, ids, mixing in inputs]
        layers[0].config._experts_implementation = form[1]
    calls = [(layers[i % len(layers)], given) for i, given in enumerate(inputs)]
    return seconds(lambda: [layer(*given) for layer, given in calls]) / len(inputs)


def time_replayed(layers: list, inputs: list[Routed]) -> float:
    """The same without Python, as in a decode step of `qmoe.load`'s decoder."""
    with (tape := Tape()).record():
        time_layers(layers, inputs)
    return seconds(tape.play) / len(inputs)


def draw(shape: Shape, tokens: int) -> list[Routed]:
    """Enough passes to outlast the timer's noise, and to visit every layer."""
    passes = max(shape.layers, FEWEST_WEIGHTS // (tokens * shape.top_k * shape.expert_weights))
    return [routed(shape, tokens) for _ in range(passes)]


def shares_of_limit(shape: Shape, scheme: str, limits: Limits, rounds: int) -> list[float]:
    """Medians for a token, for that replayed, for TOKENS_PER_EXPERT, and for 512 tokens.

    The limit is the read bandwidth or the multiply peak, whichever is nearer.
    """
    layers, bits = quantized_layers(shape, scheme, one_expert(shape)), Scheme.parse(scheme).bits

    def share(tokens: int, time: Callable[[list, list[Routed]], float] = time_layers) -> float:
        inputs = draw(shape, tokens)
        used = sum(len(ids.unique()) for _, ids, _ in inputs) / len(inputs)
        size = used * sum(p[0].nbytes for p in layers[0].parameters())
        products = tokens * shape.top_k * shape.expert_weights

        def least() -> float:
            return max(size / limits.bandwidth(), products / limits.multiply_peak(bits))

        before, taken, after = least(), time(layers, inputs), least()
        return (before + after) / 2 / taken

    batches = [(each * shape.experts // shape.top_k,) for each in TOKENS_PER_EXPERT]
    cases = [(1,), (1, time_replayed), *batches, (512,)]
    return [median(share(*case) for _ in range(rounds)) for case in cases]


class Cell(NamedTuple):
    ms: float
    speedup: float  # over the fastest float form


def beside_floats(shape: Shape, rounds: int) -> dict[tuple[str, int], Cell]:
    """Medians, by scheme and token count."""
    floats, forms, cells = one_expert(shape), FLOAT_FORMS, {}
    ours = {scheme: quantized_layers(shape, scheme, floats) for scheme in SCHEMES}
    theirs = {dtype: float_layers(shape, dtype, floats) for dtype in dict(FLOAT_FORMS)}

    def time_float(form: tuple, tokens: int) -> float:
        return time_layers(theirs[form[0]], draw(shape, tokens), form)

    for tokens in TOKENS:
        tries, turns = (3, 3 * rounds) if tokens == 1 else (1, rounds)
        trials = {form: min(time_float(form, tokens) for _ in range(tries)) for form in forms}
        best = min(forms, key=trials.get)
        if tokens > 1:  # 16-bit arithmetic that is far behind by now only falls further
            forms = [f for f in forms if f[0] == torch.float32 or trials[f] < 2 * trials[best]]
        runs = {scheme: [] for scheme in SCHEMES}
        for _ in range(turns):
            in_floats = time_float(best, tokens)
            for scheme, layers in ours.items():
                taken = time_layers(layers, draw(shape, tokens))
                runs[scheme].append(Cell(1e3 * taken, in_floats / taken))
        for scheme, each in runs.items():
            cells[scheme, tokens] = Cell(*map(median, zip(*each, strict=True)))
    return cells
