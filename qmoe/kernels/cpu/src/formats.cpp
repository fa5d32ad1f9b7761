#include "formats.h"

#include <limits>

namespace qmoe {
namespace {

constexpr float times_power_of_two(float x, int n) {
  for (; n > 0; --n) x *= 2;
  for (; n < 0; ++n) x /= 2;
  return x;
}

// Seven bits: a prefix that gives the exponent's width, a sign-magnitude exponent, a mantissa.
constexpr float hifloat8_magnitude(int bits) {
  if (bits == 0x6F) return std::numeric_limits<float>::infinity();
  if (bits < 8) return bits ? times_power_of_two(1, bits - 23) : 0;
  int width = bits >= 0x60 ? 4 : bits >= 0x40 ? 3 : bits >= 0x20 ? 2 : bits >= 0x10 ? 1 : 0;
  int steps = width == 4 ? 2 : width == 3 ? 4 : 8, half = (1 << width) / 2;
  int field = bits / steps % (1 << width), exponent = field < half ? half + field : -field;
  return times_power_of_two(1 + float(bits % steps) / steps, exponent);
}

constexpr std::array<float, 256> hifloat8_values() {
  std::array<float, 256> values{};
  for (int bits = 0; bits < 128; ++bits) {
    values[bits] = hifloat8_magnitude(bits);
    values[128 + bits] = bits ? -values[bits] : std::numeric_limits<float>::quiet_NaN();
  }
  return values;
}

// The values have three significant bits at most, which a bf16 holds.
constexpr NibbleTable table_of(const std::array<float, 16>& values) {
  NibbleTable table{};
  for (int i = 0; i < 16; ++i) {
    float size = values[i] < 0 ? -values[i] : values[i];
    int exponent = size < 1 ? -1 : size < 2 ? 0 : size < 4 ? 1 : size < 8 ? 2 : 3;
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
const std::array<float, 256> HiFloat8::kValues = hifloat8_values();

}  // namespace qmoe
