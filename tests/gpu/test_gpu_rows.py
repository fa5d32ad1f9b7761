"""The row-wise Triton kernels against their PyTorch definitions."""

import pytest
import torch
from support.helpers import FLOATS, assert_near, random_weight, strided

from qmoe import functional, npu
from qmoe.formats import unpack_int4
from qmoe.functional._gate import gate
from qmoe.functional._residual import add_scaled

EXACTLY = {"rtol": 0, "atol": 0, "equal_nan": True}


@pytest.mark.parametrize(("width", "dtype"), list(zip([1, 70, 5000], FLOATS, strict=True)), ids=str)
def test_small_steps(card, width, dtype):
    x, y = strided(torch.randn(2, 3, width).to(dtype)), 5 * torch.randn(2, 3, width)
    x[0, 1] = 0
    for op, *arguments in (
        (functional.rms_norm, x, y[0, 0], 1e-5),
        (add_scaled, x, y, 0.22),
        (add_scaled, None, x, 0.22),
        (gate, x, y, "silu"),
        (npu.npu_swiglu, x, 0),
        (gate, x, y[..., :1], "sigmoid"),
    ):
        assert_near(*card.and_definition(op, *arguments))


@pytest.mark.parametrize(("rows", "width"), [(1, 1050), (17, 30)])
def test_slices_of_a_projection(card, rows, width):
    both, weight = torch.randn(2, rows, 2 * width + 1).bfloat16(), torch.randn(width)

    def steps(both, weight):
        x, by, one = both.split(width, -1)
        normed = functional.rms_norm(x, weight, zero_centered=True, num_groups=3)
        return normed, gate(x, by, None), gate(None, by, "relu2"), gate(x, one, "sigmoid")

    for pair in zip(*card.and_definition(steps, both, weight), strict=True):
        assert_near(*pair)


@pytest.mark.parametrize(
    "kind", ["w8a8", "w4a16-g20-asym", "nvfp4", "w2a8", torch.bfloat16], ids=str
)
def test_embedding(card, kind):
    ids, table = torch.randint(11, (2, 3)).int(), random_weight((11, 1031), kind)
    assert torch.equal(*card.and_definition(functional.embedding, ids, table, dtype=torch.half))


@pytest.mark.parametrize(("count", "top_k"), [(1, 1), (40, 7), (128, 8)])
@pytest.mark.parametrize("renormalize", [False, True])
def test_route(card, count, top_k, renormalize):
    """Small multiples of a quarter: the logits are exact, and ties are common."""
    x, weight = torch.randint(-2, 3, (5, 20)).float(), torch.randint(-2, 3, (count, 20)) / 4
    x[4, 2] = torch.nan
    (ids, mixing), expected = card.and_definition(
        functional.route, x, weight.bfloat16(), top_k, renormalize=renormalize
    )
    assert torch.equal(ids, expected[0])
    assert_near(mixing[:4], expected[1][:4])
    assert mixing[4].isnan().all()


@pytest.mark.parametrize(
    ("groups", "size", "top_groups", "top_k"),
    [(8, 32, 4, 8), (5, 3, 2, 6), (3, 1, 2, 1), (1, 9, 1, 2)],
)
def test_route_by_sigmoid_in_groups(card, groups, size, top_groups, top_k):
    count = groups * size
    options = {"scoring": "sigmoid", "num_groups": groups, "top_groups": top_groups, "scale": 2.5}
    options |= {"bias": torch.randn(count), "correction_bias": torch.randn(count)}
    options["eps"] = top_k % 2 / 4
    arguments = torch.randn(6, 20), torch.randn(count, 20) / 4, top_k
    actual, expected = card.and_definition(
        functional.route, *arguments, renormalize=groups != 5, **options
    )
    assert torch.equal(actual[0], expected[0])
    assert_near(actual[1], expected[1])


@pytest.mark.parametrize("shape", [(0, 2), (1, 8), (700, 3)], ids=str)
def test_sorting_and_back(card, shape):
    x, ids = torch.randn(shape[0], 40).bfloat16(), torch.randint(7, shape).int()
    actual, expected = card.and_definition(functional.sort_by_expert, x, ids, 6)
    torch.testing.assert_close(actual, expected, **EXACTLY)
    rows, places, mixing = actual[0][:12], actual[2][:4] % 8, torch.rand(shape)[:4]
    assert_near(*card.and_definition(functional.unsort_and_mix, rows, places, mixing))


@pytest.mark.parametrize("per_token", [False, True])
@pytest.mark.parametrize(("width", "dtype"), list(zip([2100, 70, 1], FLOATS, strict=True)), ids=str)
def test_quantize_activations(card, width, dtype, per_token):
    x = torch.randn(7, width)
    x[1], x[2], x[3, 0], x[4, -1] = 0, 1e-40, torch.nan, torch.inf
    x[5] = (torch.arange(width) % 255 - 127).flip(0) / 2  # ties, given the next line
    x[5, ::32] = 127
    results = card.and_definition(functional.quantize_activations, x.to(dtype), per_token=per_token)
    torch.testing.assert_close(*results, **EXACTLY)


@pytest.mark.parametrize(
    ("dtype", "bias", "form"),
    [
        (torch.bfloat16, None, {}),
        (torch.float32, None, {"gate": "even", "bits": 4}),
        (torch.half, None, {"gate": "second", "dynamic": False}),
        (torch.int32, None, {"clamp": functional.SwiGLUClamp(2.0, 1.7, 0.5)}),
        (torch.int32, torch.int32, {"dynamic": False, "bits": 4}),
        (torch.int32, torch.float32, {}),
    ],
    ids=str,
)
def test_swiglu_quant(card, dtype, bias, form):
    inner, ends = 71, torch.tensor([2, 2, 7])
    x, sums = 3 * torch.randn(9, 2 * inner), {}
    if dtype == torch.int32:
        x = x * 2**24
        sums = {"weight_scale": torch.randn(3, 2 * inner) / 2**24, "x_scale": torch.rand(9)}
    if bias:
        sums["bias"] = (torch.randn(3, 2 * inner) * (2**24 if bias == torch.int32 else 1)).to(bias)
    offsets = torch.randn(3, inner) if "dynamic" in form else None
    (codes, scale), (expected_codes, expected_scale) = card.and_definition(
        functional.swiglu_quant, x.to(dtype), ends, torch.randn(3, inner), offsets, **form, **sums
    )
    torch.testing.assert_close(scale, expected_scale, rtol=2e-6, atol=0)  # a card's exp is coarser
    if "bits" in form:
        assert torch.equal(codes[:, -1] >> 4, expected_codes[:, -1] >> 4)
        codes, expected_codes = (unpack_int4(t, inner) for t in (codes, expected_codes))
    assert (codes.int() - expected_codes.int()).abs().sum() <= 1


@pytest.mark.parametrize("scaling", ["dynamic_multiplier", "static_divisor"])
def test_ascends_scalings(card, scaling):
    x, smooth = torch.randn(4, 50), torch.rand(1, 50) / 20
    x[1], x[2, 3] = 0, torch.nan
    options = {"gate": "none", "scaling": scaling, "bits": 8}
    results = card.and_definition(functional._swiglu.quantize_fused, x, smooth, **options)
    torch.testing.assert_close(*results, **EXACTLY)


@pytest.mark.parametrize("capacity", [0, 2])
def test_routing_that_drops_picks(card, capacity):
    x, ids, mixing = torch.randn(9, 40).bfloat16(), torch.randint(-1, 7, (9, 2)), torch.rand(9, 2)
    for picks in (ids, ids.flip(0)):  # the second call may repeat the first one's launches
        actual, expected = card.and_definition(functional.place_picks, picks, 1, 4, 6, capacity)
        torch.testing.assert_close(actual, expected, **EXACTLY)
        places = actual[0].view(9, 2)
        rows, expected = card.and_definition(functional.spread_tokens, x, places, 8)
        torch.testing.assert_close(rows, expected, **EXACTLY)
        rows[0], weights = torch.nan, mixing * (places != 0)
        assert_near(*card.and_definition(functional.mix_rows, rows, places, weights, torch.float32))
