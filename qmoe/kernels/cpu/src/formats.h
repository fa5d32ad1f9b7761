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

template <int Bits>
struct Table;
template <class Format>
inline constexpr bool kIsTable = false;
template <int Bits>
inline constexpr bool kIsTable<Table<Bits>> = true;

template <class Format>
constexpr Index bytes_of(Index count) {
  if (kIsTable<Format>) count = (count + kBlock - 1) / kBlock * kBlock;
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
  static constexpr int kZero = 12;
  static constexpr std::array<Byte, 16> kIntegers{12, 13, 14, 15, 16, 18, 20, 24,
                                                  12, 11, 10, 9,  8,  6,  4,  0};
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
  static constexpr int kZero = 8;
  static QMOE_INLINE void decode_block(const Byte* p, BlockOfFloats& v) {
    simd::load_nibbles(p, kInt4Values[Signed], v);
  }
};

using Int4 = Nibbles<false>;
using SignedInt4 = Nibbles<true>;

template <int Bits>
inline constexpr std::array<int, 1 << Bits> kLevels{};
template <>
inline constexpr std::array<int, 1 << 4> kLevels<4>{-31, -24, -19, -15, -11, -8, -5, -2,
                                                    0,   3,   5,   8,   11,  15, 20, 26};
template <>
inline constexpr std::array<int, 1 << 3> kLevels<3>{-15, -9, -5, -2, 1, 4, 8, 13};
template <>
inline constexpr std::array<int, 1 << 2> kLevels<2>{-15, -5, 2, 10};

// For each nibble, `rise` plus the level of the code that starts at its bit `first`.
template <class Number, int Bits>
constexpr std::array<Number, 16> levels_by_nibble(int rise = 0, int first = 0) {
  std::array<Number, 16> values{};
  for (int i = 0; i < 16; ++i) values[i] = Number(kLevels<Bits>[(i >> first) % (1 << Bits)] + rise);
  return values;
}

extern const NibbleTable kTableValues[3];  // from two bits up

// Codes for uneven levels. It can be read only in whole blocks.
template <int Bits>
struct Table : DecodedByBlocks<Table<Bits>> {
  static constexpr Index kBits = Bits;
  static constexpr float kUnit = 1;
  static constexpr int kZero = -kLevels<Bits>[0];
  static constexpr auto kIntegers = levels_by_nibble<Byte, Bits>(kZero);
  static constexpr auto kUpperIntegers = levels_by_nibble<Byte, Bits>(kZero, Bits);

  // The last eight codes of three bits, as nibbles, from a block's three words.
  template <class Word>
  static QMOE_INLINE Word from_spare_bits(const Word* words) {
    using namespace simd;
    Word low = in_nibbles<1>(shift_right<3>(words[0])),
         middle = in_nibbles<2>(shift_right<2>(words[1]));
    return xor_bits(xor_bits(low, middle), in_nibbles<4>(shift_right<1>(words[2])));
  }

  static QMOE_INLINE void decode_block(const Byte* p, BlockOfFloats& v) {
    std::int32_t words[4];
    std::memcpy(words, p, 4 * Bits);
    if constexpr (Bits == 3) words[3] = from_spare_bits(words);
    if constexpr (Bits == 2) words[2] = words[0] >> 2, words[3] = words[1] >> 2;
    simd::load_nibbles(words, kTableValues[Bits - 2], v);
  }
};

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

// The same for any dtype whose values can be read one by one.
template <class Visit>
QMOE_INLINE auto with_plain_format(DType dtype, const Visit& visit) {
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
  return with_plain_format(dtype, visit);
}

// The same for any dtype that a weight may have.
template <class Visit>
QMOE_INLINE auto with_format(DType dtype, const Visit& visit) {
  if (dtype == DType::table4) return visit(Table<4>{});
  if (dtype == DType::table3) return visit(Table<3>{});
  if (dtype == DType::table2) return visit(Table<2>{});
  return with_plain_format(dtype, visit);
}

// The same for any dtype that the scales of Format may have.
template <class Format, class Visit>
QMOE_INLINE auto with_scale_format(DType dtype, const Visit& visit) {
  if constexpr (std::is_same_v<Format, Fp4>) {
    if (dtype == DType::e8m0) return visit(E8M0{});
  } else if constexpr (std::is_same_v<Format, NvFp4>) {
    if (dtype == DType::fp8) return visit(Fp8{});
  } else if constexpr (kIsTable<Format>) {
    if (dtype == DType::int8) return visit(Int8{});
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
