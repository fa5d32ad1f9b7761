"""A model whose experts stay on the CPU: its hand-offs, and from where on sending them pays."""

import math
import time

import torch

import qmoe
from benchmarks.card import model as whole
from benchmarks.card.timing import wait
from qmoe._runtime.link import link_to
from qmoe.layers import OffloadedExperts
from qmoe.layers._threshold import measured_threshold

PROMPTS = 32, 128, 512, 2048
THRESHOLDS = math.inf, 0, None  # on the CPU, sent, and as measured


def link_speed(model: torch.nn.Module, card: torch.device) -> float:
    """Bytes per second, from the weights' own memory. Every layer is sent, to pass the caches."""
    layers = [[*m.parameters()] for m in model.modules() if isinstance(m, OffloadedExperts)]
    wait()
    start = time.perf_counter()
    for tensors in layers:
        link_to(card).send(tensors)
    wait()
    return sum(t.nbytes for tensors in layers for t in tensors) / (time.perf_counter() - start)


def report(model, device: str, prompts=PROMPTS, new: int = 64, rounds: int = 3) -> str:
    first = model.get_submodule(qmoe.offload_experts(model, device)[0])
    like = torch.empty(0, dtype=model.dtype, device=device)
    tokens = measured_threshold(first._weights()[0], like) / model.config.top_k
    decode = min(whole.run(model, 1, 1, new)[1] for _ in range(rounds))
    lines = [
        f"Decode: {(new - 1) / decode:,.1f} tokens/s on {torch.get_num_threads()} threads",
        f"Sending: {link_speed(model, like.device) / 1e9:.1f} GB/s, from {tokens:,.0f} tokens on",
        "",
        "| Prompt | On the CPU, tokens/s | Sent, tokens/s | By default, tokens/s |",
        "|---|---|---|---|",
    ]
    for prompt in prompts:
        rates = []
        for threshold in THRESHOLDS:
            qmoe.offload_experts(model, threshold=threshold)
            rates.append(prompt / min(whole.run(model, 1, prompt, 1)[0] for _ in range(rounds)))
        lines.append(f"| {prompt:,} | " + " | ".join(f"{rate:,.0f}" for rate in rates) + " |")
    return "\n".join(lines)
