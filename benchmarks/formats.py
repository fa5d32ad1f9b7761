"""Speed of saved checkpoints in each format, and of weight-only ones with int8 activations.

The models take turns token by token, so that a machine whose speed drifts treats them alike.
"""

import argparse
import tempfile
import time
from statistics import median

import torch

import qmoe

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
# The scheme of the file, the activations that it is loaded with, and the preset to compare it to.
CASES = [
    ("w4a8", None, "w4a8"),
    ("w4a16", "int8", "w4a8"),
    ("w4a16-g128", "int8", "w4a8"),
    ("w4a16-g128-asym", "int8", "w4a8"),
    ("w4a16-g128", None, "w4a8"),
    ("mxfp4", None, "w4a8"),
    ("nvfp4", None, "w4a8"),
    ("w8a8", None, "w8a8"),
    ("w8a16", "int8", "w8a8"),
    ("fp8", None, "w8a8"),
]


PROMPT, NEW = 128, 64


def timings(models: dict[tuple, qmoe.models.Decoder]) -> dict[tuple, list[float]]:
    """Seconds for the prompt, and then for each token."""
    ids = torch.randint(min(model.config.vocab_size for model in models.values()), (1, PROMPT))
    runs = {
        case: qmoe.generate(model, ids, NEW + 1, stop_tokens=()) for case, model in models.items()
    }
    seconds = {case: [] for case in runs}
    for _ in range(NEW + 1):
        for case, run in runs.items():
            start = time.perf_counter()
            next(run)
            seconds[case].append(time.perf_counter() - start)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a float checkpoint")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    models = {}
    for scheme, activations, _ in CASES:
        with tempfile.TemporaryDirectory() as folder:
            qmoe.save(qmoe.load(args.model, scheme), folder)
            models[scheme, activations] = qmoe.load(folder, activations=activations)
    rounds = [timings(models) for _ in range(args.rounds)]

    print("| File | `activations` | Against | Prefill | Decode |\n|---|---|---|---|---|")
    for scheme, activations, preset in CASES:
        if scheme != preset:
            pairs = [(run[scheme, activations], run[preset, None]) for run in rounds]
            prefill = median(base[0] / own[0] for own, base in pairs)
            decode = median(base[i] / own[i] for own, base in pairs for i in range(1, NEW + 1))
            print(
                f"| `{scheme}` | {activations or ''} | `{preset}` | {prefill:.2f} | {decode:.2f} |"
            )


if __name__ == "__main__":
    main()
