// Weights of any format times float activations. Weights are decoded in registers, or a panel at a
// time.
#pragma once

#include "dequantizer.h"
#include "loops.h"

namespace qmoe {

// Up to kPanel rows of W as a panel, [channel][kPanel], with the channels padded to whole vectors.
// `rows` is room for kLanes of them on their way.
inline void pack_panel(const Weight& w, const Patch& patch, float* rows, float* panel) {
  Index width = round_up(patch.columns, kLanes);
  for (Index first = 0; first < kPanel; first += kLanes) {
    Index count = std::clamp<Index>(patch.rows - first, 0, kLanes);
    dequantize(w, {patch.row + first, count, patch.column, patch.columns}, rows, width);
    std::fill(rows + count * width, rows + kLanes * width, 0.0f);
    transpose_rows(rows, width, panel + first);
  }
}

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
  using Reader = RowReader<Format, false>;

  static constexpr Index kSlot = kBlock / kScalesPerBlock<Format>;
  static constexpr Index kRows = kPanel;
  // Tokens: 12 sums, 2 weights and a broadcast fit in 16 registers.
  static constexpr int kTile = simd::kRegisters == 16 ? 6 : 8;
  static constexpr Index kPanelFrom = 13;  // tokens; measured on Zen 3
  static constexpr int kStreams = kMostStreams, kInStep = 3;
  static constexpr bool kTakesScales = Format::kBits <= 8, kStagesScales = true;
  static constexpr float kGain = gain_of<Format>();
  static QMOE_INLINE Floats add_sums(Floats a, Floats b) { return simd::add(a, b); }

  // Streaming factors the scale out of each slot's sum, which the other cases rule out.
  static bool can_stream(const Weight& w) {
    return w.rounding == DType::f32 && w.row_group == 1 && (w.group % kSlot == 0 || w.group >= w.k);
  }

  // As IntegerMath::dot_rows.
  template <bool Scaled, int Tokens, int Rows>
  static QMOE_INLINE void dot_rows(const RowPointers* w, Index k, const float* scales,
                                   const Token* x, Floats (&sums)[Tokens][Rows]) {
    for (Index first = 0; first < k / kBlock; first += kLanes) {
      Index count = std::min<Index>(k / kBlock - first, kLanes);
      // Formats that go by way of fp16 do so a span at a time. Block by block, the chain of
      // operations is too long for the processor to overlap, and takes half as long again.
      simd::Halves staged[kLanes][Rows];
      if constexpr (kByHalves<Format>) {
        QMOE_ROLLED for (Index i = 0; i < count; ++i) {
          QMOE_UNROLL for (int r = 0; r < Rows; ++r)
              Format::to_halves(w[r].codes + (first + i) * kBlock, staged[i][r]);
        }
      }
      QMOE_ROLLED for (Index i = 0; i < count; ++i) {
        QMOE_UNROLL for (int r = 0; r < Rows; ++r) {
          BlockOfFloats v;
          if constexpr (kByHalves<Format>) {
            simd::load_halves(staged[i][r], v);
          } else {
            decode_block<Format, false>(w[r].codes + (first + i) * bytes_of<Format>(kBlock), v);
          }
          add_block<Scaled>(v, scales + first * kSlots * Rows + i, x, first + i, r, sums);
        }
      }
    }
    if (k % kBlock == 0) return;
    scales += k / kSpan * kLanes * kSlots * Rows + k % kSpan / kBlock;
    QMOE_UNROLL for (int r = 0; r < Rows; ++r) {
      BlockOfFloats v;
      decode_ending(w[r].codes + k / kBlock * bytes_of<Format>(kBlock), k % kBlock, v);
      add_block<Scaled>(v, scales, x, k / kBlock, r, sums);
    }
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

  static void pack(const Reader& reader, Index row, Index all, const Panel& panel) {
    float* rows = panel.values + round_up(panel.k, kLanes) * kPanel;
    pack_panel(reader.weight, {row, all, 0, panel.k}, rows, panel.values);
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

 private:
  static constexpr int kSlots = kScalesPerBlock<Format>;

  // v is that block of row r, and `scales` points to the first row's for it.
  template <bool Scaled, int Tokens, int Rows>
  static QMOE_INLINE void add_block(const BlockOfFloats& v, const float* scales, const Token* x,
                                    Index block, int r, Floats (&sums)[Tokens][Rows]) {
    using namespace simd;
    constexpr int kSlotVectors = kSlot / kLanes;
    QMOE_UNROLL for (int t = 0; t < Tokens; ++t) {
      const float* values = x[t].values + block * kBlock;
      QMOE_UNROLL for (int i = 0; i < kBlockVectors; i += kSlotVectors) {
        Floats dot = mul(v[i], load(values + i * kLanes));
        QMOE_UNROLL for (int n = i + 1; n < i + kSlotVectors; ++n) dot =
            simd::fma(v[n], load(values + n * kLanes), dot);
        const float* scale = scales + (i / kSlotVectors * Rows + r) * kLanes;
        sums[t][r] = Scaled ? simd::fma(dot, splat(*scale), sums[t][r]) : add(sums[t][r], dot);
      }
    }
  }

  // What lies beyond the row may be NaN.
  static QMOE_NOINLINE void decode_ending(const Byte* w, Index count, BlockOfFloats& v) {
    decode_block<Format, false>(w, v);
    for (int i = 0; i < kBlockVectors; ++i) v[i] = simd::keep_first(v[i], count - i * kLanes);
  }
};

}  // namespace qmoe
