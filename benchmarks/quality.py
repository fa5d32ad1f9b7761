"""Size, quality and speed of each scheme. KL is from the model as transformers runs it in fp32.

python benchmarks/quality.py wikitext2-valid.txt novel.txt --saved calibrated-w4a8
python benchmarks/quality.py wikitext2-valid.txt --schemes w8a8 w4a8 --caches
"""

import argparse
from pathlib import Path
from statistics import median

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import qmoe
from qmoe.cli._bench import WARM_UP_STEPS, rates

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
PRESETS = ["w8a8", "w4a8", "w8a16", "w4a16", "w8a8-token", "fp8", "hif8"]
PRESETS += ["mxfp4", "mxfp4a8", "nvfp4", "nvfp4a8", "w4a8-table", "w3a8", "w2a8"]
CACHES = [torch.float32, torch.float16, torch.bfloat16, torch.int8]


class Reference(nn.Module):
    """transformers' logits for some windows, computed once."""

    def __init__(self, name: str, windows: Tensor) -> None:
        super().__init__()
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        self.known = {tuple(ids.tolist()): model(ids[None]).logits for ids in windows}

    def forward(self, ids: Tensor) -> Tensor:
        return self.known[tuple(ids[0].tolist())]


def read_windows(
    parser: argparse.ArgumentParser, model: str, paths: list[Path], count: int, length: int
) -> list[Tensor]:
    """The first ``[count, length]`` tokens of each text."""
    tokenizer, needed, texts = AutoTokenizer.from_pretrained(model), count * length, []
    for path in paths:
        if len(tokens := tokenizer.encode(path.read_text("utf-8-sig"))) < needed:
            parser.error(f"{path} has {len(tokens)} tokens, and {needed} are needed")
        texts.append(torch.tensor(tokens[:needed]).view(count, length))
    return texts


def speeds(models: list[qmoe.models.Decoder], length: int, rounds: int) -> list[list[float]]:
    """Median prefill and decode rates. The models take turns, since a machine's speed drifts."""
    for model in models:
        rates(model, 1, WARM_UP_STEPS)
    runs = [[(rates(m, length, 0)[0], rates(m, 1, 32)[1]) for m in models] for _ in range(rounds)]
    return [list(map(median, zip(*own, strict=True))) for own in zip(*runs, strict=True)]


def compare_caches(models: dict[str, qmoe.models.Decoder], ids: Tensor, exact: Reference) -> None:
    heads = ["Scheme", *(f"`{str(dtype).removeprefix('torch.')}`" for dtype in CACHES)]
    print(f"| {' | '.join(heads)} |\n{'|---' * len(heads)}|")
    for name, model in models.items():
        found = [
            qmoe.evaluate(model, ids, exact, window=ids.shape[1], cache_dtype=d) for d in CACHES
        ]
        cells = [f"{one.mean_kl:.4f} ± {one.mean_kl_error:.4f}" for one in found]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("texts", type=Path, nargs="+", help="the first gets all the figures")
    parser.add_argument("--model", default=MODEL, help="a float checkpoint")
    parser.add_argument("--schemes", nargs="*", default=PRESETS)
    parser.add_argument("--saved", nargs="+", default=[], help="folders made from that model")
    parser.add_argument("--windows", type=int, default=4)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--caches", action="store_true", help="give only the KL of each cache dtype"
    )
    args = parser.parse_args()

    texts = read_windows(parser, args.model, args.texts, args.windows, args.length)
    reference = Reference(args.model, torch.cat(texts))

    models = {"unquantized": qmoe.load(args.model)}
    models |= {f"`{scheme}`": qmoe.load(args.model, scheme) for scheme in args.schemes}
    models |= {folder: qmoe.load(folder) for folder in args.saved}
    if args.caches:
        return compare_caches(models, texts[0], reference)
    measured = speeds(list(models.values()), args.length, args.rounds)

    heads = ["Scheme", "Weights", "Bits", "Mean KL", "99% KL", "Perplexity", "Same top token"]
    heads += [*(f"KL, {path.stem}" for path in args.texts[1:]), "Prefill", "Decode"]
    print(f"| {' | '.join(heads)} |\n{'|---' * len(heads)}|")
    for (name, model), rate in zip(models.items(), measured, strict=True):
        first, *others = (qmoe.evaluate(model, ids, reference, window=args.length) for ids in texts)
        cells = [
            name,
            f"{sum(p.nbytes for p in model.parameters()) / 1e6:,.0f} MB",
            f"{first.bits_per_weight:.2f}",
            f"{first.mean_kl:.4f}",
            f"{first.p99_kl:.3f}",
            f"{first.perplexity:.3f}",
            f"{first.top1_agreement:.1%}",
            *(f"{other.mean_kl:.4f}" for other in others),
            *(f"{tokens:.0f}" for tokens in rate),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
    print(f"\nPerplexity through transformers: {first.reference_perplexity:.3f}")


if __name__ == "__main__":
    main()
