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

// Some consecutive rows of a weight, with their scales as floats.
template <class Format>
class Strip {
 public:
  static constexpr int kMostStrips = 4;
  static constexpr Index kSlot = kBlock / kScalesPerBlock<Format>;  // channels under one scale

  const Weight& weight;
  const Index blocks, row_bytes;

  // Up to `rows` of them. Strips that exist together each need a `place` of their own.
  Strip(const Weight& w, Index rows, int place = 0)
      : weight(w),
        blocks(padded_blocks(w)),
        row_bytes(bytes_of<Format>(w.k)),
        slots_(blocks * kScalesPerBlock<Format>),
        groups_(groups_per_row(w)) {
    thread_local Scratch<float> scratch[kMostStrips];
    thread_local Scratch<std::int32_t> lane_scratch[kMostStrips];
    scales_ = scratch[place].get(3 * rows * slots_ + kLanes);
    shifts_ = scales_ + rows * slots_;
    stored_ = shifts_ + rows * slots_;
    std::fill(scales_, w.offset.data ? stored_ : shifts_, 1.0f);
    if (!w.scale.data || stored_as_slots()) return;

    lanes_ = lane_scratch[place].get(slots_ + slots_ / kLanes);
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

  // These two follow load_scales(). The first is a scale per slot.
  const float* scales(Index r) const { return scales_ + r * slots_; }

  // What the offsets add to the kLanes rows from `first` on. They stay out of the inner loops: each
  // group adds offset * scale * (its activations' sum). A row's last vector may reach into the next
  // row's shifts, where the sums are zero.
  Floats offsets(Index first, const float* sums) const {
    using namespace simd;
    Floats dots[kLanes] = {};
    for (Index g = 0; g < groups_; g += kLanes) {
      QMOE_UNROLL for (int r = 0; r < kLanes; ++r) {
        dots[r] = simd::fma(load(shifts_ + (first + r) * groups_ + g), load(sums + g), dots[r]);
      }
    }
    return reduce_each<add>(dots);
  }

  // One of some equal parts of the next strip's scales and offsets.
  void prefetch_scales(Index part = 0, Index parts = 1) const {
    for (Array source : {weight.scale, weight.offset}) {
      if (!source.data) continue;
      Index bytes = bytes_of(source.dtype, groups_), share = ceil_div(count_ * bytes, parts);
      Index from = (first_ + count_) * bytes + part * share;
      simd::prefetch_range(source.data, from, from + share);
    }
  }

  void load_scales() {
    if (weight.scale.data) spread_scales();
    if (weight.offset.data) {
      read_groups(weight.offset, shifts_);
      const float* by_group = stored_as_slots() ? scales_ : stored_;
      for (Index i = 0; i < count_ * groups_; ++i) shifts_[i] *= by_group[i];
    }
  }

 private:
  bool stored_as_slots() const { return weight.group == kSlot && groups_ == slots_; }

  void read_groups(Array source, float* to) const {
    read(source, first_ * groups_, count_ * groups_, to);
  }

  // From one per group to one per slot.
  void spread_scales() const {
    if (stored_as_slots()) return read_groups(weight.scale, scales_);
    read_groups(weight.scale, stored_);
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
