"""An MoE step in Ascend's operators beside the fused layer, and fp32 products beside their peak.

python benchmarks/ascend.py
"""

import argparse
import runpy
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import median

import torch
from machine import fp32_peak
from operators import accumulation_case, agree, linear_case, seconds

EXAMPLE = Path(__file__).parent.parent / "examples" / "ascend_moe.py"


def spread(values: Sequence[float], style: str) -> str:
    return f"{median(values):{style}} ({min(values):{style}} to {max(values):{style}})"


def report_step(shrink: int, rounds: int) -> None:
    example, experts, hidden, top_k = runpy.run_path(str(EXAMPLE)), 32, 1024 // shrink, 8
    ascend, fused = example["build"](experts, hidden, hidden // 2, top_k)
    print("| Tokens | Ascend's operators, ms | Fused layer, ms | Ratio (lowest to highest) |")
    print("|---|---|---|---|")
    for tokens in (1, 16, 512):
        inputs = torch.randn(tokens, hidden).bfloat16(), torch.randn(tokens, experts)
        forms = partial(ascend, *inputs), partial(example["run_fused"], fused, *inputs, top_k)
        if not agree(*(form() for form in forms)):
            raise RuntimeError(f"{tokens} tokens: the layers disagree")
        times = [[seconds(form, 3 + 50 // tokens) for form in forms] for _ in range(rounds)]
        steps, whole = (1e3 * median(column) for column in zip(*times, strict=True))
        ratios = spread([a / b for a, b in times], ".2f")
        print(f"| {tokens} | {steps:.2f} | {whole:.2f} | {ratios} |", flush=True)


def share_of_peak(form: Callable[[], torch.Tensor], products: int) -> float:
    """The peak is measured just before and just after, each time on half as many products."""
    before, took, after = fp32_peak(products // 2), seconds(form, 1), fp32_peak(products // 2)
    return products / took * (1 / before + 1 / after) / 2


def report_peak(shrink: int, rounds: int) -> None:
    rows, k, n = 1024 // shrink, 11264 // shrink, 1664 // shrink
    cases = [(linear_case(rows, k, n, k_first), rows * k * n) for k_first in (False, True)]
    cases.append((accumulation_case(4 * rows, 2 * rows), 1024 * 8 * rows**2))
    print("| Case | Share of the fp32 peak (lowest to highest) | Best other form |")
    print("|---|---|---|")
    for (title, forms), products in cases:
        ours, *others = (form() for form in forms.values())
        if not all(agree(ours, other) for other in others):
            raise RuntimeError(f"{title}: the forms disagree")
        shares = [[share_of_peak(f, products) for f in forms.values()] for _ in range(rounds)]
        own, *rest = zip(*shares, strict=True)
        print(f"| {title} | {spread(own, '.0%')} | {max(map(median, rest)):.0%} |", flush=True)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--small", action="store_true", help="tiny sizes, to see that it runs")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    shrink = 32 if args.small else 1
    report_step(shrink, args.rounds)
    print()
    report_peak(shrink, args.rounds)


if __name__ == "__main__":
    main()
