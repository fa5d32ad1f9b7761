// The vector primitives for NEON with dot products. simd_avx2.h says what each one does.
//
// A vector is a pair of registers, which gives the loops the shapes they have with AVX2.
#pragma once

#include <arm_neon.h>

#include "compiler.h"

namespace qmoe::simd {

constexpr int kLanes = 8, kRegisters = 16;
struct Floats {
  float32x4_t lo, hi;
};
struct Ints {
  int32x4_t lo, hi;
};

// Arithmetic

QMOE_INLINE Floats splat(float x) { return {vdupq_n_f32(x), vdupq_n_f32(x)}; }
QMOE_INLINE Floats add(Floats a, Floats b) {
  return {vaddq_f32(a.lo, b.lo), vaddq_f32(a.hi, b.hi)};
}
QMOE_INLINE Floats sub(Floats a, Floats b) {
  return {vsubq_f32(a.lo, b.lo), vsubq_f32(a.hi, b.hi)};
}
QMOE_INLINE Floats mul(Floats a, Floats b) {
  return {vmulq_f32(a.lo, b.lo), vmulq_f32(a.hi, b.hi)};
}
QMOE_INLINE Floats div(Floats a, Floats b) {
  return {vdivq_f32(a.lo, b.lo), vdivq_f32(a.hi, b.hi)};
}
QMOE_INLINE Floats fma(Floats a, Floats b, Floats c) {
  return {vfmaq_f32(c.lo, a.lo, b.lo), vfmaq_f32(c.hi, a.hi, b.hi)};
}
QMOE_INLINE Floats round(Floats a) { return {vrndnq_f32(a.lo), vrndnq_f32(a.hi)}; }
QMOE_INLINE Floats if_less(Floats a, Floats b, Floats yes, Floats no) {
  return {vbslq_f32(vcltq_f32(a.lo, b.lo), yes.lo, no.lo),
          vbslq_f32(vcltq_f32(a.hi, b.hi), yes.hi, no.hi)};
}
// NEON's own two treat NaN otherwise.
QMOE_INLINE Floats max(Floats a, Floats b) { return if_less(b, a, a, b); }
QMOE_INLINE Floats min(Floats a, Floats b) { return if_less(a, b, a, b); }

QMOE_INLINE Ints splat_int(std::int32_t x) { return {vdupq_n_s32(x), vdupq_n_s32(x)}; }
QMOE_INLINE Ints add(Ints a, Ints b) { return {vaddq_s32(a.lo, b.lo), vaddq_s32(a.hi, b.hi)}; }
QMOE_INLINE Ints max(Ints a, Ints b) { return {vmaxq_s32(a.lo, b.lo), vmaxq_s32(a.hi, b.hi)}; }
QMOE_INLINE Ints and_bits(Ints a, Ints b) { return {vandq_s32(a.lo, b.lo), vandq_s32(a.hi, b.hi)}; }
QMOE_INLINE Ints xor_bits(Ints a, Ints b) { return {veorq_s32(a.lo, b.lo), veorq_s32(a.hi, b.hi)}; }
template <int Bits>
QMOE_INLINE Ints shift_left(Ints a) {
  return {vshlq_n_s32(a.lo, Bits), vshlq_n_s32(a.hi, Bits)};
}
template <int Bits>
QMOE_INLINE Ints shift_right(Ints a) {
  return {vshrq_n_s32(a.lo, Bits), vshrq_n_s32(a.hi, Bits)};
}

QMOE_INLINE Floats to_floats(Ints a) { return {vcvtq_f32_s32(a.lo), vcvtq_f32_s32(a.hi)}; }
QMOE_INLINE Ints to_ints(Floats a) { return {vcvtnq_s32_f32(a.lo), vcvtnq_s32_f32(a.hi)}; }
QMOE_INLINE Floats as_floats(Ints a) {
  return {vreinterpretq_f32_s32(a.lo), vreinterpretq_f32_s32(a.hi)};
}
QMOE_INLINE Ints as_ints(Floats a) {
  return {vreinterpretq_s32_f32(a.lo), vreinterpretq_s32_f32(a.hi)};
}

QMOE_INLINE Floats pinned(Floats a) {
  QMOE_PINNED("w", a.lo);
  QMOE_PINNED("w", a.hi);
  return a;
}
QMOE_INLINE Ints in_order(Ints a) { return a; }  // a fused multiply and add cannot be regrouped

// Loads and stores. They go through bytes, which alone may alias anything.

namespace detail {
QMOE_INLINE uint8x8_t load8(const void* p) { return vld1_u8(static_cast<const std::uint8_t*>(p)); }
QMOE_INLINE uint8x16_t load16(const void* p, int at = 0) {
  return vld1q_u8(static_cast<const std::uint8_t*>(p) + at);
}
QMOE_INLINE void store16(void* p, uint8x16_t a, int at = 0) {
  vst1q_u8(static_cast<std::uint8_t*>(p) + at, a);
}
QMOE_INLINE Ints widen(int16x8_t a) { return {vmovl_s16(vget_low_s16(a)), vmovl_high_s16(a)}; }
QMOE_INLINE int16x8_t narrow(Ints a) { return vqmovn_high_s32(vqmovn_s32(a.lo), a.hi); }
QMOE_INLINE Floats from_f16(uint16x8_t bits) {
  float16x8_t a = vreinterpretq_f16_u16(bits);
  return {vcvt_f32_f16(vget_low_f16(a)), vcvt_high_f32_f16(a)};
}
QMOE_INLINE Ints from_uint16(uint16x8_t a) {
  return {vreinterpretq_s32_u32(vmovl_u16(vget_low_u16(a))),
          vreinterpretq_s32_u32(vmovl_high_u16(a))};
}
}  // namespace detail

QMOE_INLINE Ints load_ints(const void* p) {
  return {vreinterpretq_s32_u8(detail::load16(p)), vreinterpretq_s32_u8(detail::load16(p, 16))};
}
QMOE_INLINE Floats load(const void* p) { return as_floats(load_ints(p)); }
QMOE_INLINE void store(void* p, Floats a) {
  detail::store16(p, vreinterpretq_u8_f32(a.lo));
  detail::store16(p, vreinterpretq_u8_f32(a.hi), 16);
}
QMOE_INLINE void stream(float* p, Floats a) { store(p, a); }
QMOE_INLINE void finish_streaming() {}
QMOE_INLINE Ints load_int8(const void* p) {
  return detail::widen(vmovl_s8(vreinterpret_s8_u8(detail::load8(p))));
}
QMOE_INLINE Ints load_uint8(const void* p) {
  return detail::from_uint16(vmovl_u8(detail::load8(p)));
}
QMOE_INLINE Ints load_uint16(const void* p) {
  return detail::from_uint16(vreinterpretq_u16_u8(detail::load16(p)));
}
QMOE_INLINE Floats load_f16(const void* p) {
  return detail::from_f16(vreinterpretq_u16_u8(detail::load16(p)));
}
QMOE_INLINE void store_int8(void* p, Ints a) {
  vst1_u8(static_cast<std::uint8_t*>(p), vreinterpret_u8_s8(vqmovn_s16(detail::narrow(a))));
}
QMOE_INLINE void store_int16(void* p, Ints a) {
  detail::store16(p, vreinterpretq_u8_s16(detail::narrow(a)));
}
QMOE_INLINE void store_f16(void* p, Floats a) {
  detail::store16(p, vreinterpretq_u8_f16(vcvt_high_f16_f32(vcvt_f16_f32(a.lo), a.hi)));
}
QMOE_INLINE Floats look_up(const float* table, Ints at) {
  std::int32_t places[kLanes];
  store(places, as_floats(at));
  float values[kLanes];
  QMOE_UNROLL for (int i = 0; i < kLanes; ++i) values[i] = table[places[i]];
  return load(values);
}

// Decoding 32 values

QMOE_INLINE void load_nibbles(const void* p, const NibbleTable& table, Floats (&v)[4]) {
  auto from_bf16 = [](uint8x16_t bytes) -> Floats {
    uint16x8_t bits = vreinterpretq_u16_u8(bytes);
    return {vreinterpretq_f32_u32(vshll_n_u16(vget_low_u16(bits), 16)),
            vreinterpretq_f32_u32(vshll_high_n_u16(bits, 16))};
  };
  uint8x16_t even = vandq_u8(detail::load16(p), vdupq_n_u8(15)),
             odd = vshrq_n_u8(detail::load16(p), 4);
  QMOE_UNROLL for (int i = 0; i < 4; i += 2) {
    uint8x16_t n = i ? vzip2q_u8(even, odd) : vzip1q_u8(even, odd);
    uint8x16_t low = vqtbl1q_u8(detail::load16(table.low), n),
               high = vqtbl1q_u8(detail::load16(table.high), n);
    v[i] = from_bf16(vzip1q_u8(low, high)), v[i + 1] = from_bf16(vzip2q_u8(low, high));
  }
}

QMOE_INLINE void load_halves(const Halves& from, Floats (&v)[4]) {
  QMOE_UNROLL for (int i = 0; i < 4; ++i) v[i] = load_f16(from.bits + i * kLanes);
}

// Moved up seven bits, a code has a copy of its sign in bit 14, which the carry clears.
QMOE_INLINE void widen_e4m3(const std::uint8_t* p, Halves& to) {
  QMOE_UNROLL for (int i = 0; i < 32; i += kLanes) {
    uint16x8_t moved =
        vreinterpretq_u16_s16(vshll_n_s8(vreinterpret_s8_u8(detail::load8(p + i)), 7));
    uint16x8_t carry = vandq_u16(vaddq_u16(moved, vdupq_n_u16(0x80)), vdupq_n_u16(0x4000));
    vst1q_u16(to.bits + i, veorq_u16(moved, carry));
  }
}

QMOE_INLINE void widen_hifloat8(const std::uint8_t* p, const ByteTable& table, Halves& to) {
  auto find = [](const std::uint8_t* bytes, uint8x16_t codes) {
    uint8x16_t found = vdupq_n_u8(0);
    QMOE_UNROLL for (int first = 0; first < 256; first += 64) {
      found = vqtbx4q_u8(found, vld1q_u8_x4(bytes + first), vsubq_u8(codes, vdupq_n_u8(first)));
    }
    return found;
  };
  QMOE_UNROLL for (int i = 0; i < 32; i += 16) {
    uint8x16_t codes = detail::load16(p + i), low = find(table.low, codes),
               high = find(table.high, codes);
    detail::store16(to.bits + i, vzip1q_u8(low, high));
    detail::store16(to.bits + i, vzip2q_u8(low, high), 16);
  }
}

// Across lanes

QMOE_INLINE Floats permute(Floats a, Ints lanes) {
  uint8x16x2_t table = {{vreinterpretq_u8_f32(a.lo), vreinterpretq_u8_f32(a.hi)}};
  auto half = [&](int32x4_t from) {
    from = vandq_s32(from, vdupq_n_s32(kLanes - 1));  // lanes wrap around, as on x86
    int32x4_t bytes = vmlaq_n_s32(vdupq_n_s32(0x03020100), from, 0x04040404);
    return vreinterpretq_f32_u8(vqtbl2q_u8(table, vreinterpretq_u8_s32(bytes)));
  };
  return {half(lanes.lo), half(lanes.hi)};
}
template <int Mask>
QMOE_INLINE Floats blend(Floats a, Floats b) {
  const uint32x4_t bits = {1, 2, 4, 8};
  return {vbslq_f32(vtstq_u32(vdupq_n_u32(Mask), bits), b.lo, a.lo),
          vbslq_f32(vtstq_u32(vdupq_n_u32(Mask >> 4), bits), b.hi, a.hi)};
}
template <bool Odd>
QMOE_INLINE Floats pick_lanes(Floats a, Floats b) {
  if constexpr (Odd) return {vuzp2q_f32(a.lo, b.lo), vuzp2q_f32(a.hi, b.hi)};
  return {vuzp1q_f32(a.lo, b.lo), vuzp1q_f32(a.hi, b.hi)};
}
template <bool Odd>
QMOE_INLINE Floats pick_quads(Floats a, Floats b) {
  return Odd ? Floats{a.hi, b.hi} : Floats{a.lo, b.lo};
}
template <bool Narrow>
QMOE_INLINE Ints add_sums(Ints a, Ints b) {
  return add(a, b);
}
template <bool Narrow>
QMOE_INLINE Ints add_lanes(Ints a, Ints b) {
  return {vpaddq_s32(a.lo, b.lo), vpaddq_s32(a.hi, b.hi)};
}
QMOE_INLINE Ints add_quads(Ints a, Ints b) {
  return {vaddq_s32(a.lo, a.hi), vaddq_s32(b.lo, b.hi)};
}
QMOE_INLINE Ints splat_quad(const void* p) {
  int32x4_t quad = vreinterpretq_s32_u8(detail::load16(p));
  return {quad, quad};
}
QMOE_INLINE Ints shuffle_bytes(Ints a, Ints places) {
  auto half = [](int32x4_t table, int32x4_t from) {
    return vreinterpretq_s32_u8(
        vqtbl1q_u8(vreinterpretq_u8_s32(table), vreinterpretq_u8_s32(from)));
  };
  return {half(a.lo, places.lo), half(a.hi, places.hi)};
}
QMOE_INLINE Ints shuffle_by_nibbles(Ints a, Ints places) {
  return shuffle_bytes(a, and_bits(places, splat_int(0x0F0F0F0F)));
}

// Integer products

constexpr bool kNarrowSums = false;
constexpr Int8Trick kInt8Trick = Int8Trick::none;

template <bool Narrow>
QMOE_INLINE Ints negated(Ints sums) {
  return {vnegq_s32(sums.lo), vnegq_s32(sums.hi)};
}
QMOE_INLINE Ints pair_int8(const void* a, const void* b) {
  int8x8_t first = vreinterpret_s8_u8(detail::load8(a)),
           second = vreinterpret_s8_u8(detail::load8(b));
  return {vreinterpretq_s32_s16(vmovl_s8(vzip1_s8(first, second))),
          vreinterpretq_s32_s16(vmovl_s8(vzip2_s8(first, second)))};
}
QMOE_INLINE Ints widen_sums(Ints sums) { return sums; }
QMOE_INLINE Ints dot_int16(Ints sum, Ints w, Ints x) {
  auto half = [](int32x4_t left, int32x4_t right) {
    int16x8_t a = vreinterpretq_s16_s32(left), b = vreinterpretq_s16_s32(right);
    return vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
  };
  return add(sum, Ints{half(w.lo, x.lo), half(w.hi, x.hi)});
}
QMOE_INLINE Ints dot_int8(Ints sum, Ints w, Ints x) {
  return {vdotq_s32(sum.lo, vreinterpretq_s8_s32(w.lo), vreinterpretq_s8_s32(x.lo)),
          vdotq_s32(sum.hi, vreinterpretq_s8_s32(w.hi), vreinterpretq_s8_s32(x.hi))};
}
QMOE_INLINE Ints dot_nibbles(Ints sum, Ints w, Ints x) { return dot_int8(sum, w, x); }

}  // namespace qmoe::simd
