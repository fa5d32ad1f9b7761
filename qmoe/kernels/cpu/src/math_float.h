// Weights of any format times float activations. Weights are decoded in registers, or a panel at a
// time.
#pragma once

#include "dequantizer.h"

namespace qmoe {

template <class WeightFormat>
struct FloatMath {
  using Format = WeightFormat;

  static constexpr Index kSlot = Strip<Format>::kSlot;
  static constexpr int kTile = 6;         // 12 sums, 2 weights and a broadcast fit in 16 registers
  static constexpr Index kPanelFrom = 8;  // tokens; measured on Zen 3
  static constexpr bool kStreamScales = true, kPanelScales = false;
  static Floats add_sums(Floats a, Floats b) { return simd::add(a, b); }

  // Streaming factors the scale out of each slot's sum, which the other cases rule out.
  static bool can_stream(const Weight& w) {
    return w.rounding == DType::f32 && w.row_group == 1 && (w.group % kSlot == 0 || w.group >= w.k);
  }

  struct Token {
    float* values;
    float* sums;  // one per group, for weight offsets

    Token() = default;
    Token(Byte* p, Index blocks)
        : values(reinterpret_cast<float*>(p)), sums(values + blocks * kBlock) {}

    static Index bytes(Index blocks) { return blocks * (kBlock + 1) * sizeof(float); }
  };

  static void prepare(const Weight& w, const float* x, const float*, Byte* out) {
    Index blocks = padded_blocks(w);
    Token token(out, blocks);
    std::copy_n(x, blocks * kBlock, token.values);
    for (Index b = 0; w.offset.data && b < blocks; ++b) {
      Floats sum = simd::splat(0);
      for (Index i = 0; i < kBlock; i += kLanes, x += kLanes) sum = simd::add(sum, simd::load(x));
      token.sums[b] = simd::reduce<simd::add>(sum);
    }
    sum_by_group(w, token.sums);
  }

  // As IntegerMath::dot_span.
  template <int Rows>
  static QMOE_INLINE void dot_span(const Byte* const* w, const float* scales, Index blocks,
                                   const Token& x, Index b, Floats (&sums)[Rows]) {
    using namespace simd;
    for (Index slot = 0; slot < kSpan / kSlot; ++slot) {
      Floats dots[Rows] = {};
      QMOE_UNROLL for (Index i = 0; i < kSlot; i += kLanes) {
        Floats values = load(x.values + b * kBlock + slot * kSlot + i);
        Index at = slot * bytes_of<Format>(kSlot) + bytes_of<Format>(i);
        QMOE_UNROLL for (int r = 0; r < Rows; ++r) {
          dots[r] = simd::fma(Format::decode(w[r] + at), values, dots[r]);
        }
      }
      QMOE_UNROLL for (int r = 0; r < Rows; ++r) {
        float scale = scales[(r * blocks + b) * kScalesPerBlock<Format> + slot];
        sums[r] = simd::fma(dots[r], splat(scale), sums[r]);
      }
    }
  }

  // A panel is [channel][kPanel rows] of W, then room for kLanes rows on their way into it.
  static Index panel_floats(Index blocks) { return blocks * kBlock * (kPanel + kLanes); }

  static void pack(const Strip<Format>& strip, float* panel) {
    Index width = round_up(strip.weight.k, kLanes);
    float* rows = panel + width * kPanel;
    for (Index first = 0; first < kPanel; first += kLanes) {
      Index count = strip.row(first + kLanes - 1) - strip.row(first) + 1;
      dequantize(strip.weight, {strip.row(first), count, 0, strip.weight.k}, rows, width);
      std::fill(rows + count * width, rows + kLanes * width, 0.0f);
      transpose_rows(rows, width, panel + first);
    }
  }

  template <int Tokens>
  static void tile(const Strip<Format>& strip, const float* panel, const Token* x, float* y,
                   Index stride) {
    const float* rows[Tokens];
    QMOE_UNROLL for (int t = 0; t < Tokens; ++t) rows[t] = x[t].values;
    Floats totals[Tokens][kPanelVectors] = {};
    outer_products(panel, kPanel, rows, 1, strip.weight.k, totals);
    store_tile(totals, y, stride);
  }
};

}  // namespace qmoe
