// Reading a Weight: its rows of codes, and the scales that go with them.
#pragma once

#include <numeric>

#include "arrays.h"
#include "vector_math.h"

namespace qmoe {

inline Index groups_per_row(const Weight& w) { return ceil_div(w.k, w.group); }

// Blocks in a row, counting those that pad it to whole spans.
inline Index padded_blocks(const Weight& w) { return round_up(w.k, kSpan) / kBlock; }

// Turns a token's sums by block into its sums by group, and then zeros, if the offsets need them.
inline void sum_by_group(const Weight& w, float* sums) {
  if (!w.offset.data || w.group <= kBlock) return;
  Index blocks = padded_blocks(w), run = ceil_div(w.group, kBlock), group = 0;
  for (Index b = 0; b < blocks; b += run) {
    sums[group++] = std::accumulate(sums + b, sums + std::min(b + run, blocks), 0.0f);
  }
  std::fill(sums + group, sums + blocks, 0.0f);
}

template <class Format>
const Byte* codes_of_row(const Weight& w, Index row) {
  return static_cast<const Byte*>(w.codes.data) + row * bytes_of<Format>(w.k);
}

// Up to kPanel consecutive rows of a weight: the unit that the matmul loop works on.
template <class Format>
class Strip {
 public:
  static constexpr Index kSlot = kBlock / kScalesPerBlock<Format>;  // channels under one scale

  const Weight& weight;
  const Index blocks, row_bytes;

  explicit Strip(const Weight& w)
      : weight(w),
        blocks(padded_blocks(w)),
        row_bytes(bytes_of<Format>(w.k)),
        slots_(blocks * kScalesPerBlock<Format>),
        groups_(groups_per_row(w)) {
    thread_local Scratch<float> scratch;
    thread_local Scratch<std::int32_t> lane_scratch;
    scales_ = scratch.get(3 * kPanel * slots_ + kLanes);
    shifts_ = scales_ + kPanel * slots_;
    stored_ = shifts_ + kPanel * slots_;
    std::fill(scales_, stored_, 1.0f);
    if (!w.scale.data || stored_as_slots()) return;

    lanes_ = lane_scratch.get(slots_ + slots_ / kLanes);
    firsts_ = lanes_ + slots_;
    for (Index slot = 0, group = 0; slot < slots_; ++slot) {
      group += group + 1 < groups_ && slot * kSlot >= (group + 1) * w.group;
      if (slot % kLanes == 0) firsts_[slot / kLanes] = std::int32_t(group);
      lanes_[slot] = std::int32_t(group) - firsts_[slot / kLanes];
    }
  }

  void move_to(Index first, Index count) { first_ = first, count_ = count; }

  // A short strip repeats its last row, so no loop needs a ragged edge.
  Index row(Index r) const { return first_ + std::min(r, count_ - 1); }
  const Byte* codes(Index r) const { return codes_of_row<Format>(weight, row(r)); }

  // Once load_scales() has run: a scale per slot, and a shift, offset * scale, per group.
  const float* scales(Index r) const { return scales_ + r * slots_; }
  const float* shifts(Index r) const { return shifts_ + r * groups_; }

  void load_scales() {
    if (weight.scale.data) spread_scales();
    if (weight.row_scale.data) {
      float factors[kPanel];
      read(weight.row_scale, first_, count_, factors);
      for (Index r = 0; r < count_; ++r) {
        for (Index i = 0; i < slots_; ++i) scales_[r * slots_ + i] *= factors[r];
      }
    }
    if (weight.offset.data) {
      fetch(weight.offset, shifts_);
      const float* by_group = stored_as_slots() ? scales_ : stored_;
      for (Index i = 0; i < count_ * groups_; ++i) shifts_[i] *= by_group[i];
    }
  }

 private:
  bool stored_as_slots() const { return weight.group == kSlot && groups_ == slots_; }

  void fetch(Array source, float* to) const {
    Index bytes = bytes_of(source.dtype, groups_);
    simd::prefetch_range(source.data, (first_ + kPanel) * bytes, (first_ + 2 * kPanel) * bytes);
    read(source, first_ * groups_, count_ * groups_, to);
  }

  // From one per group to one per slot.
  void spread_scales() const {
    if (stored_as_slots()) return fetch(weight.scale, scales_);
    fetch(weight.scale, stored_);
    float* to = scales_;
    for (Index r = 0; r < count_; ++r, to += slots_) {
      for (Index i = 0; i < slots_; i += kLanes) {
        Floats nearby = simd::load(stored_ + r * groups_ + firsts_[i / kLanes]);
        simd::store(to + i, simd::permute(nearby, simd::load_ints(lanes_ + i)));
      }
    }
  }

  const Index slots_, groups_;
  Index first_ = 0, count_ = 0;
  float *scales_, *shifts_, *stored_;
  // The group of each vector's first slot, and how far beyond it each slot's own lies.
  std::int32_t *firsts_ = nullptr, *lanes_ = nullptr;
};

}  // namespace qmoe
