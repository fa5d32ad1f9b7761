// The vector primitives for AVX2 with FMA and F16C. No other file uses an intrinsic.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstring>

#ifdef _MSC_VER
#define QMOE_INLINE __forceinline
#define QMOE_INLINE_LAMBDA
#define QMOE_UNROLL
#define QMOE_UNROLL_TWICE
#else
#define QMOE_INLINE inline __attribute__((always_inline))
#define QMOE_INLINE_LAMBDA __attribute__((always_inline))
#define QMOE_UNROLL _Pragma("GCC unroll 16")
#define QMOE_UNROLL_TWICE _Pragma("GCC unroll 2")
#endif

namespace qmoe::simd {

constexpr int kLanes = 8, kCacheLine = 64;
using Floats = __m256;
using Ints = __m256i;  // 32-bit lanes, unless a function says otherwise

// The address may lie past the end of an array: a prefetch never faults.
QMOE_INLINE void prefetch(const void* base, std::int64_t ahead) {
  _mm_prefetch(reinterpret_cast<const char*>(reinterpret_cast<std::uintptr_t>(base) + ahead),
               _MM_HINT_T0);
}

QMOE_INLINE void prefetch_range(const void* base, std::int64_t from, std::int64_t to) {
  for (; from < to; from += kCacheLine) prefetch(base, from);
}

QMOE_INLINE void pause() { _mm_pause(); }

// Floats

QMOE_INLINE Floats splat(float x) { return _mm256_set1_ps(x); }
QMOE_INLINE Floats add(Floats a, Floats b) { return _mm256_add_ps(a, b); }
QMOE_INLINE Floats sub(Floats a, Floats b) { return _mm256_sub_ps(a, b); }
QMOE_INLINE Floats mul(Floats a, Floats b) { return _mm256_mul_ps(a, b); }
QMOE_INLINE Floats div(Floats a, Floats b) { return _mm256_div_ps(a, b); }
QMOE_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
QMOE_INLINE Floats abs(Floats a) { return _mm256_andnot_ps(splat(-0.0f), a); }

// Both give b if either is NaN.
QMOE_INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
QMOE_INLINE Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }

// For magnitudes only. Compared as integers NaN is the largest of them, so it is never lost.
QMOE_INLINE Floats max_magnitude(Floats a, Floats b) {
  return _mm256_castsi256_ps(_mm256_max_epi32(_mm256_castps_si256(a), _mm256_castps_si256(b)));
}

// a < b ? yes : no
QMOE_INLINE Floats if_less(Floats a, Floats b, Floats yes, Floats no) {
  return _mm256_blendv_ps(no, yes, _mm256_cmp_ps(a, b, _CMP_LT_OQ));
}

// Zeros in the lanes from `count` on.
QMOE_INLINE Floats keep_first(Floats a, std::int64_t count) {
  return if_less(_mm256_setr_ps(0, 1, 2, 3, 4, 5, 6, 7), splat(float(count)), a, splat(0));
}

// Has GCC compute a value where the source does, not just before its use.
QMOE_INLINE Floats pinned(Floats a) {
#ifdef __GNUC__
  __asm__ volatile("" : "+x"(a));
#endif
  return a;
}

QMOE_INLINE Floats round(Floats a) {
  return _mm256_round_ps(a, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
}

// 2^n for whole n in [-127, 128]; the two ends give 0 and infinity.
QMOE_INLINE Floats power_of_two(Floats n) {
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtps_epi32(add(n, splat(127))), 23));
}

template <Floats (*combine)(Floats, Floats)>
QMOE_INLINE float reduce(Floats a) {
  a = combine(a, _mm256_permute2f128_ps(a, a, 1));
  a = combine(a, _mm256_permute_ps(a, 0x4E));
  return _mm256_cvtss_f32(combine(a, _mm256_permute_ps(a, 0xB1)));
}

// Loads and stores, none of which needs alignment

QMOE_INLINE Floats load(const void* p) { return _mm256_loadu_ps(static_cast<const float*>(p)); }
QMOE_INLINE void store(void* p, Floats a) { _mm256_storeu_ps(static_cast<float*>(p), a); }
QMOE_INLINE Ints load_ints(const void* p) {
  return _mm256_loadu_si256(static_cast<const Ints*>(p));
}
QMOE_INLINE void store(void* p, Ints a) { _mm256_storeu_si256(static_cast<Ints*>(p), a); }
QMOE_INLINE __m128i load_half(const void* p) {
  return _mm_loadu_si128(static_cast<const __m128i*>(p));
}
QMOE_INLINE void store_half(void* p, __m128i a) { _mm_storeu_si128(static_cast<__m128i*>(p), a); }

// The four bytes at p in every lane.
QMOE_INLINE Ints splat_word(const void* p) {
  std::int32_t word;
  std::memcpy(&word, p, sizeof word);
  return _mm256_set1_epi32(word);
}

QMOE_INLINE Floats to_floats(Ints a) { return _mm256_cvtepi32_ps(a); }
QMOE_INLINE Floats load_f16(const void* p) { return _mm256_cvtph_ps(load_half(p)); }
QMOE_INLINE Floats load_bf16(const void* p) {
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_half(p)), 16));
}
QMOE_INLINE __m128i load_bytes(const void* p) {
  return _mm_loadl_epi64(static_cast<const __m128i*>(p));
}
QMOE_INLINE Floats load_int8(const void* p) {
  return to_floats(_mm256_cvtepi8_epi32(load_bytes(p)));
}

// Nibble i in the low bits of lane i, with others above it.
QMOE_INLINE Ints spread_nibbles(const void* p) {
  return _mm256_srlv_epi32(splat_word(p), _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28));
}
// Flipping each nibble's top bit turns two's complement into offset binary.
template <bool Signed>
QMOE_INLINE Ints offset_binary(Ints nibbles) {
  return Signed ? _mm256_xor_si256(nibbles, _mm256_set1_epi8(char(0x88))) : nibbles;
}
template <bool Signed>
QMOE_INLINE Floats load_int4(const void* p) {
  Ints nibbles = _mm256_and_si256(offset_binary<Signed>(spread_nibbles(p)), _mm256_set1_epi32(15));
  return sub(to_floats(nibbles), splat(8));
}
QMOE_INLINE Floats load_e2m1(const void* p) {
  Ints nibbles = spread_nibbles(p);
  Floats size = _mm256_permutevar8x32_ps(_mm256_setr_ps(0, 0.5f, 1, 1.5f, 2, 3, 4, 6), nibbles);
  Floats sign = _mm256_and_ps(_mm256_castsi256_ps(_mm256_slli_epi32(nibbles, 28)), splat(-0.0f));
  return _mm256_or_ps(size, sign);
}

// Moved up seven bits, an E4M3 code is the fp16 of 1/256 of its value, but for a copy of the sign
// in bit 14. Only NaN's all-ones pattern carries into that bit, so the carry both clears the copy
// and makes an fp16 NaN.
QMOE_INLINE Floats load_e4m3(const void* p) {
  __m128i moved = _mm_slli_epi16(_mm_cvtepi8_epi16(load_bytes(p)), 7);
  __m128i carry = _mm_and_si128(_mm_add_epi16(moved, _mm_set1_epi16(0x80)), _mm_set1_epi16(0x4000));
  return mul(_mm256_cvtph_ps(_mm_xor_si128(moved, carry)), splat(256));
}

// The byte 0 is 2^-127, a subnormal, and 255 is NaN.
QMOE_INLINE Floats load_e8m0(const void* p) {
  Ints bytes = _mm256_cvtepu8_epi32(load_bytes(p));
  Ints bits = _mm256_max_epi32(_mm256_slli_epi32(bytes, 23), _mm256_set1_epi32(1 << 22));
  return _mm256_castsi256_ps(
      _mm256_or_si256(bits, _mm256_cmpeq_epi32(bytes, _mm256_set1_epi32(255))));
}

QMOE_INLINE Floats look_up_bytes(const float* table, const void* p) {
  return _mm256_i32gather_ps(table, _mm256_cvtepu8_epi32(load_bytes(p)), sizeof(float));
}

QMOE_INLINE __m128i narrow_to_int16(Ints a) {
  return _mm_packs_epi32(_mm256_castsi256_si128(a), _mm256_extracti128_si256(a, 1));
}
QMOE_INLINE void store_f16(void* p, Floats a) {
  store_half(p, _mm256_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT));
}
QMOE_INLINE Floats round_f16(Floats a) {
  return _mm256_cvtph_ps(_mm256_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT));
}
// The upper half of each lane is the nearest bf16.
QMOE_INLINE Ints bf16_bits(Floats a) {
  Ints bits = _mm256_castps_si256(a);
  Ints odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
  Ints nearest_even = _mm256_add_epi32(bits, _mm256_add_epi32(odd, _mm256_set1_epi32(0x7FFF)));
  return _mm256_or_si256(nearest_even, _mm256_castps_si256(_mm256_cmp_ps(a, a, _CMP_UNORD_Q)));
}
QMOE_INLINE Floats round_bf16(Floats a) {
  return _mm256_castsi256_ps(_mm256_and_si256(bf16_bits(a), _mm256_set1_epi32(~0xFFFF)));
}
QMOE_INLINE void store_bf16(void* p, Floats a) {
  store_half(p, narrow_to_int16(_mm256_srai_epi32(bf16_bits(a), 16)));
}

// These two round to nearest even; the values must fit.
QMOE_INLINE void store_int16(void* p, Floats a) {
  store_half(p, narrow_to_int16(_mm256_cvtps_epi32(a)));
}
QMOE_INLINE void store_int8(void* p, Floats a) {
  __m128i words = narrow_to_int16(_mm256_cvtps_epi32(a));
  _mm_storel_epi64(static_cast<__m128i*>(p), _mm_packs_epi16(words, words));
}

// Across vectors

QMOE_INLINE Floats as_floats(Ints a) { return _mm256_castsi256_ps(a); }
QMOE_INLINE Ints as_ints(Floats a) { return _mm256_castps_si256(a); }
QMOE_INLINE Ints add(Ints a, Ints b) { return _mm256_add_epi32(a, b); }

// Lane i of the result is a[lanes[i]].
QMOE_INLINE Floats permute(Floats a, Ints lanes) { return _mm256_permutevar8x32_ps(a, lanes); }

QMOE_INLINE void transpose(Floats (&v)[kLanes]) {
  Floats pairs[8], quads[8];
  QMOE_UNROLL for (int i = 0; i < 8; i += 2) {
    pairs[i] = _mm256_unpacklo_ps(v[i], v[i + 1]);
    pairs[i + 1] = _mm256_unpackhi_ps(v[i], v[i + 1]);
  }
  QMOE_UNROLL for (int i = 0; i < 4; ++i) {
    int from = i / 2 * 4 + i % 2;
    quads[2 * i] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0x44);
    quads[2 * i + 1] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0xEE);
  }
  QMOE_UNROLL for (int i = 0; i < 4; ++i) {
    v[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
    v[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
  }
}

// Lane i of the result combines all lanes of v[i].
template <Floats (*combine)(Floats, Floats)>
QMOE_INLINE Floats reduce_each(const Floats (&v)[kLanes]) {
  auto neighbours = [](Floats a, Floats b) {
    return combine(_mm256_shuffle_ps(a, b, 0x88), _mm256_shuffle_ps(a, b, 0xDD));
  };
  Floats low = neighbours(neighbours(v[0], v[1]), neighbours(v[2], v[3]));
  Floats high = neighbours(neighbours(v[4], v[5]), neighbours(v[6], v[7]));
  return combine(_mm256_permute2f128_ps(low, high, 0x21), _mm256_blend_ps(low, high, 0xF0));
}

// Integer products

// Stops GCC from regrouping a chain of integer sums, which spills every partial product.
QMOE_INLINE Ints in_order(Ints a) {
#ifdef __GNUC__
  __asm__("" : "+x"(a));
#endif
  return a;
}

// int8 weights meet int8 activations as int16 pairs: vpmaddubsw would saturate on full-range codes.
QMOE_INLINE Ints widen_int8(const void* p) { return _mm256_cvtepi8_epi16(load_half(p)); }
QMOE_INLINE Ints dot_int16(Ints sum, Ints w, Ints x) {
  return in_order(add(sum, _mm256_madd_epi16(w, x)));
}

// Lane i of the result is the pair (a[i], b[i]).
QMOE_INLINE Ints pair_int8(const void* a, const void* b) {
  return _mm256_cvtepi8_epi16(_mm_unpacklo_epi8(load_bytes(a), load_bytes(b)));
}

// Nibbles meet int8 activations four to a lane, and are summed as int16 pairs. Eight steps fit:
// 16 * 15 * 128 = 30,720.
QMOE_INLINE Ints low_nibbles(Ints a) { return _mm256_and_si256(a, _mm256_set1_epi8(15)); }
QMOE_INLINE Ints high_nibbles(Ints a) { return low_nibbles(_mm256_srli_epi16(a, 4)); }
QMOE_INLINE Ints dot_nibbles(Ints pairs, Ints w, Ints x) {
  return in_order(_mm256_add_epi16(pairs, _mm256_maddubs_epi16(w, x)));
}
QMOE_INLINE Ints sum_pairs(Ints pairs) { return _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)); }

// Reorders 64 bytes in place: those at even positions, then those at odd ones.
QMOE_INLINE void split_even_odd(std::int8_t* p) {
  Ints order = _mm256_broadcastsi128_si256(
      _mm_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15));
  Ints a = _mm256_shuffle_epi8(load_ints(p), order);
  Ints b = _mm256_shuffle_epi8(load_ints(p + 32), order);
  store(p, _mm256_permute4x64_epi64(_mm256_unpacklo_epi64(a, b), 0xD8));
  store(p + 32, _mm256_permute4x64_epi64(_mm256_unpackhi_epi64(a, b), 0xD8));
}

// Lane i is the dot product of block i, for kLanes consecutive blocks of 32 weights.
QMOE_INLINE Floats block_dots_int8(const std::uint8_t* w, const std::int16_t* x) {
  Floats dots[kLanes];  // exact: a block's sum stays under 2^24
  QMOE_UNROLL for (int i = 0; i < kLanes; ++i, w += 32, x += 32) {
    Ints first = _mm256_madd_epi16(widen_int8(w), load_ints(x));
    dots[i] = to_floats(dot_int16(first, widen_int8(w + 16), load_ints(x + 16)));
  }
  return reduce_each<add>(dots);
}

// The same for several rows of nibbles, taken as unsigned, with x as split_even_odd leaves it. The
// rows go in step, since one row's chain of dependent operations would leave the processor idle.
template <bool Signed, int Rows>
QMOE_INLINE void block_dots_nibbles(const std::uint8_t* const* w, const std::int8_t* x,
                                    Floats (&dots)[Rows]) {
  auto halve = [](Ints a, Ints b) { return in_order(sum_pairs(_mm256_packs_epi32(a, b))); };
  Ints sums[4][Rows];  // each holds two blocks, one in each half
  QMOE_UNROLL for (int i = 0; i < 4; ++i) {
    Ints even = load_ints(x + 64 * i), odd = load_ints(x + 64 * i + 32);
    QMOE_UNROLL for (int r = 0; r < Rows; ++r) {
      Ints bytes = offset_binary<Signed>(load_ints(w[r] + 32 * i));
      Ints pairs = _mm256_maddubs_epi16(low_nibbles(bytes), even);
      sums[i][r] = in_order(sum_pairs(dot_nibbles(pairs, high_nibbles(bytes), odd)));
    }
    if (i % 2) {
      QMOE_UNROLL for (int r = 0; r < Rows; ++r) sums[i][r] = halve(sums[i - 1][r], sums[i][r]);
    }
  }
  QMOE_UNROLL for (int r = 0; r < Rows; ++r) sums[3][r] = halve(sums[1][r], sums[3][r]);
  QMOE_UNROLL for (int r = 0; r < Rows; ++r) {
    Ints order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    dots[r] = to_floats(_mm256_permutevar8x32_epi32(sums[3][r], order));
  }
}

}  // namespace qmoe::simd
