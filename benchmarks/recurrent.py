"""A model with recurrent layers: Qwen3.5-35B-A3B's shapes, random weights, w4a8.

It holds decode against the machine's read bandwidth, gives the recurrent layers' share of a
prefill, and shows how one such layer's time and memory follow the length of the prompt.

    python benchmarks/recurrent.py --layers 40
    python benchmarks/recurrent.py --model FOLDER --gguf FILE --llama-bench "PATH -rtr 1"
"""

import argparse
import itertools
import time
from collections.abc import Iterator
from typing import NamedTuple
from unittest import mock

import torch
from engines import Case, Peer, race
from machine import Limits, seconds
from speed import heading, row, spread
from torch import nn

import qmoe
from qmoe import layers
from qmoe._runtime.memory import allocate
from qmoe.models import AttentionConfig, Decoder, DecoderConfig, DeltaNetConfig, LayerConfig

DELTA = DeltaNetConfig(num_key_heads=16, num_value_heads=32, key_head_dim=128, value_head_dim=128)
ATTENTION = AttentionConfig(
    num_kv_heads=2, head_dim=256, rope_theta=1e7, rotary_dim=64, qk_norm="head", output_gate=True
)
HIDDEN, VOCABULARY = 2048, 248320


def random_model(count: int) -> Decoder:
    config = DecoderConfig(
        vocab_size=VOCABULARY,
        hidden_size=HIDDEN,
        intermediate_size=512,
        num_layers=count,
        num_heads=16,
        num_experts=256,
        top_k=8,
        shared_size=512,
        shared_gate=True,
        zero_centered_norms=True,
        layers=tuple(LayerConfig(mixer=ATTENTION if i % 4 == 3 else DELTA) for i in range(count)),
    )
    return with_random_weights(config)


def with_random_weights(config: DecoderConfig) -> Decoder:
    with torch.device("meta"):
        model = Decoder(config)
    qmoe.quantize(model, "w4a8")
    tensors = {name: random_like(name, t) for name, t in model.state_dict().items()}
    model.load_state_dict(tensors, assign=True)
    return model.requires_grad_(False)


def random_like(name: str, like: torch.Tensor) -> torch.Tensor:
    """In memory such as `qmoe.load` takes. Small scales leave the routing to the tokens."""
    tensor = allocate(like.shape, like.dtype, "cpu", huge_pages=True)
    if "scale" in name:
        return tensor.fill_(0.01 if "embed" in name else 1e-4)
    if tensor.is_floating_point():
        return tensor.normal_(std=1 if tensor.ndim == 1 else tensor.shape[-1] ** -0.5)
    tensor.view(-1).view(torch.int64).random_(-(2**63), None)
    return tensor


def weight_bytes(model: Decoder) -> float:
    """Those that one token reads."""
    shares = {".mlp.experts.": model.config.top_k / model.config.num_experts, "embed_tokens": 0}
    return sum(
        tensor.nbytes * next((share for part, share in shares.items() if part in name), 1)
        for name, tensor in model.state_dict().items()
    )


def decode_step(model: Decoder, steps: int) -> float:
    """Seconds for a step of `qmoe.generate`, which is fed random tokens so that it cannot loop."""

    def at_random(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        return logits.index_fill_(1, random_ids(model, 1)[0], 1e9)

    tokens = qmoe.generate(model, [1], steps + 4, stop_tokens=(), logits_processor=at_random)
    times = [time.perf_counter() for _ in tokens]
    return (times[-1] - times[3]) / steps


def prefill(model: Decoder, length: int) -> tuple[float, float]:
    """Seconds for a prompt, and those that the recurrent layers spend outside their projections."""
    own = 0.0

    def timed(kind: type[nn.Module], sign: int) -> mock._patch:
        forward = kind.forward

        def counting(module: nn.Module, *args: object) -> object:
            nonlocal own
            start, result = time.perf_counter(), forward(module, *args)
            own += sign * (time.perf_counter() - start) * (module in inside)
            return result

        return mock.patch.object(kind, "forward", counting)

    mixers = [m for m in model.modules() if isinstance(m, layers.GatedDeltaNet)]
    inside, ids = {*mixers, *(c for m in mixers for c in m.children())}, random_ids(model, length)
    projections = timed(layers.LinearWeightQuant, -1), timed(layers.Linear, -1)
    with timed(layers.GatedDeltaNet, 1), projections[0], projections[1]:
        return seconds(lambda: next(qmoe.generate(model, ids, 1))), own


def random_ids(model: Decoder, length: int) -> torch.Tensor:
    return torch.randint(model.config.vocab_size, (1, length))


def model_table(model: Decoder, args: argparse.Namespace) -> Iterator[str]:
    limits, size, rounds = Limits(256), weight_bytes(model), []
    for _ in range(args.rounds):
        before, step, after = limits.bandwidth(), decode_step(model, 24), limits.bandwidth()
        (whole, own), bandwidth = prefill(model, args.tokens), (before + after) / 2
        decode = bandwidth / 1e9, 1 / step, 100 * size / step / bandwidth
        rounds.append((*decode, args.tokens / whole, 100 * own / whole))
    names = [
        "Reading memory, GB/s",
        "Decode, tokens/s",
        f"Its {size / 1e6:,.0f} MB of weights a token, % of that bandwidth",
        f"Prefill of {args.tokens} tokens, tokens/s",
        "The recurrent layers apart from their projections, % of that",
    ]
    yield heading(f"{len(model.layers)} layers", "Figure", "Median (lowest to highest)")
    for name, values in zip(names, zip(*rounds, strict=True), strict=True):
        yield row(name, spread(values, 1))


def peer_table(model: Decoder, args: argparse.Namespace) -> Iterator[str]:
    """qmoe runs before and after each run of the peer, since the machine's speed drifts."""
    peer = Peer(args.llama_bench, args.gguf, args.threads)
    cases = [Case(prompt=args.tokens), Case(steps=64)]

    def ours(_: object) -> dict[Case, float]:
        rates = args.tokens / prefill(model, args.tokens)[0], 1 / decode_step(model, 64)
        return dict(zip(cases, rates, strict=True))

    yield heading("Tokens per second", "Case", "qmoe", peer.name, "Ratio (lowest to highest)")
    for case, results in race(ours, [peer], cases, args.rounds)[1].items():
        found = results[peer.name]
        yield row(
            str(case), spread(found.ours, 1), spread(found.theirs, 1), spread(found.ratios, 2)
        )


def scaling_table(args: argparse.Namespace) -> Iterator[str]:
    each = {
        "`GatedDeltaNet`, Qwen3.5": layers.GatedDeltaNet(HIDDEN, **vars(DELTA)),
        "`Mamba2`, Nemotron 3 Nano": layers.Mamba2(2688, 64, 64, 128, num_groups=8),
        "`ShortConv`, LFM2-8B": layers.ShortConv(HIDDEN),
    }
    columns = f"ms for {args.tokens} tokens", "Ten times the tokens: in ten calls", "In one call"
    yield heading("One layer", "Layer", *columns, "Cache after the fewer and the more, MB")
    cases = (args.tokens, 1), (args.tokens, 10), (10 * args.tokens, 1)
    for name, layer in each.items():
        qmoe.quantize(layer, "w8a8")
        rounds = [[read(layer, *case) for case in cases] for _ in range(args.rounds + 1)][1:]
        ratios = (spread([r[i].seconds / r[0].seconds for r in rounds], 1) for i in (1, 2))
        sizes = " and ".join(f"{rounds[0][i].cache_bytes / 1e6:.2f}" for i in (0, 2))
        yield row(name, spread([1e3 * r[0].seconds for r in rounds], 1), *ratios, sizes)


class Reading(NamedTuple):
    seconds: float
    cache_bytes: int


@torch.inference_mode()
def read(layer: nn.Module, length: int, calls: int) -> Reading:
    x, cache = torch.randn(1, length, layer.out_proj.out_features), qmoe.KVCache()
    return Reading(sum(seconds(lambda: layer(x, cache[0])) for _ in range(calls)), cache.nbytes)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--layers", type=int, default=16, help="of the 40; each takes 0.5 GB")
    parser.add_argument("--tokens", type=int, default=512, help="of a prompt")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--model", help="a quantized folder, in place of the random model")
    parser.add_argument("--llama-bench", metavar="[NAME=]COMMAND", help="a peer, and its options")
    parser.add_argument("--gguf", help="the peer's file, with the weights of --model")
    args = parser.parse_args()
    if bool(args.llama_bench) != bool(args.gguf):
        parser.error("--llama-bench and --gguf need each other")
    torch.set_num_threads(args.threads)
    print(f"# {qmoe.get_backend()} backend, {args.threads} threads")
    model = qmoe.load(args.model) if args.model else random_model(args.layers)
    decode_step(model, 2), prefill(model, args.tokens)  # warm-up
    beside = peer_table(model, args) if args.gguf else ()
    for line in itertools.chain(model_table(model, args), beside, scaling_table(args)):
        print(line, flush=True)


if __name__ == "__main__":
    main()
