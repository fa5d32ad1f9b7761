"""The Triton matmuls against their PyTorch definitions."""

import pytest
import torch
from support.helpers import (
    FLOAT_SCHEMES,
    FLOATS,
    PRESETS,
    SCHEMES,
    assert_near,
    gradients,
    pack_words,
    random_weight,
    relative_error,
    requantization_slack,
    strided,
)

from qmoe import functional, npu
from qmoe._runtime.memory import allocate
from qmoe.formats import QuantWeight, Scheme, pack_int4
from qmoe.formats._weight import map_tensors
from qmoe.functional._sliced import sliced_linear

KINDS = [*SCHEMES, *FLOAT_SCHEMES, "w4a16-g128-asym", "w8a16-asym", *FLOATS]
BF16, FP32 = torch.bfloat16, torch.float32
FEW, MANY = 3, 70


@pytest.mark.parametrize(
    ("m", "dtype"), [(FEW, BF16), (FEW, FP32), (MANY, BF16), (MANY, torch.half)]
)
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_linear(card, kind, m, dtype):
    n, k = (37, 301) if dtype != BF16 else (64, 288)
    x, weight, bias = torch.randn(m, k).to(dtype), random_weight((n, k), kind), torch.randn(n)
    x[1] = 0
    actual, expected = card.and_definition(functional.linear, x, weight, bias, out_dtype=FP32)
    assert_near(actual, expected)


@pytest.mark.parametrize("m", [1, MANY])
@pytest.mark.parametrize("scheme", ["w4a16-g128-asym", "w4a8-asym", "w8a16-asym"])
def test_a_row_of_zeros_gives_exactly_zero(card, scheme, m):
    weight, x = torch.randn(64, 256), (torch.randn(m, 256) * 1000).bfloat16()
    weight[3] = 0
    weight = functional.quantize_weight(weight, scheme)
    assert not card.and_definition(functional.linear, x, weight, out_dtype=FP32)[0][:, 3].any()


@pytest.mark.parametrize("m", [1, 130])
@pytest.mark.parametrize(
    "kind", [*PRESETS, "w8a8-token", "fp8", "hif8", "mxfp4", "nvfp4", BF16], ids=str
)
def test_the_tiles_of_large_models(card, kind, m, monkeypatch):
    """Aligned, and deep enough for a card to fill its pipeline of loads."""
    monkeypatch.setattr("qmoe.kernels.triton._tiles.ENOUGH_PROGRAMS", 1)
    x, weight = torch.randn(m, 1024).bfloat16(), random_weight((128, 1024), kind)
    results = card.and_definition(functional.linear, x, weight, out_dtype=FP32)
    assert relative_error(*results) < 1e-5


@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize("scheme", ["w8a16", "w4a16", "fp8", "hif8", "mxfp4", "nvfp4"])
def test_every_code_and_scale_decodes_exactly(card, scheme, dtype):
    weight = QuantWeight.zeros((256, 32), scheme)
    weight.codes.view(torch.uint8)[:, 0] = torch.arange(256)
    if weight.scale.element_size() == 1:
        weight.scale.view(torch.uint8)[:, 0] = torch.arange(256).roll(9)
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    rows = card.and_definition(functional.embedding, torch.arange(256), weight)
    torch.testing.assert_close(*rows, **exactly)
    finite = rows[1].isfinite().all(1)
    y, _ = card.and_definition(functional.linear, torch.eye(32).to(dtype), weight, out_dtype=FP32)
    torch.testing.assert_close(y.T[finite], rows[1][finite], **exactly)


@pytest.mark.parametrize("dtype", [BF16, torch.half])
@pytest.mark.parametrize("kind", ["w8a16", "w4a16-g20-asym", "mxfp4", FP32], ids=str)
def test_linear_with_rounded_weights(card, kind, dtype):
    x, weight = torch.randn(2, 3, 90).to(dtype), random_weight((21, 90), kind)
    options = {"round_weight": True, "out_dtype": FP32}
    assert_near(*card.and_definition(functional.linear, x, weight, **options))


@pytest.mark.parametrize("kind", ["w8a8", "w4a8", "fp8", BF16], ids=str)
def test_strided_arguments(card, kind):
    arguments = torch.randn(5, 70), random_weight((2, 19, 70), kind), torch.tensor([2, 5])
    arguments = map(strided, (*arguments, torch.randn(2, 19)))
    assert_near(*card.and_definition(functional.grouped_linear, *arguments))


@pytest.mark.parametrize("along_outputs", [False, True])
def test_ascend_words(card, along_outputs):
    values, scheme = torch.randint(-8, 8, (24, 64)), Scheme.parse("w4a16")
    words = pack_words(values.T).T if along_outputs else pack_words(values)
    weight = QuantWeight(words, torch.rand(24, 2), None, scheme, 64)
    assert_near(*card.and_definition(functional.linear, torch.randn(4, 64), weight))


@pytest.mark.parametrize("counts", [[2, 0, 1], [0, 0, 0], [150, 0, 3, 70]], ids=str)
@pytest.mark.parametrize("kind", ["w8a8", "w4a16", BF16], ids=str)
def test_grouped_linear(card, kind, counts):
    ends, x = torch.tensor(counts).cumsum(0).int(), torch.randn(sum(counts) + 2, 96).bfloat16()
    weight, bias = random_weight((len(counts), 140, 96), kind), torch.randn(len(counts), 140)
    assert_near(*card.and_definition(functional.grouped_linear, x, weight, ends, bias))


@pytest.mark.parametrize("activation", ["relu", "gelu", "gelu_tanh", "fast_gelu", "silu"])
def test_activations(card, activation):
    arguments = 3 * torch.randn(4, 32), random_weight((1, 16, 32), "w8a16"), torch.tensor([4])
    assert_near(*card.and_definition(functional.grouped_linear, *arguments, activation=activation))


@pytest.mark.parametrize("m", [FEW, MANY])
def test_int8_sums_are_exact(card, m):
    codes = torch.randint(-128, 128, (m, 600), dtype=torch.int8)
    weight, bias = random_weight((2, 19, 600), "w8a8"), torch.randint(2**31 - 1, (2, 19)).int()
    codes[0], weight.codes[0, 0] = -128, -128
    arguments, scale = (codes, weight, torch.tensor([1, m])), torch.rand(m)
    for rest, dtype in (([bias], FP32), ([], torch.int8)):
        results = card.and_definition(
            functional.grouped_linear, *arguments, *rest, x_scale=scale, out_dtype=dtype
        )
        assert torch.equal(*results)
    arguments = codes, weight, torch.tensor([1, m - 1]), bias // 2
    results = card.and_definition(functional.grouped_linear, *arguments, out_dtype=torch.int32)
    assert torch.equal(*results)


@pytest.mark.parametrize("scheme", ["w4a8", "w8a16-g64-asym-bf16"])
def test_grouped_linear_on_packed_codes(card, scheme):
    codes, weight = torch.randint(-8, 8, (5, 131)), random_weight((1, 19, 131), scheme)
    arguments, scale = (pack_int4(codes), weight, torch.tensor([5])), torch.rand(5).bfloat16()
    assert_near(*card.and_definition(functional.grouped_linear, *arguments, x_scale=scale))


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("kind", ["w8a8", "w4a8-token", "w4a16", "fp8"])
def test_a_bad_row_shows_and_stays_in_its_row(card, kind, poison):
    x, weight = torch.randn(3, 70).bfloat16(), random_weight((5, 70), kind)
    clean, _ = card.and_definition(functional.linear, x, weight)
    x[1, 40] = poison
    y, _ = card.and_definition(functional.linear, x, weight)
    assert not y[1].isfinite().any()
    assert torch.equal(y[::2], clean[::2])


@pytest.mark.parametrize("m", [FEW, MANY])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("kind", ["w8a8", "w4a8-asym", "nvfp4", "w3a8", BF16], ids=str)
def test_sliced_linear(card, kind, transposed, m):
    weight, x = random_weight((2, 50, 70), kind), torch.randn(m, 37 if transposed else 70)
    arguments = x, weight, torch.tensor([1, m - 1]), (9, 37)
    assert_near(*card.and_definition(sliced_linear, *arguments, transposed=transposed))


@pytest.mark.parametrize(
    "dtypes", [(BF16, BF16), (FP32, BF16), (FP32, FP32), (torch.half,) * 2], ids=str
)
def test_weight_gradients_accumulate_in_fp32(card, dtypes):
    a, b = torch.randn(90, 70).to(dtypes[0]), torch.randn(90, 150).to(dtypes[1])
    ends, before = torch.tensor([3, 3, 85]), 100 * torch.randn(3, 70, 150)

    def accumulate(out, *rest):
        functional.add_grouped_outer_(out, *rest)
        return out

    assert_near(*card.and_definition(functional.grouped_outer, a, b, None))
    for out in (before, before.mT.contiguous().mT):
        assert_near(*card.and_definition(accumulate, out, a, b, ends))


def routed(tokens, hidden, dtype=FP32):
    """Among five experts; 5 and 6 mean skip."""
    return (
        torch.randn(tokens, hidden).to(dtype),
        torch.randint(7, (tokens, 3)),
        torch.rand(tokens, 3),
    )


def expert_weights(hidden, inner, kind, parts=1):
    return random_weight((5, 2 * inner, hidden), kind, parts), random_weight(
        (5, hidden, inner), kind
    )


@pytest.mark.parametrize("tokens", [2, 40])
@pytest.mark.parametrize("kind", ["w8a8", "w4a8", "w8a8-token", "w4a16", "nvfp4", FP32], ids=str)
def test_experts(card, kind, tokens):
    arguments = *routed(tokens, 70), *expert_weights(70, 75, kind)
    actual, expected = card.and_definition(functional.experts, *arguments)
    assert_near(actual, expected, requantization_slack(*arguments))


def test_a_scheme_for_each_projection(card):
    weights = random_weight((5, 150, 70), "nvfp4"), random_weight((5, 70, 75), "w4a8")
    arguments = *routed(9, 70), *weights
    actual, expected = card.and_definition(functional.experts, *arguments)
    assert_near(actual, expected, requantization_slack(*arguments))


@pytest.mark.parametrize(
    ("kind", "tokens"),
    [("mxfp4a8", 2), ("mxfp4a8-token", 40), ("nvfp4a8", 40), ("nvfp4a8-token", 2)],
)
def test_4_bit_floats_on_int8_activations(card, kind, tokens):
    test_experts(card, kind, tokens)


@pytest.mark.parametrize(
    ("kind", "tokens"), [("w4a8-table", 2), ("w3a8", 2), ("w3a16", 40), ("w2a8", 40)]
)
def test_tables(card, kind, tokens):
    test_experts(card, kind, tokens)


@pytest.mark.parametrize("tokens", [2, 40])
@pytest.mark.parametrize("kind", ["w8a8", "w4a16", "fp8", "hif8", "mxfp4", BF16], ids=str)
def test_experts_in_bf16(card, kind, tokens):
    """Both projections' results are rounded to bf16 here; the definition rounds only the sum."""
    biases = {"gate_up_bias": torch.randn(5, 128), "down_bias": torch.randn(5, 64).bfloat16()}
    arguments = *routed(tokens, 64, BF16), *expert_weights(64, 64, kind)
    clamp = functional.SwiGLUClamp(1.0)
    results = card.and_definition(functional.experts, *arguments, **biases, clamp=clamp)
    assert relative_error(*results) < 2**-8


@pytest.mark.parametrize(("scheme", "parts"), [("w4a16-asym-ordered", 2), ("w8a16-g20-ordered", 1)])
def test_experts_with_input_maps(card, scheme, parts):
    arguments = *routed(6, 40), *expert_weights(40, 24, scheme, parts)
    assert_near(*card.and_definition(functional.experts, *arguments))


@pytest.mark.parametrize(
    ("activation", "gated", "kind", "tokens"),
    [
        ("gelu", True, "w4a8", 2),
        ("gelu_tanh", True, "w8a16", 40),
        ("relu2", True, FP32, 2),
        ("relu2", False, "w4a8", 2),
        ("relu2", False, "w8a8", 90),
        ("gelu", False, "w8a8-token", 2),
        ("silu", False, "nvfp4", 40),
        ("gelu_tanh", False, "w4a16-ordered", 2),
    ],
    ids=str,
)
def test_experts_with_other_activations(card, activation, gated, kind, tokens):
    weights = random_weight((5, (1 + gated) * 75, 70), kind), random_weight((5, 70, 75), kind)
    arguments, form = (*routed(tokens, 70), *weights), {"activation": activation, "gated": gated}
    actual, expected = card.and_definition(functional.experts, *arguments, **form)
    assert_near(actual, expected, requantization_slack(*arguments, **form))


@pytest.mark.parametrize(("tokens", "top_k"), [(0, 2), (3, 0)])
def test_experts_with_nothing_to_do(card, tokens, top_k):
    picks = torch.zeros(tokens, top_k).long(), torch.ones(tokens, top_k)
    arguments = torch.randn(tokens, 32), *picks, *expert_weights(32, 32, "w8a8")
    assert torch.equal(*card.and_definition(functional.experts, *arguments))


@pytest.mark.parametrize("kind", ["w4a16", FP32], ids=str)
def test_gradients_of_the_expert_pass(card, kind):
    x, ids, mixing = routed(9, 40)
    weights = expert_weights(40, 24, kind)

    def differentiate(x, ids, mixing, *weights):
        trained = weights if kind == FP32 else ()
        return gradients(
            lambda x, mixing, *own: functional.experts(x, ids, mixing, *(own or weights)),
            *(x, mixing, *trained),
        )

    for pair in zip(*card.and_definition(differentiate, x, ids, mixing, *weights), strict=True):
        assert_near(*pair)


@pytest.mark.parametrize("scheme", ["w8a8", "w4a8"])
def test_a_stack_of_more_than_2_to_the_32_bytes(running, scheme):
    """Only the last expert's pages are ever touched."""
    count, device = 520, running.device
    last = running.put(random_weight((1, 16, 64), scheme))

    def far_end(tensor):
        gap = 1 << 23 if tensor is last.codes else tensor.numel()
        memory = allocate((count, gap), tensor.dtype, device)
        stack = memory[:, : tensor.numel()].unflatten(1, tensor.shape[1:])
        stack[-1:] = tensor
        return stack

    x, ends = running.put((torch.randn(2, 64), torch.tensor([0] * (count - 1) + [2])))
    y = functional.grouped_linear(x, map_tensors(last, far_end), ends)
    assert torch.equal(y, functional.grouped_linear(x, last, ends[-1:]))


def test_ascend_matmuls_read_no_values(card):
    """Lists of weights and of pairs take other ways when the group list cannot be read."""
    x, weight = torch.randint(-9, 9, (6, 64)).char(), torch.randint(-8, 8, (3, 64, 16)).char()
    scale, tokens, pairs = torch.rand(3, 16), torch.rand(6), torch.tensor([[0, 2], [2, 3], [0, 0]])

    def grouped(x, weight, scale, tokens, pairs):
        return npu.npu_grouped_matmul(
            [x],
            list(weight),
            scale=list(scale),
            per_token_scale=[tokens],
            group_list=pairs,
            split_item=2,
            group_type=0,
            group_list_type=2,
            output_dtype=FP32,
        )[0]

    def dense(x, words, scale, tokens):
        options = {"offset": scale[2], "pertoken_scale": tokens, "output_dtype": FP32}
        return npu.npu_quant_matmul(x, words, scale[:2], **options)

    assert_near(*card.and_definition(grouped, x, weight, scale, tokens, pairs))
    words = npu.npu_convert_weight_to_int4pack(weight[0])
    assert_near(*card.and_definition(dense, x, words, scale, tokens))
