// The vector primitives for AVX-512 F, BW, DQ and VNNI. simd_avx2.h says what each one does.
#pragma once

#include <immintrin.h>

#include "compiler.h"

#ifndef QMOE_ZMM  // an emulated vector fits no register
#define QMOE_ZMM "v"
#endif

namespace qmoe::simd {

constexpr int kLanes = 16, kRegisters = 32;
using Floats = __m512;
using Ints = __m512i;

// Arithmetic

QMOE_INLINE Floats splat(float x) { return _mm512_set1_ps(x); }
QMOE_INLINE Floats add(Floats a, Floats b) { return _mm512_add_ps(a, b); }
QMOE_INLINE Floats sub(Floats a, Floats b) { return _mm512_sub_ps(a, b); }
QMOE_INLINE Floats mul(Floats a, Floats b) { return _mm512_mul_ps(a, b); }
QMOE_INLINE Floats div(Floats a, Floats b) { return _mm512_div_ps(a, b); }
QMOE_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
QMOE_INLINE Floats round(Floats a) {
  return _mm512_roundscale_ps(a, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
}
QMOE_INLINE Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
QMOE_INLINE Floats min(Floats a, Floats b) { return _mm512_min_ps(a, b); }
QMOE_INLINE Floats if_less(Floats a, Floats b, Floats yes, Floats no) {
  return _mm512_mask_blend_ps(_mm512_cmp_ps_mask(a, b, _CMP_LT_OQ), no, yes);
}

QMOE_INLINE Ints splat_int(std::int32_t x) { return _mm512_set1_epi32(x); }
QMOE_INLINE Ints add(Ints a, Ints b) { return _mm512_add_epi32(a, b); }
QMOE_INLINE Ints max(Ints a, Ints b) { return _mm512_max_epi32(a, b); }
QMOE_INLINE Ints and_bits(Ints a, Ints b) { return _mm512_and_si512(a, b); }
QMOE_INLINE Ints xor_bits(Ints a, Ints b) { return _mm512_xor_si512(a, b); }
template <int Bits>
QMOE_INLINE Ints shift_left(Ints a) {
  return _mm512_slli_epi32(a, Bits);
}
template <int Bits>
QMOE_INLINE Ints shift_right(Ints a) {
  return _mm512_srai_epi32(a, Bits);
}

QMOE_INLINE Floats to_floats(Ints a) { return _mm512_cvtepi32_ps(a); }
QMOE_INLINE Ints to_ints(Floats a) { return _mm512_cvtps_epi32(a); }
QMOE_INLINE Floats as_floats(Ints a) { return _mm512_castsi512_ps(a); }
QMOE_INLINE Ints as_ints(Floats a) { return _mm512_castps_si512(a); }

QMOE_INLINE Floats pinned(Floats a) {
  QMOE_PINNED(QMOE_ZMM, a);
  return a;
}
QMOE_INLINE Ints in_order(Ints a) { return a; }  // a fused multiply and add cannot be regrouped

// Loads and stores

QMOE_INLINE Floats load(const void* p) { return _mm512_loadu_ps(static_cast<const float*>(p)); }
QMOE_INLINE void store(void* p, Floats a) { _mm512_storeu_ps(static_cast<float*>(p), a); }
QMOE_INLINE void stream(float* p, Floats a) { _mm512_stream_ps(p, a); }
QMOE_INLINE void finish_streaming() { _mm_sfence(); }
QMOE_INLINE Ints load_ints(const void* p) { return _mm512_loadu_si512(p); }

namespace detail {
QMOE_INLINE __m128i load16(const void* p) {
  return _mm_loadu_si128(static_cast<const __m128i*>(p));
}
QMOE_INLINE __m256i load32(const void* p) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(p));
}
QMOE_INLINE __m256i interleave(__m128i a, __m128i b) {
  return _mm256_set_m128i(_mm_unpackhi_epi8(a, b), _mm_unpacklo_epi8(a, b));
}
}  // namespace detail

QMOE_INLINE Ints load_int8(const void* p) { return _mm512_cvtepi8_epi32(detail::load16(p)); }
QMOE_INLINE Ints load_uint8(const void* p) { return _mm512_cvtepu8_epi32(detail::load16(p)); }
QMOE_INLINE Ints load_uint16(const void* p) { return _mm512_cvtepu16_epi32(detail::load32(p)); }
QMOE_INLINE Floats load_f16(const void* p) { return _mm512_cvtph_ps(detail::load32(p)); }
QMOE_INLINE void store_int8(void* p, Ints a) {
  _mm_storeu_si128(static_cast<__m128i*>(p), _mm512_cvtsepi32_epi8(a));
}
QMOE_INLINE void store_int16(void* p, Ints a) {
  _mm256_storeu_si256(static_cast<__m256i*>(p), _mm512_cvtsepi32_epi16(a));
}
QMOE_INLINE void store_f16(void* p, Floats a) {
  _mm256_storeu_si256(static_cast<__m256i*>(p), _mm512_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT));
}
QMOE_INLINE Floats look_up(const float* table, Ints at) {
  return _mm512_i32gather_ps(at, table, 4);
}

// Across lanes

QMOE_INLINE Floats permute(Floats a, Ints lanes) { return _mm512_permutexvar_ps(lanes, a); }
template <int Mask>
QMOE_INLINE Floats blend(Floats a, Floats b) {
  return _mm512_mask_blend_ps(Mask, a, b);
}
template <bool Odd>
QMOE_INLINE Floats pick_lanes(Floats a, Floats b) {
  return _mm512_shuffle_ps(a, b, (Odd ? 0xDD : 0x88));
}
template <bool Odd>
QMOE_INLINE Floats pick_quads(Floats a, Floats b) {
  return as_floats(_mm512_shuffle_i32x4(as_ints(a), as_ints(b), (Odd ? 0xDD : 0x88)));
}
template <bool Narrow>
QMOE_INLINE Ints add_sums(Ints a, Ints b) {
  return add(a, b);
}
template <bool Narrow>
QMOE_INLINE Ints add_lanes(Ints a, Ints b) {
  Floats x = as_floats(a), y = as_floats(b);
  return add(as_ints(pick_lanes<false>(x, y)), as_ints(pick_lanes<true>(x, y)));
}
QMOE_INLINE Ints add_quads(Ints a, Ints b) {
  return add(_mm512_shuffle_i32x4(a, b, 0x88), _mm512_shuffle_i32x4(a, b, 0xDD));
}
QMOE_INLINE Ints splat_quad(const void* p) { return _mm512_broadcast_i32x4(detail::load16(p)); }
QMOE_INLINE Ints shuffle_bytes(Ints a, Ints places) { return _mm512_shuffle_epi8(a, places); }
QMOE_INLINE Ints shuffle_by_nibbles(Ints a, Ints places) { return shuffle_bytes(a, places); }

// Decoding 32 values

QMOE_INLINE void load_nibbles(const void* p, const NibbleTable& table, Floats (&v)[2]) {
  __m128i low = detail::load16(p), high = _mm_srli_epi16(low, 4);  // permute reads four bits
  v[0] = permute(load(table.values), _mm512_cvtepu8_epi32(_mm_unpacklo_epi8(low, high)));
  v[1] = permute(load(table.values), _mm512_cvtepu8_epi32(_mm_unpackhi_epi8(low, high)));
}

QMOE_INLINE void load_halves(const Halves& from, Floats (&v)[2]) {
  v[0] = load_f16(from.bits), v[1] = load_f16(from.bits + kLanes);
}

// Moved up seven bits, a code has a copy of its sign in bit 14, which the carry clears.
QMOE_INLINE void widen_e4m3(const std::uint8_t* p, Halves& to) {
  Ints moved = _mm512_slli_epi16(_mm512_cvtepi8_epi16(detail::load32(p)), 7);
  Ints carry = _mm512_add_epi16(moved, _mm512_set1_epi16(0x80));
  store(to.bits, as_floats(xor_bits(moved, and_bits(carry, _mm512_set1_epi16(0x4000)))));
}

QMOE_INLINE void widen_hifloat8(const std::uint8_t* p, const ByteTable& table, Halves& to) {
  Ints codes = _mm512_cvtepi8_epi16(detail::load32(p)), found[4];
  QMOE_UNROLL for (int i = 0; i < 4; ++i) {
    const std::uint16_t* part = table.halves + 64 * i;
    found[i] = _mm512_permutex2var_epi16(load_ints(part), codes, load_ints(part + 32));
  }
  auto odd = _mm512_movepi16_mask(_mm512_slli_epi16(codes, 9));
  Ints positive = _mm512_mask_blend_epi16(odd, found[0], found[1]);
  Ints negative = _mm512_mask_blend_epi16(odd, found[2], found[3]);
  store(to.bits,
        as_floats(_mm512_mask_blend_epi16(_mm512_movepi16_mask(codes), positive, negative)));
}

// Integer products

constexpr bool kNarrowSums = false;
constexpr Int8Trick kInt8Trick = Int8Trick::unsigned_weights;

template <bool Narrow>
QMOE_INLINE Ints negated(Ints sums) {
  return _mm512_sub_epi32(splat_int(0), sums);
}
QMOE_INLINE Ints pair_int8(const void* a, const void* b) {
  return _mm512_cvtepi8_epi16(detail::interleave(detail::load16(a), detail::load16(b)));
}
QMOE_INLINE Ints widen_sums(Ints sums) { return sums; }
QMOE_INLINE Ints dot_int16(Ints sum, Ints w, Ints x) { return _mm512_dpwssd_epi32(sum, w, x); }
QMOE_INLINE Ints dot_nibbles(Ints sum, Ints w, Ints x) { return _mm512_dpbusd_epi32(sum, w, x); }
QMOE_INLINE Ints dot_int8(Ints sum, Ints w, Ints x) { return _mm512_dpbusd_epi32(sum, w, x); }

}  // namespace qmoe::simd
