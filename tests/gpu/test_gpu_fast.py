"""The fast matmuls, against their definition and, closely, against the arithmetic they promise."""

import pytest
import torch
from support.helpers import assert_near, gradients, random_weight, relative_error

import qmoe
from qmoe import functional
from qmoe.formats import QuantWeight
from qmoe.formats._weight import per_channel, shifted_codes
from qmoe.functional._sliced import sliced_linear
from qmoe.functional._weights import rounded_input

BF16 = torch.bfloat16
MAIN = ["w4a8", "w8a8", "w8a8-token", "mxfp4", "fp8a8"]
KINDS = [*MAIN, "w4a16", "w4a16-g128-asym-fp16", "w4a16-g16", "w4a16-g96", "w4a8-token", BF16]
KINDS += ["w4a16-channel-asym", "w8a16", "w8a16-g64", "nvfp4", "nvfp4a8", "fp8", "fp8a8-channel"]
FAST = {"_matvec", "_matmul"}


def operands(x, weight, eight_bit):
    """What meets on the tensor cores, as fp32, and what then scales each output."""
    x = rounded_input(x, weight)
    if not isinstance(weight, QuantWeight):
        return x.bfloat16().float(), weight.float(), 1
    codes, scale = shifted_codes(weight), per_channel(weight, weight.scale)
    after = 1 if weight.row_scale is None else weight.row_scale[:, 0]
    if eight_bit and weight.scheme.name.startswith(("w8a8-token", "fp8a8")):
        return x, codes * scale, after
    if scale.shape[1] == 1:
        return x.bfloat16().float(), codes, scale[:, 0] * after
    return x.bfloat16().float(), (codes * scale.bfloat16()).bfloat16().float(), after


def promised(card, x, weight, bias=0, single=False):
    fp8 = isinstance(weight, QuantWeight) and weight.scheme.activations == "fp8"
    rows, matrix, after = operands(x, weight, not single and not (fp8 and card.generation < 9))
    return (rounded_input(x, weight) if single else rows) @ matrix.T * after + bias


def matrix(weight, g):
    return weight.select(g) if isinstance(weight, QuantWeight) else weight[g]


def assert_promised(card, actual, expected, kind):
    """Hopper keeps about 14 bits of a sum of FP8 products."""
    slack = 2**-10 * expected.abs().max() if "fp8a8" in str(kind) and card.device == "cuda" else 0
    if card.runs:
        assert_near(actual, expected.bfloat16(), slack)


def run(card, op, *args, **options):
    """The result, the definition's, and the kernels that made the first."""
    with card.launches() as names:
        return *card.and_definition(op, *args, **options), set(names)


def check_linear(card, kind, m, n, k):
    x, weight, bias = torch.randn(m, k).to(BF16), random_weight((n, k), kind), torch.randn(n)
    actual, expected, kernels = run(card, functional.linear, x, weight, bias)
    assert kernels & FAST == {"_matvec" if m == 1 else "_matmul"}
    assert_promised(card, actual, promised(card, x, weight, bias, single=m == 1), kind)
    assert relative_error(actual, expected) < 2**-8


@pytest.mark.parametrize("m", [1, 5])
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_every_format_at_a_ragged_size(card, kind, m):
    check_linear(card, kind, m, 20, 2880 if m == 1 else 576)


@pytest.mark.parametrize("m", [1, 16, 33, 130, 513])
@pytest.mark.parametrize("kind", MAIN)
def test_every_dense_tile(card, kind, m):
    check_linear(card, kind, m, 48, 768)


@pytest.mark.parametrize("counts", [[2, 0, 1], [40, 0, 3], [250, 0, 3]], ids=str)
@pytest.mark.parametrize("kind", ["w4a16", "w8a8-token"])
def test_groups_with_an_activation(card, kind, counts):
    ends, x = torch.tensor(counts).cumsum(0), torch.randn(sum(counts) + 2, 160).to(BF16)
    weight, bias = random_weight((3, 140, 160), kind), torch.randn(3, 140)
    actual, _, kernels = run(
        card, functional.grouped_linear, x, weight, ends, bias, activation="relu"
    )
    parts = x.tensor_split(ends.tolist())
    expected = [promised(card, parts[g], weight.select(g), bias[g]).relu() for g in range(3)]
    assert "_matmul" in kernels
    assert_promised(card, actual, torch.cat([*expected, torch.zeros(2, 140)]), kind)


@pytest.mark.parametrize("ends", [[3, 2], [-1, 2], [2, 1 << 40]], ids=str)
def test_a_bad_group_list_gives_nan(running, ends):
    x, weight = torch.randn(4, 128).to(BF16), random_weight((2, 128, 128), "w4a16")
    arguments = running.put((x, weight, torch.tensor(ends)))
    assert functional.grouped_linear(*arguments).isnan().all()
    assert sliced_linear(*arguments, transposed=True).isnan().all()


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("kind", MAIN)
def test_a_bad_row_shows_and_stays_in_its_row(running, kind, poison):
    x, weight = running.put((torch.randn(3, 160).to(BF16), random_weight((8, 160), kind)))
    clean = functional.linear(x, weight)
    x[1, 140] = poison
    y = functional.linear(x, weight)
    assert torch.equal(y[::2], clean[::2])
    assert not torch.cat([y[1], functional.linear(x[1], weight)]).isfinite().any()


def check_experts(card, kinds, tokens, hidden, inner, count=5, clamp=None, **form):
    """Among its ids are skips and, since a GPU skips those too, negative ones."""
    x, ids = torch.randn(tokens, hidden).to(BF16), torch.randint(count + 2, (tokens, 3))
    ids[0], mixing, rows = (
        torch.arange(3),
        torch.rand(tokens, 3),
        inner * (1 + form.get("gated", 1)),
    )
    first = random_weight((count, rows, hidden), kinds[0])
    down = random_weight((count, hidden, inner), kinds[-1])
    biases = {"gate_up_bias": torch.randn(count, rows), "down_bias": torch.randn(count, hidden)}
    options = {"clamp": clamp, **form, **biases}
    with card.launches() as kernels:
        wild = ids.where(ids <= count, -(1 << 40))
        actual = card.run(functional.experts, x, wild, mixing, first, down, **options)
    assert "_down" in kernels
    if not card.runs:
        return
    expected = torch.zeros(x.shape)
    for e in ids[ids < count].unique().tolist():
        token, pick = torch.where(ids == e)
        h = promised(card, x[token], matrix(first, e), biases["gate_up_bias"][e])
        h = functional.activate(h, form.get("activation", "silu"), form.get("gated", True), clamp)
        h = h.bfloat16() if "token" in str(kinds[-1]) or "fp8a8" in str(kinds[-1]) else h
        answer = promised(card, h, matrix(down, e), biases["down_bias"][e]).bfloat16()
        expected.index_add_(0, token, answer * mixing[token, pick, None])
    # The order of a sum can tip a value between the matmuls over a rounding boundary.
    fp8_on_a_card = "fp8a8" in kinds and card.device == "cuda"
    assert relative_error(actual, expected.bfloat16()) < (2**-6 if fp8_on_a_card else 2**-9)
    defined = functional.experts(x, ids, mixing, first, down, **options)
    assert relative_error(actual, defined) < 2**-6


@pytest.mark.parametrize("tokens", [1, 4, 20, 90, 150])
@pytest.mark.parametrize("kind", MAIN)
def test_every_tile_of_the_expert_pass(card, kind, tokens):
    check_experts(card, [kind], tokens, 256, 128)


@pytest.mark.parametrize(
    ("kinds", "tokens", "options"),
    [
        (["mxfp4"], 1, {"clamp": functional.SwiGLUClamp(1.0)}),
        (["mxfp4"], 150, {"clamp": functional.SwiGLUClamp(1.0)}),
        (["nvfp4"], 3, {"count": 40, "activation": "relu2", "gated": False}),
        (["mxfp4a8", "nvfp4a8"], 9, {}),
        (["w4a8", "w8a8"], 9, {"activation": "gelu_tanh"}),
        (["fp8", "w4a16-g128-asym"], 20, {"activation": "gelu", "gated": False}),
        ([BF16], 9, {}),
    ],
    ids=str,
)
def test_other_experts_at_a_ragged_size(card, kinds, tokens, options):
    check_experts(card, kinds, tokens, 320, 160, **options)


@pytest.mark.parametrize(
    ("kind", "m"), [*((kind, 9) for kind in KINDS), ("w4a8", 140), ("fp8", 140)], ids=str
)
def test_the_gradient_of_an_input(card, kind, m):
    weight, dy = random_weight((2, 100, 288), kind), torch.randn(m, 70).to(BF16)
    arguments = dy, weight, torch.tensor([1, m - 1]), (9, 70)
    actual, expected, kernels = run(card, sliced_linear, *arguments, transposed=True)
    assert "_transposed" in kernels
    assert relative_error(actual, expected) < 2**-8
    assert not actual[-1].any()


@pytest.mark.parametrize("adapters", [False, True])
def test_fine_tuning_stays_on_the_fast_kernels(card, adapters):
    floats = qmoe.layers.GroupedExperts(3, 128, 128)
    layer = qmoe.layers.QuantGroupedExperts.from_float(
        floats.gate_up_proj, floats.down_proj, "w4a16"
    )
    if adapters:
        layer = qmoe.layers.LoRAExperts(layer, 2)
        for factor in (layer.gate_up_B, layer.down_B):
            torch.nn.init.normal_(factor, std=0.1)

    def differentiate(x, ids, mixing):
        return gradients(layer.to(x.device), x, ids, mixing)

    routed = torch.randn(6, 128).to(BF16), torch.randint(3, (6, 2)), torch.rand(6, 2)
    actual, expected, kernels = run(card, differentiate, *routed)
    assert {"_matmul", "_transposed"} <= kernels
    assert adapters or "_linear" not in kernels
    assert max(map(relative_error, actual, expected)) < 2**-7
