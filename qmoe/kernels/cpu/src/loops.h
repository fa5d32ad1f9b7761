// What the loops of x W^T share, whatever their arithmetic.
#pragma once

#include "row_reader.h"

namespace qmoe {

// A processor fetches ahead for each run of rows, so four keep more of the memory busy than one: on
// a Zen 3 core 26 GB/s against 20. Prefetching by hand as well costs up to a fifth there.
constexpr int kMostStreams = 4;

// Cuts `count` tokens into parts of up to `most`, and calls take(first, height) for each. The
// heights are even, since a low part is slow.
template <class Take>
QMOE_INLINE void for_each_part(Index count, int most, const Take& take) {
  for (Index first = 0, parts = ceil_div(count, most); parts; --parts) {
    Index height = parts == 1 ? count - first : ceil_div(count - first, parts);
    take(first, height);
    first += height;
  }
}

// A scale for a whole row waits until the row's sum is done, which spares the loops a product. Few
// 4-bit weights have such scales, so those get no loops of their own.
template <class Format>
inline constexpr bool kDefersRowScales = Format::kBits >= 8;

// Calls visit(scaled) with a constant: whether the loop has `scales` to apply.
template <class Math, class Visit>
QMOE_INLINE void with_scaling(const void* scales, const Visit& visit) {
  if constexpr (!Math::kTakesScales) {
    visit(std::false_type{});
  } else if constexpr (kDefersRowScales<typename Math::Format>) {
    scales ? visit(std::true_type{}) : visit(std::false_type{});
  } else {
    visit(std::true_type{});
  }
}

// Bytes that will be needed soon, to be fetched a step at a time. Asked for at once, they would
// fill the processor's queue of misses, and stall it.
struct Lookahead {
  const Byte* from;
  Index step;

  QMOE_INLINE void fetch() {
    for (Index i = 0; i < step; i += simd::kCacheLine) simd::prefetch(from, i);
    from += step;
  }
};

}  // namespace qmoe
