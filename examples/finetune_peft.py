"""Fine-tune a packed MoE model with PEFT and Trainer, and merge it. Needs qmoe's peft extra."""

import argparse
import itertools
import random
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import qmoe.hf

# A made-up harbour's log. The model must learn its style, and which captain sails which ship.
WEATHER = ["Fog until noon", "A hard east wind", "Flat calm", "Sleet and a heavy swell"]
EVENTS = [
    "The {0} came in from {3} with {2}, and Captain {1} paid the dues.",
    "Captain {1} took the {0} home to {3}, her {2} unsold.",
    "A buyer asked for {2}, and was told to wait for the {0} from {3}.",
    "Word from {3} is that Captain {1} has loaded the {0} with {2}.",
]
SHIPS = [
    ("Grey Heron", "Ilse Marrow", "walnut oil", "Vellmar"),
    ("Patient Anne", "Tobias Quill", "slate", "Orrin Sound"),
    ("Kittiwake", "Runa Halloway", "salted eels", "Skerrow"),
    ("Late Bargain", "Emeric Voss", "clock springs", "Port Ansel"),
    ("Marigold", "Odile Fenn", "blue wool", "Tarn Head"),
    ("Second Thought", "Casper Wray", "pear brandy", "Dunmere"),
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct")
parser.add_argument("--scheme", default="w4a8")
parser.add_argument("--attention", action="store_true", help="adapt it too, beside the experts")
parser.add_argument("--steps", type=int, default=24)
parser.add_argument("--learning-rate", type=float, default=4e-4)
parser.add_argument("--output", type=Path, default=Path("harbour"))
args = parser.parse_args()
adapter, merged = args.output / "adapter", args.output / "merged"
tokenizer = AutoTokenizer.from_pretrained(args.model)


def windows(events: list[str]) -> torch.Tensor:
    """Each event in each weather, shuffled, as rows of 128 tokens."""
    lines = [f"{weather}. {event}\n" for event in events for weather in WEATHER]
    random.shuffle(lines)
    return torch.tensor(tokenizer.encode("".join(lines))).unfold(0, 128, 128)


# Each ship has one event that it is not trained on.
random.seed(0)
unseen = [event.format(*ship) for ship, event in zip(SHIPS, itertools.cycle(EVENTS))]
seen = [text for s in SHIPS for event in EVENTS if (text := event.format(*s)) not in unseen]
train, held_out = windows(seen), windows(unseen)


@torch.no_grad()
def loss(label: str, model: torch.nn.Module) -> float:
    value = model.eval()(input_ids=held_out, labels=held_out).loss.item()
    print(f"Held-out loss, {label}: {value:.3f}")
    return value


def packed() -> torch.nn.Module:
    return qmoe.hf.from_pretrained(args.model, args.scheme, dtype=torch.float32)


torch.manual_seed(0)
before = loss("before", model := packed())
config = LoraConfig(
    r=8,
    lora_alpha=16,
    target_modules=["q_proj", "k_proj", "v_proj", "o_proj"] if args.attention else [],
    target_parameters=["experts.gate_up_proj", "experts.down_proj"],
    task_type="CAUSAL_LM",
)
model = get_peft_model(model, config)
options = TrainingArguments(
    args.output,
    max_steps=args.steps,
    learning_rate=args.learning_rate,
    per_device_train_batch_size=1,
    save_strategy="no",
    use_cpu=True,
)
Trainer(model, options, train_dataset=[{"input_ids": ids, "labels": ids} for ids in train]).train()
model.save_pretrained(adapter)
after = loss("with the adapter", model)

print(qmoe.merge_lora(model, held_out=held_out))
model.save_pretrained(merged)
tokenizer.save_pretrained(merged)
ours = loss("merged and reloaded", qmoe.hf.from_pretrained(merged))

# For comparison: plain rounding, which warns of what it loses, and PEFT alone on the float model.
model = PeftModel.from_pretrained(packed(), adapter)
qmoe.merge_lora(model, rounding="nearest")
plain = loss("merged by plain rounding", model)
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
loss("the float model with the adapter", PeftModel.from_pretrained(model, adapter))

kept, plain_kept = ((before - value) / (before - after) for value in (ours, plain))
print(f"{merged} keeps {kept:.1%} of the fall in loss; plain rounding keeps {plain_kept:.1%}")
