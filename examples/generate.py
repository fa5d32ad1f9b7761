"""Quantize a real MoE model as it loads, and stream its answer. Needs qmoe's hf extra."""

import argparse
import time

from transformers import AutoTokenizer, TextStreamer

import qmoe

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct")
parser.add_argument("--prompt", default="In two sentences, what is a mixture of experts?")
parser.add_argument("--scheme", default="w8a8")
parser.add_argument("--max-new-tokens", type=int, default=200)
args = parser.parse_args()

print(f"Loading {args.model} as {args.scheme} ...", flush=True)
model = qmoe.load(args.model, scheme=args.scheme)
tokenizer = AutoTokenizer.from_pretrained(args.model)
prompt = tokenizer.apply_chat_template(
    [{"role": "user", "content": args.prompt}], add_generation_prompt=True, return_tensors="pt"
)["input_ids"]

print(f"\n> {args.prompt}\n")
streamer = TextStreamer(tokenizer, skip_special_tokens=True, clean_up_tokenization_spaces=False)
times = []
for tokens in qmoe.generate(model, prompt, max_new_tokens=args.max_new_tokens):
    streamer.put(tokens)
    times.append(time.perf_counter())
streamer.end()

if len(times) > 1:
    rate = (len(times) - 1) / (times[-1] - times[0])
    print(f"\n{len(times)} tokens, {rate:.1f} tokens/s on the {qmoe.get_backend()} backend")
