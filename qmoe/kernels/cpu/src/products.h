// How integer weights meet int8 activations. For each kind of weight:
//
//   kCodeBytes, arrange()  the room that an activation takes, and how a span of them is laid out
//   arrange_undealt()      the same for quads(), whose weights stay in their lanes
//   copy_block()           one block of those, in which each word has its place_of()
//   read()                 a vector of weights as it is stored
//   read_dealt()           a span of them, with block dealt_to(lane) in each lane
//   unpack()               from a block's stored words, its word i as that multiplies
//   mac()                  their product with activations, four channels in each lane
//   quads()                the products of the next blocks of a row, a quad for each block
//   zero()                 what a weight of 0 unpacks to
//   kUnit                  what an integer weight of 1 stands for
//   kNarrow                whether the sums are pairs of int16
//   kSlots                 the parts of a block that are summed apart
#pragma once

#include <algorithm>

#include "weights.h"

namespace qmoe {

constexpr int kBlockWords = kBlock / 4;

// Gives each block of a span a lane of its own: words[i] gets word i of every block, which then
// sums up without leaving that lane. The lanes' order is that of block_in().
template <int Words>
QMOE_INLINE void deal_blocks(Ints (&words)[Words]) {
  using namespace simd;
  Floats v[Words];
  QMOE_UNROLL for (int i = 0; i < 4; ++i) {
    if constexpr (Words == 4) {
      v[i] = as_floats(words[i]);
    } else {
      Floats a = as_floats(words[2 * i]), b = as_floats(words[2 * i + 1]);
      v[i] = pick_quads<false>(a, b), v[4 + i] = pick_quads<true>(a, b);
    }
  }
  QMOE_UNROLL for (int i = 0; i < Words; i += 4) {
    Floats a = pick_lanes<false>(v[i], v[i + 1]), b = pick_lanes<false>(v[i + 2], v[i + 3]);
    Floats c = pick_lanes<true>(v[i], v[i + 1]), d = pick_lanes<true>(v[i + 2], v[i + 3]);
    words[i] = as_ints(pick_lanes<false>(a, b)), words[i + 2] = as_ints(pick_lanes<true>(a, b));
    words[i + 1] = as_ints(pick_lanes<false>(c, d)), words[i + 3] = as_ints(pick_lanes<true>(c, d));
  }
}

// The lanes of a vector that start a block, when blocks are three words long. Among three vectors,
// each lane does so once.
constexpr int starts_in(int vector) {
  int mask = 0;
  for (int lane = 0; lane < kLanes; ++lane) mask |= ((vector * kLanes + lane) % 3 == 0) << lane;
  return mask;
}

// Any format that is stored as nibbles. They multiply as unsigned bytes, so a format whose values
// are not its codes looks them up in Format::kIntegers, raised by Format::kZero. Narrow sums have
// room for a block of values up to 15 either side of zero, or half a block of values up to 31.
template <class Format>
struct Products {
  static constexpr bool kNarrow = simd::kNarrowSums, kByTable = !kIsInt4<Format>;
  static constexpr int kSlots = kNarrow && Format::kZero > 15 ? 2 : kScalesPerBlock<Format>;
  static constexpr int kCodeBytes = 1;
  static constexpr float kUnit = Format::kUnit;

  // Low nibbles are the even channels, so words of even and of odd channels take turns.
  static QMOE_INLINE Ints order(Ints codes) {
    static constexpr Byte kPlaces[16] = {0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15};
    return simd::shuffle_bytes(codes, simd::splat_quad(kPlaces));
  }
  static void arrange(const Ints (&codes)[kBlockWords], Byte* to) { std::memcpy(to, codes, kSpan); }

  // A vector of even channels, then one of odd.
  static void arrange_undealt(const Ints (&codes)[kBlockWords], Byte* to) {
    using namespace simd;
    QMOE_UNROLL for (int i = 0; i < kBlockWords; i += 2) {
      Floats a = as_floats(codes[i]), b = as_floats(codes[i + 1]);
      Floats firsts = pick_quads<false>(a, b), seconds = pick_quads<true>(a, b);
      store(to + i * kVectorBytes, pick_lanes<false>(firsts, seconds));
      store(to + (i + 1) * kVectorBytes, pick_lanes<true>(firsts, seconds));
    }
  }

  static QMOE_INLINE void copy_block(const Byte* undealt, std::size_t block, Byte* to) {
    constexpr std::size_t kQuads = kLanes / 4, kHalf = kBlock / 2;
    const Byte* even = undealt + block / kQuads * 2 * simd::kVectorBytes + block % kQuads * kHalf;
    std::memcpy(to, even, kHalf), std::memcpy(to + kHalf, even + simd::kVectorBytes, kHalf);
  }
  static constexpr Index place_of(int word) { return word % 2 * (kBlock / 2) + word / 2 * 4; }

  // Flipping each nibble's top bit turns two's complement into offset binary.
  static QMOE_INLINE Ints read(const Byte* w) {
    constexpr int kFlips = std::is_same_v<Format, SignedInt4> ? int(0x88888888) : 0;
    return simd::xor_bits(simd::load_ints(w), simd::splat_int(kFlips));
  }

  // Narrower blocks stay in the order that takes the fewest shuffles, and the token follows.
  static constexpr int dealt_to(int lane) {
    if (Format::kBits == 2) return lane / 2 % 2 * (kLanes / 2) + lane / 4 * 2 + lane % 2;
    if (Format::kBits == 3) return (lane + (3 - lane * kLanes % 3) % 3 * kLanes) / 3;
    return block_in(lane);
  }
  static QMOE_INLINE void read_dealt(const Byte* w, Ints (&words)[Format::kBits]) {
    using namespace simd;
    if constexpr (Format::kBits == 2) {
      Floats a = load(w), b = load(w + kVectorBytes);
      words[0] = as_ints(pick_lanes<false>(a, b)), words[1] = as_ints(pick_lanes<true>(a, b));
    } else if constexpr (Format::kBits == 3) {
      // Read from a word further on, each block's next word falls in the lane of its first.
      QMOE_UNROLL for (int i = 0; i < 3; ++i, w += 4) {
        Floats two = blend<starts_in(1)>(load(w), load(w + kVectorBytes));
        words[i] = as_ints(blend<starts_in(2)>(two, load(w + 2 * kVectorBytes)));
      }
    } else {
      QMOE_UNROLL for (int i = 0; i < 4; ++i) words[i] = in_order(read(w + i * kVectorBytes));
      deal_blocks(words);
    }
  }

  static QMOE_INLINE Ints unpack(const Ints* words, int i) {
    using namespace simd;
    Ints w = words[i / 2 % Format::kBits];
    if constexpr (Format::kBits == 3) {  // without their spare bits, both nibbles need no mask
      w = i < 6 ? in_nibbles<7>(w) : Format::from_spare_bits(words);
      return shuffle_by_nibbles(splat_quad(Format::kIntegers.data()),
                                i % 2 ? shift_right<4>(w) : w);
    }
    Ints nibbles = and_bits(i % 2 ? shift_right<4>(w) : w, splat_int(0x0F0F0F0F));
    if constexpr (Format::kBits == 2) {
      if (i >= 4) return shuffle_bytes(splat_quad(Format::kUpperIntegers.data()), nibbles);
    }
    if constexpr (kByTable) return shuffle_bytes(splat_quad(Format::kIntegers.data()), nibbles);
    return nibbles;
  }
  static QMOE_INLINE Ints zero() { return simd::splat_int(Format::kZero * 0x01010101); }

  template <Ints (*fetch)(const void*), Index = 0>
  static QMOE_INLINE Ints mac(Ints sum, Ints w, const Byte* x) {
    return simd::dot_nibbles(sum, w, fetch(x));
  }

  static QMOE_INLINE Ints quads(const Byte* w, const Byte* x) {
    using namespace simd;
    Ints both = in_order(read(w));
    return mac<load_ints>(mac<load_ints>(splat_int(0), unpack(&both, 0), x), unpack(&both, 1),
                          x + kVectorBytes);
  }
};

template <>
struct Products<Int8> {
  static constexpr bool kMagnitudes = simd::kInt8Trick == simd::Int8Trick::magnitudes;
  static constexpr bool kUnsigned = simd::kInt8Trick == simd::Int8Trick::unsigned_weights;
  static constexpr bool kNarrow = false;
  static constexpr int kCodeBytes = kMagnitudes ? 2 : 1, kSlots = 1;
  static constexpr float kUnit = 1;

  static QMOE_INLINE Ints order(Ints codes) { return codes; }

  // With magnitudes, the span of them is followed by masks that are set where x < 0.
  static void arrange(const Ints (&codes)[kBlockWords], Byte* to) {
    std::memcpy(to, codes, kSpan);
    for (Index i = 0; kMagnitudes && i < kSpan; ++i) {
      std::int8_t code = std::int8_t(to[i]);
      to[i] = Byte(code < 0 ? -code : code), to[kSpan + i] = code < 0 ? 255 : 0;
    }
  }
  static void arrange_undealt(const Ints (&codes)[kBlockWords], Byte* to) { arrange(codes, to); }

  static QMOE_INLINE void copy_block(const Byte* undealt, std::size_t block, Byte* to) {
    for (int i = 0; i < kCodeBytes; ++i)
      std::memcpy(to + i * kBlock, undealt + i * kSpan + block * kBlock, kBlock);
  }
  static constexpr Index place_of(int word) { return 4 * word; }

  static QMOE_INLINE Ints read(const Byte* w) { return simd::xor_bits(simd::load_ints(w), zero()); }
  static QMOE_INLINE void read_dealt(const Byte* w, Ints (&words)[kBlockWords]) {
    QMOE_UNROLL for (int i = 0; i < kBlockWords; ++i) {
      words[i] = simd::in_order(read(w + i * simd::kVectorBytes));
    }
    deal_blocks(words);
  }
  static QMOE_INLINE Ints unpack(const Ints* words, int i) { return words[i]; }
  static QMOE_INLINE Ints zero() { return simd::splat_int(kUnsigned ? int(0x80808080) : 0); }

  template <Ints (*fetch)(const void*), Index MasksAt = kSpan>
  static QMOE_INLINE Ints mac(Ints sum, Ints w, const Byte* x) {
    if constexpr (kMagnitudes) w = simd::xor_bits(w, fetch(x + MasksAt));
    return simd::dot_int8(sum, w, fetch(x));
  }

  static QMOE_INLINE Ints quads(const Byte* w, const Byte* x) {
    using namespace simd;
    return add_quads(mac<load_ints>(splat_int(0), read(w), x),
                     mac<load_ints>(splat_int(0), read(w + kVectorBytes), x + kVectorBytes));
  }
};

// What a sum over `count` vectors of activations starts from, so that weights of 0 give 0.
template <class Kind>
QMOE_INLINE Ints unbias_of(const Byte* x, int count) {
  Ints excess = simd::splat_int(0);
  QMOE_UNROLL for (int i = 0; i < count; ++i) {
    excess = Kind::template mac<simd::load_ints>(excess, Kind::zero(), x + i * simd::kVectorBytes);
  }
  return simd::negated<Kind::kNarrow>(excess);
}

}  // namespace qmoe
