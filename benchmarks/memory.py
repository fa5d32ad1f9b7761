"""Peak resident memory, above that of the imports, of quantizing and of generating (Linux only).

python benchmarks/memory.py
"""

import argparse
import multiprocessing
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

import qmoe

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPT_TOKENS, NEW_TOKENS = 512, 64


def peak_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def quantize(source: str, scheme: str, folder: Path) -> int:
    before = peak_bytes()
    qmoe.save(qmoe.load(source, scheme), folder)
    return peak_bytes() - before


def generate(folder: Path) -> tuple[int, int]:
    """The peak, and the bytes of the KV cache that hold tokens."""
    before = peak_bytes()
    model = qmoe.load(folder)
    prompt = torch.randint(model.config.vocab_size, (1, PROMPT_TOKENS))
    list(qmoe.generate(model, prompt, NEW_TOKENS, stop_tokens=()))
    per_token = sum(2 * layer.self_attn.k_proj.out_features for layer in model.layers)
    return peak_bytes() - before, (PROMPT_TOKENS + NEW_TOKENS) * per_token * model.dtype.itemsize


def in_new_process(function: Callable, *arguments: object):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--model", default=MODEL, help="a float checkpoint")
    parser.add_argument("--schemes", nargs="+", default=["w8a8", "w4a8"])
    args = parser.parse_args()

    print(
        "| Scheme | Folder | Quantizing | Generating | KV cache | (Generating - cache) / folder |"
    )
    print("|---|---|---|---|---|---|")
    for scheme in args.schemes:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch, scheme)
            quantizing = in_new_process(quantize, args.model, scheme, folder)
            generating, cache = in_new_process(generate, folder)
            files = sum(path.stat().st_size for path in folder.iterdir())
        sizes = " | ".join(f"{n / 1e6:,.0f} MB" for n in (files, quantizing, generating, cache))
        print(f"| `{scheme}` | {sizes} | {(generating - cache) / files:.2f} |", flush=True)


if __name__ == "__main__":
    main()
