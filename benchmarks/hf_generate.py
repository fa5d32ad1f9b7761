"""Decoding with transformers' `generate`, float and packed, beside qmoe's own decoder.

python benchmarks/hf_generate.py [--scheme w4a8] [--prompts 32 1024]
"""

import argparse
import statistics
import time
from itertools import pairwise

import torch
from memory import MODEL
from torch import Tensor
from transformers import AutoModelForCausalLM
from transformers.generation import BaseStreamer

import qmoe
import qmoe.hf

TOKENS = 33


class Clock(BaseStreamer):
    """Notes when each token arrives."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass

    def rate(self) -> float:
        return 1 / statistics.mean(b - a for a, b in pairwise(self.times[-TOKENS:]))


def in_transformers(model, prompt: Tensor, clock: Clock, **options) -> list[int]:
    options |= {"max_new_tokens": TOKENS, "do_sample": False, "eos_token_id": None}
    return model.generate(prompt, streamer=clock, **options)[0, -TOKENS:].tolist()


def in_qmoe(model, prompt: Tensor, clock: Clock) -> None:
    for token in qmoe.generate(model, prompt, TOKENS, stop_tokens=()):
        clock.put(token)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a float checkpoint")
    parser.add_argument("--scheme", default="w4a8")
    parser.add_argument("--prompts", type=int, nargs="+", default=[32, 1024])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)

    floats = AutoModelForCausalLM.from_pretrained(args.model, dtype="float32")
    packed = qmoe.hf.from_pretrained(args.model, args.scheme)
    decoder = qmoe.load(args.model, args.scheme)
    plain, replayed = f"`{args.scheme}`, `disable_compile=True`", f"`{args.scheme}`"
    runs = {
        "Float, fp32": lambda *given: in_transformers(floats, *given),
        plain: lambda *given: in_transformers(packed, *given, disable_compile=True),
        replayed: lambda *given: in_transformers(packed, *given),
        "qmoe's `Decoder`": lambda *given: in_qmoe(decoder, *given),
    }
    rates = {name: {length: [] for length in args.prompts} for name in runs}
    for _ in range(args.rounds):  # in turns, since the machine's speed drifts
        for length in args.prompts:
            prompt, tokens = torch.randint(1000, 20000, (1, length)), {}
            for name, run in runs.items():
                tokens[name] = run(prompt, clock := Clock())
                rates[name][length].append(clock.rate())
            assert tokens[replayed] == tokens[plain]

    print(qmoe.hf.capture_status(packed), f"{args.threads} threads, {qmoe.get_backend()}\n")
    print("| Model |", *(f"After {length:,} tokens |" for length in args.prompts))
    print("|---|" + "---|" * len(args.prompts))
    for name, by_length in rates.items():
        print(f"| {name} |", *(f"{statistics.median(each):.1f} |" for each in by_length.values()))


if __name__ == "__main__":
    main()
