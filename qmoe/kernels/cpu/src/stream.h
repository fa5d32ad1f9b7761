// The loop for a few tokens, which reads each weight once, straight from memory.
#pragma once

#include "loops.h"

namespace qmoe {

// The rows are cut into Math::kStreams runs, which are read side by side.
template <class Math>
class Streams {
 public:
  using Token = typename Math::Token;

  // As Matmul::multiply, for fewer than Math::kPanelFrom tokens.
  static void multiply(const Weight& w, Index row, Index columns, const Token* x, Index count,
                       float* y, Index stride) {
    Streams streams(w, row, std::min<Index>(kLanes, columns));
    Index share = round_up(ceil_div(columns, kStreams), kLanes);
    for (Index j = 0; j < share; j += kLanes) {
      for (int s = 0; s < kStreams; ++s) {
        // At the end a run steps back, and repeats rows, so none is ragged.
        Index first = streams.columns_[s] = std::min(s * share + j, columns - streams.count_);
        streams.rows_[s] = streams.reader_.get(row + first, streams.count_);
      }
      for_each_part(count, Math::kInStep, [&](Index t, Index height) {
        streams.run(x + t, height, y + t * stride, stride);
      });
    }
  }

 private:
  using Format = typename Math::Format;
  static constexpr int kStreams = Math::kStreams;

  Streams(const Weight& w, Index row, Index count) : reader_(w, row, kLanes), count_(count) {
    thread_local Scratch<float> scratch;
    Index floats = reader_.spans * kStreams * kLanes;
    scales_ = scratch.get(floats * (kScalesPerBlock<Format> + 1));
    shifts_ = scales_ + floats * kScalesPerBlock<Format>;
  }

  // The rows in hand, with `count` tokens that go in step.
  template <int Tokens = Math::kInStep>
  QMOE_INLINE void run(const Token* x, Index count, float* y, Index stride) {
    if constexpr (Tokens > 1) {
      if (count < Tokens) return run<Tokens - 1>(x, count, y, stride);
    }
    with_scaling<Math>(reader_.weight.scale.data,
                       [&](auto scaled) { dot_rows<scaled, Tokens>(x, y, stride); });
  }

  template <bool Scaled, int Tokens>
  QMOE_NOINLINE void dot_rows(const Token* given, float* y, Index stride) {
    Token x[Tokens];
    std::copy_n(given, Tokens, x);
    Floats dots[Tokens][kStreams][kLanes];
    if (count_ < kLanes) std::memset(dots, 0, sizeof dots);
    for (Index r = 0; r < count_; ++r) {
      RowPointers rows[kStreams];
      QMOE_UNROLL for (int s = 0; s < kStreams; ++s) rows[s] = reader_.below(rows_[s], r);
      Floats sums[Tokens][kStreams] = {};
      if constexpr (Scaled && Math::kStagesScales) {
        reader_.decode_scales(rows, scales_, shifts_);
        if constexpr (kIsInteger<Format>) add_offsets(x, sums);
      }
      Math::template dot_rows<Scaled>(rows, reader_.weight.k, scales_, x, sums);
      QMOE_UNROLL for (int t = 0; t < Tokens; ++t) {
        QMOE_UNROLL for (int s = 0; s < kStreams; ++s) dots[t][s][r] = sums[t][s];
      }
    }
    for (int t = 0; t < Tokens; ++t) {
      for (int s = 0; s < kStreams; ++s) {
        Floats sums = simd::reduce_each<Math::add_sums>(dots[t][s]);
        if constexpr (Math::kGain != 1) sums = simd::mul(sums, simd::splat(Math::kGain));
        simd::store(y + t * stride + columns_[s], sums);
      }
    }
  }

  template <int Tokens>
  QMOE_INLINE void add_offsets(const Token* x, Floats (&sums)[Tokens][kStreams]) const {
    using namespace simd;
    for (Index group = 0; group < reader_.shifted; group += kLanes) {
      QMOE_UNROLL for (int s = 0; s < kStreams; ++s) {
        Floats shifts = load(shifts_ + group * kStreams + s * kLanes);
        QMOE_UNROLL for (int t = 0; t < Tokens; ++t) {
          sums[t][s] = simd::fma(shifts, load(x[t].sums + group), sums[t][s]);
        }
      }
    }
  }

  typename Math::Reader reader_;
  const Index count_;           // of each run's rows in hand
  RowPointers rows_[kStreams];  // the first of them
  Index columns_[kStreams];     // and its place in y
  float *scales_, *shifts_;     // of one row of each run
};

}  // namespace qmoe
