"""The transformers integration, against transformers' own models and loader."""

import copy
import gc
import shutil
import subprocess
import sys
import weakref

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import hybrids
from support.helpers import edit_config, relative_error
from support.tiny import VOCAB, reference_model, token_ids
from torch import nn
from torch.nn.functional import gelu, silu
from transformers import AutoConfig, AutoModelForCausalLM, CompressedTensorsConfig
from transformers.activations import ACT2FN
from transformers.integrations.moe import use_experts_implementation

import qmoe
from qmoe.hf import QmoeConfig, _quantizer
from qmoe.layers import QuantGroupedExperts, SwiGLUClamp
from qmoe.layers._stepwise_experts import QuantStepwiseExperts
from qmoe.quantization import _hf_experts

SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 16,
    "num_experts_per_tok": 2,
    "pad_token_id": 0,
}
NARROW = {"moe_intermediate_size": 32}
ROUTED = NARROW | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1}
MAMBA = {"use_mamba_kernels": False}
FAMILIES = {
    "granitemoe": {"num_local_experts": 4, "tie_word_embeddings": True},
    "qwen2_moe": NARROW | {"num_experts": 4, "shared_expert_intermediate_size": 32},
    "gpt_oss": {"num_local_experts": 4},
    "deepseek_v3": ROUTED | {"first_k_dense_replace": 1, "q_lora_rank": 32, "head_dim": 64},
    "hunyuan_v1_moe": {"num_experts": 4, "moe_topk": 2},
    "mixtral": {"num_local_experts": 4, "hidden_act": "gelu"},
    "jamba": MAMBA | {"num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1},
    "nemotron_h": MAMBA
    | ROUTED
    | {"mamba_num_heads": 8, "moe_shared_expert_intermediate_size": 32},
    "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 96},
}


def randomized(module):
    for name, parameter in module.eval().requires_grad_(False).named_parameters():
        if parameter.ndim > 1:
            parameter.normal_(float("norm" in name), 0.1)
    return module


def build(family, dtype=torch.float32):
    config = AutoConfig.for_model(family, **SIZES | FAMILIES[family])
    return randomized(AutoModelForCausalLM.from_config(config, dtype=dtype))


def quantize_with_twin(model, scheme):
    """The report, and a float copy of the model that holds the dequantized weights."""
    twin = copy.deepcopy(model)
    report = qmoe.quantize(model, scheme)
    for path in report.converted:
        theirs, ours = twin.get_submodule(path), model.get_submodule(path)
        for name in {"weight", "gate_up_proj", "up_proj", "down_proj"} & theirs._parameters.keys():
            weight = (ours if name == "weight" else getattr(ours, name)).quant_weight.dequantize()
            fused = name == "gate_up_proj" and isinstance(ours, QuantGroupedExperts)
            if fused and not theirs.is_concatenated:
                weight = torch.stack(weight.chunk(2, dim=1), dim=2).flatten(1, 2)
            weight = weight.mT if getattr(theirs, "is_transposed", False) else weight
            torch.testing.assert_close(weight, getattr(theirs, name), rtol=0, atol=0.12)
            setattr(theirs, name, nn.Parameter(weight.contiguous(), requires_grad=False))
    return report, twin


def generated(model, ids):
    return model.generate(ids, max_new_tokens=4, min_new_tokens=4, do_sample=False)


def assert_same_tensors(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


def load(folder, scheme="w4a8", skip=(), **options):
    config = QmoeConfig(scheme, skip=skip)
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, **options)


@pytest.mark.parametrize(
    ("family", "kind", "left"),
    [
        ("granitemoe", QuantGroupedExperts, {"router": "a router"}),
        ("qwen2_moe", QuantGroupedExperts, {"shared_expert_gate": "a router"}),
        ("gpt_oss", QuantGroupedExperts, {"router": "a router"}),
        ("deepseek_v3", QuantGroupedExperts, {"gate": "a router"}),
        ("hunyuan_v1_moe", QuantGroupedExperts, {"wg": "a router"}),
        ("jamba", QuantGroupedExperts, {"dt_proj": "JambaMambaMixer reads its weight directly"}),
        ("mixtral", QuantGroupedExperts, {"gate": "a router"}),
        ("nemotron_h", QuantGroupedExperts, {"gate": "a router"}),
        ("llama4_text", None, {"experts": "no quantized form of Llama4TextExperts"}),
    ],
)
def test_a_model_computes_what_its_dequantized_weights_would(family, kind, left):
    model, ids = build(family), token_ids(2, 9)
    report, twin = quantize_with_twin(model, "w4a16")
    torch.testing.assert_close(model(ids).logits, twin(ids).logits, rtol=0, atol=2e-5)
    assert torch.equal(generated(model, ids), generated(twin, ids))

    experts = [name for name in report.converted if name.endswith(".experts")]
    assert {type(model.get_submodule(name)) for name in experts} == {kind} - {None}
    assert [name for name, scheme in report.converted.items() if scheme.bits == 4] == experts
    assert left.items() <= {(n.rpartition(".")[2], why) for n, why in report.skipped.items()}


@pytest.mark.parametrize("case", hybrids.FAMILIES)
def test_a_hybrid_is_quantized_as_it_loads_and_takes_adapters(case, tmp_path):
    """In training, Nemotron-H's code reads the weight of a Mamba2's `out_proj`."""
    (model := hybrids.reference_model(case)).save_pretrained(tmp_path)
    loaded, ids = load(tmp_path, "w4a16"), token_ids(2, 9)
    report, twin = quantize_with_twin(model, "w4a16")
    assert_same_tensors(loaded, model)
    assert relative_error(loaded(ids).logits, twin(ids).logits) < 1e-5
    assert torch.equal(generated(loaded, ids), generated(twin, ids))
    assert any("in_proj" in name for name in report.converted)
    assert not [name for name in report.converted if name.endswith(("_a", "_b", "_ba"))]

    parameters = qmoe.add_lora(loaded.train(), rank=2)
    loaded(ids, labels=ids, use_cache=False).loss.backward()
    assert all(parameter.grad is not None for parameter in parameters)


def experts_with(gate, **flags):
    """Four experts of transformers' interface, which its own batched code runs."""

    @use_experts_implementation(**flags)
    class Experts(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.act_fn = 4, gate
            first = ("gate_up_proj", 64, 96) if flags.get("has_gate", True) else ("up_proj", 32, 96)
            for name, n, k in first, ("down_proj", 96, 32):
                shape = (4, k, n) if flags.get("is_transposed") else (4, n, k)
                setattr(self, name, nn.Parameter(torch.empty(shape)))
                if flags.get("has_bias"):
                    setattr(self, f"{name}_bias", nn.Parameter(torch.empty(4, n)))
            if flags.get("has_post_expert_norm"):
                self.norm = nn.ParameterList([torch.empty(4, 96)])

        def _apply_gate(self, x):
            return gate(*(x.chunk(2, -1) if self.is_concatenated else (x[:, ::2], x[:, 1::2])))

        def _apply_post_expert_norm(self, rows, ids):
            return (rows + 1) * self.norm[0][ids]

    config = AutoConfig.for_model("mixtral", experts_implementation="batched_mm")
    return randomized(nn.ModuleDict({"block": Experts(config)}))


def plain(u, v):
    return silu(u) * v


def clamped(limit, alpha, bias):
    def gate(u, v):
        u = u.clamp(max=limit)
        return u * torch.sigmoid(alpha * u) * (v.clamp(-limit, limit) + bias)

    return gate


TURNED = {"is_transposed": True, "is_concatenated": False, "has_bias": True}
STEPWISE = "stepwise"


@pytest.mark.parametrize(
    ("gate", "flags", "form"),
    [
        (plain, {}, None),
        (plain, TURNED, None),
        (clamped(7, 1.702, 1), TURNED, SwiGLUClamp()),
        (clamped(2.5, 1, 0), {}, SwiGLUClamp(2.5, 1, 0)),
        (clamped(3e4, 1, 0), {}, SwiGLUClamp(3e4, 1, 0)),
        (lambda u, v: silu(u).clamp(max=7) * v.clamp(-7, 7), {}, STEPWISE),
        (lambda u, v: silu(u) * v.clamp(min=-1e5), {}, STEPWISE),
        (lambda u, v: silu(u.clamp(min=-9)) * v, {}, STEPWISE),
        (lambda u, v: u * silu(v), {}, STEPWISE),
        (lambda u, v: gelu(u) * v, TURNED, STEPWISE),
        (plain, {"has_post_expert_norm": True}, STEPWISE),
        (torch.relu, {"has_gate": False, "has_bias": True}, STEPWISE),
    ],
)
def test_the_gate_is_known_by_what_it_computes(gate, flags, form):
    model = experts_with(gate, **flags)
    floats = weakref.ref(model.block.down_proj)
    _, twin = quantize_with_twin(model, "w8a16")
    assert getattr(model.block, "clamp", STEPWISE) == form
    gc.collect()
    assert floats() is None

    x, ids, weights = 4 * torch.randn(9, 96), torch.randint(5, (9, 2)), torch.rand(9, 2)
    expected = twin.block(x, ids.clamp(max=3), weights * (ids < 4))  # 4 means "skip"
    torch.testing.assert_close(model.block(x, ids, weights), expected, rtol=1e-4, atol=1e-4)


def gated_by(function):
    return lambda u, v: function(u) * v


@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize(
    ("name", "activation"),
    [
        ("swish", "silu"),
        ("gelu", "gelu"),
        ("gelu_python", "gelu"),
        ("gelu_pytorch_tanh", "gelu_tanh"),
        ("gelu_new", "gelu_tanh"),
        ("gelu_fast", "gelu_tanh"),
        ("relu2", "relu2"),
        ("gelu_10", None),
        ("relu", None),
        ("mish", None),
    ],
)
def test_transformers_activations_are_told_apart(name, activation, gated):
    gate = gated_by(ACT2FN[name]) if gated else ACT2FN[name]
    model = experts_with(gate, has_gate=gated, has_bias=True, is_transposed=not gated)
    _, twin = quantize_with_twin(model, "w8a16")
    assert type(model.block) is (QuantGroupedExperts if activation else QuantStepwiseExperts)
    assert getattr(model.block, "activation", None) == activation
    inputs = 4 * torch.randn(9, 96), torch.randint(4, (9, 2)), torch.rand(9, 2)
    torch.testing.assert_close(model.block(*inputs), twin.block(*inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("gate", "flags"),
    [
        (gated_by(gelu), {"has_bias": True}),
        (gated_by(gelu), TURNED),
        (ACT2FN["relu2"], TURNED | {"has_gate": False}),
    ],
)
def test_files_from_when_these_experts_went_step_by_step(gate, flags, tmp_path, monkeypatch):
    old, new = experts_with(gate, **flags), experts_with(gate, **flags)
    with monkeypatch.context() as patch:
        patch.setattr(_hf_experts, "recognize", lambda *_, **__: None)
        qmoe.quantize(old, "w4a16")
    assert type(old.block) is QuantStepwiseExperts
    qmoe.save_weights(old, tmp_path / "old.safetensors")
    qmoe.load_weights(new, tmp_path / "old.safetensors")
    assert_same_tensors(new, old)
    inputs = torch.randn(9, 96), torch.randint(5, (9, 2)), torch.rand(9, 2)
    torch.testing.assert_close(new.block(*inputs), old.block(*inputs))


def test_no_hook_inside_experts_is_lost():
    fused, stepwise = (experts_with(act, has_gate=False) for act in (nn.GELU(), nn.ReLU()))
    seen = []
    for model in fused, stepwise:
        model["other"] = nn.Linear(8, 8)
        model.block.act_fn.register_forward_hook(lambda _, __, y: seen.append(y.shape))
    assert qmoe.quantize(fused, "w8a8").skipped["block"].startswith("its act_fn has hooks")
    qmoe.quantize(stepwise, "w8a8")
    inputs = torch.randn(9, 96), torch.randint(4, (9, 2)), torch.rand(9, 2)
    stepwise.block(*inputs)
    assert seen[-1] == (18, 32)
    stepwise.block.steps.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match="steps: is never called"):
        stepwise.block(*inputs)


@pytest.mark.parametrize("family", ["mixtral", "nemotron_h"])
def test_gelu_and_relu2_experts_take_adapters(family):
    model, ids = build(family, torch.bfloat16), token_ids(2, 5)
    qmoe.quantize(model, "w4a16")
    factors = qmoe.add_lora(model, 2, targets="*.experts")
    assert model.dtype == torch.bfloat16
    model(ids, labels=ids).loss.backward()
    assert all(b.grad.any() for b in factors[1::2])


def test_experts_that_the_interface_does_not_describe_are_left():
    doubled, scaled = experts_with(plain), experts_with(plain)
    kind = type(doubled.block)
    doubled.block.__class__ = type("Own", (kind,), {"forward": lambda *a: 2 * kind.forward(*a)})
    scaled.block.down_proj_scale = nn.Parameter(torch.ones(4))
    for model in doubled, scaled:
        with pytest.raises(ValueError, match="found no float"):
            qmoe.quantize(model, "w8a8")


def project(owner, x):
    return x @ owner.by_helper.weight.float()


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        for name in "called", "by_method", "by_helper", "by_dtype", "by_device":
            self.add_module(name, nn.Linear(32, 32))
        self.by_index = nn.ModuleList([nn.Linear(32, 32)])
        nn.init.eye_(self.called.weight)

    def step(self, x):
        return sum(x @ self.by_method.weight.float() for _ in range(2))

    @torch.no_grad()
    def forward(self, x):
        x = self.called(x.to(self.by_device.weight.device, self.by_dtype.weight.dtype))
        return project(self, self.step(x)) @ self.by_index[0].weight.float()


def test_layers_whose_weight_is_read_are_left():
    assert list(qmoe.quantize(Reader(), "w8a8").converted) == ["called", "by_device"]


def test_a_list_of_experts_gets_the_four_bits():
    experts = nn.ModuleList(nn.Sequential(nn.Linear(32, 32)) for _ in range(3))
    model = nn.ModuleDict({"pick": nn.Linear(32, 3), "experts": experts, "out": nn.Linear(32, 8)})
    report = qmoe.quantize(model, "w4a8")
    assert [scheme.bits for scheme in report.converted.values()] == [4, 4, 4, 8]
    assert report.skipped == {"pick": "a router"}


@pytest.mark.parametrize("scheme", ["w4a8", "fp8", "mxfp4"])
@pytest.mark.parametrize("family", ["granitemoe", "mixtral", "gpt_oss"])
def test_quantizing_while_loading_equals_quantizing_after(family, scheme, tmp_path):
    build(family, torch.bfloat16).save_pretrained(tmp_path)
    after, during = AutoModelForCausalLM.from_pretrained(tmp_path), load(tmp_path, scheme, "*.o_*")
    assert qmoe.quantize(after, scheme, skip="*.o_*") == during.hf_quantizer.report
    assert_same_tensors(during, after)
    ids = token_ids(2, 5)
    assert torch.equal(generated(during, ids), generated(after, ids))
    assert during.dtype == during.model.dtype == after.dtype == torch.bfloat16
    tied = during.lm_head.weight is during.model.embed_tokens.weight
    assert tied == (family == "granitemoe")


def test_loading_holds_no_float_matrix_but_the_tied_one(tiny_folder, monkeypatch):
    held, carry_out = set(), _quantizer.carry_out

    def watched(model, *rest):
        held.update(n for n, p in model.named_parameters() if p.untyped_storage().nbytes() > 4)
        return carry_out(model, *rest)

    monkeypatch.setattr(_quantizer, "carry_out", watched)
    load(tiny_folder)
    assert {n for n in held if "norm" not in n and "router" not in n} == {
        "model.embed_tokens.weight"
    }


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "copy")


def test_bad_tensors_are_refused(folder):
    file, name = folder / "model.safetensors", "model.layers.1.self_attn.q_proj.weight"
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    save_file(tensors | {name: tensors[name] / 0}, file)
    with pytest.raises(ValueError, match=r"layers\.1\.self_attn\.q_proj: weight: holds NaN"):
        load(folder)
    save_file(tensors | {name: tensors[name][:32]}, file)
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        load(folder)


def test_bad_options_are_refused(tiny_folder):
    with pytest.raises(ValueError, match="unknown scheme 'w3'"):
        QmoeConfig("w3")
    with pytest.raises(ValueError, match="no module's name matches 'haed'"):
        load(tiny_folder, skip="haed")
    with pytest.raises(ValueError, match="found no float"):
        load(tiny_folder, skip="*")
    with pytest.raises(ValueError, match="needs calibration"):
        load(tiny_folder, "w8a8-static")
    config = QmoeConfig("w4a8", skip="lm_head").to_dict()
    assert QmoeConfig.from_dict(config).to_dict() == config


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        ({"quant_method": "qmoe", "scheme": "hif8"}, "options are malformed"),
        ({"quant_method": "unheard-of"}, "'unheard-of' is not supported"),
    ],
)
def test_a_method_that_qmoe_cannot_read_is_refused(stated, message, folder):
    edit_config(folder, lambda c: c.update(quantization_config=stated))
    with pytest.raises(ValueError, match=message):
        load(folder)


def test_transformers_reads_the_granite_that_qmoe_saves(tiny_folder, tmp_path):
    model = qmoe.load(tiny_folder, "w4a16-fp32")
    qmoe.save(model, tmp_path)
    options = {"quantization_config": CompressedTensorsConfig(dequantize=True)}
    theirs, info = AutoModelForCausalLM.from_pretrained(
        tmp_path, output_loading_info=True, **options
    )
    assert not any(info.values())
    for ours, layer in zip(model.layers, theirs.model.layers, strict=True):
        for name in "gate_up_proj", "down_proj":
            expected = getattr(ours.mlp.experts, name).quant_weight.dequantize()
            assert torch.equal(getattr(layer.block_sparse_moe.experts, name), expected)
    ids = token_ids(2, 9)
    torch.testing.assert_close(theirs(ids).logits, model(ids), rtol=0, atol=1e-5)


def test_ordinary_granite_checkpoints_keep_their_names(tmp_path):
    model = reference_model()
    for place in tmp_path / "built", tmp_path / "loaded":
        model.save_pretrained(place)
        with safe_open(place / "model.safetensors", "pt") as file:
            names = {name.partition("_moe.")[2] for name in file.keys()}  # noqa: SIM118
        assert names == {"", "input_linear.weight", "output_linear.weight", "router.layer.weight"}
        model = AutoModelForCausalLM.from_pretrained(place)
        assert_same_tensors(model, reference_model())


def test_importing_qmoe_does_not_import_transformers():
    code = "import sys, qmoe; assert 'transformers' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss", "mixtral", "nemotron_h"])
def test_save_weights_round_trips(family, tmp_path):
    model, other = build(family, torch.bfloat16), build(family, torch.bfloat16)
    qmoe.quantize(model, "w4a8")
    qmoe.save_weights(model, tmp_path / "weights.safetensors")
    qmoe.load_weights(other, tmp_path / "weights.safetensors")
    ids = token_ids(2, 9)
    assert torch.equal(other(ids).logits, model(ids).logits)
    assert other.dtype == torch.bfloat16


def test_a_refused_file_leaves_the_model_able_to_save(tmp_path):
    deeper, model = reference_model(num_hidden_layers=3), reference_model()
    qmoe.quantize(deeper, "w8a8")
    qmoe.save_weights(deeper, tmp_path / "weights.safetensors")
    with pytest.raises(ValueError, match=r"layers\.2"):
        qmoe.load_weights(model, tmp_path / "weights.safetensors")
    model.save_pretrained(tmp_path / "float")
