"""The layers as nn.Modules: hooks, parametrizations, and building on the meta device."""

import contextlib
import copy

import pytest
import torch
from support.helpers import assert_near, random_weight
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils import parametrize, prune

import qmoe
from qmoe import layers
from qmoe.functional import ascend
from qmoe.layers import LoRAExperts, QuantGroupedExperts, QuantGroupedLinear


def routed():
    return torch.randn(2, 3, 64), torch.randint(5, (2, 3, 2)), torch.rand(2, 3, 2)


def quantized_experts():
    weights = random_weight((4, 64, 64), "w4a16"), random_weight((4, 64, 32), "w8a16")
    return QuantGroupedExperts.from_quant_weight(*weights)


def block(scheme=None):
    kind = layers.GroupedExperts if scheme is None else QuantGroupedExperts
    return layers.MoEBlock(
        layers.TopKRouter(64, 4, 2, bias=True, scoring="sigmoid"),
        kind(4, 64, 32, *filter(None, [scheme]), bias=True),
        layers.SwiGLUMLP(64, 32, scheme=scheme),
        layers.Linear(64, 1),
    )


class Doubled(QuantGroupedLinear):
    def forward(self, x, group_list):
        return 2 * super().forward(x, group_list)


class Doubling(nn.Module):
    def __init__(self, inner=None):
        super().__init__()
        self.inner = inner or nn.Identity()

    def forward(self, *arguments):
        return 2 * self.inner(*arguments)


@pytest.mark.parametrize("adapted", [False, True])
@pytest.mark.parametrize(
    "how", ["hook", "pre-hook", "global hook", "forward", "subclass", "patched class", "wrapper"]
)
def test_a_changed_projection_is_called(how, adapted, monkeypatch):
    experts, inputs = quantized_experts(), routed()
    layer = LoRAExperts(experts) if adapted else experts
    expected, down, forward = 2 * layer(*inputs), experts.down_proj, QuantGroupedLinear.forward
    with contextlib.ExitStack() as stack:
        if how == "hook":
            down.register_forward_hook(lambda _, __, y: 2 * y)
        elif how == "pre-hook":
            down.register_forward_pre_hook(lambda _, args: (2 * args[0], args[1]))
        elif how == "global hook":
            hook = register_module_forward_hook(lambda m, _, y: 2 * y if m is down else y)
            stack.enter_context(hook)
        elif how == "forward":
            down.forward = lambda *args: 2 * forward(down, *args)
        elif how == "subclass":
            experts.down_proj = Doubled.from_quant_weight(down.quant_weight)
        elif how == "patched class":
            patch = lambda m, *args: (1 + (m is down)) * forward(m, *args)  # noqa: E731
            monkeypatch.setattr(QuantGroupedLinear, "forward", patch)
        else:
            experts.down_proj = Doubling(down)
        assert_near(layer(*inputs), expected)
        assert ("Doubl" in repr(layer)) == (how in ("subclass", "wrapper"))


def test_a_projection_s_backward_hook_is_called():
    experts, (x, *picks) = quantized_experts(), routed()
    [plain] = torch.autograd.grad(experts(x.requires_grad_(), *picks).sum(), x)
    experts.down_proj.register_full_backward_hook(lambda _, grads, __: (2 * grads[0], None))
    assert_near(torch.autograd.grad(experts(x, *picks).sum(), x)[0], 2 * plain)


def test_the_base_of_adapted_experts_keeps_its_hooks_or_is_refused():
    layer, inputs = LoRAExperts(quantized_experts()), routed()
    nn.init.normal_(layer.down_B)
    expected = layer(*inputs)
    layer.base.register_forward_hook(lambda _, __, y: -y)
    assert torch.equal(layer(*inputs), -expected)

    layer.base.forward = lambda *args, **kwargs: None
    with pytest.raises(ValueError, match="base: this QuantGroupedExperts has a forward of its own"):
        layer(*inputs)
    own = type("Own", (layers.GroupedExperts,), {"forward": lambda self, x, *picks: x})
    with pytest.raises(ValueError, match="base: this Own has a forward of its own"):
        LoRAExperts(own(4, 64, 32))


@pytest.mark.parametrize("adapted", [False, True])
@pytest.mark.parametrize("scheme", [None, "w8a8"])
def test_a_call_changes_neither_attributes_nor_what_a_child_returned(scheme, adapted):
    model, returned = nn.Sequential(layers.RMSNorm(64), block()), []
    if scheme:
        qmoe.quantize(model, scheme)
    for factor in qmoe.add_lora(model) if adapted else ():
        nn.init.normal_(factor)

    def attributes():
        return [{k: id(v) for k, v in vars(m).items()} for m in model.modules()]

    def keep(module, args, results):
        results = results if isinstance(results, tuple) else (results,)
        returned.extend((t, t.clone()) for t in (*args, *results))

    before, x = attributes(), torch.randn(3, 64)
    with torch.no_grad():
        expected = model(x)
        assert attributes() == before
        for module in model.modules():
            module.register_forward_hook(keep)
        assert_near(model(x), expected)
    assert len(returned) > 20
    assert all(torch.equal(*pair) for pair in returned)


@pytest.mark.parametrize(
    "path", ["0.weight", "1.router.weight", "1.experts.down_proj", "1.shared_expert_gate.bias"]
)
@pytest.mark.parametrize("how", ["parametrization", "pruning", "attribute"])
def test_a_parameter_may_be_computed(how, path):
    model, x = nn.Sequential(layers.RMSNorm(64), block()), torch.randn(3, 64)
    twin, (owner, _, name) = copy.deepcopy(model), path.rpartition(".")
    module, doubled = model.get_submodule(owner), twin.get_parameter(path)
    doubled.data *= 2
    if how == "parametrization":
        parametrize.register_parametrization(module, name, Doubling())
    elif how == "pruning":
        prune.identity(module, name)
        getattr(module, f"{name}_orig").data *= 2
    else:
        vars(module)[name] = doubled
    assert torch.equal(model(x), twin(x))


def test_a_layer_with_a_scheme_needs_none_of_ascend_s_helpers(monkeypatch):
    weight, bias, x = random_weight((8, 64), "w8a16"), torch.randn(8), torch.randn(3, 64)
    layer = layers.LinearWeightQuant.from_quant_weight(weight, bias)
    with monkeypatch.context() as patch:
        for name in "per_output", "requantize", "as_quant_weight", "coding_of":
            patch.delattr(ascend, name)
        assert_near(y := layer(x), x @ weight.dequantize().T + bias)
    layer.bias.data = bias[None]  # it still takes Ascend's shapes
    assert torch.equal(layer(x), y)
    layer.bias.data, layer.antiquant_scale.data = bias, weight.scale[:, 0]
    assert torch.equal(layer(x), y)


def test_a_subclass_may_compute_its_quant_weight():
    class Negated(layers.LinearWeightQuant):
        @property
        def quant_weight(self):
            return super().quant_weight._replace(scale=-self.antiquant_scale)

    weight, x = random_weight((8, 64), "w8a16"), torch.randn(3, 64)
    assert_near(Negated.from_quant_weight(weight)(x), -x @ weight.dequantize().T)


def test_from_float_warns_of_what_it_cannot_copy():
    scaled = type("Scaled", (nn.Embedding,), {"forward": lambda self, ids: 2 * self.weight[ids]})
    with pytest.warns(UserWarning, match="embedding: this Scaled has hooks or a forward"):
        layers.QuantEmbedding.from_float(scaled(4, 32))
    (hooked := nn.Linear(32, 32)).register_forward_hook(lambda _, __, y: -y)
    with pytest.warns(UserWarning, match="linear: this Linear has hooks"):
        layers.LinearWeightQuant.from_float(hooked)
    with pytest.warns(UserWarning, match="up_proj: this Linear has hooks"):
        layers.SwiGLUMLP.from_float(nn.Linear(32, 32), hooked, nn.Linear(32, 32))


def test_add_lora_names_the_experts_that_it_refuses():
    model = block()
    model.experts.forward = lambda x, *picks: x
    with pytest.raises(ValueError, match="experts: base: this GroupedExperts has a forward"):
        qmoe.add_lora(model)
    assert type(model.shared_experts.up_proj) is layers.Linear


BUILDERS = {
    "norm": lambda: layers.RMSNorm(64),
    "block": block,
    "ungated": lambda: layers.GroupedExperts(4, 64, 32, bias=True, gated=False),
    "swiglu": lambda: layers.SwiGLUQuant(8, 2, dynamic=False, dequantize=True, bias=True),
    "lora": lambda: layers.LoRALinear(layers.Linear(64, 8)),
    "lora experts": lambda: LoRAExperts(layers.GroupedExperts(4, 64, 32)),
    "embedding": lambda: layers.QuantEmbedding(8, 64, scheme="mxfp4"),
    "ascend": lambda: layers.LinearWeightQuant(
        64, 8, antiquant_offset=True, quant_scale=True, quant_offset=True, weight_dtype=torch.int32
    ),
    **{
        s: lambda s=s: block(s)
        for s in ("w4a8-asym-ordered", "w8a8-static", "nvfp4", "fp8", "w3a8")
    },
}


@pytest.mark.parametrize("everywhere", [True, False])
@pytest.mark.parametrize("kind", BUILDERS)
def test_resetting_gives_what_the_constructor_gives(kind, everywhere):
    with torch.device("meta"):
        model = BUILDERS[kind]()
    model.to_empty(device="cpu")
    for parameter in model.parameters():
        parameter.data.view(torch.uint8).fill_(0x7F)  # huge, or NaN
    for module in model.modules() if everywhere else [model, getattr(model, "base", None)]:
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()

    built, again = BUILDERS[kind]().state_dict(), BUILDERS[kind]().state_dict()
    for name, tensor in model.state_dict().items():
        assert tensor.dtype == built[name].dtype
        tensor, expected = tensor.float(), built[name].float()
        if torch.equal(expected, again[name].float()):
            assert torch.equal(tensor, expected), name
        else:  # drawn from a uniform distribution
            assert tensor.abs().max() <= 32**-0.5, name
            assert tensor.numel() < 64 or 0.7 < tensor.std() / expected.std() < 1.4, name


def test_resetting_an_adapter_leaves_its_base():
    layer, x = layers.LoRALinear(nn.Linear(8, 8)), torch.randn(3, 8)
    expected = layer.base(x)
    nn.init.normal_(layer.lora_B)
    layer.reset_parameters()
    assert torch.equal(layer(x), expected)
