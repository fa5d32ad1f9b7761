import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.helpers import (
    SCHEMES,
    hifloat8_table,
    pack_words,
    random_weight,
    relative_error,
    seeds,
    widths,
)

from qmoe.formats import (
    CODINGS,
    QuantWeight,
    Scheme,
    byte_codes,
    decode_hifloat8,
    encode_hifloat8,
    pack_int4,
    unpack_int4,
)
from qmoe.functional import quantize_weight


@pytest.mark.parametrize("name", SCHEMES)
def test_a_scheme_is_spelled_as_it_is_parsed(name):
    assert str(Scheme.parse(name)) == name


def test_presets():
    assert Scheme.parse("w8a8") == Scheme(activations="int8")
    assert Scheme.parse("W4A16") == Scheme(
        weights="int4", group_size=32, scale_dtype=torch.bfloat16
    )


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("w5a8", "unknown scheme 'w5a8': expected w8a8"),
        ("w4a8-g0", "unknown scheme"),
        ("w4a8-g48", "multiple of 32"),
        ("w8a16-token", "int8 activations only"),
        ("w4a8-g64-channel", "sets group_size twice"),
    ],
)
def test_bad_schemes(name, message):
    with pytest.raises(ValueError, match=message):
        Scheme.parse(name)


def test_int4_is_offset_binary_low_nibble_first():
    values = torch.tensor([-8, 7, 0, 1, -1], dtype=torch.int8)
    assert pack_int4(values).tolist() == [0xF0, 0x98, 0x07]
    assert torch.equal(unpack_int4(pack_int4(values), 5), values)
    with pytest.raises(ValueError, match="range"):
        pack_int4(torch.tensor([8]))


@given(seeds, widths, st.sampled_from(SCHEMES))
def test_every_code_is_the_nearest_one(seed, k, name):
    torch.manual_seed(seed)
    weight = torch.randn(2, 3, k)
    weight[0, 1] = 0
    result = quantize_weight(weight, name)
    error = (result.dequantize() - weight).abs()
    assert not error[0, 1].any()
    half = 2 ** (result.scheme.bits - 1)
    values = unpack_int4(result.codes, k) if half == 8 else result.codes
    for step in (-1, 1):
        moved = (values.int() + step).clamp(-half, half - 1).to(torch.int8)
        other = result._replace(codes=pack_int4(moved) if half == 8 else moved)
        assert (error <= (other.dequantize() - weight).abs() + 1e-6).all()


def test_the_int4_search_beats_plain_rounding(backend):
    weight = torch.randn(256, 32)
    step = weight.abs().amax(-1, keepdim=True) / 7
    plain = relative_error((weight / step).round() * step, weight)
    assert relative_error(quantize_weight(weight, "w4a8").dequantize(), weight) < 0.87 * plain


@pytest.mark.parametrize("size", [1e-30, 1e30])
@pytest.mark.parametrize("name", ["w8a8", "w4a8", "w4a8-asym"])
def test_the_size_of_a_weight_does_not_matter(name, size, backend):
    weight = torch.randn(8, 64)
    assert relative_error(quantize_weight(weight * size, name).dequantize() / size, weight) < 0.1


def test_what_cannot_be_quantized_is_refused(backend):
    with pytest.raises(ValueError, match="NaN or infinity"):
        quantize_weight(torch.tensor([[1.0, torch.nan]]), "w8a8")
    with pytest.raises(ValueError, match=r"too large for torch\.float16"):
        quantize_weight(torch.tensor([[1e9]]), "w4a8-fp16")
    with pytest.raises(ValueError, match="expected floats"):
        quantize_weight(torch.ones(2, 2, dtype=torch.int8), "w8a8")


@pytest.mark.parametrize("name", SCHEMES)
def test_an_empty_weight_is_zero(name):
    assert torch.equal(QuantWeight.zeros((2, 3, 33), name).dequantize(), torch.zeros(2, 3, 33))


@pytest.mark.parametrize(
    ("name", "bound"), [("fp8", 0.03), ("fp8-channel-bf16", 0.03), ("hif8", 0.03), ("mxfp4", 0.13)]
)
@pytest.mark.parametrize("size", [1, 1e-30, 1e30])
def test_float_codes_round_well(name, bound, size):
    weight = torch.randn(2, 150, 200)
    weight[0, :128] = 0
    result = quantize_weight(weight * size, name)
    assert (result.scheme.name, Scheme.parse(name)) == (name, result.scheme)
    assert relative_error(result.dequantize() / size, weight) < bound
    if name == "fp8":
        assert len(result.scale[1].unique()) == 4  # blocks of 128 x 128


def test_mxfp4_rounds_ties_to_even_and_saturates():
    values = torch.tensor([[0.25, 0.75, -1.25, 1.75, 2.5, -3.5, 5, 7.9]])
    result = quantize_weight(values / 4, "mxfp4")
    assert result.scale.tolist() == [[125]]
    assert (4 * result.dequantize()).tolist() == [[0, 1, -1, 2, 2, -4, 4, 6]]


def test_hifloat8_codes():
    codes, table = torch.arange(256).byte(), hifloat8_table()
    torch.testing.assert_close(decode_hifloat8(codes), table, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(encode_hifloat8(table), codes)

    sizes = table[:128].sort().values[:-1]
    middles = (sizes[1:] + sizes[:-1]) / 2
    for values, expected in ((middles, sizes[1:]), (middles.nextafter(sizes[:1]), sizes[:-1])):
        for sign in (1, -1):
            assert torch.equal(table[encode_hifloat8(sign * values).long()], sign * expected)
    edges = torch.tensor([-0.0, -1e-9, 40959, 40960, -torch.inf, torch.nan])
    assert encode_hifloat8(edges).tolist() == [0, 0, 0x6E, 0x6F, 0xEF, 0x80]
    assert encode_hifloat8(edges, saturate=True).tolist() == [0, 0, 0x6E, 0x6E, 0xEE, 0]


@pytest.mark.parametrize("name", CODINGS)
def test_each_row_of_the_table_agrees_with_itself(name):
    coding = CODINGS[name]
    for preset, activations in coding.presets.items():
        scheme = Scheme.parse(preset)
        assert (scheme.name, scheme.coding, scheme.activations) == (preset, coding, activations)
        assert not QuantWeight.zeros((2, 5), scheme).dequantize().any()
    values = torch.tensor([coding.levels or (0, 1, -2, coding.largest, -coding.largest)]).float()
    stored, count = coding.pack(coding.encode(values.clone())), values.shape[1]
    width = -(-(32 if coding.levels else count) * coding.bits // 8)
    assert (stored.dtype, stored.shape[1]) == (coding.storage, width)
    assert torch.equal(coding.decode(coding.unpack(stored, count)), values)


@pytest.mark.parametrize("scheme", ["w4a16", "mxfp4"])
def test_words_become_bytes_along_either_dimension(scheme):
    weight = random_weight((2, 16, 24), scheme)
    nibbles = weight.scheme.coding.unpack(weight.codes, 24)
    for words in (pack_words(nibbles), pack_words(nibbles.mT).mT):
        assert torch.equal(byte_codes(weight._replace(codes=words)), weight.codes)
