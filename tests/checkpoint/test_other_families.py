"""Checkpoints of families that the decoder lacks, loaded into modules made of public layers."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

import qmoe
from qmoe import layers

V, H, DENSE, INNER, E = 40, 32, 48, 16, 4
SIZES = {
    "vocab_size": V,
    "hidden_size": H,
    "intermediate_size": DENSE,
    "moe_intermediate_size": INNER,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "pad_token_id": 0,
}


def written(folder, family, **options):
    """transformers' own tensors, by their names in memory, once it has saved them to `folder`."""
    config = AutoConfig.for_model(family, **SIZES | options)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for tensor in model.state_dict().values():
        tensor.normal_()
    model.save_pretrained(folder)
    return model.state_dict()


def module(**parts):
    return nn.ModuleDict(parts)


def moe(shared=None, **options):
    router = layers.TopKRouter(H, E, 2, scoring="sigmoid")
    return layers.MoEBlock(router, layers.GroupedExperts(E, H, INNER, **options), shared)


def glm():
    def block(mlp):
        return module(
            input_layernorm=layers.RMSNorm(H),
            self_attn=layers.RotaryAttention(H, 4, 2, 8, bias="qkv", qk_norm="head"),
            post_attention_layernorm=layers.RMSNorm(H),
            mlp=mlp,
        )

    blocks = [block(layers.SwiGLUMLP(H, DENSE)), block(moe(layers.SwiGLUMLP(H, INNER)))]
    body = module(
        embed_tokens=nn.Embedding(V, H), layers=nn.ModuleList(blocks), norm=layers.RMSNorm(H)
    )
    return module(model=body, lm_head=layers.Linear(H, V, bias=False))


def lfm2():
    def block(**parts):
        return module(operator_norm=layers.RMSNorm(H), ffn_norm=layers.RMSNorm(H), **parts)

    conv = module(
        in_proj=layers.Linear(H, 3 * H),
        conv=nn.Conv1d(H, H, 3, groups=H),
        out_proj=layers.Linear(H, H),
    )
    blocks = [
        block(conv=conv, mlp=layers.SwiGLUMLP(H, DENSE)),
        block(self_attn=layers.RotaryAttention(H, 4, 2, qk_norm="head"), feed_forward=moe()),
    ]
    body = module(
        embed_tokens=nn.Embedding(V, H), layers=nn.ModuleList(blocks), norm=layers.RMSNorm(H)
    )
    model = module(model=body, lm_head=layers.Linear(H, V, bias=False))
    model.lm_head.weight = body.embed_tokens.weight
    return model


GLM = {"n_routed_experts": E, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
LFM2 = {"num_experts": E, "num_dense_layers": 1, "layer_types": ["conv", "full_attention"]}
FAMILIES = {
    "glm4_moe": (
        glm,
        GLM | {"head_dim": 8, "attention_bias": True, "use_qk_norm": True},
        {"router": "gate"},
    ),
    "lfm2_moe": (
        lfm2,
        LFM2 | {"conv_bias": True},
        {
            "router.e_score_correction_bias": "expert_bias",
            "router": "gate",
            "mlp.gate_proj": "feed_forward.w1",
            "mlp.up_proj": "feed_forward.w3",
            "mlp.down_proj": "feed_forward.w2",
            "o_proj": "out_proj",
            "q_norm": "q_layernorm",
            "k_norm": "k_layernorm",
            "model.norm": "model.embedding_norm",
        },
    ),
}


def renamed(state, names):
    for ours, theirs in names.items():
        state = {name.replace(ours, theirs): tensor for name, tensor in state.items()}
    return state


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_tensor_reaches_its_place(family, device, tmp_path):
    build, options, names = FAMILIES[family]
    expected = written(tmp_path, family, **options)
    assert any(".experts.3." in name for name in load_file(tmp_path / "model.safetensors"))
    with torch.device(device):
        model = build()
    qmoe.load_weights(model, tmp_path, names)
    found = renamed(model.state_dict(), names)
    torch.testing.assert_close(found, dict(expected), rtol=0, atol=0, check_dtype=False)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (family == "lfm2_moe")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_quantized_skeleton_is_filled_as_quantize_would(family, tmp_path):
    build, options, names = FAMILIES[family]
    written(tmp_path, family, **options)
    with torch.device("meta"):
        model, expected = build(), build()
    qmoe.quantize(model, "w4a8")
    qmoe.load_weights(model, tmp_path, names)
    qmoe.load_weights(expected, tmp_path, names)
    qmoe.quantize(expected, "w4a8")
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("scheme", [None, "w4a8"])
@pytest.mark.parametrize("fused", [False, True])
def test_nemotrons_ungated_experts(fused, scheme, tmp_path):
    options = {"n_routed_experts": E, "n_group": 1, "topk_group": 1, "use_mamba_kernels": False}
    options |= {"moe_shared_expert_intermediate_size": INNER, "layers_block_type": ["moe"] * 2}
    state = written(tmp_path, "nemotron_h", **options)
    prefix = "model.layers.1.mixer.experts"
    weights = state[f"{prefix}.up_proj"], state[f"{prefix}.down_proj"]
    if fused:
        save_file(dict(state), tmp_path / "model.safetensors")
    else:
        prefix = prefix.replace("model", "backbone")
        assert f"{prefix}.3.up_proj.weight" in load_file(tmp_path / "model.safetensors")
    kind = {"activation": "relu2", "gated": False}
    if scheme:
        layer = layers.QuantGroupedExperts(E, H, INNER, scheme, **kind)
        expected = layers.QuantGroupedExperts.from_float(*weights, scheme, **kind)
    else:
        layer = layers.GroupedExperts(E, H, INNER, device="meta", **kind)
        expected = layers.GroupedExperts.from_float(*weights, **kind)
    qmoe.load_weights(layer, tmp_path, {"": prefix}, ignore="*")
    torch.testing.assert_close(layer.state_dict(), expected.state_dict(), rtol=0, atol=0)
    with pytest.raises(ValueError, match=r"0\.gate_proj\.weight: missing"):
        qmoe.load_weights(layers.GroupedExperts(E, H, INNER), tmp_path, {"": prefix}, ignore="*")
