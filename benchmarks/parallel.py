"""Expert parallelism on one Linux machine, against one process. Start it with torchrun."""

import argparse
from pathlib import Path
from statistics import median

import torch
import torch.distributed as dist

import qmoe
from qmoe.cli._bench import WARM_UP_STEPS, rates
from qmoe.distributed import ExpertParallel
from qmoe.layers import MoEBlock

STEPS = 32


def loopback_bytes() -> int:
    [line] = (s for s in Path("/proc/net/dev").read_text().splitlines() if s.split()[0] == "lo:")
    return int(line.split()[1])


def expert_megabytes(model) -> float:
    blocks = (m for m in model.modules() if isinstance(m, MoEBlock))
    return sum(p.nbytes for block in blocks for p in block.experts.parameters()) / 1e6


def worst_layer_error(whole, model, seed: int) -> float:
    """Layer by layer, since in a whole model a last bit can tip an int8 code or a router."""
    x = torch.randn(64, whole.config.hidden_size, generator=torch.Generator().manual_seed(seed))
    pairs = [(a.mlp(x), b.mlp(x)) for a, b in zip(whole.layers, model.layers, strict=True)]
    return max(float((a - b).norm() / a.norm()) for a, b in pairs)


def gathered(value: float) -> list[float]:
    values = [0.0] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@torch.inference_mode()
def divergence(whole, model) -> float:
    """Mean KL on the text that one process writes."""
    prompt = torch.arange(1, 9)
    ids = torch.cat([prompt, *qmoe.generate(whole, prompt, 120, stop_tokens=(), top_k=40, seed=0)])
    p, q = (m(ids[None])[0].double().log_softmax(-1) for m in (whole, model))
    return float((p.exp() * (p - q)).sum(1).mean())


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
parser.add_argument("--scheme", default="w8a8")
parser.add_argument("--rounds", type=int, default=5)
args = parser.parse_args()

dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
whole = qmoe.load(args.model, args.scheme)
for tokens in ("shared", "own"):
    model = qmoe.load(args.model, args.scheme, parallel=ExpertParallel(tokens))
    error = max(gathered(worst_layer_error(whole, model, rank * (tokens == "own"))))
    sequences = size if tokens == "own" else 1
    for each in (whole, model):
        rates(each, 1, WARM_UP_STEPS)
    kl = divergence(whole, model)
    alone, together, moved = [], [], []
    for _ in range(args.rounds):  # in turns; the other ranks rest while one process is timed
        alone.append(rates(whole, 1, STEPS)[1] if rank == 0 else 0)
        dist.barrier()
        before = loopback_bytes()
        together.append(sequences * rates(model, 1, STEPS)[1])
        dist.barrier()
        moved.append((loopback_bytes() - before) / ((1 + STEPS) * sequences))
    shares = ", ".join(f"{megabytes:,.0f}" for megabytes in gathered(expert_megabytes(model)))
    if rank == 0:
        print(
            f"| {size}, `{tokens}` | {shares} of {expert_megabytes(whole):,.0f} MB | "
            f"{error:.0e} | {kl:.0e} | "
            f"{median(moved) / 1e3:,.0f} kB | {median(together):.1f} against {median(alone):.1f} |"
        )
dist.destroy_process_group()
