// The ways a number is stored. Each format is a small type that the loops are instantiated with.
//
// Every format has kBits and decode(), which reads kLanes values as floats. The integer formats
// also say how they multiply int8 activations:
//   Code, kBias         the type activations are kept in, and the constant added to stored weights
//   arrange()           puts a span of activation codes in the order that suits the weights
//   block_dots()        the dot products of one span, a lane per block
//   kSteps, unpack(),   a panel has kSteps vectors per block, with a weight row in each lane;
//   partner(), mac(),   each is multiplied by the word of activations at partner()
//   finish()
#pragma once

#include <array>
#include <stdexcept>

#include "api.h"
#include "simd_avx2.h"

namespace qmoe {

using simd::Floats;
using simd::Ints;
using simd::kLanes;
using Byte = std::uint8_t;

constexpr Index kBlock = 32;              // channels that share an activation scale
constexpr Index kSpan = kBlock * kLanes;  // channels whose block scales fill a vector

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

struct Fp4 {
  static constexpr Index kBits = 4;
  static Floats decode(const Byte* p) { return simd::load_e2m1(p); }
};

// The same codes with a scale for each half of a block.
struct NvFp4 : Fp4 {};

template <class Format>
inline constexpr Index kScalesPerBlock = 1;
template <>
inline constexpr Index kScalesPerBlock<NvFp4> = 2;

struct Fp8 {
  static constexpr Index kBits = 8;
  static Floats decode(const Byte* p) { return simd::load_e4m3(p); }
};

// Its fields move with the exponent, so a table is simpler than arithmetic.
struct HiFloat8 {
  static constexpr Index kBits = 8;
  static const std::array<float, 256> kValues;
  static Floats decode(const Byte* p) { return simd::look_up_bytes(kValues.data(), p); }
};

struct Int8 {
  static constexpr Index kBits = 8;
  static Floats decode(const Byte* p) { return simd::load_int8(p); }
  static void encode(Byte* p, Floats a) { simd::store_int8(p, a); }

  using Code = std::int16_t;
  static constexpr int kBias = 0, kSteps = 16;
  static void store_codes(Code* x, Floats a) { simd::store_int16(x, a); }
  static void arrange(Code*) {}
  template <int Rows>
  static QMOE_INLINE void block_dots(const Byte* const* w, const Code* x, Floats (&dots)[Rows]) {
    QMOE_UNROLL for (int r = 0; r < Rows; ++r) dots[r] = simd::block_dots_int8(w[r], x);
  }

  // read() takes kReadBytes of a row as kLanes words; unpack() makes each into kVectorsPerWord.
  static constexpr int kReadBytes = 2 * kLanes, kVectorsPerWord = 1;
  static Ints read(const Byte* w) { return simd::widen_int8(w); }
  static Ints unpack(Ints word, int) { return word; }
  static Index partner(Index block, int step) { return block * kBlock + 2 * step; }
  static Ints mac(Ints sum, Ints w, Ints x) { return simd::dot_int16(sum, w, x); }
  static Ints finish(Ints sum) { return sum; }
};

// The low nibbles are the even channels, so activations come 32 even, then 32 odd.
template <bool Signed>
struct Nibbles {
  static constexpr Index kBits = 4;
  static Floats decode(const Byte* p) { return simd::load_int4<Signed>(p); }

  using Code = std::int8_t;
  static constexpr int kBias = 8, kSteps = 8;
  static void store_codes(Code* x, Floats a) { simd::store_int8(x, a); }
  static void arrange(Code* x) {
    for (Index i = 0; i < kSpan; i += 64) simd::split_even_odd(x + i);
  }
  template <int Rows>
  static QMOE_INLINE void block_dots(const Byte* const* w, const Code* x, Floats (&dots)[Rows]) {
    simd::block_dots_nibbles<Signed>(w, x, dots);
  }

  static constexpr int kReadBytes = 4 * kLanes, kVectorsPerWord = 2;
  static Ints read(const Byte* w) { return simd::offset_binary<Signed>(simd::load_ints(w)); }
  static Ints unpack(Ints word, int i) {
    return i ? simd::high_nibbles(word) : simd::low_nibbles(word);
  }
  static Index partner(Index block, int step) {
    return (block >> 1) * 64 + (block & 1) * 16 + step % 2 * 32 + step / 2 * 4;
  }
  static Ints mac(Ints sum, Ints w, Ints x) { return simd::dot_nibbles(sum, w, x); }
  static Ints finish(Ints sum) { return simd::sum_pairs(sum); }
};

using Int4 = Nibbles<false>;
using SignedInt4 = Nibbles<true>;

template <class Format>
constexpr Index bytes_of(Index count) {
  return (count * Format::kBits + 7) / 8;
}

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

inline Index bytes_of(DType dtype, Index count) {
  return with_readable_format(dtype,
                              [count](auto format) { return bytes_of<decltype(format)>(count); });
}

QMOE_INLINE Floats rounded_to(DType dtype, Floats a) {
  return dtype == DType::f16 ? simd::round_f16(a) : dtype == DType::bf16 ? simd::round_bf16(a) : a;
}

}  // namespace qmoe
