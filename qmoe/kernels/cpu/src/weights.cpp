#include "weights.h"

namespace qmoe {

void Dequantizer::read(Index row, Index first, Index count, float* to, Index stride) {
  for (Index done = 0; done < count; done += kSegment, to += kSegment / kPanel * stride) {
    hold_scales(row, first + done, std::min(kSegment, count - done));
    with_format(w_.codes.dtype, [&](auto format) {
      using Format = decltype(format);
      convert<Format>(codes_of_row<Format>(w_, row) + bytes_of<Format>(first_), to, stride);
    });
  }
}

void Dequantizer::hold_scales(Index row, Index first, Index count) {
  if (w_.row_group > 1) {
    row = row / w_.n * ceil_div(w_.n, w_.row_group) + row % w_.n / w_.row_group;
  }
  if (row == scale_row_ && first == first_ && count == count_) return;
  scale_row_ = row, first_ = first, count_ = count;
  if (!w_.scale.data) return;
  uniform_ = first / w_.group == (first + count - 1) / w_.group;
  spread(w_.scale, scales_);
  if (w_.offset.data) spread(w_.offset, offsets_);
}

// From one value per group to one per column.
void Dequantizer::spread(Array source, float* to) const {
  Index group = first_ / w_.group, at = scale_row_ * groups_per_row(w_) + group;
  if (uniform_) return simd::store(to, simd::splat(read_one(source, at)));
  if (w_.group == 1) return qmoe::read(source, at, count_, to);
  float entries[kSegment];
  Index groups = (first_ + count_ - 1) / w_.group - group + 1;
  qmoe::read(source, at, groups, entries);
  for (Index g = 0, start = 0; g < groups; ++g) {
    Index end = g + 1 < groups ? (group + g + 1) * w_.group - first_ : round_up(count_, kLanes);
    std::fill(to + start, to + end, entries[g]);
    start = end;
  }
}

template <class Format>
void Dequantizer::convert(const Byte* codes, float* to, Index stride) const {
  using namespace simd;
  // Copies, since the compiler must assume that any store changes a member.
  const Index count = count_, step = uniform_ ? 0 : 1;
  const bool scaled = w_.scale.data, shifted = w_.offset.data;
  const DType rounding = w_.rounding;
  auto restore = [&](Floats q, Index i) {
    if (shifted) {
      q = add(q, load(offsets_ + i * step));
      // Ascend rounds fp16 after the addition too, and bf16 only at the end.
      if (rounding == DType::f16) q = round_f16(q);
    }
    return rounded_to(rounding, scaled ? mul(q, load(scales_ + i * step)) : q);
  };

  Index i = 0;
  for (; i + kPanel <= count; i += kPanel, to += stride, codes += bytes_of<Format>(kPanel)) {
    QMOE_UNROLL for (Index j = 0; j < kPanel; j += kLanes) {
      store(to + j, restore(Format::decode(codes + bytes_of<Format>(j)), i + j));
    }
  }
  for (; i < count; i += kLanes, to += kLanes, codes += bytes_of<Format>(kLanes)) {
    Index rest = std::min<Index>(kLanes, count - i);
    store(to, restore(decode_tail<Format>(codes, rest), i));
    std::fill(to + rest, to + kLanes, 0.0f);
  }
}

}  // namespace qmoe
