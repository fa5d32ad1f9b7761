"""FP8 activations, against a definition that searches a table of E4M3's values."""

from unittest import mock

import pytest
import torch
from support.helpers import FLOATS, assert_near, gradients, kernel_and_definition, random_weight

from qmoe import functional
from qmoe._runtime import devices
from qmoe.formats import FP8_BLOCK, Scheme
from qmoe.functional import _experts, _op
from qmoe.functional._fp8 import quantize_fp8
from qmoe.functional._weights import rounded_input

SIZES = torch.arange(127).byte().view(torch.float8_e4m3fn).double()
EVEN_FIRST = torch.cat([SIZES[::2], SIZES[1::2]])  # argmin takes the first of a tie


def rounded(x):
    """With a gradient that passes straight through."""
    runs = []
    for run in x.detach().float().split(128, -1):
        amax = run.abs().amax(-1, keepdim=True)
        units = run * torch.tensor(448.0).div(amax)
        nearest = EVEN_FIRST[(units.abs()[..., None] - EVEN_FIRST).abs().argmin(-1)]
        runs.append(nearest.float() * units.sign() * amax.div(torch.tensor(448.0)))
    return torch.cat(runs, -1) + (x - x.detach()).float()


def test_the_scheme_is_for_fp8_weights_alone():
    assert Scheme.parse("fp8a8") == Scheme(weights="fp8", group_size=FP8_BLOCK, activations="fp8")
    assert Scheme.parse("fp8a8-channel-bf16").name == "fp8a8-channel-bf16"
    with pytest.raises(ValueError, match="activations: expected one of"):
        Scheme(weights="int8", activations="fp8")
    with pytest.raises(ValueError, match="int8 activations only"):
        Scheme.parse("fp8a8-token")


@pytest.mark.parametrize("k", [1, 127, 128, 129, 300])
def test_each_run_of_128_channels_is_rounded_alone(k):
    x = torch.randn(2, 3, k) * (4 * torch.randn(k)).exp()
    assert torch.equal(rounded_input(x, random_weight((1, k), "fp8a8")), rounded(x))


def test_ties_go_to_the_even_code():
    x = torch.cat([(SIZES[1:] + SIZES[:-1]) / 2, SIZES[-1:]]).float()
    codes, scale = quantize_fp8(x)
    assert codes.view(torch.uint8).tolist() == [i + i % 2 for i in range(127)]
    assert scale.tolist() == [1]


@pytest.mark.parametrize(
    ("value", "scale"), [(0, 1), (1e-37, 1), (torch.inf, torch.nan), (torch.nan, torch.nan)]
)
def test_runs_that_cannot_be_scaled(value, scale, backend):
    x = torch.full((2, 130), 448.0)
    x[0, :128], x[0, 5] = 0, value
    codes, scales = quantize_fp8(x)
    assert not codes[0, :128].float().any()
    torch.testing.assert_close(scales, torch.tensor([[scale, 1], [1, 1.0]]), equal_nan=True)
    y = functional.linear(x, random_weight((3, 130), "fp8a8"))
    assert y.isnan().tolist() == [[scale != 1] * 3, [False] * 3]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("scheme", ["fp8a8", "fp8a8-channel-bf16", "fp8a8-g20"])
@pytest.mark.parametrize("tokens", [0, 1, 33])
def test_products(tokens, scheme, dtype):
    x, stack = torch.randn(tokens, 300).to(dtype), random_weight((2, 19, 300), scheme)
    bias, ends = torch.randn(2, 19), torch.tensor([tokens // 2, tokens])
    first, second = rounded(x) @ stack.dequantize().mT + bias[:, None]
    for y in kernel_and_definition(functional.linear, x, stack.select(0), bias[0]):
        assert_near(y, first.to(dtype))
    for y in kernel_and_definition(functional.grouped_linear, x, stack, ends, bias):
        assert_near(y, torch.cat([first[: ends[0]], second[ends[0] :]]).to(dtype))


def test_gradients_pass_straight_through(backend):
    x, stack, ends = torch.randn(5, 150), random_weight((1, 9, 150), "fp8a8"), torch.tensor([5])
    expected = gradients(lambda x: (rounded(x) @ stack.dequantize()[0].T).relu(), x)
    for product in (
        lambda x: functional.linear(x, stack.select(0)).relu(),
        lambda x: functional.grouped_linear(x, stack, ends, activation="relu"),
    ):
        assert_near(*gradients(product, x), *expected)


@pytest.mark.parametrize("schemes", [("fp8a8", "fp8a8"), ("fp8a8", "fp8"), ("w4a8", "fp8a8")])
def test_experts_in_steps_are_the_fused_definition(schemes, backend):
    weights = random_weight((3, 280, 150), schemes[0]), random_weight((3, 150, 140), schemes[1])
    inputs = torch.randn(4, 150), torch.randint(4, (4, 2)), torch.rand(4, 2), torch.randn(3, 150)

    def stepwise(x, ids, mixing, bias):
        return functional.experts(x, ids, mixing, *weights, down_bias=bias)

    def fused(x, ids, mixing, bias):
        form = "silu", True, _experts.NO_CLAMP
        return _experts._definition(
            _experts._Arguments(x, ids, mixing, *weights, None, bias, *form)
        )

    assert_near(stepwise(*inputs), fused(*inputs))
    for pair in zip(gradients(stepwise, *inputs), gradients(fused, *inputs), strict=True):
        assert_near(*pair)


def test_a_gpu_kernel_gets_the_input_unrounded():
    x, stack = torch.randn(2, 40).bfloat16(), random_weight((1, 40, 40), "fp8a8")
    picks = torch.zeros(2, 1).long(), torch.ones(2, 1)
    with (
        mock.patch.object(devices, "GPU_TYPES", {"cpu"}),
        mock.patch.object(_op, "get_backend", return_value="triton"),
        mock.patch.object(_experts.ops, "linear") as linear,
        mock.patch.object(_experts.ops, "experts") as experts,
    ):
        functional.linear(x, stack.select(0))
        functional.grouped_linear(x, stack, torch.tensor([2]))
        functional.experts(x, *picks, stack, stack, gated=False)
    for call, place in zip([*linear.mock_calls, *experts.mock_calls], [2, 2, 4], strict=True):
        assert torch.equal(call.args[1], x)
        assert call.args[place].scheme.activations == "fp8"


def test_what_needs_other_activations_is_refused():
    x, stack, ends = torch.randn(2, 32), random_weight((1, 4, 32), "fp8a8"), torch.tensor([2])
    with pytest.raises(ValueError, match="round_weight: expected a scheme with float"):
        functional.linear(x, stack.select(0), round_weight=True)
    with pytest.raises(ValueError, match="int8 x needs integer weights"):
        functional.grouped_linear(x.char(), stack, ends, x_scale=torch.ones(2))
    with pytest.raises(ValueError, match="x: expected dtype"):
        functional.linear(x.long(), stack.select(0))
