"""The memory and the speed of mapped weights, starting with none of them in memory (Linux only).

python benchmarks/mapped.py FOLDER              # one from `qmoe quantize --target mmap`
python benchmarks/mapped.py FOLDER --layers 80  # random weights, with Qwen3-30B-A3B's shapes

The first compares with the same folder when it is read. The second writes FOLDER, 0.36 GB a layer,
unless it exists, and only maps it, so it may be larger than the machine's memory.
"""

import argparse
import dataclasses
import os
import re
import time
from itertools import pairwise
from pathlib import Path
from statistics import median

import torch
from configs import QWEN3
from recurrent import with_random_weights

import qmoe
from qmoe.models import Decoder

PROMPT_TOKENS, NEW_TOKENS = 512, 64


def counter(file: str, name: str) -> int:
    value, unit = re.findall(rf"(?m)^{name}:\s*(\d+)( kB)?", Path("/proc", file).read_text())[0]
    return int(value) * (1024 if unit else 1)


def private_bytes() -> int:
    return counter("self/status", "RssAnon")


def disk_bytes() -> int:
    return counter("self/io", "read_bytes")


def write(folder: Path, layers: int) -> None:
    """One layer is in memory, and the files repeat it."""
    config = dataclasses.replace(QWEN3, model_type="qwen3_moe", num_layers=layers)
    model = with_random_weights(dataclasses.replace(config, num_layers=1))
    model.layers.extend([model.layers[0]] * (layers - 1))
    model.config = config
    qmoe.save(model, folder, target="mmap")


def evict(folder: Path) -> int:
    """Take its weights out of the page cache, and return their size."""
    for path in (paths := list(folder.glob("*.safetensors"))):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return sum(path.stat().st_size for path in paths)


def steps(model: Decoder, prompt: int, count: int) -> list[tuple[float, int]]:
    """Each token's seconds, and its bytes from disk. They are sampled, so the routing varies."""
    ids = torch.randint(model.config.vocab_size, (1, prompt))
    marks = [(time.perf_counter(), disk_bytes())]
    for _ in qmoe.generate(model, ids, count, temperature=1.0, stop_tokens=()):
        marks.append((time.perf_counter(), disk_bytes()))
    return [(b[0] - a[0], b[1] - a[1]) for a, b in pairwise(marks)]


def from_disk(model: Decoder, tokens: int) -> None:
    print("| Tokens | Tokens/s | Read from disk, for each |\n|---|---|---|")
    found, start = steps(model, 1, tokens), 0
    while part := found[start : 2 * start or 1]:
        seconds, size = (sum(column) / len(part) for column in zip(*part, strict=True))
        print(f"| {start + 1} to {start + len(part)} | {1 / seconds:.2f} | {size / 1e6:,.0f} MB |")
        start += len(part)


def beside_reading(mapped: Decoder, folder: Path, imports: int, rounds: int) -> None:
    cache, peak = qmoe.KVCache(), 0
    ids = torch.randint(mapped.config.vocab_size, (1, PROMPT_TOKENS))
    for _ in qmoe.generate(mapped, ids, NEW_TOKENS, cache=cache, stop_tokens=()):
        peak = max(peak, private_bytes())
    width = sum(2 * layer.self_attn.k_proj.out_features for layer in mapped.layers)
    cached = cache.lengths[0] * width * mapped.dtype.itemsize
    print(
        f"\nPrivate memory, while decoding after {PROMPT_TOKENS} tokens: "
        f"{(peak - imports - cached) / 1e6:.0f} MB above the imports and "
        f"{cached / 1e6:.0f} MB of cache"
    )

    read = qmoe.load(folder)
    print(
        "The same logits as when it is read:", torch.equal(mapped(ids[:, :32]), read(ids[:, :32]))
    )
    times = [
        [
            median(seconds for seconds, _ in steps(model, 1, NEW_TOKENS // 2))
            for model in (mapped, read)
        ]
        for _ in range(rounds)
    ]
    rates = (1 / median(column) for column in zip(*times, strict=True))
    print("Decode, tokens/s: {:.1f} mapped and {:.1f} read".format(*rates))
    print(f"Mapped / read, the median of {rounds} rounds: {median(b / a for a, b in times):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int)
    parser.add_argument("--tokens", type=int, default=128, help="generated from a cold start")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    torch.manual_seed(0)
    if args.layers and not args.folder.exists():
        write(args.folder, args.layers)

    size, imports, start = evict(args.folder), private_bytes(), time.perf_counter()
    model = qmoe.load(args.folder, mmap=True)
    print(
        f"{len(model.layers)} layers and {size / 1e9:.2f} GB, loaded in "
        f"{time.perf_counter() - start:.1f} s; {counter('meminfo', 'MemTotal') / 1e9:.1f} GB of "
        f"memory, {qmoe.get_backend()}, {torch.get_num_threads()} threads\n"
    )
    from_disk(model, args.tokens)
    if not args.layers:
        beside_reading(model, args.folder, imports, args.rounds)


if __name__ == "__main__":
    main()
