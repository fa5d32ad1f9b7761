"""Each format's codes, scales and offsets, in the loops for a few tokens and in those for many."""

import itertools

import pytest
import torch
from support.helpers import (
    FLOATS,
    FP4_ON_INT8,
    TABLE_SCHEMES,
    TABLES,
    assert_near,
    kernel_and_definition,
    needs_kernels,
    random_weight,
    requantization_slack,
)

import qmoe
from qmoe import functional
from qmoe.formats import QuantWeight

pytestmark = needs_kernels

TOKENS = [1, 2, 3, 4, 5, 8, 19]
# Whole spans of 256 channels; then with whole blocks of 32 after them; then with part of a block.
WHOLE_DEPTHS, RAGGED_DEPTHS = [256, 768, 1024, 2304], [96, 416, 1408, 2880, 31, 531, 1279]


def at_every_count(weight, x=None):
    """The kernel's and the definition's products, with `x` cut into calls of `TOKENS` rows."""
    x = torch.randn(sum(TOKENS), weight.in_features) if x is None else x
    actual = torch.cat([functional.linear(rows, weight) for rows in x.split(TOKENS)])
    with qmoe.use_backend("torch"):
        return actual, functional.linear(x, weight)


@pytest.mark.parametrize("group", ["g32", "g64", "g96", "g128", "g256", "channel"])
@pytest.mark.parametrize("preset", ["w4a8", "w4a8-token", "w4a16", "w8a8", "w8a16"])
def test_scales_and_offsets_of_every_type(preset, group):
    depths = zip(itertools.cycle(WHOLE_DEPTHS), itertools.cycle(RAGGED_DEPTHS))
    for word, dtype in zip(["fp32", "bf16", "fp16"], FLOATS, strict=True):
        for offset_dtype in dict.fromkeys([None, torch.int8, dtype, torch.float32]):
            for k in next(depths):
                scheme = f"{preset}-{group}-{word}{'-asym' if offset_dtype else ''}"
                weight = random_weight((int(torch.randint(1, 40, ())), k), scheme)
                if offset_dtype:
                    offset = (2 * torch.rand(weight.scale.shape) - 1) * 2**weight.scheme.bits / 2
                    weight = weight._replace(offset=offset.to(offset_dtype))
                assert_near(*at_every_count(weight))


@pytest.mark.parametrize("scheme", ["w4a8-asym", "w4a8-g128-asym-fp16", "w8a8-g64-asym"])
@pytest.mark.parametrize(("byte", "offset"), [(0x00, -128), (0x80, -128), (0x7F, 127), (0xFF, 127)])
def test_extreme_zero_points_do_not_saturate(scheme, byte, offset):
    weight = QuantWeight.zeros((5, 544), scheme)
    weight.codes.view(torch.uint8).fill_(byte)
    weight = weight._replace(offset=torch.full(weight.scale.shape, offset, dtype=torch.int8))
    signs = torch.randint(2, (sum(TOKENS), 1)) * 2.0 - 1
    assert_near(*at_every_count(weight, signs.repeat(1, 544)))


@pytest.mark.parametrize("scheme", ["w4a8-g64-fp16", "w4a8-g128-asym-fp16", "w4a16-g128-fp16"])
def test_subnormal_fp16_scales(scheme):
    weight = random_weight((9, 896), scheme)
    weight.scale.view(torch.int16).random_(0, 0x400)
    assert_near(*at_every_count(weight, 1e4 * torch.randn(sum(TOKENS), 896)))


@pytest.mark.parametrize("scheme", ["fp8", "fp8-g32-bf16", "fp8-channel", "hif8", "hif8-g64"])
@pytest.mark.parametrize("k", [*WHOLE_DEPTHS[:2], *RAGGED_DEPTHS[-4:]])
def test_8_bit_floats(scheme, k):
    assert_near(*at_every_count(random_weight((37, k), scheme)))


@pytest.mark.parametrize("size", [2.0**-100, 1.0, 2.0**100])
@pytest.mark.parametrize("scheme", ["fp8", "fp8-channel", "hif8", "mxfp4", "nvfp4"])
def test_every_byte_in_a_product(scheme, size):
    """Alone in its row, so that the smallest count as much as the largest, NaN and infinity."""
    weight, rows = QuantWeight.zeros((4 * 256, 294), scheme), torch.arange(4 * 256)
    width = weight.codes.shape[1]
    places = torch.where(rows < 256, width - 1, torch.randint(width, rows.shape))
    weight.codes.view(torch.uint8)[rows, places] = rows.to(torch.uint8)
    x = size * torch.randint(-7, 8, (sum(TOKENS), 294))  # so every product is exact
    torch.testing.assert_close(*at_every_count(weight, x), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("scheme", ["fp8", "fp8-channel", "hif8"])
def test_a_code_that_is_no_number_shows_among_others(scheme):
    weight, rows = random_weight((70, 800), scheme), torch.arange(0, 70, 3)
    special = torch.tensor([0x80, 0x6F, 0xEF] if scheme == "hif8" else [0x7F, 0xFF])
    bad = special[torch.arange(len(rows)) % len(special)].to(torch.uint8)
    weight.codes.view(torch.uint8)[rows, torch.randint(800, rows.shape)] = bad
    actual, expected = at_every_count(weight)
    assert not expected[:, rows].isfinite().any()
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5, equal_nan=True)


@pytest.mark.parametrize("scheme", ["mxfp4", "nvfp4", *FP4_ON_INT8])
@pytest.mark.parametrize("in_words", [False, True])
def test_4_bit_floats(scheme, in_words):
    for k in [*WHOLE_DEPTHS, *RAGGED_DEPTHS, 8, 16, 24, 48, 272, 296]:
        weight = random_weight((int(torch.randint(1, 70, ())), k), scheme)
        if in_words and k % 8 == 0:
            weight = weight._replace(codes=weight.codes.view(torch.int32))
        assert_near(*at_every_count(weight))


@pytest.mark.parametrize("scheme", FP4_ON_INT8)
@pytest.mark.parametrize(("byte", "w"), [(0x77, 6), (0xFF, -6)])
def test_the_largest_4_bit_floats_do_not_saturate(scheme, byte, w):
    weight = QuantWeight.zeros((5, 2336), scheme)
    weight.codes.fill_(byte)
    x = torch.randint(2, (sum(TOKENS), 1)) * 254.0 - 127
    actual, _ = at_every_count(weight, x.repeat(1, 2336))
    assert_near(actual, 2336 * w * x.repeat(1, 5))


@pytest.mark.parametrize("scheme", TABLE_SCHEMES)
def test_tables(scheme):
    for k in [*WHOLE_DEPTHS, *RAGGED_DEPTHS, 8, 24, 25, 296]:
        assert_near(*at_every_count(random_weight((int(torch.randint(1, 70, ())), k), scheme)))


@pytest.mark.parametrize("scheme", TABLES)
@pytest.mark.parametrize(("byte", "end"), [(0x00, 0), (0xFF, -1)])
def test_the_ends_of_a_table_do_not_saturate(scheme, byte, end):
    weight = QuantWeight.zeros((5, 2336), scheme)
    weight.codes.fill_(byte), weight.scale.fill_(-128), weight.row_scale.fill_(-1 / 128)
    x = torch.randint(2, (sum(TOKENS), 1)) * 254.0 - 127
    actual, _ = at_every_count(weight, x.repeat(1, 2336))
    assert_near(actual, 2336 * weight.scheme.coding.levels[end] * x.repeat(1, 5))


@pytest.mark.parametrize("scheme", TABLES)
@pytest.mark.parametrize("k", [40, 176, 400, 1056])
def test_gradients_through_a_table_begin_inside_a_block_too(scheme, k):
    weight = random_weight((600, k), scheme)
    for tokens in 1, 3, 20:
        x, upstream = torch.randn(tokens, k, requires_grad=True), torch.randn(tokens, 600)
        (found,) = torch.autograd.grad(functional.linear(x, weight), x, upstream)
        assert_near(found, upstream @ weight.dequantize())


@pytest.mark.parametrize("scheme", [*FP4_ON_INT8, *TABLES, "w4a8-g128-asym-fp16", "fp8", "hif8"])
def test_experts_with_each_count_of_tokens(scheme):
    ids = torch.arange(len(TOKENS)).repeat_interleave(torch.tensor(TOKENS))
    routed = (
        torch.randn(len(ids), 544),
        ids[torch.randperm(len(ids)), None],
        torch.rand(len(ids), 1),
    )
    weights = [random_weight((len(TOKENS), *shape), scheme) for shape in ((600, 544), (544, 300))]
    results = kernel_and_definition(functional.experts, *routed, *weights)
    assert_near(*results, requantization_slack(*routed, *weights))


@pytest.mark.parametrize("first", ["w4a8", "w8a8-token", "nvfp4a8", "w4a16"])
@pytest.mark.parametrize("down", ["w8a8", "w4a8-token", "fp8"])
def test_a_scheme_for_each_projection(first, down):
    weights = random_weight((3, 192, 288), first), random_weight((3, 288, 96), down)
    for tokens in (1, 30):
        routed = torch.randn(tokens, 288), torch.randint(3, (tokens, 2)), torch.rand(tokens, 2)
        results = kernel_and_definition(functional.experts, *routed, *weights)
        assert_near(*results, requantization_slack(*routed, *weights))


@pytest.mark.parametrize("scheme", ["mxfp4", "nvfp4", *FP4_ON_INT8])
@pytest.mark.parametrize("k", [512, 300])
def test_every_scale_of_4_bit_floats(scheme, k):
    """In one group of a row that is otherwise zero. E8M0's reach from 2^-127 to 2^127, and NaN."""
    weight, rows = QuantWeight.zeros((256, k), scheme), torch.arange(256)
    groups = torch.randint(weight.scale.shape[1], rows.shape)
    weight.scale.view(torch.uint8)[rows, groups] = rows.to(torch.uint8)
    inside = torch.arange(k // 2) * 2 // weight.scheme.group_size == groups[:, None]
    weight.codes.random_(0, 256).bitwise_and_(0xBB).mul_(inside)  # up to 1.5, so W is finite
    for size, part in (2.0**20, slice(128)), (2.0**-20, slice(128, None)):
        actual, expected = at_every_count(weight.select(part), size * torch.randn(sum(TOKENS), k))
        assert torch.equal(actual.isnan(), expected.isnan())
        peak = expected.abs().amax(0).clamp(min=1e-38)
        assert_near((actual / peak).nan_to_num(), (expected / peak).nan_to_num())
