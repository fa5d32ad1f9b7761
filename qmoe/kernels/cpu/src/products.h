// How integer weights meet int8 activations. For each kind of weight:
//
//   kCodeBytes, arrange()  the room that an activation takes, and how a span of them is laid out
//   excess()               what each activation adds to a sum, beyond its true product
//   read(), unpack()       a vector of weights as it is stored, and its kParts as they multiply
//   partner(), mac()       where the activations for some word of a block lie, and their product
//   quads()                the products of the next blocks of a row, a quad for each block
//   kNarrow                whether the sums are pairs of int16
#pragma once

#include <algorithm>

#include "formats.h"

namespace qmoe {

constexpr int kBlockWords = kBlock / 4;  // a lane multiplies four channels at a time

template <class Format>
struct Products;

template <>
struct Products<Int8> {
  static constexpr bool kMagnitudes = simd::kInt8Trick == simd::Int8Trick::magnitudes;
  static constexpr bool kUnsigned = simd::kInt8Trick == simd::Int8Trick::unsigned_weights;
  static constexpr bool kNarrow = false;
  static constexpr int kCodeBytes = kMagnitudes ? 2 : 1, kParts = 1;

  // With magnitudes, each block of them is followed by masks that are set where x < 0.
  static void arrange(const std::int8_t* codes, Byte* to) {
    if (!kMagnitudes) return void(std::memcpy(to, codes, kSpan));
    for (Index b = 0; b < kLanes; ++b, codes += kBlock, to += 2 * kBlock) {
      for (Index i = 0; i < kBlock; ++i) {
        to[i] = Byte(codes[i] < 0 ? -codes[i] : codes[i]), to[kBlock + i] = codes[i] < 0 ? 255 : 0;
      }
    }
  }
  static QMOE_INLINE Floats excess(Floats x) {
    using namespace simd;
    return kMagnitudes ? min(x, splat(0)) : kUnsigned ? mul(x, splat(128)) : splat(0);
  }

  static QMOE_INLINE Ints read(const Byte* w) {
    return simd::xor_bits(simd::load_ints(w), simd::splat_int(kUnsigned ? int(0x80808080) : 0));
  }
  static QMOE_INLINE Ints unpack(Ints w, int) { return w; }
  static constexpr Index partner(Index block, int word) {
    return block * kBlock * kCodeBytes + 4 * word;
  }

  template <Ints (*fetch)(const void*)>
  static QMOE_INLINE Ints mac(Ints sum, Ints w, const Byte* x) {
    if constexpr (kMagnitudes) w = simd::xor_bits(w, fetch(x + kBlock));
    return simd::dot_int8(sum, w, fetch(x));
  }

  static QMOE_INLINE Ints quads(const Byte* w, const Byte* x) {
    using namespace simd;
    return add_quads(
        mac<load_ints>(splat_int(0), read(w), x),
        mac<load_ints>(splat_int(0), read(w + kVectorBytes), x + kVectorBytes * kCodeBytes));
  }
};

// The nibbles multiply as they are, 8 too large. The low ones are the even channels, so activations
// come as a vector of even channels, then one of odd.
template <bool Signed>
struct Products<Nibbles<Signed>> {
  static constexpr bool kNarrow = simd::kNarrowSums;
  static constexpr int kCodeBytes = 1, kParts = 2, kHalf = simd::kVectorBytes;

  static void arrange(const std::int8_t* codes, Byte* to) {
    for (Index done = 0; done < kSpan; done += 2 * kHalf, codes += 2 * kHalf, to += 2 * kHalf) {
      for (Index i = 0; i < kHalf; ++i)
        to[i] = Byte(codes[2 * i]), to[kHalf + i] = Byte(codes[2 * i + 1]);
    }
  }
  static QMOE_INLINE Floats excess(Floats x) { return simd::mul(x, simd::splat(8)); }

  // Flipping each nibble's top bit turns two's complement into offset binary.
  static QMOE_INLINE Ints read(const Byte* w) {
    return simd::xor_bits(simd::load_ints(w), simd::splat_int(Signed ? int(0x88888888) : 0));
  }
  static QMOE_INLINE Ints unpack(Ints w, int part) {
    return simd::and_bits(part ? simd::shift_right<4>(w) : w, simd::splat_int(0x0F0F0F0F));
  }
  static constexpr Index partner(std::size_t block, int word) {
    constexpr std::size_t kBlocks = 2 * kHalf / kBlock;
    return block / kBlocks * 2 * kHalf + block % kBlocks * (kBlock / 2) + word % 2 * kHalf +
           word / 2 * 4;
  }

  template <Ints (*fetch)(const void*)>
  static QMOE_INLINE Ints mac(Ints sum, Ints w, const Byte* x) {
    return simd::dot_nibbles(sum, w, fetch(x));
  }

  static QMOE_INLINE Ints quads(const Byte* w, const Byte* x) {
    using namespace simd;
    Ints both = in_order(read(w));
    return mac<load_ints>(mac<load_ints>(splat_int(0), unpack(both, 0), x), unpack(both, 1),
                          x + kHalf);
  }
};

// Activations as int16, for the loops that take two channels at a time. They only prepare tokens.
struct PairProducts {
  static constexpr int kCodeBytes = 2;
  static void arrange(const std::int8_t* codes, Byte* to) {
    std::copy_n(codes, kSpan, reinterpret_cast<std::int16_t*>(to));
  }
  static Floats excess(Floats) { return simd::splat(0); }
};

}  // namespace qmoe
