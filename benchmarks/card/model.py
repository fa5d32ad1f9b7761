"""A whole model of Qwen3-30B-A3B's shapes, with random weights, through `qmoe.generate`."""

import copy
import dataclasses
import time
from statistics import median

import torch

import qmoe
from benchmarks.card.timing import wait
from benchmarks.configs import QWEN3 as QWEN3
from qmoe.models import Decoder, DecoderConfig

# Sequences, prompt tokens and new tokens.
CASES = ((1, 128, 256), (16, 128, 64), (64, 128, 64), (1, 8192, 1))


def build(config: DecoderConfig, scheme: str, device: str) -> Decoder:
    """Every layer is a copy of the first, so that only one has to be quantized."""
    with torch.device(device):
        model = Decoder(dataclasses.replace(config, num_layers=1))
    qmoe.quantize(model.bfloat16().requires_grad_(False), scheme)
    model.layers.extend(copy.deepcopy(model.layers[0]) for _ in range(config.num_layers - 1))
    model.config = config
    return model


@torch.inference_mode()
def check(model: Decoder, tokens: torch.Tensor) -> None:
    """Replayed steps of the first layer against plain PyTorch. More would spread a changed pick."""
    first, cache = copy.copy(model), qmoe.KVCache()
    first._modules = model._modules | {"layers": model.layers[:1]}
    found = torch.cat([first(token, cache) for token in tokens.split(1, 1)], 1)[0].float()
    with qmoe.use_backend("torch"):
        expected = first(tokens)[0].float()
    errors = (found - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors[-(len(errors) // 2) :].median() < 2**-5, errors


def run(model: Decoder, batch: int, prompt: int, new: int) -> tuple[float, float]:
    """Seconds until the first token, and from then until the last."""
    ids = torch.randint(model.config.vocab_size, (batch, prompt))
    wait()
    start = time.perf_counter()
    times = [time.perf_counter() for _ in qmoe.generate(model, ids, new)]
    return times[0] - start, times[-1] - times[0]


def report(model: Decoder, cases=CASES, rounds: int = 3) -> str:
    lines = ["| Sequences | Prompt | Prefill, tokens/s | Decode, tokens/s | The first call adds |"]
    lines.append("|---|---|---|---|---|")
    for batch, prompt, new in cases:
        cold, *warm = (run(model, batch, prompt, new) for _ in range(rounds + 1))
        prefill, decode = map(median, zip(*warm, strict=True))
        rate = f"{batch * (new - 1) / decode:,.0f}" if new > 1 else ""
        lines.append(
            f"| {batch} | {prompt:,} | {batch * prompt / prefill:,.0f} | {rate} "
            f"| {sum(cold) - prefill - decode:.2f} s |"
        )
    return "\n".join(lines)
