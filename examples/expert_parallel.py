"""Generate from a model whose experts are spread over processes. Needs qmoe's hf extra.

torchrun --nproc-per-node 2 examples/expert_parallel.py
"""

import argparse
import os
import time

import torch
import torch.distributed as dist
from transformers import AutoTokenizer, PretrainedConfig

import qmoe
from qmoe.distributed import ExpertParallel, ParallelExperts

PROMPTS = ["In two sentences, what is a mixture of experts?", "Name three rivers of Europe."]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct")
parser.add_argument("--prompt", action="append", help="with --tokens own, repeat it for each rank")
parser.add_argument("--tokens", choices=["shared", "own"], default="shared")
parser.add_argument("--scheme", help="default: w8a8, if the checkpoint is not quantized")
parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
parser.add_argument("--max-new-tokens", type=int, default=100)
args = parser.parse_args()
if "RANK" not in os.environ:
    parser.error("start it with torchrun, as in: torchrun --nproc-per-node 2 " + parser.prog)

if args.device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if args.device == "cuda" else "gloo")
parallel = ExpertParallel(args.tokens)

quantized = "quantization_config" in PretrainedConfig.get_config_dict(args.model)[0]
scheme = args.scheme or (None if quantized else "w8a8")
model = qmoe.load(args.model, scheme, device=args.device, parallel=parallel)
layers = [layer for layer in model.modules() if isinstance(layer, ParallelExperts)]
held = sum(p.nbytes for layer in layers for p in layer.parameters())
share = layers[0].share
print(
    f"rank {parallel.rank}: {len(share)} of {layers[0].num_experts} experts, {held / 1e6:.1f} MB",
    flush=True,
)

prompts = args.prompt or PROMPTS
question = prompts[parallel.rank % len(prompts) if args.tokens == "own" else 0]
tokenizer = AutoTokenizer.from_pretrained(args.model)
prompt = tokenizer.apply_chat_template(
    [{"role": "user", "content": question}], add_generation_prompt=True
)["input_ids"]

answer, times = [], []
for tokens in qmoe.generate(model, prompt, max_new_tokens=args.max_new_tokens):
    answer.append(int(tokens))
    times.append(time.perf_counter())
parallel.join()  # the others may still need this rank's experts

if args.tokens == "own" or parallel.rank == 0:
    text = tokenizer.decode(answer, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    rate = f", {(len(times) - 1) / (times[-1] - times[0]):.1f} tokens/s" if len(times) > 1 else ""
    print(f"\n> {question}\n{text}\n[rank {parallel.rank}: {len(answer)} tokens{rate}]", flush=True)
dist.destroy_process_group()
