"""Run someone else's quantized checkpoint, with its weights left packed. Needs qmoe's hf extra."""

import argparse
import time
from collections import Counter

from transformers import AutoTokenizer, TextStreamer

import qmoe
from qmoe.layers import QuantGroupedExperts

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a folder, or a name such as Qwen/Qwen3-30B-A3B-GPTQ-Int4")
parser.add_argument("--prompt", default="In two sentences, what is a mixture of experts?")
parser.add_argument("--activations", choices=["int8", "float"], help="int8 is faster")
parser.add_argument("--max-new-tokens", type=int, default=200)
args = parser.parse_args()

start = time.perf_counter()
model = qmoe.load(args.model, activations=args.activations)  # it detects the family and the format
size = sum(parameter.nbytes for parameter in model.parameters())
print(f"{model.config.model_type}: {size / 1e6:,.1f} MB in {time.perf_counter() - start:.1f} s")
schemes = Counter(m.scheme for m in model.modules() if isinstance(m, QuantGroupedExperts))
for scheme, count in schemes.items():
    print(f"Layers with {scheme} experts: {count}")

tokenizer = AutoTokenizer.from_pretrained(args.model)
if tokenizer.chat_template:
    messages = [{"role": "user", "content": args.prompt}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
else:
    prompt = tokenizer.encode(args.prompt)
if not prompt:
    parser.error(f"{args.model} has no tokenizer files, or the prompt is empty")

print(f"\n> {args.prompt}\n")
streamer = TextStreamer(tokenizer, skip_special_tokens=True, clean_up_tokenization_spaces=False)
for tokens in qmoe.generate(model, prompt, max_new_tokens=args.max_new_tokens):
    streamer.put(tokens)
streamer.end()
