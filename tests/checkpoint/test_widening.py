"""Experts of one layer that were coded in different ways."""

import pytest
import torch
from support.fixtures import EXPERTS
from support.helpers import FIXTURES, assert_same_model, edit_config, edit_tensors, relative_error

import qmoe
from qmoe.checkpoint._widening import common_scheme, widened
from qmoe.formats import QuantWeight, Scheme, tensor_specs, tensors_of

UP = f"{EXPERTS}.1.up_proj"


def random_weight(scheme, n=5, k=208):
    weight = QuantWeight.zeros((n, k), scheme)
    for name, tensor in tensors_of(weight).items():
        if name == "codes":
            tensor.view(torch.uint8).random_(0, 0x7F).add_(0x80 * torch.randint(2, tensor.shape))
        elif name == "order":
            tensor.copy_(torch.randperm(k))
        elif name == "offset":
            tensor.random_(-4, 5)
        else:
            tensor.copy_(torch.rand(tensor.shape) * 9 + 120 * (tensor.dtype == torch.uint8))
    return weight


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ("w4a16-g128", "w4a16", "w4a16"),
        ("w4a8-g96-asym", "w4a8-g64-asym-fp16", "w4a8-asym-fp32"),
        ("w4a16-channel", "w4a16-g64-asym-ordered", "w4a16-g64"),
        ("w4a16-g64-asym-ordered-fp16", "w8a16-g32-fp16", "w8a16-g32-asym-fp16-ordered"),
        ("fp8-channel", "fp8-g32-bf16", "fp8-g32"),
        ("nvfp4", "fp8", "fp8-g16"),
        ("mxfp4", "nvfp4", "fp8-g16"),
    ],
)
def test_the_common_scheme_holds_both_exactly(a, b, expected):
    common = common_scheme(Scheme.parse(a), Scheme.parse(b))
    assert common == Scheme.parse(expected)
    for weight in map(random_weight, (a, b)):
        wide = widened(weight, common)
        assert wide.dequantize().equal(weight.dequantize())
        layout = {name: (t.shape, t.dtype) for name, t in tensors_of(wide).items()}
        assert layout == tensor_specs(wide.scheme, *weight.shape)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        *[("w4a16", "fp8"), ("w8a8", "w8a16"), ("w8a8", "w8a8-token"), ("hif8", "mxfp4")],
        *[("mxfp4a8", "nvfp4a8"), ("w4a8", "mxfp4a8")],
    ],
)
def test_some_schemes_have_none_in_common(a, b):
    assert common_scheme(Scheme.parse(a), Scheme.parse(b)) is None


def test_only_more_bits_bring_a_warning_and_each_stack_has_its_own_scheme():
    with pytest.warns(UserWarning, match="4-bit experts are held in 8 bits") as caught:
        experts = qmoe.load(FIXTURES / "auto-round-uneven").layers[0].mlp.experts
    assert len(caught) == 1
    schemes = experts.gate_up_proj.scheme.name, experts.down_proj.scheme.name
    assert schemes == ("w8a16-g32-asym-fp16", "w4a16-asym-fp16")


@pytest.mark.filterwarnings(
    "ignore:some 4-bit experts are held in 8 bits", "ignore:.*only qmoe will read it"
)
def test_an_fp8_expert_among_nvfp4_ones(copy, tmp_path):
    folder, codes = copy("modelopt-nvfp4"), torch.randn(96, 64).to(torch.float8_e4m3fn)
    own = {"weight": codes, "weight_scale": torch.tensor(0.03), "weight_scale_2": None}
    edit_tensors(folder, {f"{UP}.{suffix}": tensor for suffix, tensor in own.items()})
    model = qmoe.load(folder)
    stack = model.layers[0].mlp.experts.gate_up_proj
    plain = qmoe.load(FIXTURES / "modelopt-nvfp4").layers[0].mlp.experts.gate_up_proj
    expected = plain.quant_weight.dequantize()
    expected[1, 96:] = codes.float() * 0.03
    assert stack.quant_weight.dequantize().equal(expected)
    x = torch.randn(3, 64)
    assert (
        relative_error(stack(x, torch.tensor([1, 2, 3])), (expected @ x[..., None])[..., 0]) < 1e-5
    )
    qmoe.save(model, tmp_path / "saved")
    assert_same_model(qmoe.load(tmp_path / "saved"), model)


def test_experts_without_a_common_scheme_are_named(copy):
    def change(config):
        groups = config["quantization_config"]["config_groups"]
        groups["own"] = groups["group_0"] | {"targets": [UP], "input_activations": None}

    edit_config(folder := copy("ct-w8a8"), change)
    with pytest.raises(ValueError, match=rf"{UP}: is w8a16.*, but .*0\.gate_proj is w8a8"):
        qmoe.load(folder)
