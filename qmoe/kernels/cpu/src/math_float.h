// Weights of any format times float activations. Weights are decoded in registers, or a panel at a
// time.
#pragma once

#include "dequantizer.h"

namespace qmoe {

struct FloatToken {
  float* values;
  float* sums;  // one per group, for weight offsets

  FloatToken() = default;
  FloatToken(Byte* p, Index blocks)
      : values(reinterpret_cast<float*>(p)), sums(values + blocks * kBlock) {}

  static Index bytes(Index blocks) { return blocks * (kBlock + 1) * sizeof(float); }

  static void prepare(const Weight& w, const float* x, const float*, Byte* out) {
    Index blocks = padded_blocks(w);
    FloatToken token(out, blocks);
    std::copy_n(x, blocks * kBlock, token.values);
    for (Index b = 0; w.offset.data && b < blocks; ++b) {
      Floats sum = simd::splat(0);
      for (Index i = 0; i < kBlock; i += kLanes, x += kLanes) sum = simd::add(sum, simd::load(x));
      token.sums[b] = simd::reduce<simd::add>(sum);
    }
    sum_by_group(w, token.sums);
  }
};

template <class WeightFormat>
struct FloatMath {
  using Format = WeightFormat;
  using Token = FloatToken;

  static constexpr Index kSlot = Strip<Format>::kSlot;
  static constexpr Index kRows = kPanel;
  // Tokens: 12 sums, 2 weights and a broadcast fit in 16 registers.
  static constexpr int kTile = simd::kRegisters == 16 ? 6 : 8;
  static constexpr Index kPanelFrom = kByBlocks<Format> ? 6 : 10;  // tokens; measured on Zen 3
  static constexpr bool kPanelScales = false, kHalfScales = false;
  static QMOE_INLINE Floats add_sums(Floats a, Floats b) { return simd::add(a, b); }

  // Streaming factors the scale out of each slot's sum, which the other cases rule out.
  static bool can_stream(const Weight& w) {
    return w.rounding == DType::f32 && w.row_group == 1 && (w.group % kSlot == 0 || w.group >= w.k);
  }

  // As IntegerMath::dot_span, but the sums have yet to be multiplied by gain_of<Format>().
  template <class Scale, int Rows>
  static QMOE_INLINE void dot_span(const Byte* const* w, const Byte* const* scales, const Token& x,
                                   Index b, Index blocks, Floats (&sums)[Rows]) {
    using namespace simd;
    constexpr int kSlotVectors = kSlot / kLanes;
    const float* values = x.values + b * kBlock;
    for (Index block = 0; block < blocks; ++block, values += kBlock) {
      QMOE_UNROLL for (int r = 0; r < Rows; ++r) {
        BlockOfFloats v;
        decode_block<Format, false>(w[r] + block * bytes_of<Format>(kBlock), v);
        QMOE_UNROLL for (int i = 0; i < kBlockVectors; i += kSlotVectors) {
          Floats dot = mul(v[i], load(values + i * kLanes));
          QMOE_UNROLL for (int n = i + 1; n < i + kSlotVectors; ++n) {
            dot = simd::fma(v[n], load(values + n * kLanes), dot);
          }
          if constexpr (Scale::kBits == 0) {
            sums[r] = add(sums[r], dot);
          } else {
            Index slot = block * kScalesPerBlock<Format> + i / kSlotVectors;
            sums[r] = simd::fma(dot, as_floats(splat_word(scales[r] + 4 * slot)), sums[r]);
          }
        }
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
  static QMOE_NOINLINE void tile(const Strip<Format>& strip, const float* panel, const Token* x,
                                 float* y, Index stride, Lookahead next) {
    simd::prefetch_range(next.from, 0, next.step * ceil_div(strip.weight.k, kBlock));
    const float* rows[Tokens];
    QMOE_UNROLL for (int t = 0; t < Tokens; ++t) rows[t] = x[t].values;
    Floats totals[Tokens][kPanelVectors] = {};
    outer_products(panel, kPanel, rows, 1, strip.weight.k, totals);
    store_tile(totals, y, stride);
  }
};

}  // namespace qmoe
