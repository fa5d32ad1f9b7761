"""A LoRA training step with PEFT, on the packed model and on the float one (Linux only).

python benchmarks/finetune.py [--scheme w4a8] [--tokens 512]
"""

import argparse
import statistics
import tempfile
import time

import peft
import torch
from memory import MODEL, in_new_process, peak_bytes
from transformers import AutoModelForCausalLM

import qmoe
import qmoe.hf


def train(
    source: str, dtype: str, args: argparse.Namespace, checkpointing: bool
) -> tuple[float, int, list[float]]:
    """The median seconds of a step after the first, the process's peak memory, and the losses."""
    torch.set_num_threads(args.threads)
    model = AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
    if checkpointing:
        model.activation_checkpointing_enable()
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=8,
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
    )
    model = peft.get_peft_model(model, config).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)
    ids = torch.randint(1000, 20000, (1, args.tokens), generator=torch.Generator().manual_seed(0))
    times, losses = [], []
    for _ in range(args.steps + 1):
        start = time.perf_counter()
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter() - start)
        losses.append(loss.item())
    return statistics.median(times[1:]), peak_bytes(), losses


def pack(source: str, scheme: str, folder: str) -> None:
    qmoe.save(qmoe.load(source, scheme), folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a float checkpoint")
    parser.add_argument("--scheme", default="w4a8")
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--float-dtypes", nargs="+", default=["float32", "bfloat16"])
    args = parser.parse_args()

    print("| Weights | Activations | Checkpointing | Step | Peak memory | Loss, first to last |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        in_new_process(pack, args.model, args.scheme, folder)
        packed = [("bfloat16", False), ("float32", False), ("float32", True)]
        runs = [(f"`{args.scheme}`", folder, *options) for options in packed]
        runs += [("Float", args.model, dtype, False) for dtype in args.float_dtypes]
        for name, source, dtype, checkpointing in runs:
            step, peak, losses = in_new_process(train, source, dtype, args, checkpointing)
            assert losses[-1] < losses[0]
            print(
                f"| {name} | {dtype} | {'on' if checkpointing else 'off'} | {step:.1f} s "
                f"| {peak / 1e9:.1f} GB | {losses[0]:.2f} to {losses[-1]:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
