"""A tiny random GraniteMoE, made and saved by transformers."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import GraniteMoeConfig, GraniteMoeForCausalLM, PreTrainedTokenizerFast

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
VOCAB = 257


def reference_model(**changes):
    options = {
        "vocab_size": VOCAB,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "attention_multiplier": 0.2,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.6,
        "logits_scaling": 2.0,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
        "tie_word_embeddings": True,
        "bos_token_id": 0,
        "eos_token_id": 0,
        "experts_implementation": "eager",
    }
    model = GraniteMoeForCausalLM(GraniteMoeConfig(**options | changes)).eval()
    random = torch.Generator().manual_seed(0)
    for name, parameter in model.requires_grad_(False).named_parameters():
        # Small embeddings, or a tied head would just repeat the last token.
        parameter.normal_(
            float("norm" in name), 0.02 if "embed" in name else 0.15, generator=random
        )
    return model


def write_checkpoint(folder):
    reference_model().save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def byte_tokenizer(template=TEMPLATE):
    """A token for each byte, after "<end>"."""
    symbols = ["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    inner = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="<end>", chat_template=template
    )


def token_ids(*shape):
    return torch.randint(1, VOCAB, shape)
