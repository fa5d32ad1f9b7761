// int8 weights with a scale per output, times int8 activations with a scale per token. Nothing has
// to be scaled on the way, so the whole sum is an exact int32. The loops keep its bits in their
// floats, and scale_sums() converts them.
#pragma once

#include "math_integer.h"

namespace qmoe {

struct ExactMath : IntegerMath<Int8> {
  using Token = ExactToken<false>;
  static constexpr int kInStep = 2;
  static constexpr Index kPanelFrom = 6;
  static constexpr bool kTakesScales = false;
  static constexpr Index kDeepest = (Index{1} << 17) - 1;  // products of up to 2^14 fit an int32

  static QMOE_INLINE Floats add_sums(Floats a, Floats b) {
    return simd::as_floats(simd::add(simd::as_ints(a), simd::as_ints(b)));
  }

  template <bool, int Tokens, int Rows>
  static QMOE_INLINE void dot_rows(const RowPointers* w, Index k, const float*, const Token* x,
                                   Floats (&sums)[Tokens][Rows]) {
    using namespace simd;
    for (std::size_t at = 0; at < std::size_t(k); at += kVectorBytes) {
      std::size_t place = at / kSpan * Token::kSpanBytes + at % kSpan;
      QMOE_UNROLL for (int r = 0; r < Rows; ++r) {
        Ints word = Kind::read(w[r].codes + at);
        QMOE_UNROLL for (int t = 0; t < Tokens; ++t) {
          sums[t][r] =
              as_floats(Kind::mac<load_ints>(as_ints(sums[t][r]), word, x[t].codes + place));
        }
      }
    }
  }

  template <int Tokens>
  static QMOE_NOINLINE void tile(const Panel panel, const Token* x, float* y, Index stride,
                                 Lookahead next) {
    Ints sums[Tokens][kPanelVectors] = {};
    for (std::size_t b = 0; b < std::size_t(panel.blocks); ++b) {
      next.fetch();
      const Byte* codes[Tokens];
      QMOE_UNROLL for (int t = 0; t < Tokens; ++t) {
        codes[t] = x[t].codes + b / kLanes * Token::kSpanBytes + b % kLanes * kBlock;
      }
      add_words<kBlockWords, kSpan>(panel.words + b * kBlockWords * kRows, codes, sums);
    }
    store_tile(sums, y, stride);
  }

  // y = (sum + bias) * scale * the token's scale, for the outputs from `first` on. Scale and bias
  // have an entry per output of the whole stack, or are absent. An absent scale of type int32 asks
  // for sum + bias as it is, in the bits of y.
  template <class AnyToken>
  static void scale_sums(Array scale, Array bias, Index first, Index columns, const AnyToken* x,
                         Index count, float* y, Index stride) {
    using namespace simd;
    thread_local Scratch<float> scratch;
    Index padded = round_up(columns, kLanes);
    float* scales = scratch.get(padded);
    scale.data ? read(scale, first, columns, scales) : std::fill(scales, scales + padded, 1.0f);
    std::vector<Index> biases = read_indices(bias, first, bias.data ? columns : 0);
    bool raw = !scale.data && scale.dtype == DType::int32;

    for (Index t = 0; t < count; ++t, y += stride) {
      // The excess may have wrapped the sums around; taking it off wraps them back.
      Ints unbias = splat_int(std::int32_t(x[t].ending->unbias));
      for (Index j = 0; j < padded; j += kLanes) store(y + j, add(load_ints(y + j), unbias));
      for (Index j = 0; j < Index(biases.size()); ++j) {
        std::int32_t sum;
        std::memcpy(&sum, y + j, sizeof sum);
        y[j] = float(sum + biases[j]);
        sum = std::int32_t(sum + biases[j]);
        if (raw) std::memcpy(y + j, &sum, sizeof sum);
      }
      if (raw) continue;
      Floats token_scale = splat(x[t].ending->scale);
      for (Index j = 0; j < padded; j += kLanes) {
        Floats sums = bias.data ? load(y + j) : to_floats(load_ints(y + j));
        store(y + j, mul(mul(sums, load(scales + j)), token_scale));
      }
    }
  }
};

}  // namespace qmoe
