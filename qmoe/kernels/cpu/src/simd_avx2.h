// The vector primitives for AVX2 with FMA and F16C, and with AVX-VNNI's dot products if asked.
// The comments here hold for the other instruction sets too.
#pragma once

#include <immintrin.h>

#include "compiler.h"

namespace qmoe::simd {

constexpr int kLanes = 8, kRegisters = 16;
using Floats = __m256;
using Ints = __m256i;  // 32-bit lanes, unless a function says otherwise

// Arithmetic

QMOE_INLINE Floats splat(float x) { return _mm256_set1_ps(x); }
QMOE_INLINE Floats add(Floats a, Floats b) { return _mm256_add_ps(a, b); }
QMOE_INLINE Floats sub(Floats a, Floats b) { return _mm256_sub_ps(a, b); }
QMOE_INLINE Floats mul(Floats a, Floats b) { return _mm256_mul_ps(a, b); }
QMOE_INLINE Floats div(Floats a, Floats b) { return _mm256_div_ps(a, b); }
QMOE_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
QMOE_INLINE Floats round(Floats a) {
  return _mm256_round_ps(a, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
}

// Both give b if either is NaN.
QMOE_INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
QMOE_INLINE Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }

// a < b ? yes : no
QMOE_INLINE Floats if_less(Floats a, Floats b, Floats yes, Floats no) {
  return _mm256_blendv_ps(no, yes, _mm256_cmp_ps(a, b, _CMP_LT_OQ));
}

QMOE_INLINE Ints splat_int(std::int32_t x) { return _mm256_set1_epi32(x); }
QMOE_INLINE Ints add(Ints a, Ints b) { return _mm256_add_epi32(a, b); }
QMOE_INLINE Ints max(Ints a, Ints b) { return _mm256_max_epi32(a, b); }
QMOE_INLINE Ints and_bits(Ints a, Ints b) { return _mm256_and_si256(a, b); }
QMOE_INLINE Ints xor_bits(Ints a, Ints b) { return _mm256_xor_si256(a, b); }
template <int Bits>
QMOE_INLINE Ints shift_left(Ints a) {
  return _mm256_slli_epi32(a, Bits);
}
template <int Bits>
QMOE_INLINE Ints shift_right(Ints a) {
  return _mm256_srai_epi32(a, Bits);
}  // keeps the sign

// `to` converts, to nearest even, and `as` keeps the bits.
QMOE_INLINE Floats to_floats(Ints a) { return _mm256_cvtepi32_ps(a); }
QMOE_INLINE Ints to_ints(Floats a) { return _mm256_cvtps_epi32(a); }
QMOE_INLINE Floats as_floats(Ints a) { return _mm256_castsi256_ps(a); }
QMOE_INLINE Ints as_ints(Floats a) { return _mm256_castps_si256(a); }

// Has the compiler compute a value where the source does, and not fuse it with its use.
QMOE_INLINE Floats pinned(Floats a) {
  QMOE_PINNED("x", a);
  return a;
}
// Stops GCC from regrouping a chain of integer sums, which spills every partial product.
QMOE_INLINE Ints in_order(Ints a) {
  QMOE_OPAQUE("x", a);
  return a;
}

// Loads and stores of kLanes values. None needs alignment, and what is narrowed must fit.

QMOE_INLINE Floats load(const void* p) { return _mm256_loadu_ps(static_cast<const float*>(p)); }
QMOE_INLINE void store(void* p, Floats a) { _mm256_storeu_ps(static_cast<float*>(p), a); }
// Past the caches, so that the line is not read first. This one does need alignment, and other
// threads see it only after finish_streaming.
QMOE_INLINE void stream(float* p, Floats a) { _mm256_stream_ps(p, a); }
QMOE_INLINE void finish_streaming() { _mm_sfence(); }
QMOE_INLINE Ints load_ints(const void* p) {
  return _mm256_loadu_si256(static_cast<const Ints*>(p));
}

namespace detail {
QMOE_INLINE __m128i load8(const void* p) { return _mm_loadl_epi64(static_cast<const __m128i*>(p)); }
QMOE_INLINE __m128i load16(const void* p) {
  return _mm_loadu_si128(static_cast<const __m128i*>(p));
}
QMOE_INLINE Ints twice(const void* p) { return _mm256_broadcastsi128_si256(load16(p)); }
QMOE_INLINE __m128i narrow(Ints a) {
  return _mm_packs_epi32(_mm256_castsi256_si128(a), _mm256_extracti128_si256(a, 1));
}
}  // namespace detail

QMOE_INLINE Ints load_int8(const void* p) { return _mm256_cvtepi8_epi32(detail::load8(p)); }
QMOE_INLINE Ints load_uint8(const void* p) { return _mm256_cvtepu8_epi32(detail::load8(p)); }
QMOE_INLINE Ints load_uint16(const void* p) { return _mm256_cvtepu16_epi32(detail::load16(p)); }
QMOE_INLINE Floats load_f16(const void* p) { return _mm256_cvtph_ps(detail::load16(p)); }
QMOE_INLINE void store_int8(void* p, Ints a) {
  __m128i words = detail::narrow(a);
  _mm_storel_epi64(static_cast<__m128i*>(p), _mm_packs_epi16(words, words));
}
QMOE_INLINE void store_int16(void* p, Ints a) {
  _mm_storeu_si128(static_cast<__m128i*>(p), detail::narrow(a));
}
QMOE_INLINE void store_f16(void* p, Floats a) {
  _mm_storeu_si128(static_cast<__m128i*>(p), _mm256_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT));
}
QMOE_INLINE Floats look_up(const float* table, Ints at) {
  return _mm256_i32gather_ps(table, at, 4);
}

// Decoding 32 values

QMOE_INLINE void load_nibbles(const void* p, const NibbleTable& table, Floats (&v)[4]) {
  using detail::twice;
  // A byte to each 16 bits, dealt so that unpacking within the halves ends in the natural order.
  Ints order = _mm256_setr_epi8(0, -1, 1, -1, 4, -1, 5, -1, 8, -1, 9, -1, 12, -1, 13, -1,  //
                                2, -1, 3, -1, 6, -1, 7, -1, 10, -1, 11, -1, 14, -1, 15, -1);
  Ints n = _mm256_shuffle_epi8(twice(p), order);
  n = and_bits(_mm256_or_si256(n, _mm256_slli_epi16(n, 4)), _mm256_set1_epi8(15));
  Ints a = _mm256_shuffle_epi8(twice(table.low), n), b = _mm256_shuffle_epi8(twice(table.high), n);
  Ints first = _mm256_unpacklo_epi8(a, b), second = _mm256_unpackhi_epi8(a, b);
  v[0] = as_floats(_mm256_unpacklo_epi16(splat_int(0), first));
  v[1] = as_floats(_mm256_unpackhi_epi16(splat_int(0), first));
  v[2] = as_floats(_mm256_unpacklo_epi16(splat_int(0), second));
  v[3] = as_floats(_mm256_unpackhi_epi16(splat_int(0), second));
}

QMOE_INLINE void load_halves(const Halves& from, Floats (&v)[4]) {
  QMOE_UNROLL for (int i = 0; i < 4; ++i) v[i] = load_f16(from.bits + i % 2 * 16 + i / 2 * 8);
}

namespace detail {
// Each fp16 has the sign of a byte of `codes`, and then the eight bits of a byte of `fields`.
QMOE_INLINE void store_halves(Ints codes, Ints fields, Halves& to) {
  Ints signs = _mm256_cmpgt_epi8(splat_int(0), codes);
  store(to.bits, as_floats(_mm256_slli_epi16(_mm256_unpacklo_epi8(fields, signs), 7)));
  store(to.bits + 16, as_floats(_mm256_slli_epi16(_mm256_unpackhi_epi8(fields, signs), 7)));
}

inline QMOE_NOINLINE void look_up_halves(const std::uint8_t* p, const ByteTable& table,
                                         Halves& to) {
  for (int i = 0; i < 32; ++i) to.bits[i / 8 % 2 * 16 + i / 16 * 8 + i % 8] = table.halves[p[i]];
}
}  // namespace detail

// 1/256 of each value, whose fields are an E4M3 code's own with a zero in front. Adding 1 carries
// into the sign only for NaN's all-ones pattern, which so gets a 1 there, and stays NaN.
QMOE_INLINE void widen_e4m3(const std::uint8_t* p, Halves& to) {
  Ints codes = in_order(load_ints(p)), carried = _mm256_add_epi8(codes, _mm256_set1_epi8(1));
  detail::store_halves(codes, xor_bits(codes, and_bits(carried, _mm256_set1_epi8(-128))), to);
}

// Within each run of eight codes, the fields rise evenly from some base: by 1, 2 or 4 a code, once
// negative exponents have been flipped into order. What is subnormal in fp16, infinite or NaN does
// not, but is rare enough to be looked up one by one.
QMOE_INLINE void widen_hifloat8(const std::uint8_t* p, const ByteTable& table, Halves& to) {
  // For each run. A flip of 128 stands for steps of 1, and one from 8 to 15 for steps of 4.
  static constexpr std::uint8_t kFlips[16] = {128, 128, 128, 128, 128, 128, 128, 128,
                                              0,   0,   4,   4,   8,   8,   14,  14};
  static constexpr std::uint8_t kBases[16] = {128, 248, 0,  240, 8,   16,  232, 224,
                                              152, 168, 80, 64,  184, 216, 32,  0};
  // For each flipped place: what it lacks of its whole step. The bases make up for a flip of 128.
  static constexpr std::int8_t kRises[16] = {0, 1, 2, 3, 4, 5, 6, 7, -8, -5, -2, 1, 4, 7, 10, 13};
  auto find = [](const void* list, Ints at) {
    return _mm256_shuffle_epi8(detail::twice(list), at);
  };
  auto bytes = [](char value) { return _mm256_set1_epi8(value); };
  Ints codes = in_order(load_ints(p)), run = and_bits(shift_right<3>(codes), bytes(15));
  Ints place = xor_bits(and_bits(codes, bytes(7)), find(kFlips, run));
  Ints fields = _mm256_add_epi8(_mm256_add_epi8(find(kBases, run), place), find(kRises, place));
  detail::store_halves(codes, fields, to);
  Ints ends = _mm256_cmpgt_epi8(bytes(-108), _mm256_add_epi8(fields, bytes(-116)));  // 244 to 7
  Ints rare = _mm256_andnot_si256(_mm256_cmpeq_epi8(codes, bytes(0)), ends);
  if (_mm256_movemask_epi8(rare)) detail::look_up_halves(p, table, to);
}

// Across lanes. A quad is four lanes side by side.

// Lane i of the result is a[lanes[i]].
QMOE_INLINE Floats permute(Floats a, Ints lanes) { return _mm256_permutevar8x32_ps(a, lanes); }

// Lane i is b's if bit i of Mask is set, and else a's.
template <int Mask>
QMOE_INLINE Floats blend(Floats a, Floats b) {
  return _mm256_blend_ps(a, b, Mask);
}

// In each quad, the even or odd lanes of a's, and then those of b's.
template <bool Odd>
QMOE_INLINE Floats pick_lanes(Floats a, Floats b) {
  return _mm256_shuffle_ps(a, b, Odd ? 0xDD : 0x88);
}

// The even or odd quads of a, and then those of b.
template <bool Odd>
QMOE_INLINE Floats pick_quads(Floats a, Floats b) {
  return _mm256_permute2f128_ps(a, b, Odd ? 0x31 : 0x20);
}

// As pairs of int16 if Narrow.
template <bool Narrow>
QMOE_INLINE Ints add_sums(Ints a, Ints b) {
  return Narrow ? _mm256_add_epi16(a, b) : add(a, b);
}

// The sum of the two pick_lanes.
template <bool Narrow>
QMOE_INLINE Ints add_lanes(Ints a, Ints b) {
  Ints even = as_ints(pick_lanes<false>(as_floats(a), as_floats(b)));
  Ints odd = as_ints(pick_lanes<true>(as_floats(a), as_floats(b)));
  return add_sums<Narrow>(even, odd);
}

// The sum of the two pick_quads.
QMOE_INLINE Ints add_quads(Ints a, Ints b) {
  return add(_mm256_permute2x128_si256(a, b, 0x21), _mm256_blend_epi32(a, b, 0xF0));
}

// The 16 bytes at p in every quad.
QMOE_INLINE Ints splat_quad(const void* p) { return detail::twice(p); }

// In each quad, byte i of the result is byte places[i] of a. Places are 0 to 15.
QMOE_INLINE Ints shuffle_bytes(Ints a, Ints places) { return _mm256_shuffle_epi8(a, places); }

// The same by the low nibble of each byte, whose top bit must be clear.
QMOE_INLINE Ints shuffle_by_nibbles(Ints a, Ints places) { return shuffle_bytes(a, places); }

// Integer products: each lane of `sum` gains the dot product of that lane of w and of x.
//
//   dot_int16     two int16 each; pair_int8 makes lane i the pair (a[i], b[i])
//   dot_nibbles   four bytes of 0 to 62, and four int8. With kNarrowSums, the sums are pairs of
//                 int16 until widen_sums(). They wrap around, so only the result has to fit.
//   dot_int8      four int8 each, in the form that kInt8Trick says

template <bool Narrow>
QMOE_INLINE Ints negated(Ints sums) {
  return Narrow ? _mm256_sub_epi16(splat_int(0), sums) : _mm256_sub_epi32(splat_int(0), sums);
}

QMOE_INLINE Ints pair_int8(const void* a, const void* b) {
  return _mm256_cvtepi8_epi16(_mm_unpacklo_epi8(detail::load8(a), detail::load8(b)));
}

#ifdef QMOE_AVXVNNI
constexpr bool kNarrowSums = false;
constexpr Int8Trick kInt8Trick = Int8Trick::unsigned_weights;
QMOE_INLINE Ints widen_sums(Ints sums) { return sums; }
QMOE_INLINE Ints dot_int16(Ints sum, Ints w, Ints x) { return _mm256_dpwssd_avx_epi32(sum, w, x); }
QMOE_INLINE Ints dot_nibbles(Ints sum, Ints w, Ints x) {
  return _mm256_dpbusd_avx_epi32(sum, w, x);
}
QMOE_INLINE Ints dot_int8(Ints sum, Ints w, Ints x) { return dot_nibbles(sum, w, x); }
#else
constexpr bool kNarrowSums = true;
constexpr Int8Trick kInt8Trick = Int8Trick::magnitudes;
QMOE_INLINE Ints widen_sums(Ints pairs) { return _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)); }
QMOE_INLINE Ints dot_int16(Ints sum, Ints w, Ints x) {
  return in_order(add(sum, _mm256_madd_epi16(w, x)));
}
QMOE_INLINE Ints dot_nibbles(Ints sum, Ints w, Ints x) {
  return in_order(_mm256_add_epi16(sum, _mm256_maddubs_epi16(w, x)));
}
QMOE_INLINE Ints dot_int8(Ints sum, Ints w, Ints x) {
  return in_order(add(sum, widen_sums(_mm256_maddubs_epi16(x, w))));
}
#endif

}  // namespace qmoe::simd
