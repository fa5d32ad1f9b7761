// Weights of any format times float activations. Weights are decoded in registers, or a panel at a
// time.
#pragma once

#include "dequantizer.h"

namespace qmoe {

struct FloatToken {
  float* values;
  float* sums;  // one per group, for weight offsets

  FloatToken() = default;
  FloatToken(Byte* p, const Weight& w)
      : values(reinterpret_cast<float*>(p)), sums(values + spans_of(w) * kSpan) {}

  static Index bytes(const Weight& w) { return spans_of(w) * (kSpan + kLanes) * sizeof(float); }

  static void prepare(const Weight& w, const float* x, const float*, Byte* out) {
    Index blocks = spans_of(w) * kLanes;
    FloatToken token(out, w);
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

  static constexpr Index kSlot = kBlock / kScalesPerBlock<Format>;
  static constexpr Index kRows = kPanel;
  // Tokens: 12 sums, 2 weights and a broadcast fit in 16 registers.
  static constexpr int kTile = simd::kRegisters == 16 ? 6 : 8;
  static constexpr Index kPanelFrom = 13;  // tokens; measured on Zen 3
  static constexpr int kStreams = kMostStreams, kInStep = 3;
  static constexpr bool kScaled = kHasScales<Format>;
  static constexpr float kGain = gain_of<Format>();
  static QMOE_INLINE Floats add_sums(Floats a, Floats b) { return simd::add(a, b); }

  // Streaming factors the scale out of each slot's sum, which the other cases rule out.
  static bool can_stream(const Weight& w) {
    return w.rounding == DType::f32 && w.row_group == 1 && (w.group % kSlot == 0 || w.group >= w.k);
  }

  // As IntegerMath::dot_rows.
  template <int Tokens, int Rows>
  static QMOE_INLINE void dot_rows(const RowPointers* w, Index k, const float* scales,
                                   const Token* x, Floats (&sums)[Tokens][Rows]) {
    using namespace simd;
    constexpr int kSlots = kScalesPerBlock<Format>;
    auto add_block = [&](std::size_t b, int r, const BlockOfFloats& v) QMOE_INLINE_LAMBDA {
      const float* scale = scales + (b / kLanes * kSlots * Rows + r) * kLanes + lane_of(b);
      QMOE_UNROLL for (int t = 0; t < Tokens; ++t) {
        const float* values = x[t].values + b * kBlock;
        QMOE_UNROLL for (int slot = 0, i = 0; slot < kSlots; ++slot) {
          Floats dot = mul(v[i], load(values + i * kLanes));
          QMOE_UNROLL for (++i; i % (kSlot / kLanes); ++i) dot =
              simd::fma(v[i], load(values + i * kLanes), dot);
          sums[t][r] = simd::fma(dot, splat(scale[slot * Rows * kLanes]), sums[t][r]);
        }
      }
    };
    Index b = 0;
    for (Index whole = k / kBlock; b < whole;) {
      // Formats that go by way of fp16 do so a span at a time. Block by block, the chain of
      // operations is too long for the processor to overlap, and takes half as long again.
      Index first = b, end = kByHalves<Format> ? std::min(b + kLanes, whole) : whole;
      Halves staged[kLanes][Rows];
      if constexpr (kByHalves<Format>) {
        QMOE_ROLLED for (Index i = first; i < end; ++i) {
          QMOE_UNROLL for (int r = 0; r < Rows; ++r)
              Format::to_halves(w[r].codes + i * kBlock, staged[i - first][r]);
        }
      }
      QMOE_ROLLED for (; b < end; ++b) {
        QMOE_UNROLL for (int r = 0; r < Rows; ++r) {
          BlockOfFloats v;
          if constexpr (kByHalves<Format>) {
            load_halves(staged[b - first][r], v);
          } else {
            decode_block<Format, false>(w[r].codes + b * bytes_of<Format>(kBlock), v);
          }
          add_block(b, r, v);
        }
      }
    }
    if (k % kBlock == 0) return;
    QMOE_UNROLL for (int r = 0; r < Rows; ++r) {
      BlockOfFloats v;
      decode_ending(w[r].codes + b * bytes_of<Format>(kBlock), k % kBlock, v);
      add_block(b, r, v);
    }
  }

  // What lies beyond the row may be NaN.
  static QMOE_NOINLINE void decode_ending(const Byte* w, Index count, BlockOfFloats& v) {
    decode_block<Format, false>(w, v);
    for (int i = 0; i < kBlockVectors; ++i) v[i] = simd::keep_first(v[i], count - i * kLanes);
  }

  // A panel is [channel][kPanel rows] of W, then room for kLanes rows on their way into it.
  struct Panel {
    float* values;
    Index k;
  };

  static Panel panel_for(const Weight& w) {
    thread_local Scratch<float> scratch;
    return {scratch.get(round_up(w.k, kLanes) * (kPanel + kLanes)), w.k};
  }

  static void pack(const RowReader<Format>& reader, Index row, Index all, const Panel& panel) {
    Index width = round_up(panel.k, kLanes);
    float* rows = panel.values + width * kPanel;
    for (Index first = 0; first < kPanel; first += kLanes) {
      Index count = std::clamp<Index>(all - first, 0, kLanes);
      dequantize(reader.weight, {row + first, count, 0, panel.k}, rows, width);
      std::fill(rows + count * width, rows + kLanes * width, 0.0f);
      transpose_rows(rows, width, panel.values + first);
    }
  }

  template <int Tokens>
  static QMOE_NOINLINE void tile(const Panel& panel, const Token* x, float* y, Index stride,
                                 Lookahead next) {
    simd::prefetch_range(next.from, 0, next.step * ceil_div(panel.k, kBlock));
    const float* rows[Tokens];
    QMOE_UNROLL for (int t = 0; t < Tokens; ++t) rows[t] = x[t].values;
    Floats totals[Tokens][kPanelVectors] = {};
    outer_products(panel.values, kPanel, rows, 1, panel.k, totals);
    store_tile(totals, y, stride);
  }
};

}  // namespace qmoe
