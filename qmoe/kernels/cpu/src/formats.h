// The ways a number is stored. Each format is a small type that the loops are instantiated with.
//
// Every format has kBits and decode(), which reads kLanes values as floats. Those that are cheaper
// to read a block at a time have decode_block() too.
#pragma once

#include <array>
#include <stdexcept>
#include <type_traits>

#include "api.h"
#include "simd.h"

namespace qmoe {

using simd::Floats;
using simd::Ints;
using simd::kLanes;
using simd::NibbleTable;
using Byte = std::uint8_t;

constexpr Index kBlock = 32;              // channels that share an activation scale
constexpr Index kSpan = kBlock * kLanes;  // channels whose block scales fill a vector
constexpr int kBlockVectors = kBlock / kLanes;
using BlockOfFloats = Floats[kBlockVectors];

template <class Format>
constexpr Index bytes_of(Index count) {
  return (count * Format::kBits + 7) / 8;
}

// Format::decode_block() gives 1 / Format::kGain of each value.
template <class Format>
struct DecodedByBlocks {
  static constexpr float kGain = 1;
  static QMOE_INLINE Floats decode(const Byte* p) {
    Byte bytes[bytes_of<Format>(kBlock)] = {};
    std::memcpy(bytes, p, bytes_of<Format>(kLanes));
    BlockOfFloats v;
    Format::decode_block(bytes, v);
    return simd::mul(v[0], simd::splat(Format::kGain));
  }
};

template <class Format>
inline constexpr bool kByBlocks = std::is_base_of_v<DecodedByBlocks<Format>, Format>;

template <class Format>
constexpr float gain_of() {
  if constexpr (kByBlocks<Format>) return Format::kGain;
  return 1;
}

// A block of any format. Unless Exact, the values have yet to be multiplied by gain_of<Format>().
template <class Format, bool Exact = true>
QMOE_INLINE void decode_block(const Byte* p, BlockOfFloats& v) {
  if constexpr (kByBlocks<Format>) {
    Format::decode_block(p, v);
  } else {
    QMOE_UNROLL for (int i = 0; i < kBlockVectors; ++i) {
      v[i] = Format::decode(p + bytes_of<Format>(i * kLanes));
    }
  }
  if constexpr (Exact && gain_of<Format>() != 1) {
    QMOE_UNROLL for (Floats& each : v) each = simd::mul(each, simd::splat(Format::kGain));
  }
}

// The first few vectors at p, where a whole block may be read if there are several.
template <class Format, int Count>
QMOE_INLINE void decode_first(const Byte* p, Floats (&v)[Count]) {
  if constexpr (Count == 1) {
    v[0] = Format::decode(p);
  } else {
    BlockOfFloats block;
    decode_block<Format>(p, block);
    QMOE_UNROLL for (int i = 0; i < Count; ++i) v[i] = block[i];
  }
}

struct F32 {
  static constexpr Index kBits = 32;
  static Floats decode(const Byte* p) { return simd::load(p); }
  static void encode(Byte* p, Floats a) { simd::store(p, a); }
};

struct F16 {
  static constexpr Index kBits = 16;
  static Floats decode(const Byte* p) { return simd::load_f16(p); }
  static void encode(Byte* p, Floats a) { simd::store_f16(p, a); }
};

struct BF16 {
  static constexpr Index kBits = 16;
  static Floats decode(const Byte* p) { return simd::load_bf16(p); }
  static void encode(Byte* p, Floats a) { simd::store_bf16(p, a); }
};

struct Int32 {
  static constexpr Index kBits = 32;
  static Floats decode(const Byte* p) { return simd::to_floats(simd::load_ints(p)); }
};

struct E8M0 {
  static constexpr Index kBits = 8;
  static Floats decode(const Byte* p) { return simd::load_e8m0(p); }
};

extern const NibbleTable kE2M1Values;

template <int Scales>  // in each block
struct E2M1 : DecodedByBlocks<E2M1<Scales>> {
  static constexpr Index kBits = 4;
  static constexpr float kUnit = 0.5f;
  static constexpr Byte kIntegers[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
  static QMOE_INLINE void decode_block(const Byte* p, BlockOfFloats& v) {
    simd::load_nibbles(p, kE2M1Values, v);
  }
};

using Fp4 = E2M1<1>;
using NvFp4 = E2M1<2>;

template <class Format>
inline constexpr Index kScalesPerBlock = 1;
template <>
inline constexpr Index kScalesPerBlock<NvFp4> = 2;

// Bytes whose values, or 1 / Format::kGain of them, an fp16 holds.
template <class Format>
struct DecodedByHalves : DecodedByBlocks<Format> {
  static constexpr Index kBits = 8;
  static QMOE_INLINE void decode_block(const Byte* p, BlockOfFloats& v) {
    simd::Halves halves;
    Format::to_halves(p, halves);
    simd::load_halves(halves, v);
  }
};

template <class Format>
inline constexpr bool kByHalves = std::is_base_of_v<DecodedByHalves<Format>, Format>;

struct Fp8 : DecodedByHalves<Fp8> {
  static constexpr float kGain = 256;
  static QMOE_INLINE void to_halves(const Byte* p, simd::Halves& to) { simd::widen_e4m3(p, to); }
};

struct HiFloat8 : DecodedByHalves<HiFloat8> {
  static const simd::ByteTable kValues;
  static QMOE_INLINE void to_halves(const Byte* p, simd::Halves& to) {
    simd::widen_hifloat8(p, kValues, to);
  }
};

struct Int8 {
  static constexpr Index kBits = 8;
  static Floats decode(const Byte* p) { return simd::to_floats(simd::load_int8(p)); }
  static void encode(Byte* p, Floats a) { simd::store_int8(p, simd::to_ints(a)); }
};

extern const NibbleTable kInt4Values[2];  // offset binary, then two's complement

template <bool Signed>
struct Nibbles : DecodedByBlocks<Nibbles<Signed>> {
  static constexpr Index kBits = 4;
  static constexpr float kUnit = 1;
  static QMOE_INLINE void decode_block(const Byte* p, BlockOfFloats& v) {
    simd::load_nibbles(p, kInt4Values[Signed], v);
  }
};

using Int4 = Nibbles<false>;
using SignedInt4 = Nibbles<true>;

template <class Format, class... Others>
inline constexpr bool kIsOneOf = (std::is_same_v<Format, Others> || ...);
template <class Format>
inline constexpr bool kIsInt4 = kIsOneOf<Format, Int4, SignedInt4>;
template <class Format>
inline constexpr bool kIsInteger = kIsOneOf<Format, Int8, Int4, SignedInt4>;

// Calls visit(Format{}) for a dtype that can be written as well as read.
template <class Visit>
QMOE_INLINE auto with_writable_format(DType dtype, const Visit& visit) {
  if (dtype == DType::f32) return visit(F32{});
  if (dtype == DType::bf16) return visit(BF16{});
  if (dtype == DType::f16) return visit(F16{});
  if (dtype == DType::int8) return visit(Int8{});
  throw std::invalid_argument("unexpected dtype");
}

// The same for any dtype that a weight may have.
template <class Visit>
QMOE_INLINE auto with_format(DType dtype, const Visit& visit) {
  if (dtype == DType::int4) return visit(Int4{});
  if (dtype == DType::int4_signed) return visit(SignedInt4{});
  if (dtype == DType::fp4) return visit(Fp4{});
  if (dtype == DType::fp8) return visit(Fp8{});
  if (dtype == DType::hif8) return visit(HiFloat8{});
  return with_writable_format(dtype, visit);
}

template <class Visit>
QMOE_INLINE auto with_readable_format(DType dtype, const Visit& visit) {
  if (dtype == DType::int32) return visit(Int32{});
  if (dtype == DType::e8m0) return visit(E8M0{});
  return with_format(dtype, visit);
}

// The same for any dtype that the scales of Format may have.
template <class Format, class Visit>
QMOE_INLINE auto with_scale_format(DType dtype, const Visit& visit) {
  if constexpr (std::is_same_v<Format, Fp4>) {
    if (dtype == DType::e8m0) return visit(E8M0{});
  } else if constexpr (std::is_same_v<Format, NvFp4>) {
    if (dtype == DType::fp8) return visit(Fp8{});
  } else {
    if (dtype == DType::f32) return visit(F32{});
    if (dtype == DType::bf16) return visit(BF16{});
    if (dtype == DType::f16) return visit(F16{});
  }
  throw std::invalid_argument("unexpected dtype");
}

inline Index bytes_of(DType dtype, Index count) {
  return with_readable_format(dtype,
                              [count](auto format) { return bytes_of<decltype(format)>(count); });
}

QMOE_INLINE Floats rounded_to(DType dtype, Floats a) {
  return dtype == DType::f16 ? simd::round_f16(a) : dtype == DType::bf16 ? simd::round_bf16(a) : a;
}

}  // namespace qmoe
