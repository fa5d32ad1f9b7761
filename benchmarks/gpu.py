"""On an NVIDIA GPU: the kernels' tests, then the expert pass against bf16 and the copy bandwidth.

It needs pytest and hypothesis, downloads nothing, and runs from a clone that is not installed.
"""

import argparse
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import torch

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

import qmoe  # noqa: E402
from qmoe import functional  # noqa: E402
from qmoe.formats._weight import map_tensors, tensors_of  # noqa: E402

# Experts, hidden size, an expert's inner size, and picks for each token.
SHAPES = {"Qwen3-30B-A3B": (128, 2048, 768, 8), "DeepSeek-V3": (256, 7168, 2048, 8)}
SCHEMES = ("w8a8", "w8a8-token", "fp8", "w4a8", "w4a16")
TOKENS = tuple(2**power for power in range(13))
ROUTINGS = 8  # taken in turn, so that the L2 cache does not hold the experts of a few tokens
BF16 = torch.bfloat16


def run_tests() -> bool:
    """A process for each file, since most of the time goes into compiling."""

    def run(file: Path) -> subprocess.CompletedProcess:
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", file]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)

    files = sorted(set(ROOT.glob("tests/gpu/test_*.py")) - {ROOT / "tests/gpu/test_gpu_compile.py"})
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(pool.map(run, files))
    for file, done in zip(files, results, strict=True):
        report = done.stdout + done.stderr if done.returncode else done.stdout.splitlines()[-1]
        print(f"{file.name}: {report}", flush=True)
    return not any(done.returncode for done in results)


def wait() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def seconds(work, cases, span: float, graphed: bool = True) -> float:
    """For one of `cases`: the median of five spans. A graph leaves Python out of both sides."""

    def each() -> None:
        for case in cases:
            work(*case)

    each()
    replay = each
    if graphed:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            each()
        replay = graph.replay

    def timed(count: int) -> float:
        wait()
        start = time.perf_counter()
        for _ in range(count):
            replay()
        wait()
        return (time.perf_counter() - start) / count

    count = max(1, round(span / timed(1)))
    return median(timed(count) for _ in range(5 if span else 1)) / len(cases)


def copy_bandwidth(device: str, size: int, span: float) -> float:
    """Bytes read plus bytes written, per second."""
    source = torch.randint(256, (size,), dtype=torch.uint8, device=device)
    return 2 * size / seconds(torch.empty_like(source).copy_, [[source]], span)


def routings(shape, tokens: int, device: str) -> list:
    count, hidden, _, top_k = shape
    x = torch.randn(tokens, hidden, device=device).to(BF16)
    scores = torch.rand(ROUTINGS if tokens <= 64 else 1, tokens, count, device=device)
    return [(x, best.indices, best.values) for best in (each.topk(top_k) for each in scores)]


def bf16_seconds(floats, cases, span: float) -> tuple[float, float]:
    """Of the whole pass, which has qmoe's sorting and mixing, and of its two matmuls alone."""
    count, graphed = (
        len(floats[0]),
        not floats[0].is_cuda or torch.cuda.get_device_capability()[0] in (9, 10),
    )

    def whole(x, ids, mixing):
        rows, ends, places = functional.sort_by_expert(x, ids, count)
        h = functional.swiglu(torch._grouped_mm(rows, floats[0].mT, ends := ends.int()))
        functional.unsort_and_mix(torch._grouped_mm(h, floats[1].mT, ends), places, mixing)
        return rows, h, ends

    def matmuls(rows, h, ends):
        torch._grouped_mm(rows, floats[0].mT, ends)
        torch._grouped_mm(h, floats[1].mT, ends)

    # Elsewhere it reads the group list on the host, which a graph cannot.
    sorted_cases = [whole(*case) for case in cases]
    return seconds(whole, cases, span, graphed), seconds(matmuls, sorted_cases, span, graphed)


def error_of(weights, case) -> float:
    found = functional.experts(*case, *weights).float()
    with qmoe.use_backend("torch"):
        expected = functional.experts(*case, *weights).float()
    return float((found - expected).norm() / expected.norm())


def measure(shape, schemes, token_counts, device: str, span: float) -> list[dict]:
    """Every expert is one matrix with its rows in another order, which is quick to quantize."""
    count, hidden, inner, _ = shape
    sizes = (2 * inner, hidden), (hidden, inner)
    one = [(torch.randn(1, n, k, device=device) * k**-0.5).to(BF16) for n, k in sizes]
    cases = {tokens: routings(shape, tokens, device) for tokens in token_counts}

    def repeated(tensor):
        data = tensor[0].view(torch.uint8)
        stack = data.new_empty((count, *data.shape))
        for e in range(count):
            stack[e] = data.roll(e, 0)
        return stack.view(tensor.dtype)

    floats = list(map(repeated, one))
    baseline = {tokens: bf16_seconds(floats, cases[tokens], span) for tokens in token_counts}
    del floats
    rows = []
    for scheme in schemes:
        weights = [map_tensors(functional.quantize_weight(w, scheme), repeated) for w in one]
        expert_bytes = sum(t.nbytes for w in weights for t in tensors_of(w).values()) / count
        for tokens, own in cases.items():
            # The speed of a wrong result is not worth printing. The definition is slow, though.
            if tokens in (token_counts[0], 16, token_counts[-1]):
                assert (error := error_of(weights, own[0])) < 2**-7, (scheme, tokens, error)
            taken = seconds(functional.experts, [(*case, *weights) for case in own], span)
            touched = sum(len(case[1].unique()) for case in own) / len(own) * expert_bytes
            whole, matmuls = (other / taken for other in baseline[tokens])
            rows.append(
                {"scheme": scheme, "tokens": tokens, "seconds": taken, "rate": touched / taken}
                | {"whole": whole, "matmuls": matmuls}
            )
        del weights
    return rows


def report(rows: list[dict], bandwidth: float) -> str:
    lines = ["| Scheme | Tokens | Time | Of the copy bandwidth | Speed-up: pass, matmuls alone |"]
    lines.append("|---|---|---|---|---|")
    lines += [
        f"| `{r['scheme']}` | {r['tokens']} | {r['seconds'] * 1e6:,.0f} us | "
        f"{r['rate'] / bandwidth:.0%} | {r['whole']:.2f}x, {r['matmuls']:.2f}x |"
        for r in rows
    ]
    lines.append("")
    for r in (r for r in rows if r["tokens"] == 16):
        goals = [("70% of the bandwidth at 16 tokens", r["rate"] >= 0.7 * bandwidth)]
        if r["scheme"].startswith("w4"):
            goals.append(("2x bf16 at 16 tokens", r["whole"] >= 2))
        else:
            own = (other["whole"] for other in rows if other["scheme"] == r["scheme"])
            goals.append(("faster than bf16 at every count", min(own) > 1))
        verdicts = (f"{goal}: {'met' if met else 'missed'}" for goal, met in goals)
        lines.append(f"- `{r['scheme']}`: {'; '.join(verdicts)}")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-tests", action="store_true")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--schemes", nargs="+", default=SCHEMES)
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS)
    args, start, span = parser.parse_args(), time.perf_counter(), 0.02
    if not torch.cuda.is_available():
        sys.exit("This needs an NVIDIA GPU, and torch sees none. `make test-gpu` needs no card.")
    if qmoe.get_backend("cuda") != "triton":
        sys.exit("The Triton kernels are unavailable, or QMOE_BACKEND=torch has switched them off.")
    if not (args.no_tests or run_tests()):
        sys.exit("Tests failed, so nothing was timed.")

    torch.manual_seed(0)
    bandwidth = copy_bandwidth("cuda", 1 << 30, span)
    versions = f"torch {torch.__version__}, triton {sys.modules['triton'].__version__}"
    print(
        f"\n{torch.cuda.get_device_name()}, {versions}; copy bandwidth {bandwidth / 1e9:,.0f} GB/s"
    )
    for name in args.shapes:
        count, hidden, inner, _ = shape = SHAPES[name]
        torch.cuda.empty_cache()
        if (needed := 6 * count * hidden * inner + (4 << 30)) > torch.cuda.mem_get_info()[0]:
            print(f"\n{name}: skipped, since it needs {needed / 1e9:.0f} GB")
            continue
        rows = measure(shape, args.schemes, args.tokens, "cuda", span)
        print(f"\n{name}\n\n{report(rows, bandwidth)}", flush=True)
    print(f"\n{time.perf_counter() - start:.0f} s in all")


if __name__ == "__main__":
    main()
