"""Prefill and decode speed of whole models, beside llama.cpp's.

Each round runs every engine once, in a process of its own, so that a machine whose speed drifts
treats them alike. Ratios are taken within a round.

    python benchmarks/speed.py --llama-bench PATH --gguf w8a8=Q8_0.gguf --gguf w4a8=Q4_0.gguf
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
PHASES = ("prefill", "decode")
REPEATS = 2

Rates = dict[str, float]


def output_of(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(done.args)} failed:\n{done.stderr}")
    return done.stdout


def qmoe(*arguments: object) -> str:
    return output_of(sys.executable, "-m", "qmoe", *arguments)


def time_qmoe(folder: Path, args: argparse.Namespace) -> Rates:
    sizes = "--prompt-tokens", args.prompt_tokens, "--new-tokens", args.new_tokens
    runs = qmoe("bench", folder, *sizes, "--threads", args.threads, "--repeats", REPEATS, "--json")
    return {phase: median(json.loads(runs)[phase]) for phase in PHASES}


def time_llama(gguf: str, args: argparse.Namespace) -> Rates:
    sizes = "-p", args.prompt_tokens, "-n", args.new_tokens
    runs = output_of(
        args.llama_bench, "-m", gguf, *sizes, "-t", args.threads, "-r", REPEATS, "-o", "json"
    )
    return {"decode" if run["n_gen"] else "prefill": run["avg_ts"] for run in json.loads(runs)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--model", default=MODEL, help="a float checkpoint")
    parser.add_argument("--schemes", nargs="+", default=["w8a8", "w4a8"])
    parser.add_argument("--llama-bench", metavar="PATH")
    parser.add_argument("--gguf", action="append", default=[], metavar="SCHEME=FILE")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--new-tokens", type=int, default=64)
    args = parser.parse_args()
    peers = dict(pair.partition("=")[::2] for pair in args.gguf)
    if peers.keys() - set(args.schemes) or bool(peers) != bool(args.llama_bench):
        parser.error("--llama-bench and --gguf SCHEME=FILE go together, with SCHEME in --schemes")

    print("| Scheme | Phase | qmoe, tokens/s | llama.cpp, tokens/s | Ratio (lowest to highest) |")
    print("|---|---|---|---|---|")
    for scheme in args.schemes:
        ours, theirs = [], []
        with tempfile.TemporaryDirectory() as scratch:
            qmoe("quantize", args.model, folder := Path(scratch, scheme), "--scheme", scheme)
            for _ in range(args.rounds):
                ours.append(time_qmoe(folder, args))
                if scheme in peers:
                    theirs.append(time_llama(peers[scheme], args))
        for phase in PHASES:
            versus = " |"
            if ratios := [a[phase] / b[phase] for a, b in zip(ours, theirs, strict=False)]:
                versus = (
                    f"{median(run[phase] for run in theirs):.1f} ({Path(peers[scheme]).stem}) | "
                    f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
                )
            rate = median(run[phase] for run in ours)
            print(f"| `{scheme}` | {phase} | {rate:.1f} | {versus} |", flush=True)


if __name__ == "__main__":
    main()
