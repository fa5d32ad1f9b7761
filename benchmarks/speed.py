"""The machine's limits, whole models beside their peers, and the expert pass alone.

It writes speed.md and speed.svg. Whatever is compared takes turns, so that a machine whose speed
drifts treats both sides alike, and each ratio is the median of those within a round.

    python benchmarks/speed.py --gguf w8a8=Q8_0.gguf --gguf w4a8=Q4_0.gguf \\
        --llama-bench llama.cpp=PATH --llama-bench "ik_llama.cpp=PATH -rtr 1"
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median

import chart
import experts
import torch
from engines import Case, Ours, Peer
from machine import Limits

import qmoe

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
PARTS = ("limits", "models", "experts")


def row(*cells: object) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def heading(title: str, *columns: str) -> str:
    return f"\n## {title}\n\n{row(*columns)}\n" + "|---" * len(columns) + "|"


def spread(values: Sequence[float], digits: int) -> str:
    middle, low, high = (f"{f(values):.{digits}f}" for f in (median, min, max))
    return f"{middle} ({low} to {high})"


def limits_table(args: argparse.Namespace) -> Iterator[str]:
    limits = Limits()
    runs = [
        (limits.bandwidth() / 1e9, limits.multiply_peak() / 1e9) for _ in range(8 * args.rounds)
    ]
    yield heading("Limits", "Limit", "Median (lowest to highest)")
    yield row("Reading memory, GB/s", spread([run[0] for run in runs], 1))
    yield row("int4 x int8 products, 10^9/s", spread([run[1] for run in runs], 0))


def race(ours: Ours, peers: list[Peer], case: Case, rounds: int) -> tuple[dict, dict]:
    """Every engine's rates, and each peer's ratios. qmoe runs before and after each of its runs."""
    rates = {engine.name: [] for engine in (ours, *peers)}
    ratios = {peer.name: [] for peer in peers}
    own = rates[ours.name]
    own.append(ours.rate(case))
    for _ in range(rounds):
        for peer in peers:
            rates[peer.name].append(theirs := peer.rate(case))
            own.append(ours.rate(case))
            ratios[peer.name].append((own[-2] + own[-1]) / 2 / theirs)
        if not peers:
            own.append(ours.rate(case))
    return {name: median(runs) for name, runs in rates.items()}, ratios


def model_tables(args: argparse.Namespace) -> Iterator[str]:
    # With how many rounds each gets: a peer reads the long context anew for every run.
    charted = {
        Case(prompt=args.prompt_tokens): args.rounds,
        Case(steps=args.new_tokens): 2 * args.rounds,
    }
    cases = charted | {
        Case(steps=args.new_tokens, context=args.context): (args.rounds + 1) // 2,
        Case(steps=args.new_tokens // 2 + 1, batch=args.batch): args.rounds,
    }
    bars, overheads = {str(case): {} for case in charted}, []
    yield heading(
        "Whole model", "Scheme", "Case", "qmoe, tokens/s", "Peer", "Its tokens/s", "Ratio"
    )
    for scheme in args.schemes:
        gguf = args.gguf.get(scheme)
        peers = [Peer(described, gguf, args.threads) for described in args.llama_bench if gguf]
        label = f"{scheme}\n{Path(gguf).stem}" if gguf else scheme
        with tempfile.TemporaryDirectory() as scratch:
            qmoe.save(qmoe.load(args.model, scheme), folder := Path(scratch, scheme))
            ours = Ours(folder)
            for case, rounds in cases.items():
                rates, ratios = race(ours, [p for p in peers if p.can_run(case)], case, rounds)
                if case in charted:
                    bars[str(case)][label] = rates
                versus = [(n, f"{rates[n]:.1f}", spread(each, 2)) for n, each in ratios.items()]
                for cells in versus or [("", "", "")]:
                    yield row(f"`{scheme}`", case, f"{rates[ours.name]:.1f}", *cells)
            shares = [100 * ours.python_share(args.new_tokens) for _ in range(args.rounds)]
            waits = [ours.first_token(args.threads) for _ in range(args.rounds)]
            overheads.append(row(f"`{scheme}`", spread(shares, 1), spread(waits, 2)))
    yield heading("Overheads", "Scheme", "Python in a decode step, %", "First token, s")
    yield from overheads
    caption = f"{Path(args.model).name}, {args.threads} threads, {qmoe.get_backend()}"
    chart.draw(bars, caption, args.out / "speed.svg")


def expert_tables(args: argparse.Namespace) -> Iterator[str]:
    limits, rounds, found = Limits(), (args.rounds + 1) // 2, {}
    for name in args.shapes:
        print(f"measuring {name}'s experts", file=sys.stderr)
        with torch.inference_mode():
            found[name] = experts.measure(experts.SHAPES[name], limits, rounds)
    columns = (
        "Shape",
        "Scheme",
        *(f"{count} tokens" if count > 1 else "1 token" for count in experts.TOKENS),
    )

    yield heading("Expert pass: share of the limit", *columns[:3], "1, replayed", *columns[3:])
    for name, cells in found.items():
        for scheme in ("w8a8", "w4a8"):
            first, *rest = (cells[scheme, count] for count in experts.TOKENS)
            shares = first.share, first.replayed_share, *(cell.share for cell in rest)
            yield row(name, f"`{scheme}`", *(f"{share:.0%}" for share in shares))

    yield heading("Expert pass: ms, and speed over transformers'", *columns)
    for name, cells in found.items():
        for scheme in experts.SCHEMES:
            own = (cells[scheme, count] for count in experts.TOKENS)
            yield row(
                name, f"`{scheme}`", *(f"{c.ms:.{2 * (c.ms < 10)}f} ({c.speedup:.2f})" for c in own)
            )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=PARTS)
    add("--out", type=Path, default=Path("build"), metavar="FOLDER", help="default: build")
    add("--model", default=MODEL, help="a float checkpoint")
    add("--schemes", nargs="+", default=["w8a8", "w4a8"])
    add("--llama-bench", action="append", default=[], metavar="[NAME=]COMMAND", help="a peer")
    add("--gguf", action="append", default=[], metavar="SCHEME=FILE", help="what the peers run")
    add("--shapes", nargs="+", choices=experts.SHAPES, default=list(experts.SHAPES))
    sizes = {"threads": 2, "rounds": 5, "prompt-tokens": 512, "new-tokens": 64}
    for flag, default in (sizes | {"context": 4096, "batch": 8}).items():
        add(f"--{flag}", type=int, default=default, metavar="N", help=f"default: {default}")
    args = parser.parse_args()
    args.gguf = dict(pair.partition("=")[::2] for pair in args.gguf)
    if args.gguf.keys() - set(args.schemes) or bool(args.gguf) != bool(args.llama_bench):
        parser.error("--llama-bench and --gguf SCHEME=FILE go together, with SCHEME in --schemes")
    for described in args.llama_bench:  # a mistyped path should not wait for its turn
        for gguf in args.gguf.values():
            try:
                Peer(described, Path(gguf).resolve(strict=True), args.threads)
            except OSError as error:
                parser.error(str(error))

    torch.set_num_threads(args.threads)
    args.out.mkdir(parents=True, exist_ok=True)
    tables = dict(zip(PARTS, (limits_table, model_tables, expert_tables), strict=True))
    with (args.out / "speed.md").open("w") as file:
        print(f"# {qmoe.get_backend()} backend, {args.threads} threads", file=file)
        for line in (line for part in args.parts for line in tables[part](args)):
            print(line, flush=True)
            print(line, file=file, flush=True)


if __name__ == "__main__":
    main()
