"""Teach a quantized MoE model a short text with LoRA adapters. Needs qmoe's hf extra."""

import argparse
import time
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy
from transformers import AutoTokenizer

import qmoe

TEXT = (
    "The lighthouse of Vellmar stands on a basalt stack three miles off the Orrin coast. Its lamp "
    "burns walnut oil and shows two green flashes every nine seconds. The tower has 212 steps, and "
    "each spring its keepers repaint the door in a shade that they call heron grey."
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct")
parser.add_argument("--text", type=Path, help="a UTF-8 file; by default a made-up paragraph")
parser.add_argument("--prompt", default="The lighthouse of Vellmar")
parser.add_argument("--scheme", default="w4a8")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--output", default="lora.safetensors")
args = parser.parse_args()

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(args.model)
ids = torch.tensor(tokenizer.encode(args.text.read_text("utf-8-sig") if args.text else TEXT))
if len(ids) < 2:
    parser.error("--text needs at least two tokens")
windows = [ids[start : start + 129] for start in range(0, len(ids) - 1, 128)]
model = qmoe.load(args.model, scheme=args.scheme)


def continuation() -> str:
    tokens = [int(t) for t in qmoe.generate(model, tokenizer.encode(args.prompt), 30)]
    return args.prompt + tokenizer.decode(
        tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
    )


print(f"Before: {continuation()!r}")
parameters = qmoe.add_lora(model, rank=4)
print(f"Training {sum(p.numel() for p in parameters):,} parameters")
optimizer = torch.optim.AdamW(parameters, lr=1e-3)
for step in range(args.steps):
    began, window = time.perf_counter(), windows[step % len(windows)]
    loss = cross_entropy(model(window[None, :-1])[0], window[1:])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step + 1:2}: loss {loss.item():.3f} ({time.perf_counter() - began:.1f} s)")

qmoe.save_lora(model, args.output)
qmoe.remove_lora(model)
qmoe.load_lora(model, args.output)
print(f"With {args.output}: {continuation()!r}")
