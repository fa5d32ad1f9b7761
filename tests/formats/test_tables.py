"""The codings whose levels come from a table."""

import pytest
import torch
from support.helpers import TABLES

from qmoe import Scheme
from qmoe.formats import QuantWeight, compensate, with_update
from qmoe.functional import quantize_weight

LEVELS = {
    "w4a8-table": [-31, -24, -19, -15, -11, -8, -5, -2, 0, 3, 5, 8, 11, 15, 20, 26],
    "w3a8": [-15, -9, -5, -2, 1, 4, 8, 13],
    "w2a8": [-15, -5, 2, 10],
}


def code_of(block, bits, place):
    """As the manual describes a block of bytes."""
    nibbles = [half for byte in block for half in (byte % 16, byte // 16)]
    if place < len(nibbles):
        return nibbles[place] % 2**bits
    if bits == 2:
        return nibbles[place - 16] // 4
    return sum(nibbles[8 * bit + place - 24] // 8 << bit for bit in range(3))


def error(weight, scheme):
    return (quantize_weight(weight, scheme).dequantize() - weight).square().mean().item()


@pytest.mark.parametrize("scheme", TABLES)
def test_the_stored_bytes_mean_what_the_manual_says(scheme):
    weight, bits = QuantWeight.zeros((1, 70), scheme), Scheme.parse(scheme).bits
    assert not weight.dequantize().any()
    weight.codes.random_(0, 256), weight.scale.random_(-128, 128), weight.row_scale.fill_(0.25)
    blocks, scales = weight.codes.view(3, 4 * bits).tolist(), weight.scale[0].tolist()
    levels = [LEVELS[scheme][code_of(blocks[k // 32], bits, k % 32)] for k in range(70)]
    expected = [level * scales[k // 32] / 4 for k, level in enumerate(levels)]
    assert weight.dequantize()[0].tolist() == expected


@pytest.mark.parametrize("scheme", TABLES)
def test_values_get_their_nearest_level_and_keep_it_when_packed(scheme):
    coding, units = Scheme.parse(scheme).coding, 20 * torch.randn(50, 77)
    nearest = (units[..., None] - torch.tensor(LEVELS[scheme])).abs().argmin(-1)
    assert coding.unpack(coding.pack(coding.encode(units)), 77).tolist() == nearest.tolist()


def test_each_bit_saves_most_of_the_error_and_uneven_levels_beat_even_ones(backend):
    weight = torch.randn(64, 512)
    four, three, two = (error(weight, scheme) for scheme in TABLES)
    assert four < 0.85 * error(weight, "w4a8")
    assert 3.5 * four < three < two / 3.5
    assert two < 0.1175  # the least that four fixed levels lose of a normal distribution


@pytest.mark.parametrize("scheme", ["w3a8", "w2a8"])
def test_few_bits_keep_the_size_of_a_rows_outputs(scheme, backend):
    weight, x = torch.randn(1, 40, 200), torch.randn(1, 500, 200) @ torch.randn(200, 200)
    found = quantize_weight(weight, scheme)
    sizes = found.dequantize().norm(dim=2), weight.norm(dim=2)
    torch.testing.assert_close(*sizes, rtol=2**-8, atol=0)  # bf16's rounding
    compensate(found, weight, x.mT @ x)
    sizes = (x @ found.dequantize().mT).norm(dim=1), (x @ weight.mT).norm(dim=1)
    torch.testing.assert_close(*sizes, rtol=2**-8, atol=0)


@pytest.mark.parametrize("scheme", TABLES)
@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_rows_of_any_size_lose_alike(scheme, size, backend):
    weight, sizes = torch.randn(32, 256), torch.tensor([[size], [1]]).repeat(16, 1)
    found = quantize_weight(weight * sizes, scheme).dequantize() / sizes
    assert (found - weight).square().mean() < 1.05 * error(weight, scheme)


@pytest.mark.parametrize("scheme", TABLES)
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_what_is_no_number_is_refused(scheme, bad, backend):
    (weight := torch.randn(9, 64))[4, 40] = bad
    with pytest.raises(ValueError, match="NaN or infinity"):
        quantize_weight(weight, scheme)


@pytest.mark.parametrize("scheme", TABLES)
@pytest.mark.parametrize("size", [0, 0.01])
def test_an_update_may_outgrow_a_row(scheme, size):
    weight, update = quantize_weight(size * torch.randn(1, 8, 256), scheme), torch.randn(1, 8, 256)
    wanted = weight.dequantize() + update
    found = with_update(weight, update, None).dequantize()
    assert (found - wanted).square().mean() < 1.05 * error(wanted, scheme)


def test_their_names():
    for name in ("w4a8-table", "w4a16-table", "w4a8-table-token", "w3a8", "w2a16"):
        assert Scheme.parse(name).name == name
    assert Scheme.parse("W4A8-token-table") == Scheme.parse("w4a8-table-token")
    for name, cause in ("w8a8-table", "unknown"), ("w3a8-g64", "group"), ("w2a8-asym", "offsets"):
        with pytest.raises(ValueError, match=cause):
            Scheme.parse(name)
