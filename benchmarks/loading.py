"""Load time, memory and speed of a GPTQ int4 checkpoint with Qwen3-30B-A3B's shapes.

The weights are random. They are written to FOLDER, 17 GB, unless it holds them already.
"""

import argparse
import json
import resource
import statistics
import sys
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

import qmoe

GROUP, HEAD = 128, 128
CONFIG = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": HEAD,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True},
}
SMALL = {"vocab_size": 512, "hidden_size": 128, "num_hidden_layers": 2, "num_experts": 8}


def projection(name: str, n: int, k: int) -> dict[str, torch.Tensor]:
    words = torch.empty(k // 8, n // 2, dtype=torch.int64).random_(-(2**63), None).view(torch.int32)
    signs = torch.randint(2, (k // GROUP, n)) * 2 - 1  # or the codes' mean would bias the routing
    return {
        f"{name}.qweight": words,
        f"{name}.qzeros": torch.full((k // GROUP, n // 8), 0x77777777, dtype=torch.int32),
        f"{name}.scales": (signs * 0.1 * k**-0.5).half(),
        f"{name}.g_idx": (torch.arange(k) // GROUP).int(),
    }


def layer(c: dict) -> dict[str, torch.Tensor]:
    hidden, inner = c["hidden_size"], c["moe_intermediate_size"]
    queries, keys = HEAD * c["num_attention_heads"], HEAD * c["num_key_value_heads"]
    norms = {"input_layernorm": hidden, "post_attention_layernorm": hidden}
    norms |= {"self_attn.q_norm": HEAD, "self_attn.k_norm": HEAD}
    tensors = {f"{name}.weight": torch.ones(size).half() for name, size in norms.items()}
    tensors["mlp.gate.weight"] = (torch.randn(c["num_experts"], hidden) * hidden**-0.5).half()
    for part, shape in zip(
        "qkvo", [(queries, hidden), *[(keys, hidden)] * 2, (hidden, queries)], strict=True
    ):
        tensors |= projection(f"self_attn.{part}_proj", *shape)
    for e in range(c["num_experts"]):
        for part, shape in (
            ("gate", (inner, hidden)),
            ("up", (inner, hidden)),
            ("down", (hidden, inner)),
        ):
            tensors |= projection(f"mlp.experts.{e}.{part}_proj", *shape)
    return tensors


def write(folder: Path, c: dict) -> None:
    folder.mkdir(parents=True)
    places = {}

    def shard(file: str, tensors: dict[str, torch.Tensor]) -> None:
        save_file(tensors, folder / file)
        places.update(dict.fromkeys(tensors, file))

    table = torch.randn(c["vocab_size"], c["hidden_size"], dtype=torch.half)
    ends = {"model.embed_tokens.weight": table, "lm_head.weight": table.flip(0) / 32}
    shard("ends.safetensors", ends | {"model.norm.weight": torch.ones(c["hidden_size"]).half()})
    for i in range(c["num_hidden_layers"]):
        shard(f"layer-{i}.safetensors", {f"model.layers.{i}.{k}": t for k, t in layer(c).items()})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (folder / "config.json").write_text(json.dumps(c))


def rates(model: qmoe.models.Decoder, prompt: int = 128, new: int = 32) -> tuple[float, float]:
    ids, times = torch.randint(model.config.vocab_size, (1, prompt)), [time.perf_counter()]
    times += [time.perf_counter() for _ in qmoe.generate(model, ids, new + 1, temperature=1.0)]
    return prompt / (times[1] - times[0]), new / (times[-1] - times[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--small", action="store_true", help="only to see that it runs")
    args = parser.parse_args()
    torch.manual_seed(0)
    if not args.folder.exists():
        write(args.folder, CONFIG | SMALL if args.small else CONFIG)
    on_disk = sum(path.stat().st_size for path in args.folder.glob("*.safetensors"))

    print(
        f"{on_disk / 1e9:.2f} GB on disk, {qmoe.get_backend()}, {torch.get_num_threads()} threads\n"
    )
    print("| Loaded as | Load | Weights / files | Prefill, tokens/s | Decode, tokens/s |")
    print("|---|---|---|---|---|")
    for activations in (None, "int8"):
        start = time.perf_counter()
        model = qmoe.load(args.folder, activations=activations)
        seconds, held = time.perf_counter() - start, sum(p.nbytes for p in model.parameters())
        runs = [rates(model) for _ in range(args.rounds)]
        prefill, decode = map(statistics.median, zip(*runs, strict=True))
        label = "`w4a16-g128-fp16`" + (', `activations="int8"`' if activations else "")
        print(
            f"| {label} | {seconds:.0f} s | {held / on_disk:.3f} | {prefill:.1f} | {decode:.1f} |"
        )
        del model
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    print(f"\nPeak memory: {peak / 2**30:.1f} GiB")


if __name__ == "__main__":
    main()
