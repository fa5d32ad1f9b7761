"""Speed of whole models in each format, through qmoe.generate, beside an integer preset.

The two models take turns token by token, so that a machine whose speed drifts treats them alike.
"""

import argparse
import time
from statistics import median

import torch

import qmoe

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
# The schemes that published checkpoints have once they are read, and the table codings.
SCHEMES = [
    # GPTQ and compressed-tensors, and with zero points AWQ, under activations="int8"
    *("w4a8-g64-fp16", "w4a8-g128-fp16", "w4a8-g64-asym-fp16", "w4a8-g128-asym-fp16"),
    *("mxfp4a8", "nvfp4a8", "mxfp4", "nvfp4", "fp8", "hif8"),
    *("w4a8-table", "w3a8", "w2a8"),
]


def preset_for(scheme: qmoe.Scheme) -> str:
    if scheme.bits <= 4:
        return "w4a8"
    return "w8a8" if scheme.activations == "int8" else "w8a16"


def timings(models: list[qmoe.models.Decoder], prompt: int, new: int) -> list[list[float]]:
    """For each model, seconds for the prompt, and then for each token."""
    ids = torch.randint(models[0].config.vocab_size, (1, prompt))
    runs = [qmoe.generate(model, ids, new + 1, stop_tokens=()) for model in models]
    seconds = [[] for _ in runs]
    for _ in range(new + 1):
        for run, own in zip(runs, seconds, strict=True):
            start = time.perf_counter()
            next(run)
            own.append(time.perf_counter() - start)
    return seconds


def cell(tokens: int, pairs: list[tuple[float, float]]) -> str:
    """From the seconds of the scheme and of its preset: both rates, and the ratio within a turn."""
    own, base = (tokens / median(seconds) for seconds in zip(*pairs, strict=True))
    return f"{own:.0f} / {base:.0f} | {median(b / a for a, b in pairs):.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("schemes", nargs="*", default=SCHEMES)
    parser.add_argument("--model", default=MODEL, help="a float checkpoint")
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    schemes = [qmoe.Scheme.parse(name) for name in args.schemes]
    presets = {name: qmoe.load(args.model, name) for name in set(map(preset_for, schemes))}

    print("| Scheme | Against | Prefill, tokens/s | Ratio | Decode, tokens/s | Ratio |")
    print("|---|---|---|---|---|---|")
    for scheme in schemes:
        preset = preset_for(scheme)
        models = [qmoe.load(args.model, scheme), presets[preset]]
        timings(models, 8, 3)  # so that each has recorded its step
        prefill, decode = [], []
        for _ in range(args.rounds):
            first, *rest = zip(*timings(models, args.prompt_tokens, args.new_tokens), strict=True)
            prefill.append(first)
            decode += rest
        cells = f"`{scheme}`", f"`{preset}`", cell(args.prompt_tokens, prefill), cell(1, decode)
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
