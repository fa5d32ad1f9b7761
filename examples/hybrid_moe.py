"""The code of docs/tutorial.md: build a hybrid MoE, then load, quantize, run and capture it."""

import tempfile

import torch
from torch import Tensor, nn
from transformers import Lfm2MoeConfig, Lfm2MoeForCausalLM

import qmoe
from qmoe import layers

VOCAB, HIDDEN, EXPERTS, EXPERT_WIDTH, TAPS = 256, 64, 8, 32, 3
LAYER_TYPES = ["conv", "full_attention", "conv"]


# 1. A layer with state
class ShortConv(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.in_proj = layers.Linear(HIDDEN, 3 * HIDDEN, bias=False)
        self.conv = nn.Conv1d(HIDDEN, HIDDEN, TAPS, groups=HIDDEN, bias=False)
        self.out_proj = layers.Linear(HIDDEN, HIDDEN, bias=False)

    def forward(self, x: Tensor, cache: layers.LayerCache | None = None) -> Tensor:
        batch, length, _ = x.shape
        in_gate, out_gate, values = self.in_proj(x).chunk(3, dim=-1)

        earlier = x.new_zeros(batch, TAPS - 1, HIDDEN)  # what precedes a sequence's first token
        if cache is not None:
            earlier = cache.state("conv", earlier)
        inputs = torch.cat([earlier, in_gate * values], dim=1)  # [B, TAPS - 1 + S, H]
        if cache is not None:
            cache.advance(length, conv=inputs[:, length:])

        return self.out_proj(out_gate * self.conv(inputs.mT).mT)


# 2. The model
class Block(nn.Module):
    def __init__(self, kind: str) -> None:
        super().__init__()
        self.mixer_norm = layers.RMSNorm(HIDDEN, eps=1e-5)
        if kind == "conv":
            self.mixer = ShortConv()
        else:
            self.mixer = layers.RotaryAttention(
                HIDDEN, num_heads=4, num_kv_heads=2, rope_theta=1e6, qk_norm="head", norm_eps=1e-5
            )
        self.moe_norm = layers.RMSNorm(HIDDEN, eps=1e-5)
        self.moe = layers.MoEBlock(
            layers.TopKRouter(HIDDEN, EXPERTS, top_k=2, scoring="sigmoid"),
            layers.GroupedExperts(EXPERTS, HIDDEN, EXPERT_WIDTH),
        )

    def forward(self, x: Tensor, cache: layers.LayerCache | None) -> Tensor:
        x = x + self.mixer(self.mixer_norm(x), cache)
        return x + self.moe(self.moe_norm(x))


class Hybrid(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCAB, HIDDEN)
        self.blocks = nn.ModuleList(Block(kind) for kind in LAYER_TYPES)
        self.norm = layers.RMSNorm(HIDDEN, eps=1e-5)
        self.head = layers.Linear(HIDDEN, VOCAB, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, input_ids: Tensor, cache: qmoe.KVCache | None = None) -> Tensor:
        x = self.embedding(input_ids)
        for i, block in enumerate(self.blocks):
            x = block(x, None if cache is None else cache[i])
        return self.head(self.norm(x))


# 3. Load a checkpoint, which transformers writes here with random weights
torch.manual_seed(0)
config = Lfm2MoeConfig(
    vocab_size=VOCAB,
    hidden_size=HIDDEN,
    layer_types=LAYER_TYPES,
    num_hidden_layers=len(LAYER_TYPES),
    num_attention_heads=4,
    num_key_value_heads=2,
    conv_L_cache=TAPS,
    num_dense_layers=0,
    num_experts=EXPERTS,
    num_experts_per_tok=2,
    moe_intermediate_size=EXPERT_WIDTH,
    initializer_range=0.1,
)
reference = Lfm2MoeForCausalLM(config).eval()
folder = tempfile.TemporaryDirectory()
reference.save_pretrained(folder.name)

names = {
    "embedding": "model.embed_tokens",
    "blocks": "model.layers",
    "mixer_norm": "operator_norm",
    "0.mixer": "0.conv",
    "1.mixer": "1.self_attn",
    "2.mixer": "2.conv",
    "o_proj": "out_proj",
    "q_norm": "q_layernorm",
    "k_norm": "k_layernorm",
    "moe_norm": "ffn_norm",
    "moe": "feed_forward",
    "router": "gate",
    "router.e_score_correction_bias": "expert_bias",
    "norm": "model.embedding_norm",
}
with torch.device("meta"):  # allocates and initializes no weights
    model = Hybrid()
qmoe.load_weights(model, folder.name, names)
folder.cleanup()

prompt = torch.tensor([list(b"Eight experts")])
with torch.inference_mode():
    expected = reference(prompt).logits
    cache = qmoe.KVCache()
    logits = torch.cat([model(prompt[:, :5], cache), model(prompt[:, 5:], cache)], dim=1)
torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)


# 4. Quantize
print(qmoe.quantize(model, "w4a8"))


# 5. Generate
prompts = [list(b"Eight experts"), list(b"Two")]
tokens = torch.stack(list(qmoe.generate(model, prompts, max_new_tokens=[12, 6])), dim=1)
print((tokens >= 0).sum(dim=1))  # a sequence that has ended yields -1


# 6. Capture
fast = qmoe.capture(model)
cache = qmoe.KVCache()
with torch.inference_mode():
    ids = prompt
    for _ in range(4):
        ids = fast(ids, cache)[:, -1:].argmax(dim=-1)
        print(fast.status)

again = torch.stack(list(qmoe.generate(fast, prompts, max_new_tokens=[12, 6])), dim=1)
assert torch.equal(again, tokens)
assert fast.status.how == "replayed"

with model.norm.register_forward_hook(lambda *_: None), torch.inference_mode():
    fast(ids, cache)
print(fast.status)
