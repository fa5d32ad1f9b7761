"""A decode step of the Decoder, and of its layers in a user's module, captured and eager.

python benchmarks/capture.py [--scheme w4a8] [--threads 2]
"""

import argparse
import statistics
import time

import torch
from torch import Tensor, nn

import qmoe
from qmoe import functional

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPT, STEPS, FIRST_STEPS = 32, 16, 3


class Own(nn.Module):
    """Granite as a user would write it, with torch's own residual sums."""

    def __init__(self, decoder: qmoe.models.Decoder) -> None:
        super().__init__()
        self.config, self.embedding = decoder.config, decoder.embed_tokens
        self.layers, self.norm = decoder.layers, decoder.norm

    def forward(self, input_ids: Tensor, cache: qmoe.KVCache) -> Tensor:
        c, table = self.config, self.embedding.quant_weight
        x = functional.embedding(input_ids, table) * c.embedding_scale
        for i, layer in enumerate(self.layers):
            x = x + layer.self_attn(layer.input_layernorm(x), cache[i]) * c.residual_scale
            x = x + layer.mlp(layer.post_attention_layernorm(x)) * c.residual_scale
        return functional.linear(self.norm(x), table) / c.logits_divisor


def step_times(model: nn.Module, tokens: Tensor) -> tuple[list[float], Tensor]:
    """Milliseconds for each step on a new cache, and the steps' logits."""
    cache, times, logits = qmoe.KVCache(), [], []
    model(tokens[:, :PROMPT], cache)
    for token in tokens[:, PROMPT:].split(1, dim=1):
        start = time.perf_counter()
        logits.append(model(token, cache))
        times.append(1e3 * (time.perf_counter() - start))
    return times, torch.cat(logits, 1)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=GRANITE, help="a GraniteMoE checkpoint with a tied head")
    parser.add_argument("--scheme", default="w4a8")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=40)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)

    decoder = qmoe.load(args.model, args.scheme)
    models = {"`Decoder`": decoder, "Captured": qmoe.capture(Own(decoder)), "Eager": Own(decoder)}
    rounds: dict[str, list[list[float]]] = {name: [] for name in models}
    for _ in range(args.rounds + 1):  # in turns, since the machine's speed drifts
        tokens, logits = torch.randint(decoder.config.vocab_size, (1, PROMPT + STEPS)), {}
        for name, model in models.items():
            times, logits[name] = step_times(model, tokens)
            rounds[name].append(times)
        assert torch.equal(logits["Captured"], logits["Eager"])
        # The Decoder rounds a residual sum once, not twice, which can flip a token's experts.
        assert torch.cosine_similarity(logits["Eager"], logits["`Decoder`"], -1).median() > 0.99

    steady = {n: [statistics.median(t[FIRST_STEPS:]) for t in each] for n, each in rounds.items()}
    print(f"{args.scheme}, {args.threads} threads, {qmoe.get_backend()}\n")
    print("| Model | Step | Against `Decoder` | A new cache adds | The first cache adds |")
    print("|---|---|---|---|---|")
    for name, each in rounds.items():
        pairs = zip(each, steady[name], strict=True)
        first, *extra = (sum(times[:FIRST_STEPS]) - FIRST_STEPS * step for times, step in pairs)
        ratios = [a / b for a, b in zip(steady[name], steady["`Decoder`"], strict=True)]
        step, ratio, added = map(statistics.median, (steady[name], ratios, extra))
        print(f"| {name} | {step:.1f} ms | {ratio:.2f}x | {added:.1f} ms | {first:.0f} ms |")


if __name__ == "__main__":
    main()
