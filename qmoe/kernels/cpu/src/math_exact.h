// int8 weights with a scale per output, times int8 activations with a scale per token. Nothing has
// to be scaled on the way, so the whole sum is an exact int32. The loops keep its bits in their
// floats, and scale_sums() converts them.
#pragma once

#include "math_integer.h"

namespace qmoe {

struct ExactMath : IntegerMath<Int8> {
  static constexpr int kTile = 6;  // 12 sums, 2 weights, a broadcast and a product
  static constexpr bool kStreamScales = false, kPanelScales = false;
  static constexpr Index kDeepest = (Index{1} << 17) - 1;  // products of up to 2^14 fit an int32

  static Floats add_sums(Floats a, Floats b) {
    return simd::as_floats(simd::add(simd::as_ints(a), simd::as_ints(b)));
  }

  template <int Rows>
  static QMOE_INLINE void dot_span(const Byte* const* w, const float*, Index, const Token& x,
                                   Index b, Floats (&sums)[Rows]) {
    using namespace simd;
    QMOE_UNROLL for (Index i = 0; i < kSpan; i += 2 * kLanes) {
      Floats codes = load(x.codes + b * kBlock + i);
      QMOE_UNROLL for (int r = 0; r < Rows; ++r) {
        sums[r] = add_pair_products(as_floats(widen_int8(w[r] + i)), codes, sums[r]);
      }
    }
  }

  static void pack(const Strip<Int8>& strip, float* panel) { pack_codes(strip, panel); }

  template <int Tokens>
  static void tile(const Strip<Int8>& strip, const float* panel, const Token* x, float* y,
                   Index stride) {
    const float* rows[Tokens];
    QMOE_UNROLL for (int t = 0; t < Tokens; ++t) rows[t] = words(x[t]);
    Floats sums[Tokens][kPanelVectors] = {};
    outer_products<add_pair_products>(panel, kPanel, rows, 1, ceil_div(strip.weight.k, 2), sums);
    store_tile(sums, y, stride);
  }

  static const float* words(const Token& x) { return reinterpret_cast<const float*>(x.codes); }

  // y = (sum + bias) * scale * the token's scale, for the outputs from `first` on. Scale and bias
  // have an entry per output of the whole stack, or are absent.
  static void scale_sums(Array scale, Array bias, Index first, Index columns, const Token* x,
                         Index count, float* y, Index stride) {
    using namespace simd;
    thread_local Scratch<float> scratch;
    Index padded = round_up(columns, kLanes);
    float* scales = scratch.get(padded);
    scale.data ? read(scale, first, columns, scales) : std::fill(scales, scales + padded, 1.0f);
    std::vector<Index> biases = read_indices(bias, first, bias.data ? columns : 0);

    for (Index t = 0; t < count; ++t, y += stride) {
      for (Index j = 0; j < Index(biases.size()); ++j) {
        std::int32_t sum;
        std::memcpy(&sum, y + j, sizeof sum);
        y[j] = float(sum + biases[j]);
      }
      Floats token_scale = splat(x[t].scales[0]);
      for (Index j = 0; j < padded; j += kLanes) {
        Floats sums = bias.data ? load(y + j) : to_floats(load_ints(y + j));
        store(y + j, mul(mul(sums, load(scales + j)), token_scale));
      }
    }
  }
};

}  // namespace qmoe
