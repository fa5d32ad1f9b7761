"""What each scheme costs: KL divergence from the model as transformers runs it in fp32.

As in llama-perplexity, the text is cut into windows and the second half of each is scored.

    python benchmarks/quality.py wikitext2-valid.txt
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import qmoe

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


def report(name: str, nbytes: int, logits: Tensor, reference: Tensor, targets: Tensor) -> None:
    p, q = reference.double().log_softmax(-1), logits.double().log_softmax(-1)
    divergence = (p.exp() * (p - q)).sum(-1).mean()
    perplexity = (-q.gather(-1, targets[..., None])).mean().exp()
    agreement = (p.argmax(-1) == q.argmax(-1)).double().mean()
    error = (logits - reference).abs().max() / reference.abs().max()
    print(
        f"| {name} | {nbytes / 1e6:,.0f} MB | {divergence:.4f} | {perplexity:.3f} "
        f"| {agreement:.1%} | {error:.1e} |",
        flush=True,
    )


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default=MODEL, help="a float checkpoint")
    parser.add_argument(
        "--schemes", nargs="+", default=["w8a16", "w8a8", "w8a8-token", "w4a16", "w4a8"]
    )
    parser.add_argument("--windows", type=int, default=4)
    parser.add_argument("--length", type=int, default=512)
    args = parser.parse_args()

    tokens = AutoTokenizer.from_pretrained(args.model).encode(args.text.read_text("utf-8-sig"))
    if len(tokens) < (needed := args.windows * args.length):
        parser.error(f"{args.text} has {len(tokens)} tokens, and {needed} are needed")
    windows = torch.tensor(tokens[:needed]).view(args.windows, args.length)
    scored = slice(args.length // 2, -1)
    targets = windows[:, 1:][:, args.length // 2 :]

    print("| Scheme | Weights | Mean KL | Perplexity | Same top token | Largest logit error |")
    print("|---|---|---|---|---|---|")
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    reference = torch.cat([model(window[None]).logits[:, scored] for window in windows])
    report("transformers, fp32", model.num_parameters() * 4, reference, reference, targets)
    for scheme in [None, *args.schemes]:
        model = qmoe.load(args.model, scheme)
        logits = torch.cat([model(window[None])[:, scored] for window in windows])
        nbytes = sum(p.nbytes for p in model.parameters())
        report(f"`{scheme}`" if scheme else "unquantized", nbytes, logits, reference, targets)


if __name__ == "__main__":
    main()
