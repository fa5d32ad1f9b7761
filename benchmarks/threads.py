"""What many threads could make of a decode step's kernels, calculated from a trace on one thread.

The step's loops are cut into the tasks that so many threads would get, and each task is timed. The
calculation hands the tasks out in order, and ignores the memory's bandwidth. The models are in
w4a8, with random weights and a few layers, whose times are scaled up to the real number.

    python benchmarks/threads.py [--threads 8 32] [--calls]
"""

import argparse
import dataclasses
import heapq
import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple
from unittest import mock

import torch
from configs import GRANITE, QWEN3
from recurrent import with_random_weights
from speed import heading, row

import qmoe
from qmoe.kernels import Tape
from qmoe.models import Decoder

MODELS = {"Granite": GRANITE, "Qwen3-30B-A3B": QWEN3}


class Stage(NamedTuple):
    """One parallel loop of a call, or all that the call does outside its loops."""

    call: int
    kernel: str
    loop: int  # from 1 on, or 0 for the serial part
    tasks: list[float]  # microseconds
    repeats: float  # how many of the real model's calls it stands for

    def time_on(self, threads: int, barrier: float = 0) -> float:
        if not self.loop:
            return self.repeats * sum(self.tasks)
        ends = [0.0] * min(threads, len(self.tasks))
        for task in self.tasks:
            heapq.heapreplace(ends, ends[0] + task)
        return self.repeats * (max(ends) + barrier)


def filled_cache(model: Decoder, length: int) -> qmoe.KVCache:
    """A narrow layer with the same keys and values fills it much sooner than the model would."""
    cache, attention = qmoe.KVCache(), model.layers[0].self_attn
    narrow = qmoe.layers.RotaryAttention(32, attention.num_kv_heads, head_dim=attention.head_dim)
    for i in range(len(model.layers)):
        narrow(torch.randn(1, length, 32), cache[i])
    return cache


def step_tape(model: Decoder, context: int) -> Tape:
    cache, token = filled_cache(model, context), torch.ones(1, 1, dtype=torch.int64)
    for _ in range(4):  # the first are run in Python
        with mock.patch.object(Tape, "_packed", autospec=True, side_effect=Tape._packed) as played:
            model(token, cache)
    assert played.call_count == 1, "a step should be one tape"
    return played.call_args.args[0]


def stages_of(kernels: list[str], runs: list[torch.Tensor], scale: float) -> list[Stage]:
    """Each task's median over some traces. A call in a layer stands for `scale` of them."""
    spans, loops = torch.stack(runs).median(0).values, defaultdict(list)
    for call, loop, nanoseconds in spans.tolist():
        loops[call, loop].append(nanoseconds / 1e3)
    norms = [i for i, kernel in enumerate(kernels) if kernel == "qmoe_rms_norm"]
    repeats = dict.fromkeys(range(norms[0], norms[-1]), scale)
    return [Stage(i, kernels[i], n, tasks, repeats.get(i, 1)) for (i, n), tasks in loops.items()]


def summary(traces: dict[int, list[Stage]], barrier: float) -> Iterator[str]:
    """The shares are those of the trace for the most threads."""
    stages, alone = traces[max(traces)], sum(s.time_on(1) for s in traces[1])
    work = sum(s.time_on(1) for s in stages)
    yield f"{alone / 1e3:.1f} ms"
    yield f"{sum(s.repeats for s in stages if s.loop):.0f}"
    yield f"{sum(s.time_on(1) for s in stages if not s.loop) / work:.1%}"
    yield f"{sum(s.time_on(len(s.tasks)) for s in stages) / work:.1%}"
    for threads in list(traces)[1:]:
        yield f"{alone / sum(s.time_on(threads, barrier) for s in traces[threads]):.1f}x"


def calls_table(title: str, stages: list[Stage], threads: int) -> Iterator[str]:
    yield heading(title, "Call", "Kernel", "Tasks", "Work, us", "Median task, us", "Time, us")
    for s in stages:
        times = sum(s.tasks), statistics.median(s.tasks), s.time_on(threads) / s.repeats
        yield row(
            s.call, s.kernel, len(s.tasks) if s.loop else "serial", *map("{:.1f}".format, times)
        )


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--contexts", nargs="+", type=int, default=[64, 4096])
    parser.add_argument("--threads", nargs="+", type=int, default=[8, 32])
    parser.add_argument("--barrier", type=float, default=1, help="assumed cost in microseconds")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=25)
    parser.add_argument("--calls", action="store_true", help="list every call's loops as well")
    args = parser.parse_args()
    torch.manual_seed(0)

    shares = "One thread", "Barriers", "Serial", "Longest path"
    speedups = (f"{count} threads" for count in args.threads)
    print(heading("Calculated speed-ups", "Model", "Context", *shares, *speedups))
    details: list[str] = []
    for name in args.models:
        config = MODELS[name]
        model = with_random_weights(dataclasses.replace(config, num_layers=args.layers))
        for context in args.contexts:
            tape, counts = step_tape(model, context), (1, *args.threads)
            rounds = [{n: tape.trace(n) for n in counts} for _ in range(args.rounds)]
            scale = config.num_layers / args.layers
            traces = {n: stages_of(tape.kernels, [r[n] for r in rounds], scale) for n in counts}
            print(row(name, f"{context:,}", *summary(traces, args.barrier)), flush=True)
            for n in counts if args.calls else ():
                details += calls_table(f"{name} after {context} tokens, cut for {n}", traces[n], n)
    print(*details, sep="\n")


if __name__ == "__main__":
    main()
