// MX quantization: floats of 4 or 8 bits, with a power of two as the scale of each block.
#include <cstring>

#include "arrays.h"
#include "vector_math.h"

namespace qmoe {
namespace {

using namespace simd;
using Word = std::int32_t;

constexpr Word kImplicitOne = 1 << 23;

Word bits_of(float value) {
  Word bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

// Divides a block by its scale, and returns that as E8M0.
Byte normalize(const MicroscaleArgs& a, float* block) {
  float amax = largest_magnitude(block, a.block);
  if (bits_of(amax) >> 23 == 255) {
    std::fill(block, block + a.block, 0.0f);
    return 255;
  }
  Word bits = amax > 0 ? bits_of(std::max(amax, float(a.least_amax))) : 0;
  // The difference of two floats' bits has the exponent of their ratio.
  Word above = a.fit_under > 0 ? (bits_of(float(a.fit_under)) - bits) >> 23
                               : (bits_of(float(a.largest)) >> 23) - (bits >> 23);
  above = std::min(above, 127);
  Floats multiplier = above > -127 ? power_of_two(splat(float(above))) : splat(0x1p-127f);
  for (Index i = 0; i < a.block; i += kLanes) store(block + i, mul(load(block + i), multiplier));
  return Byte(127 - above);
}

// Integers only and no branches, so that the compiler vectorizes it.
template <Rounding rounding>
void encode(const MicroscaleArgs& a, const float* values, Byte* __restrict codes) {
  Word mantissa = Word(a.mantissa), least = Word(127 + a.least_exponent);
  Word top = bits_of(float(a.largest)), sign = 1 << (a.bits - 1);
  for (Index i = 0, count = a.width; i < count; ++i) {
    Word bits = bits_of(values[i]), negative = bits >> 31, size = std::min(bits & 0x7FFFFFFF, top);
    Word field = size >> 23, exponent = std::max(field, least);
    Word digits = (size & (kImplicitOne - 1)) | (field ? kImplicitOne : 0);
    Word dropped = std::min(23 - mantissa + exponent - field, 30), step = 1 << dropped;
    if constexpr (rounding == Rounding::rint) digits += (step >> 1) - 1 + ((digits >> dropped) & 1);
    if constexpr (rounding == Rounding::round) digits += step >> 1;
    if constexpr (rounding == Rounding::floor) digits += (step - 1) & negative;
    codes[i] = Byte((((exponent - least) << mantissa) + (digits >> dropped)) | (sign & negative));
  }
}

void microscale(const MicroscaleArgs& a) {
  Index blocks = round_up(ceil_div(a.width, a.block), 2), padded = blocks * a.block;
  auto encoder = a.rounding == Rounding::rint    ? encode<Rounding::rint>
                 : a.rounding == Rounding::round ? encode<Rounding::round>
                                                 : encode<Rounding::floor>;
  for_each_row(a.rows, padded + padded / 4, [&](Index row, float* values) {
    read(a.x, row * a.width, a.width, values, padded);
    Byte* scales = static_cast<Byte*>(a.scale.data) + row * blocks;
    for (Index b = 0; b < blocks; ++b) scales[b] = normalize(a, values + b * a.block);

    Index bytes = a.packed ? a.width / 2 : a.width;
    Byte* codes = static_cast<Byte*>(a.codes.data) + row * bytes;
    if (!a.packed) return encoder(a, values, codes);
    Byte* nibbles = reinterpret_cast<Byte*>(values + padded);
    encoder(a, values, nibbles);
    for (Index i = 0; i < bytes; ++i) codes[i] = Byte(nibbles[2 * i] | nibbles[2 * i + 1] << 4);
  });
}

}  // namespace

Status qmoe_microscale(const void* args) { return guarded(microscale, args); }

}  // namespace qmoe
