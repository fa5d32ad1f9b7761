"""Float models that PEFT has adapted, for the tests of its folders."""

import peft
import torch
from models import descendants
from support import families
from support.helpers import relative_error

import qmoe

CASES = [case for case in families.CASES if " " not in case] + descendants.FAMILIES
IDS = torch.tensor([[3, 14, 15, 92, 65, 35], [89, 79, 32, 38, 46, 26]])
TENSORS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
STACKS = ["experts.gate_up_proj", "experts.down_proj"]


def both_models(case, folder, **changes):
    """transformers' float model, and the decoder of the same checkpoint."""
    model = (families if case in families.CASES else descendants).reference_model(case, **changes)
    model.save_pretrained(folder)
    return model, qmoe.load(folder, dtype=torch.float32)


def trained_by_peft(model, folder, **options):
    options = {"r": 3, "lora_alpha": 5, "init_lora_weights": False} | options
    (adapted := peft.get_peft_model(model, peft.LoraConfig(**options))).save_pretrained(folder)
    return adapted.eval()


def trained_by_qmoe(model, *args, **options):
    for parameter in qmoe.add_lora(model, *args, **options):
        parameter.data.normal_(0, 0.1)
    return model


@torch.no_grad()
def logits(model):
    out = model(IDS)
    return getattr(out, "logits", out)


def assert_same_logits(actual, expected, without):
    """`without` are those with no adapter, which must be far off."""
    actual, expected = logits(actual), logits(expected)
    assert relative_error(actual, expected) < 1e-4 < 1e-2 < relative_error(without, expected)
