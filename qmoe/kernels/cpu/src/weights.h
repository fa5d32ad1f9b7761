// Reading a Weight: its rows of codes, and the scales that go with them.
#pragma once

#include "arrays.h"
#include "vector_math.h"

namespace qmoe {

inline Index groups_per_row(const Weight& w) { return ceil_div(w.k, w.group); }

// Blocks in a row, counting those that pad it to whole spans.
inline Index padded_blocks(const Weight& w) { return round_up(w.k, kSpan) / kBlock; }

template <class Format>
const Byte* codes_of_row(const Weight& w, Index row) {
  return static_cast<const Byte*>(w.codes.data) + row * bytes_of<Format>(w.k);
}

// Up to kPanel consecutive rows of a weight: the unit that the matmul loop works on.
template <class Format>
class Strip {
 public:
  const Weight& weight;
  const Index blocks, row_bytes;

  explicit Strip(const Weight& w)
      : weight(w), blocks(padded_blocks(w)), row_bytes(bytes_of<Format>(w.k)) {
    thread_local Scratch<float> scratch;
    scales_ = scratch.get(3 * kPanel * blocks);
    shifts_ = scales_ + kPanel * blocks;
    groups_ = shifts_ + kPanel * blocks;
    std::fill(scales_, groups_, 1.0f);
  }

  void move_to(Index first, Index count) { first_ = first, count_ = count; }

  // A short strip repeats its last row, so no loop needs a ragged edge.
  Index row(Index r) const { return first_ + std::min(r, count_ - 1); }
  const Byte* codes(Index r) const { return codes_of_row<Format>(weight, row(r)); }

  // One value per block, once load_scales() has run. A shift is offset * scale.
  const float* scales(Index r) const { return scales_ + r * blocks; }
  const float* shifts(Index r) const { return shifts_ + r * blocks; }

  void load_scales() {
    if (weight.scale.data) spread(weight.scale, scales_);
    if (weight.offset.data) {
      spread(weight.offset, shifts_);
      for (Index i = 0; i < count_ * blocks; ++i) shifts_[i] *= scales_[i];
    }
  }

 private:
  // From one value per group to one per block.
  void spread(Array source, float* to) const {
    Index groups = groups_per_row(weight), bytes = bytes_of(source.dtype, groups);
    simd::prefetch_range(source.data, (first_ + kPanel) * bytes, (first_ + 2 * kPanel) * bytes);
    if (weight.group == kBlock && groups == blocks) {
      return read(source, first_ * groups, count_ * groups, to);
    }
    read(source, first_ * groups, count_ * groups, groups_);
    Index run = groups == 1 ? blocks : weight.group / kBlock;
    for (Index r = 0; r < count_; ++r, to += blocks) {
      for (Index g = 0; g < groups; ++g) {
        Index end = g + 1 < groups ? (g + 1) * run : blocks;
        std::fill(to + g * run, to + end, groups_[r * groups + g]);
      }
    }
  }

  Index first_ = 0, count_ = 0;
  float *scales_, *shifts_, *groups_;
};

}  // namespace qmoe
