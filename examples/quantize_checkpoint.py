"""Quantize a float checkpoint, save it, and check that the saved folder gives the same logits."""

import argparse
from pathlib import Path

import torch
from transformers import AutoTokenizer

import qmoe

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct")
parser.add_argument("folder", nargs="?", default="quantized-model", type=Path)
parser.add_argument("--scheme", default="w4a8")
parser.add_argument("--prompt", default="The capital of France is")
args = parser.parse_args()

print(f"Quantizing {args.model} to {args.scheme} ...", flush=True)
model = qmoe.load(args.model, scheme=args.scheme)  # a tensor at a time: never the float model
qmoe.save(model, args.folder)
size = sum(path.stat().st_size for path in args.folder.iterdir())
print(f"Saved {size / 1e6:,.1f} MB to {args.folder}")

# The folder stands alone: it has the schemes, the config and the tokenizer.
reloaded, tokenizer = qmoe.load(args.folder), AutoTokenizer.from_pretrained(args.folder)
input_ids = torch.tensor([tokenizer.encode(args.prompt)])
print("Identical logits after reloading:", torch.equal(reloaded(input_ids), model(input_ids)))

tokens = torch.cat(list(qmoe.generate(reloaded, input_ids, max_new_tokens=16)))
print(args.prompt + tokenizer.decode(tokens, skip_special_tokens=True))
