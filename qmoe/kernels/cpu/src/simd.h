// Vectors: the primitives of one instruction set, and what is built from them alike for all.
// Only the simd_*.h files use an intrinsic.
#pragma once

#include <array>
#include <cstring>
#include <limits>

#include "compiler.h"

namespace qmoe::simd {

// x86 multiplies only unsigned by signed bytes. Either way round that, each activation adds a known
// excess to the sum, which is taken off again.
enum class Int8Trick {
  none,
  unsigned_weights,  // (w + 128) x = w x + 128 x
  // For sums of two that saturate at int16. Where x < 0, ~w |x| = w x + x. Unlike -w, ~w exists for
  // -128, and two products reach -32,768 at most.
  magnitudes,
};

// What each of the sixteen nibbles stands for: as a float, and as the two bytes of a bf16.
struct NibbleTable {
  float values[16];
  std::uint8_t low[16], high[16];
};

// What each byte stands for: as an fp16, and as the two bytes of that.
struct ByteTable {
  std::uint16_t halves[256];
  std::uint8_t low[256], high[256];
};

// 32 values as fp16, in an order that only load_halves() knows.
struct alignas(64) Halves {
  std::uint16_t bits[32];
};

}  // namespace qmoe::simd

#if defined(QMOE_AVX512)
#include "simd_avx512.h"
#elif defined(QMOE_NEON)
#include "simd_neon.h"
#else
#include "simd_avx2.h"
#endif

namespace qmoe::simd {

constexpr int kVectorBytes = 4 * kLanes, kCacheLine = 64;

// The address may lie past the end of an array: a prefetch never faults.
QMOE_INLINE void prefetch(const void* base, std::int64_t ahead) {
  QMOE_PREFETCH(reinterpret_cast<const char*>(reinterpret_cast<std::uintptr_t>(base) + ahead));
}

QMOE_INLINE void prefetch_range(const void* base, std::int64_t from, std::int64_t to) {
  for (; from < to; from += kCacheLine) prefetch(base, from);
}

QMOE_INLINE void store(void* p, Ints a) { store(p, as_floats(a)); }

// A lone word does as a lane does.
QMOE_INLINE std::int32_t xor_bits(std::int32_t a, std::int32_t b) { return a ^ b; }
template <int Bits>
QMOE_INLINE std::int32_t shift_right(std::int32_t a) {
  return a >> Bits;
}

// Keeps the bits that are set in Mask, in every nibble.
template <int Mask>
QMOE_INLINE std::int32_t in_nibbles(std::int32_t a) {
  return a & Mask * 0x11111111;
}
template <int Mask>
QMOE_INLINE Ints in_nibbles(Ints a) {
  return and_bits(a, splat_int(Mask * 0x11111111));
}

// The four bytes at p in every lane.
QMOE_INLINE Ints splat_word(const void* p) {
  std::int32_t word;
  std::memcpy(&word, p, sizeof word);
  return splat_int(word);
}

// Lane i is function(i).
template <class Function>
constexpr std::array<std::int32_t, kLanes> by_lane(Function function) {
  std::array<std::int32_t, kLanes> lanes{};
  for (int i = 0; i < kLanes; ++i) lanes[i] = function(i);
  return lanes;
}

QMOE_INLINE Floats abs(Floats a) { return as_floats(and_bits(as_ints(a), splat_int(0x7FFFFFFF))); }

// For magnitudes only. Compared as integers NaN is the largest of them, so it is never lost.
QMOE_INLINE Floats max_magnitude(Floats a, Floats b) {
  return as_floats(max(as_ints(a), as_ints(b)));
}

inline constexpr auto kLaneNumbers = by_lane([](int i) { return i; });

// Zeros in the lanes from `count` on.
QMOE_INLINE Floats keep_first(Floats a, std::int64_t count) {
  return if_less(to_floats(load_ints(kLaneNumbers.data())), splat(float(count)), a, splat(0));
}

// 2^n for whole n in [-127, 128]; the two ends give 0 and infinity.
QMOE_INLINE Floats power_of_two(Floats n) {
  return as_floats(shift_left<23>(to_ints(add(n, splat(127)))));
}

// Other floats

QMOE_INLINE Floats round_f16(Floats a) {
  std::uint16_t halves[kLanes];
  store_f16(halves, a);
  return load_f16(halves);
}

QMOE_INLINE Floats load_bf16(const void* p) { return as_floats(shift_left<16>(load_uint16(p))); }
QMOE_INLINE Floats round_bf16(Floats a) {
  Ints odd = and_bits(shift_right<16>(as_ints(a)), splat_int(1));
  Floats nearest_even = as_floats(add(as_ints(a), add(odd, splat_int(0x7FFF))));
  // The addition could turn a NaN into a number. Every other value is less than 1 after this min.
  Floats kept = if_less(min(splat(0), a), splat(1), nearest_even, as_floats(splat_int(-1)));
  return as_floats(and_bits(as_ints(kept), splat_int(~0xFFFF)));
}
QMOE_INLINE void store_bf16(void* p, Floats a) {
  store_int16(p, shift_right<16>(as_ints(round_bf16(a))));
}

// The byte 0 is 2^-127, a subnormal, and 255 is NaN.
QMOE_INLINE Floats load_e8m0(const void* p) {
  Floats powers = as_floats(max(shift_left<23>(load_uint8(p)), splat_int(1 << 22)));
  return fma(powers, splat(0), powers);  // infinity times 0 is NaN
}

// Across vectors

// Two rounds of pick_lanes and then the rounds of pick_quads take each lane past every other.
constexpr int kRounds = kLanes == 8 ? 3 : 4;

template <bool Odd>
QMOE_INLINE Floats pick(int round, Floats a, Floats b) {
  return round < 2 ? pick_lanes<Odd>(a, b) : pick_quads<Odd>(a, b);
}

QMOE_INLINE void transpose(Floats (&v)[kLanes]) {
  QMOE_UNROLL for (int round = 0; round < kRounds; ++round) {
    Floats before[kLanes];
    QMOE_UNROLL for (int i = 0; i < kLanes; ++i) before[i] = v[i];
    QMOE_UNROLL for (int i = 0; i < kLanes / 2; ++i) {
      v[i] = pick<false>(round, before[2 * i], before[2 * i + 1]);
      v[i + kLanes / 2] = pick<true>(round, before[2 * i], before[2 * i + 1]);
    }
  }
}

// Lane i of the result combines all lanes of v[i].
template <Floats (*combine)(Floats, Floats)>
QMOE_INLINE Floats reduce_each(const Floats (&v)[kLanes]) {
  Floats left[kLanes];
  QMOE_UNROLL for (int i = 0; i < kLanes; ++i) left[i] = v[i];
  QMOE_UNROLL for (int round = 0; round < kRounds; ++round) {
    QMOE_UNROLL for (int i = 0; i < kLanes / 2; ++i) {
      if (2 * i >= kLanes >> round) continue;
      Floats a = left[2 * i], b = left[2 * i + 1];
      left[i] = combine(pick<false>(round, a, b), pick<true>(round, a, b));
    }
  }
  return left[0];
}

QMOE_INLINE float first_lane(Floats a) {
  float lanes[kLanes];
  store(lanes, a);
  return lanes[0];
}

template <Floats (*combine)(Floats, Floats)>
QMOE_INLINE float reduce(Floats a) {
  QMOE_UNROLL for (int round = 0; round < kRounds; ++round) {
    a = combine(pick<false>(round, a, a), pick<true>(round, a, a));
  }
  return first_lane(a);
}

}  // namespace qmoe::simd
