"""GLM-4.5 and LFM2-MoE, which the decoder lacks, assembled through public names alone."""

import pytest
import torch
from support.own_models import ShortConv, assert_logits
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

import qmoe
from qmoe import layers

V, H, DENSE, INNER, E = 50, 36, 40, 20, 6
SIZES = {"vocab_size": V, "hidden_size": H, "intermediate_size": DENSE, "num_hidden_layers": 3}
SIZES |= {"moe_intermediate_size": INNER, "num_attention_heads": 3, "num_key_value_heads": 1}
SIZES |= {"num_experts_per_tok": 2, "routed_scaling_factor": 1.5, "tie_word_embeddings": False}
TRAINED = {"factor": 4.0, "original_max_position_embeddings": 16}
SCALINGS = {
    "default": ({}, None),
    "linear": ({"factor": 4.0}, layers.LinearScaling(factor=4.0)),
    "llama3": (
        TRAINED | {"low_freq_factor": 0.1, "high_freq_factor": 2.0},
        layers.Llama3Scaling(**TRAINED, low_freq_factor=0.1, high_freq_factor=2.0),
    ),
    "yarn": (TRAINED, layers.YaRN(**TRAINED)),
}


class Block(nn.Module):
    def __init__(self, mixer, mlp):
        super().__init__()
        self.mixer_name = "conv" if isinstance(mixer, ShortConv) else "self_attn"
        self.add_module(self.mixer_name, mixer)
        self.first_norm, self.second_norm = layers.RMSNorm(H, 1e-5), layers.RMSNorm(H, 1e-5)
        self.mlp = mlp

    def forward(self, x, cache):
        x = x + getattr(self, self.mixer_name)(self.first_norm(x), cache)
        return x + self.mlp(self.second_norm(x))


class Transformer(nn.Module):
    def __init__(self, mixers, mlps):
        super().__init__()
        self.embed_tokens, self.lm_head = nn.Embedding(V, H), layers.Linear(H, V, bias=False)
        self.layers, self.norm = nn.ModuleList(map(Block, mixers, mlps)), layers.RMSNorm(H, 1e-5)

    def forward(self, input_ids, cache=None):
        x = self.embed_tokens(input_ids)
        for i, layer in enumerate(self.layers):
            x = layer(x, None if cache is None else cache[i])
        return self.lm_head(self.norm(x))


def mlps(shared, **routing):
    def sparse():
        router = layers.TopKRouter(H, E, 2, scoring="sigmoid", scale=1.5, **routing)
        more = layers.SwiGLUMLP(H, INNER) if shared else None
        return layers.MoEBlock(router, layers.GroupedExperts(E, H, INNER), more)

    return [layers.SwiGLUMLP(H, DENSE), sparse(), sparse()]


def glm(rope_type):
    given, scaling = SCALINGS[rope_type]
    rope = given | {"rope_type": rope_type, "rope_theta": 300.0, "partial_rotary_factor": 0.5}
    options = {"n_routed_experts": E, "n_group": 3, "topk_group": 2, "rope_parameters": rope}
    options |= {"head_dim": 20, "attention_bias": True, "use_qk_norm": True}
    attention = {"rotary_dim": 10, "rope_theta": 300.0, "rope_scaling": scaling, "bias": "qkv"}
    mixers = [
        layers.RotaryAttention(H, 3, 1, 20, qk_norm="head", norm_eps=1e-5, **attention)
        for _ in range(3)
    ]
    names = {"first_norm": "input_layernorm", "second_norm": "post_attention_layernorm"}
    model = Transformer(mixers, mlps(shared=True, num_groups=3, top_groups=2))
    return "glm4_moe", options, model, names | {"norm": "model.norm"}


def lfm2(_):
    options = {"num_experts": E, "num_dense_layers": 1, "conv_bias": True, "conv_L_cache": 4}
    options["layer_types"] = ["conv", "full_attention", "conv"]
    attention = layers.RotaryAttention(H, 3, 1, rope_theta=1e6, qk_norm="head", norm_eps=1e-5)
    model = Transformer([ShortConv(H, 4), attention, ShortConv(H, 4)], mlps(shared=False))
    names = {"first_norm": "operator_norm", "second_norm": "ffn_norm", "mlp": "feed_forward"}
    names |= {
        f"mlp.{p}_proj": f"feed_forward.w{n}" for p, n in (("gate", 1), ("up", 3), ("down", 2))
    }
    names |= {"q_norm": "q_layernorm", "k_norm": "k_layernorm", "o_proj": "out_proj"}
    names |= {"router.e_score_correction_bias": "expert_bias", "norm": "model.embedding_norm"}
    return "lfm2_moe", options, model, names


@pytest.fixture(
    scope="module",
    params=[*((glm, kind) for kind in SCALINGS), (lfm2, "default")],
    ids=lambda case: f"{case[0].__name__}-{case[1]}",
)
def pair(request, tmp_path_factory):
    """Our model, and a function from token ids to transformers' logits."""
    torch.manual_seed(0)
    build, variant = request.param
    family, options, model, names = build(variant)
    config = AutoConfig.for_model(family, **SIZES | options, max_position_embeddings=64)
    theirs = AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()
    for name, tensor in theirs.state_dict().items():
        tensor.normal_(float("norm.weight" in name), 0.2)
    theirs.save_pretrained(folder := tmp_path_factory.mktemp(family))
    names |= {"router": "gate"} | {part: f"model.{part}" for part in ("embed_tokens", "layers")}
    qmoe.load_weights(model, folder, names)
    return model.requires_grad_(False), torch.no_grad()(lambda x: theirs(x).logits)


def test_prefill(pair, backend):
    (model, theirs), x = pair, torch.randint(V, (2, 40))
    assert_logits(model(x), theirs(x))


@pytest.mark.parametrize("make", [qmoe.KVCache, lambda: qmoe.PagedKVCache(20, 4)])
def test_cached_and_captured(pair, make):
    (model, theirs), x, cache = pair, torch.randint(V, (2, 40)), make()
    fast = qmoe.capture(model)
    pieces = [fast(piece, cache) for piece in x.split([2, 1, 26, 3, *[1] * 8], 1)]
    assert_logits(torch.cat(pieces, 1), theirs(x))
    assert fast.status.how == "replayed" or qmoe.get_backend() == "torch"


def test_a_batch_of_unequal_prompts(pair):
    (model, theirs), scores = pair, []
    prompts = [torch.randint(V, (length,)) for length in (21, 1, 6, 13)]

    def keep(_, logits):
        scores.append(logits.clone())
        return logits

    steps = qmoe.generate(qmoe.capture(model), prompts, 6, logits_processor=keep)
    answers = torch.stack(list(steps), 1)
    for prompt, answer, found in zip(prompts, answers, torch.stack(scores, 1), strict=True):
        assert_logits(found, theirs(torch.cat([prompt, answer[:-1]])[None])[0, -6:])
