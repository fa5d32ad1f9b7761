#include "formats.h"

namespace qmoe {
namespace {

constexpr float times_power_of_two(float x, int n) {
  for (; n > 0; --n) x *= 2;
  for (; n < 0; ++n) x /= 2;
  return x;
}

// The fp16 of seven bits: a prefix that gives the exponent's width, a sign-magnitude exponent, and
// a mantissa.
constexpr int hifloat8_magnitude(int bits) {
  if (bits == 0x6F) return 0x7C00;
  if (bits < 8) return bits ? 2 << bits : 0;  // 2^(bits - 23)
  int width = bits >= 0x60 ? 4 : bits >= 0x40 ? 3 : bits >= 0x20 ? 2 : bits >= 0x10 ? 1 : 0;
  int steps = width == 4 ? 2 : width == 3 ? 4 : 8, half = (1 << width) / 2;
  int field = bits / steps % (1 << width), exponent = field < half ? half + field : -field;
  int mantissa = bits % steps * 1024 / steps;
  return exponent == -15 ? (1024 + mantissa) / 2 : (exponent + 15) * 1024 + mantissa;
}

constexpr simd::ByteTable hifloat8_values() {
  simd::ByteTable table{};
  for (int bits = 0; bits < 256; ++bits) {
    int half = bits == 128 ? 0x7E00 : hifloat8_magnitude(bits % 128) | bits / 128 << 15;
    table.halves[bits] = std::uint16_t(half);
    table.low[bits] = Byte(half), table.high[bits] = Byte(half >> 8);
  }
  return table;
}

// The values have five significant bits at most, which a bf16 holds.
constexpr NibbleTable table_of(const std::array<float, 16>& values) {
  NibbleTable table{};
  for (int i = 0; i < 16; ++i) {
    float size = values[i] < 0 ? -values[i] : values[i];
    int exponent = -1;
    while (size >= times_power_of_two(2, exponent)) ++exponent;
    int bits = size ? (126 + exponent) * 128 + int(times_power_of_two(size, 7 - exponent)) : 0;
    table.values[i] = values[i];
    table.low[i] = Byte(bits), table.high[i] = Byte(bits >> 8 | (values[i] < 0) << 7);
  }
  return table;
}

constexpr NibbleTable with_minus_zero(NibbleTable table) {
  table.values[8] = -0.0f, table.high[8] = 0x80;
  return table;
}

}  // namespace

const NibbleTable kE2M1Values =
    with_minus_zero(table_of({0, 0.5f, 1, 1.5f, 2, 3, 4, 6, 0, -0.5f, -1, -1.5f, -2, -3, -4, -6}));
const NibbleTable kInt4Values[2] = {
    table_of({-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7}),
    table_of({0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1})};
const NibbleTable kTableValues[3] = {table_of(levels_by_nibble<float, 2>()),
                                     table_of(levels_by_nibble<float, 3>()),
                                     table_of(levels_by_nibble<float, 4>())};
const simd::ByteTable HiFloat8::kValues = hifloat8_values();

}  // namespace qmoe
