"""On an NVIDIA GPU: the kernels' tests, and then the speed of a model, the experts and each op.

It needs pytest and hypothesis, downloads nothing, and runs from a clone that is not installed.
"""

import argparse
import dataclasses
import os
import subprocess
import sys
import time
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

import qmoe  # noqa: E402
from benchmarks import launch, operators  # noqa: E402
from benchmarks.card import experts, model, offload, recurrent, timing  # noqa: E402

SPAN = 0.02  # seconds that one timing lasts
FAMILIES = ("swiglu", "grouped", "linear", "accumulation", "indexer")


def pytest(*arguments: str) -> subprocess.CompletedProcess:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *arguments]
    alone = os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, env=alone)


def run_tests() -> bool:
    """In a process for each core, since most of the time goes into compiling."""
    listed = pytest("--collect-only", "tests/gpu", "--ignore", "tests/gpu/test_gpu_compile.py")
    tests, count = [line for line in listed.stdout.splitlines() if "::" in line], os.cpu_count()
    count, results = min(count or 1, 16), [listed]
    if not listed.returncode:
        with ThreadPoolExecutor(count) as pool:
            results = list(pool.map(lambda i: pytest(*tests[i::count]), range(count)))
    for done in results:
        print(done.stdout + done.stderr if done.returncode else done.stdout.splitlines()[-1])
    return not any(done.returncode for done in results)


def time_model(args: argparse.Namespace) -> None:
    decoder = model.build(model.QWEN3, "w4a8", "cuda")
    model.check(decoder, torch.randint(decoder.config.vocab_size, (1, 16), device="cuda"))
    print(f"Qwen3-30B-A3B's shapes in w4a8\n\n{model.report(decoder)}")


def time_experts(args: argparse.Namespace) -> None:
    bandwidth = timing.copy_bandwidth("cuda", 1 << 30, SPAN)
    print(f"Copy bandwidth: {bandwidth / 1e9:,.0f} GB/s")
    for name in args.shapes:
        count, hidden, inner, _ = shape = experts.SHAPES[name]
        torch.cuda.empty_cache()
        if (needed := 6 * count * hidden * inner + (4 << 30)) > torch.cuda.mem_get_info()[0]:
            print(f"\n{name}: skipped, since it needs {needed / 1e9:.0f} GB")
            continue
        rows = experts.measure(shape, args.schemes, args.tokens, "cuda", SPAN)
        print(f"\n{name}\n\n{experts.report(rows, bandwidth, 'Qwen' in name)}", flush=True)


def time_recurrent(args: argparse.Namespace) -> None:
    rows = {
        name: [recurrent.measure(*op, *call, "cuda", SPAN) for call in recurrent.CALLS]
        for name, op in recurrent.OPS.items()
    }
    print(recurrent.report(rows, timing.copy_bandwidth("cuda", 1 << 30, SPAN)))


def time_offload(args: argparse.Namespace) -> None:
    decoder = model.build(dataclasses.replace(model.QWEN3, num_layers=12), "w4a8", "cuda")
    print(f"12 of Qwen3-30B-A3B's 48 layers in w4a8\n\n{offload.report(decoder, 'cuda')}")


@torch.inference_mode()
def time_host(args: argparse.Namespace) -> None:
    print("| Op | Host time for a call |\n|---|---|")
    for name, call in launch.calls("cuda").items():
        print(f"| `{name}` | {launch.microseconds(call):.0f} us |")


def time_operators(args: argparse.Namespace) -> None:
    operators.report_all(FAMILIES, "cuda", shrink=1, rounds=3, least=SPAN)


PARTS = {
    "model": time_model,
    "experts": time_experts,
    "recurrent": time_recurrent,
    "offload": time_offload,
    "host": time_host,
    "operators": time_operators,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-tests", action="store_true")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--shapes", nargs="+", choices=experts.SHAPES, default=list(experts.SHAPES))
    parser.add_argument("--schemes", nargs="+", default=experts.SCHEMES)
    parser.add_argument("--tokens", nargs="+", type=int, default=experts.TOKENS)
    args, start, failed = parser.parse_args(), time.perf_counter(), []
    if not torch.cuda.is_available():
        sys.exit("This needs an NVIDIA GPU, and torch sees none. `make test-gpu` needs no card.")
    if qmoe.get_backend("cuda") != "triton":
        sys.exit("The Triton kernels are unavailable, or QMOE_BACKEND=torch has switched them off.")
    versions = f"torch {torch.__version__}, triton {sys.modules['triton'].__version__}"
    print(f"{torch.cuda.get_device_name()}, {versions}", flush=True)
    if not (args.no_tests or run_tests()):
        sys.exit("Tests failed, so nothing was timed.")

    torch.manual_seed(0)
    warnings.simplefilter("error", qmoe.SlowPathWarning)  # a fallback's speed would mislead
    for name in args.only:
        print(f"\n{name.capitalize()}, {time.perf_counter() - start:.0f} s in\n", flush=True)
        try:
            PARTS[name](args)
        except Exception:  # time on a card is scarce, so the other parts still run
            traceback.print_exc()
            failed.append(name)
    print(f"\n{time.perf_counter() - start:.0f} s in all")
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
