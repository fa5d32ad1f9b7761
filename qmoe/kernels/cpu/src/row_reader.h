// Reading a Weight where it lies: its rows of codes, and the scales that go with them.
#pragma once

#include "weights.h"

namespace qmoe {

// A table with a row for each of a weight's, up to row `end`. Each may be read `slack` bytes too
// far, so that no loop needs a ragged edge. The last few are copied for that, when needed.
class PaddedRows {
 public:
  const Index pitch;

  // Up to `most` rows are asked for at once.
  PaddedRows(const void* data, Index row_bytes, Index slack, Index end, Index most)
      : pitch(row_bytes),
        data_(static_cast<const Byte*>(data)),
        slack_(slack),
        end_(end),
        safe_(slack ? end - ceil_div(slack, pitch) : end),
        copied_(std::max<Index>(safe_ - most, 0)) {}

  QMOE_INLINE const Byte* get(Index first, Index count) {
    return first + count <= safe_ ? in_place(first) : copy_from(first);
  }

  const Byte* in_place(Index row) const { return data_ + row * pitch; }

  QMOE_INLINE void prefetch(Index first, Index count) const {
    simd::prefetch_range(data_, first * pitch, (first + count) * pitch);
  }

 private:
  QMOE_NOINLINE const Byte* copy_from(Index row) {
    if (copy_.empty()) {
      copy_.resize((end_ - copied_) * pitch + slack_);
      std::copy(in_place(copied_), in_place(end_), copy_.begin());
    }
    return copy_.data() + (row - copied_) * pitch;
  }

  const Byte* const data_;
  const Index slack_, end_, safe_, copied_;
  std::vector<Byte> copy_;
};

// Where some consecutive rows lie.
struct RowPointers {
  const Byte *codes, *scales, *offsets;
};

// Reads the rows of the matrix that has row `some_row`, up to `most` at a time and in whole spans.
// Groups are whole slots, or whole rows. If Dealt, scales come in the order of block_in().
template <class Format, bool Dealt>
class RowReader {
 public:
  static constexpr int kSlots = kScalesPerBlock<Format>;
  const Weight& weight;
  const Index spans, groups, shifted;  // in a row; the last are the groups that have an offset
  PaddedRows codes, scales, offsets;

  RowReader(const Weight& w, Index some_row, Index most)
      : weight(w),
        spans(spans_of(w)),
        groups(groups_per_row(w)),
        shifted(w.offset.data ? groups : 0),
        codes(w.codes.data, bytes_of<Format>(w.k),
              bytes_of<Format>(spans * kSpan) - bytes_of<Format>(w.k) + kOverread,
              round_up(some_row + 1, w.n), most),
        scales(table(w.scale, some_row, most)),
        offsets(table(w.offset, some_row, most)) {
    if (!w.scale.data) return;
    thread_local Scratch<Window> scratch;
    Window* windows = scratch.get(spans_of(w));
    Index bytes = bytes_of(w.scale.dtype, 1);
    for (Index span = 0, group = 0; span < spans_of(w); ++span) {
      Index first = 0;
      for (Index slot = 0; slot < kLanes * kSlots; ++slot) {
        group +=
            group + 1 < groups && span * kSpan + slot * kBlock / kSlots >= (group + 1) * w.group;
        if (slot == 0) first = group;
        windows[span].places[slot % kSlots][Dealt ? lane_of(slot / kSlots) : slot / kSlots] =
            std::int32_t(group - first);
      }
      windows[span].start = first * bytes;
    }
    windows_ = windows;
  }

  QMOE_INLINE RowPointers get(Index first, Index count) {
    return {codes.get(first, count), scales.get(first, count), offsets.get(first, count)};
  }

  QMOE_INLINE RowPointers below(const RowPointers& row, Index r) const {
    return {row.codes + r * codes.pitch, row.scales + r * scales.pitch,
            row.offsets + r * offsets.pitch};
  }

  QMOE_INLINE void prefetch_scales(Index first, Index count) const {
    scales.prefetch(first, count), offsets.prefetch(first, count);
  }

  // `to` gets [span][slot][row] vectors of scales, with a lane for each block.
  // Offsets stay out of the inner loops: each group adds offset * scale * (its activations' sum).
  // `shifts` gets the first two factors, as [group / kLanes][row] vectors.
  template <int Rows>
  QMOE_INLINE void decode_scales(const RowPointers (&rows)[Rows], float* to, float* shifts) const {
    with_scale_format<Format>(weight.scale.dtype, [&](auto scale) QMOE_INLINE_LAMBDA {
      spread<decltype(scale)>(rows, to);
      if constexpr (kIsInteger<Format>) {
        if (shifted) multiply_offsets<decltype(scale)>(rows, shifts);
      }
    });
  }

 private:
  static constexpr Index kOverread = Format::kBits == 3 ? 8 : 0;  // bytes, by read_dealt()

  // Where a span's scales start in their row, and how far beyond that each slot's own lies.
  struct Window {
    std::int32_t places[kSlots][kLanes];
    Index start;
  };

  template <class Scale, int Rows>
  QMOE_INLINE void spread(const RowPointers (&rows)[Rows], float* to) const {
    using namespace simd;
    for (const Window *at = windows_, *end = at + spans; at < end; ++at) {
      Ints places[kSlots];
      QMOE_UNROLL for (int slot = 0; slot < kSlots; ++slot) places[slot] =
          load_ints(at->places[slot]);
      Index start = at->start;
      QMOE_UNROLL for (int r = 0; r < Rows; ++r) {
        Floats stored[kSlots];
        decode_first<Scale>(rows[r].scales + start, stored);
        QMOE_UNROLL for (int slot = 0; slot < kSlots; ++slot) {
          Floats own = permute(stored[0], places[slot]);
          if constexpr (kSlots == 2) {
            own = if_less(to_floats(places[slot]), splat(kLanes), own,
                          permute(stored[1], places[slot]));
          }
          store(to + (slot * Rows + r) * kLanes, own);
        }
      }
      to += kSlots * Rows * kLanes;
    }
  }

  template <class Scale, int Rows>
  QMOE_INLINE void multiply_offsets(const RowPointers (&rows)[Rows], float* to) const {
    using namespace simd;
    with_writable_format(weight.offset.dtype, [&](auto format) QMOE_INLINE_LAMBDA {
      using Offset = decltype(format);
      for (Index group = 0, count = groups; group < count; group += kLanes) {
        Ints own = as_ints(keep_first(as_floats(splat_int(-1)), count - group));
        QMOE_UNROLL for (int r = 0; r < Rows; ++r, to += kLanes) {
          Floats shifts = mul(Scale::decode(rows[r].scales + group * bytes_of<Scale>(1)),
                              Offset::decode(rows[r].offsets + group * bytes_of<Offset>(1)));
          store(to, and_bits(as_ints(shifts), own));
        }
      }
    });
  }

  PaddedRows table(Array array, Index some_row, Index most) const {
    Index bytes = array.data ? bytes_of(array.dtype, 1) : 0;
    Index slack = kSlots == 1 && !kIsTable<Format> && groups == spans * kLanes ? 0 : kBlock;
    return {array.data, groups * bytes, slack * bytes, round_up(some_row + 1, weight.n), most};
  }

  const Window* windows_ = nullptr;
};

}  // namespace qmoe
