// Integer weights times int8 activations: exact within a block, summed in float across blocks.
#pragma once

#include "weights.h"

namespace qmoe {

template <class WeightFormat>
struct IntegerMath {
  using Format = WeightFormat;
  using Code = typename Format::Code;

  static constexpr int kTile = 4;  // 8 sums, 2 weights and a broadcast fit in 16 registers
  static constexpr Index kPanelFrom = Format::kBits == 4 ? 4 : 6;   // tokens; measured on Zen 3
  static constexpr bool kStreamScales = true, kPanelScales = true;  // whether they read the strip's
  static bool can_stream(const Weight&) { return true; }
  static Floats add_sums(Floats a, Floats b) { return simd::add(a, b); }

  // A prepared token. Padding has zero codes, so whatever weights it meets add nothing.
  struct Token {
    Code* codes;
    float* scales;  // one per block
    float* sums;    // of the dequantized activations in each group, for weight offsets
    float* unbias;  // -kBias times the sum of each block's codes

    Token() = default;
    Token(Byte* p, Index blocks)
        : codes(reinterpret_cast<Code*>(p)),
          scales(reinterpret_cast<float*>(codes + blocks * kBlock)),
          sums(scales + blocks),
          unbias(sums + blocks) {}

    static Index bytes(Index blocks) {
      return blocks * (kBlock * sizeof(Code) + 3 * sizeof(float));
    }
  };

  static void prepare(const Weight& w, const float* x, const float* given_scale, Byte* out) {
    using namespace simd;
    Index blocks = padded_blocks(w);
    Token token(out, blocks);
    bool per_token = w.activations == Activations::int8_per_token;
    Floats largest = splat(per_token ? largest_magnitude(x, blocks * kBlock) : 0);
    for (Index b = 0; b < blocks; b += kLanes, x += kSpan) {
      Floats each[kLanes];
      if (!per_token) {
        for (int i = 0; i < kLanes; ++i) each[i] = largest_magnitudes(x + i * kBlock, kBlock);
        largest = reduce_each<max_magnitude>(each);
      }
      DynamicScales rounding(given_scale ? splat(127) : largest);  // 127 leaves codes as they are
      Code* codes = token.codes + b * kBlock;
      for (int i = 0; i < kLanes; ++i) {
        each[i] = splat(0);
        for (Index at = i * kBlock; at < (i + 1) * kBlock; at += kLanes) {
          Floats q = rounding.codes(x + at, i);
          Format::store_codes(codes + at, q);
          each[i] = add(each[i], q);
        }
      }
      Format::arrange(codes);
      Floats scales = given_scale ? splat(*given_scale) : load(rounding.scale);
      Floats totals = reduce_each<add>(each);
      store(token.scales + b, scales);
      store(token.sums + b, mul(totals, scales));
      store(token.unbias + b, mul(totals, splat(-Format::kBias)));
    }
    sum_by_group(w, token.sums);
  }

  // Adds the span that starts at block b of some rows, whose scales lie `blocks` apart. The lanes
  // of a row's sum add up to its dot product.
  template <int Rows>
  static QMOE_INLINE void dot_span(const Byte* const* w, const float* scales, Index blocks,
                                   const Token& x, Index b, Floats (&sums)[Rows]) {
    using namespace simd;
    Floats dots[Rows];
    Format::block_dots(w, x.codes + b * kBlock, dots);
    QMOE_UNROLL for (int r = 0; r < Rows; ++r) {
      if constexpr (Format::kBias) dots[r] = add(dots[r], load(x.unbias + b));
      Floats scale = mul(load(scales + r * blocks + b), load(x.scales + b));
      sums[r] = simd::fma(dots[r], scale, sums[r]);
    }
  }

  // A panel is [block][step][kPanel rows] words of weights, then [block][kPanel rows] scales.
  static constexpr Index kBlockFloats = Format::kSteps * kPanel;
  static Index panel_floats(Index blocks) { return blocks * (kBlockFloats + kPanel); }

  static void pack(const Strip<Format>& strip, float* panel) {
    pack_codes(strip, panel);
    for (Index r = 0; r < kPanel; r += kLanes) {
      transpose_rows(strip.scales(r), strip.blocks, panel + strip.blocks * kBlockFloats + r);
    }
  }

  static void pack_codes(const Strip<Format>& strip, float* panel) {
    for (int v = 0; v < kPanelVectors; ++v) {
      const Byte* rows[kLanes];
      for (int r = 0; r < kLanes; ++r) rows[r] = strip.codes(v * kLanes + r);
      float* to = panel + v * kLanes;
      Index at = 0;
      for (; at + Format::kReadBytes <= strip.row_bytes; at += Format::kReadBytes) {
        to = pack_words(rows, at, to);
      }
      // Tiles run over whole blocks, so the codes are padded that far.
      for (; at < bytes_of<Format>(round_up(strip.weight.k, kBlock)); at += Format::kReadBytes) {
        Byte tails[kLanes][Format::kReadBytes] = {};
        const Byte* padded[kLanes];
        for (int r = 0; r < kLanes; ++r) {
          if (at < strip.row_bytes) std::memcpy(tails[r], rows[r] + at, strip.row_bytes - at);
          padded[r] = tails[r];
        }
        to = pack_words(padded, 0, to);
      }
    }
  }

  template <int Tokens>
  static void tile(const Strip<Format>& strip, const float* panel, const Token* x, float* y,
                   Index stride) {
    using namespace simd;
    const float* scales = panel + strip.blocks * kBlockFloats;
    Floats totals[Tokens][kPanelVectors] = {};
    for (Index b = 0, blocks = ceil_div(strip.weight.k, kBlock); b < blocks; ++b) {
      Ints sums[Tokens][kPanelVectors] = {};
      QMOE_UNROLL for (int step = 0; step < Format::kSteps; ++step, panel += kPanel) {
        Ints w[kPanelVectors];
        QMOE_UNROLL for (int v = 0; v < kPanelVectors; ++v) w[v] = load_ints(panel + v * kLanes);
        QMOE_UNROLL for (int t = 0; t < Tokens; ++t) {
          Ints word = splat_word(x[t].codes + Format::partner(b, step));
          QMOE_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
            sums[t][v] = Format::mac(sums[t][v], w[v], word);
          }
        }
      }
      QMOE_UNROLL for (int t = 0; t < Tokens; ++t) {
        QMOE_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          Floats dots = to_floats(Format::finish(sums[t][v]));
          if constexpr (Format::kBias) dots = add(dots, splat(x[t].unbias[b]));
          Floats scale = mul(load(scales + b * kPanel + v * kLanes), splat(x[t].scales[b]));
          totals[t][v] = simd::fma(dots, scale, totals[t][v]);
        }
      }
    }
    store_tile(totals, y, stride);
  }

 private:
  static QMOE_INLINE float* pack_words(const Byte* const* rows, Index at, float* to) {
    Floats words[kLanes];
    QMOE_UNROLL for (int r = 0; r < kLanes; ++r) {
      words[r] = simd::as_floats(Format::read(rows[r] + at));
    }
    simd::transpose(words);
    QMOE_UNROLL for (Floats word : words) {
      QMOE_UNROLL for (int i = 0; i < Format::kVectorsPerWord; ++i, to += kPanel) {
        simd::store(to, Format::unpack(simd::as_ints(word), i));
      }
    }
    return to;
  }
};

}  // namespace qmoe
