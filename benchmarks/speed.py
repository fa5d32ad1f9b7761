"""The machine's limits, whole models beside their peers, and the expert pass alone.

It writes speed.md and speed.svg. Whatever is compared takes turns, so that a machine whose speed
drifts treats both sides alike, and each ratio is the median of those within a round. A peer
is refused unless its perplexity on the start of a text is about qmoe's.

    python benchmarks/speed.py --gguf w8a8=Q8_0.gguf --gguf w4a8=Q4_0.gguf \\
        --llama-bench llama.cpp=PATH --llama-bench "ik_llama.cpp=PATH -rtr 1" --text FILE
"""

import argparse
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median

import chart
import experts
import torch
from engines import Case, Ours, Peer, Result, race
from machine import Limits

import qmoe

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
PARTS = ("limits", "models", "overheads", "shares", "experts")
CASES = ("prefill", "decode", "long", "batch")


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
        (limits.bandwidth(), limits.multiply_peak(4), limits.multiply_peak(8))
        for _ in range(8 * args.rounds)
    ]
    yield heading("Limits", "Limit", "Median (lowest to highest)")
    names = "Reading memory, GB/s", "int4 x int8 products, 10^9/s", "int8 x int8 products, 10^9/s"
    for name, rates in zip(names, zip(*runs, strict=True), strict=True):
        yield row(name, spread([rate / 1e9 for rate in rates], 0))


def packed(args: argparse.Namespace, scheme: str) -> Path:
    """The model in this scheme, which is quantized only if an earlier run has not left it."""
    if not (folder := args.packed / f"{Path(args.model).name}-{scheme}").exists():
        qmoe.save(qmoe.load(args.model, scheme), folder)
    return folder


def races(args: argparse.Namespace, scheme: str) -> Iterator[tuple[list[Case], int]]:
    """The cases that share a run of each engine, and their rounds."""
    short = {"prefill": Case(prompt=args.prompt_tokens), "decode": Case(steps=args.new_tokens)}
    if chosen := [case for name, case in short.items() if name in args.cases]:
        yield chosen, args.rounds
    if "long" in args.cases and scheme in (args.long_schemes or args.schemes):
        decode = Case(steps=args.new_tokens, context=args.context)
        yield [Case(prompt=args.context), decode], args.long_rounds
    if "batch" in args.cases:
        yield [Case(steps=args.new_tokens // 2 + 1, batch=args.batch)], args.rounds


def model_tables(args: argparse.Namespace) -> Iterator[str]:
    bars, checks = {}, []
    columns = "qmoe, tokens/s", "Peer", "Its setting", "Its tokens/s", "Ratio"
    yield heading("Whole model", "Scheme", "Case", *columns)
    for scheme in args.schemes:
        gguf = args.gguf.get(scheme)
        peers = [Peer(described, gguf, args.threads) for described in args.llama_bench if gguf]
        ours = Ours(packed(args, scheme), args.cache_dtype and getattr(torch, args.cache_dtype))
        if peers:
            own = ours.perplexity(args.text)
            found = {peer.name: peer.check(args.text, own) for peer in peers}
            checks += [row(f"`{scheme}`", f"{own:.2f}", n, f"{p:.2f}") for n, p in found.items()]
        for cases, rounds in races(args, scheme):
            ours.warm_up(last := cases[-1])
            rates, results = race(ours.rates, peers, cases, rounds)
            cache = f", {args.cache_dtype} cache" if last.context and args.cache_dtype else ""
            context = f", {last.context:,} tokens{cache}" if last.context else ""
            label = scheme + context + (f"\npeer: {Path(gguf).stem}" if gguf else "")
            for case in cases:
                for cells in versus(results[case]):
                    yield row(f"`{scheme}`{cache}", case, f"{rates[case]:.1f}", *cells)
                if case.batch == 1:
                    theirs = {name: median(r.theirs) for name, r in results[case].items()}
                    panel = bars.setdefault("prefill" if case.prompt else "decode", {})
                    panel[label] = {ours.name: rates[case]} | theirs
    if checks:
        yield heading("Perplexity", "Scheme", "qmoe's", "Peer", "Its own")
        yield from checks
    if bars:
        caption = f"{Path(args.model).name}, {args.threads} threads, {qmoe.get_backend()}"
        chart.draw(bars, caption, args.out / "speed.svg")


def versus(results: dict[str, Result]) -> list[tuple[str, ...]]:
    return [
        (name, " ".join(r.setting), f"{median(r.theirs):.1f}", spread(r.ratios, 2))
        for name, r in results.items()
    ] or [("",) * 4]


def overheads_table(args: argparse.Namespace) -> Iterator[str]:
    yield heading("Overheads", "Scheme", "Python in a decode, %", "First token, s")
    for scheme in args.schemes:
        ours = Ours(packed(args, scheme))
        shares = [100 * ours.python_share(args.new_tokens) for _ in range(args.rounds)]
        waits = [ours.first_token(args.threads) for _ in range(args.rounds)]
        yield row(f"`{scheme}`", spread(shares, 1), spread(waits, 2))


def shares_table(args: argparse.Namespace) -> Iterator[str]:
    limits, batches = Limits(), (f"{each} for each expert" for each in experts.TOKENS_PER_EXPERT)
    columns = "1 token", "1, replayed", *batches, "512 tokens"
    yield heading("Expert pass: share of the limit", "Shape", "Scheme", *columns)
    for name in args.shapes:
        for scheme in ("w8a8", "w4a8"):
            with torch.inference_mode():
                shares = experts.shares_of_limit(experts.SHAPES[name], scheme, limits, args.rounds)
            yield row(name, f"`{scheme}`", *(f"{share:.0%}" for share in shares))


def experts_table(args: argparse.Namespace) -> Iterator[str]:
    columns = (f"{count} tokens" if count > 1 else "1 token" for count in experts.TOKENS)
    yield heading("Expert pass: ms, and speed over transformers'", "Shape", "Scheme", *columns)
    for name in args.shapes:
        with torch.inference_mode():
            cells = experts.beside_floats(experts.SHAPES[name], (args.rounds + 1) // 2)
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
    add("--cases", nargs="+", choices=CASES, default=CASES, help="of the whole models")
    add("--long-schemes", nargs="+", metavar="SCHEME", help="for the long case; default: all")
    add("--cache-dtype", choices=["bfloat16", "float16", "int8"], help="qmoe's, in the long case")
    add("--packed", type=Path, metavar="FOLDER", help="keep the quantized models for later runs")
    add("--text", type=Path, metavar="FILE", help="1,024 tokens or more, to check the peers on")
    add("--llama-bench", action="append", default=[], metavar="[NAME=]COMMAND", help="a peer")
    add("--gguf", action="append", default=[], metavar="SCHEME=FILE", help="what the peers run")
    add("--shapes", nargs="+", choices=experts.SHAPES, default=list(experts.SHAPES))
    sizes = {"threads": 2, "rounds": 5, "prompt-tokens": 512, "new-tokens": 64}
    for flag, default in (sizes | {"context": 4096, "long-rounds": 2, "batch": 8}).items():
        add(f"--{flag}", type=int, default=default, metavar="N", help=f"default: {default}")
    args = parser.parse_args()
    args.gguf = dict(pair.partition("=")[::2] for pair in args.gguf)
    if args.gguf.keys() - set(args.schemes) or bool(args.gguf) != bool(args.llama_bench):
        parser.error("--llama-bench and --gguf SCHEME=FILE go together, with SCHEME in --schemes")
    if set(args.long_schemes or ()) - set(args.schemes):
        parser.error("--long-schemes must be among --schemes")
    if args.gguf and not (args.text and args.text.is_file()):
        parser.error("a peer needs --text FILE, on which its perplexity is checked")
    for described in args.llama_bench:  # a mistyped path should not wait for its turn
        for gguf in args.gguf.values():
            try:
                Peer(described, Path(gguf).resolve(strict=True), args.threads)
            except OSError as error:
                parser.error(str(error))

    torch.set_num_threads(args.threads)
    args.out.mkdir(parents=True, exist_ok=True)
    makers = limits_table, model_tables, overheads_table, shares_table, experts_table
    tables = dict(zip(PARTS, makers, strict=True))
    with (args.out / "speed.md").open("w") as file, tempfile.TemporaryDirectory() as scratch:
        args.packed = args.packed or Path(scratch)
        print(f"# {qmoe.get_backend()} backend, {args.threads} threads", file=file)
        for line in (line for part in args.parts for line in tables[part](args)):
            print(line, flush=True)
            print(line, file=file, flush=True)


if __name__ == "__main__":
    main()
