// How a Weight's rows are cut into spans, blocks and groups.
#pragma once

#include <numeric>

#include "arrays.h"
#include "vector_math.h"

namespace qmoe {

inline Index groups_per_row(const Weight& w) { return ceil_div(w.k, w.group); }
inline Index spans_of(const Weight& w) { return ceil_div(w.k, kSpan); }

// The block of a span that a lane stands for, and the reverse. This order takes the fewest
// shuffles.
constexpr int block_in(int lane) { return lane % 4 * (kLanes / 4) + lane / 4; }
constexpr std::size_t lane_of(std::size_t block) {
  return block % (kLanes / 4) * 4 + block % kLanes / (kLanes / 4);
}
inline constexpr auto kBlockOrder = simd::by_lane(block_in);

// Turns a token's sums by block into its sums by group, and then zeros, if the offsets need them.
inline void sum_by_group(const Weight& w, float* sums) {
  if (!w.offset.data || w.group <= kBlock) return;
  Index blocks = spans_of(w) * kLanes, run = ceil_div(w.group, kBlock), group = 0;
  for (Index b = 0; b < blocks; b += run) {
    sums[group++] = std::accumulate(sums + b, sums + std::min(b + run, blocks), 0.0f);
  }
  std::fill(sums + group, sums + blocks, 0.0f);
}

inline Index bytes_per_row(const Weight& w) {
  return with_format(w.codes.dtype, [&](auto format) { return bytes_of<decltype(format)>(w.k); });
}

template <class Format>
const Byte* codes_of_row(const Weight& w, Index row) {
  return static_cast<const Byte*>(w.codes.data) + row * bytes_of<Format>(w.k);
}

}  // namespace qmoe
