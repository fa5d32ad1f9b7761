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

}  // namespace

const std::array<float, 256> HiFloat8::kValues = hifloat8_values();

}  // namespace qmoe
