"""qmoe.load_weights, from other packages' checkpoints into a module that a user assembled."""

from copy import deepcopy

import pytest
import torch
from support.fixtures import EXPERTS, NAMES
from support.helpers import FIXTURES, edit_config, edit_tensors
from torch import nn

import qmoe
from qmoe import layers

IDS = torch.arange(18).view(2, 9)
RENAMES = {
    "words": "model.embed_tokens",
    "blocks": "model.layers",
    "first_norm": "input_layernorm",
    "attention": "self_attn",
    "second_norm": "post_attention_layernorm",
    "moe.router": "mlp.gate",
    "moe": "mlp",
    "last_norm": "model.norm",
    "head": "lm_head",
}


class Mine(nn.Module):
    def __init__(self, c, scheme=None):
        super().__init__()
        smoothed = bool(c.added_biases)  # the first norm, and the projections that read it
        h, sizes = c.hidden_size, (c.num_experts, c.hidden_size, c.intermediate_size)
        options = {
            "rope_theta": c.rope_theta,
            "bias": "qkv" if smoothed else c.attention_bias,
            "qk_norm": "head",
            "scheme": scheme,
        }
        experts = (
            layers.QuantGroupedExperts(*sizes, scheme) if scheme else layers.GroupedExperts(*sizes)
        )
        block = {
            "first_norm": layers.RMSNorm(h, bias=smoothed),
            "attention": layers.RotaryAttention(
                h, c.num_heads, c.num_kv_heads, c.head_dim, **options
            ),
            "second_norm": layers.RMSNorm(h),
            "moe": layers.MoEBlock(
                layers.TopKRouter(h, c.num_experts, c.top_k, renormalize=c.renormalize), experts
            ),
        }
        self.words, self.blocks = (
            nn.Embedding(c.vocab_size, h),
            nn.ModuleList([nn.ModuleDict(block)]),
        )
        self.last_norm, self.head = layers.RMSNorm(h), layers.Linear(h, c.vocab_size, bias=False)

    def forward(self, ids):
        x, [block] = self.words(ids).float(), self.blocks
        x = x + block.attention(block.first_norm(x))
        return self.head(self.last_norm(x + block.moe(block.second_norm(x))))


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("name", [name for name in NAMES if "gpt-oss" not in name])
@pytest.mark.filterwarnings("ignore:some 4-bit experts are held in 8 bits")
def test_every_format_loads_under_other_names(name, device):
    expected = qmoe.load(FIXTURES / name)
    with torch.device(device):
        model = Mine(expected.config)
    qmoe.load_weights(model, FIXTURES / name, RENAMES)
    assert repr(model.blocks[0].moe.experts) == repr(expected.layers[0].mlp.experts)
    torch.testing.assert_close(model(IDS), expected(IDS))


def test_quantized_layers_stay_in_place_and_quantize_what_arrives_in_float():
    folder = FIXTURES / "auto-round"  # whose o_proj is float
    expected = qmoe.load(folder, activations="int8")
    model = Mine(expected.config, "w8a8")
    experts, attention = model.blocks[0].moe.experts, model.blocks[0].attention
    qmoe.load_weights(model, folder / "model.safetensors", RENAMES, activations="int8")
    assert model.blocks[0].moe.experts is experts
    torch.testing.assert_close(experts.state_dict(), expected.layers[0].mlp.experts.state_dict())
    rounded = layers.LinearWeightQuant.from_float(expected.layers[0].self_attn.o_proj, "w8a8")
    torch.testing.assert_close(attention.o_proj.state_dict(), rounded.state_dict())


@pytest.mark.parametrize("name", ["gpt-oss-mxfp4", "modelopt-gpt-oss"])
@pytest.mark.parametrize("names", [{"": EXPERTS}, lambda name: f"{EXPERTS}.{name}".rstrip(".")])
def test_one_layer_from_a_checkpoint(name, names):
    expected = qmoe.load(FIXTURES / name).layers[0].mlp.experts
    sizes = expected.num_experts, expected.hidden_size, expected.intermediate_size
    layer = layers.QuantGroupedExperts(*sizes, bias=True, dtype=torch.bfloat16)
    with pytest.raises(ValueError, match="in the checkpoint but not in the model"):
        qmoe.load_weights(layer, FIXTURES / name, names)
    qmoe.load_weights(layer, FIXTURES / name, names, ignore="*")
    torch.testing.assert_close(layer.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_a_wildcard_does_not_ignore_a_part_of_a_loaded_layer(copy):
    folder = copy("ct-w4a16")
    experts = qmoe.load(folder).layers[0].mlp.experts
    fewer = layers.QuantGroupedExperts(2, experts.hidden_size, experts.intermediate_size)
    with pytest.raises(ValueError, match=r"experts\.2\..* not in the model"):
        qmoe.load_weights(fewer, folder, {"": EXPERTS}, ignore="*")
    edit_tensors(folder, {f"{EXPERTS}.1.up_proj.pre_quant_scale": torch.ones(64)})
    with pytest.raises(ValueError, match="pre_quant_scale: in the checkpoint but not"):
        qmoe.load_weights(experts, folder, {"": EXPERTS}, ignore="*")
    qmoe.load_weights(experts, folder, {"": EXPERTS}, ignore=["*", "*.pre_quant_scale"])


def test_the_family_need_not_be_known(copy):
    folder, expected = copy("awq"), qmoe.load(FIXTURES / "awq")
    edit_config(folder, lambda c: c.update(model_type="my_moe"))
    qmoe.load_weights(model := Mine(expected.config), folder, RENAMES)
    torch.testing.assert_close(model(IDS), expected(IDS))


def test_ties_are_kept_and_checked(copy):
    folder, config = copy("awq"), qmoe.load(FIXTURES / "awq").config
    with torch.device("meta"):
        model = Mine(config)
    model.head.weight = model.words.weight
    with pytest.raises(ValueError, match=r"lm_head\.weight: differs from model\.embed_tokens"):
        qmoe.load_weights(model, folder, RENAMES)
    edit_tensors(folder, {"lm_head.weight": None})
    qmoe.load_weights(model, folder, RENAMES)
    assert model.head.weight is model.words.weight
    assert not model.head.weight.is_meta


def test_a_layer_that_must_stay_float_is_expanded_with_a_warning():
    expected = qmoe.load(FIXTURES / "awq")
    model = Mine(expected.config)
    model.blocks[0].attention.q_proj.register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="expanded to float .it has forward hooks"):
        qmoe.load_weights(model, FIXTURES / "awq", RENAMES)
    torch.testing.assert_close(model(IDS), expected(IDS))


def test_a_late_failure_changes_nothing(copy):
    folder = copy("awq")
    model = Mine(qmoe.load(folder).config)
    before = deepcopy(model)
    edit_tensors(folder, {"model.norm.weight": lambda t: t * torch.nan})
    for names, message in (
        (RENAMES, "holds NaN"),
        (RENAMES | {"head": "out"}, r"out\.weight: missing"),
    ):
        with pytest.raises(ValueError, match=message):
            qmoe.load_weights(model, folder, names)
        torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
def test_a_stack_past_2_to_the_31_weights_loads(tmp_path):
    sizes = {"hidden_size": 2048, "intermediate_size": 2048, "num_layers": 1, "num_heads": 16}
    config = qmoe.models.DecoderConfig(vocab_size=4, num_experts=258, top_k=1, **sizes)
    with torch.device("meta"):
        qmoe.quantize(model := qmoe.models.Decoder(config), "w8a8")
    for parameter in model.to_empty(device="cpu").requires_grad_(False).parameters():
        parameter.fill_(1)
    experts = model.layers[0].mlp.experts
    experts.gate_up_proj.weight[-1].random_(-128, 128)
    assert experts.gate_up_proj.weight.numel() > 2**31
    qmoe.save(model, tmp_path)
    routed = torch.randn(2, 2048), torch.tensor([[257], [0]]), torch.ones(2, 1)
    assert torch.equal(qmoe.load(tmp_path).layers[0].mlp.experts(*routed), experts(*routed))
