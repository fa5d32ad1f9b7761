// Integer weights times int8 activations: exact within a slot, summed in float across slots.
#pragma once

#include "integer_token.h"
#include "loops.h"

namespace qmoe {

// A panel of other than kPanelVectors is for weights without scales or offsets.
template <class WeightFormat, int Vectors = kPanelVectors>
struct IntegerMath {
  using Format = WeightFormat;
  using Kind = Products<Format>;
  using Token = IntegerToken<Format>;
  using Reader = RowReader<Format, true>;

  static constexpr Index kRows = Vectors * kLanes;  // of a panel
  // Tokens. With 16 registers the totals wait in memory, and only narrow sums leave room for 12.
  static constexpr int kTile = (simd::kRegisters > 16 || Kind::kNarrow ? 12 : 8) / Vectors;
  // Nibbles take so much arithmetic that the processor sees too few loads ahead, unless they are
  // prefetched. Two runs then do better than four. All these were measured on Zen 3.
  static constexpr int kStreams = Format::kBits <= 4 ? 2 : kMostStreams;
  static constexpr Index kAhead = Format::kBits <= 4 ? 1024 : 0;  // bytes
  static constexpr int kInStep = 4;           // tokens that share the unpacking of a streamed row
  static constexpr Index kPanelFrom = 5;      // tokens
  static constexpr bool kTakesScales = true;  // whether the loops can apply scales by group
  // Whether a streamed row's scales are decoded ahead of it. A table's are cheaper in place.
  static constexpr bool kStagesScales = !kIsTable<Format>;
  // Narrow sums have to be multiplied to be widened, and might as well be so by their scales.
  static constexpr bool kScalesAsInts = !kStagesScales && Kind::kNarrow && Kind::kSlots == 1;
  // What the sums of dot_rows() have yet to be multiplied by.
  static constexpr float kGain = kScalesAsInts ? 1.0f / 256 : 1;
  static bool can_stream(const Weight&) { return true; }
  static QMOE_INLINE Floats add_sums(Floats a, Floats b) { return simd::add(a, b); }

  // Adds the products of x[t] and the k channels at w[r] to sums[t][r], whose lanes have yet to be
  // added up. `scales` are as RowReader::decode_scales() gives them.
  template <bool Scaled, int Tokens, int Rows>
  static QMOE_INLINE void dot_rows(const RowPointers* w, Index k, const float* scales,
                                   const Token* x, Floats (&sums)[Tokens][Rows]) {
    using namespace simd;
    // Several sums end together, since one chain of operations would leave the processor idle.
    constexpr int kTogether = Tokens * kSlots == 1 ? Rows : Tokens * kSlots == 2 ? 2 : 1;
    for (Index span = 0; span * kSpan < k; ++span, scales += kScales * Rows * kLanes) {
      QMOE_UNROLL for (int r = 0; kAhead && r < Rows; ++r) {
        QMOE_UNROLL for (int i = 0; i < kSpanBytes; i += kCacheLine)
            prefetch(w[r].codes, span * kSpanBytes + kAhead + i);
      }
      QMOE_UNROLL for (int first = 0; first < Rows; first += kTogether) {
        Ints dots[kTogether][Tokens][kSlots];
        if constexpr (Tokens * kSlots == 1 && Format::kBits >= 4) {
          dot_span_alone(w, span, x[0].spans[span], dots);
        } else {
          QMOE_UNROLL for (int r = 0; r < kTogether; ++r)
              dot_span(w[first + r].codes, span, x, dots[r]);
        }
        QMOE_UNROLL for (int r = first; r < first + kTogether; ++r) {
          QMOE_UNROLL for (int t = 0; t < Tokens; ++t) {
            QMOE_UNROLL for (int slot = 0; slot < kScales; ++slot) {
              Floats scale = load(x[t].spans[span].scales);
              Ints dot = dots[r - first][t][slot];
              if constexpr (kScalesAsInts) {
                dot = dot_int16(splat_int(0), dot, dealt_pairs(w[r], span));
              } else {
                dot = widened(dot);
                if constexpr (kSlots > kScales) dot = add(dot, widened(dots[r - first][t][1]));
                if constexpr (!kStagesScales) scale = mul(scale, dealt_scales(w[r], span));
              }
              if constexpr (Scaled && kStagesScales) {
                scale = mul(scale, load(scales + (slot * Rows + r) * kLanes));
              }
              sums[t][r] = simd::fma(to_floats(dot), scale, sums[t][r]);
            }
          }
        }
      }
    }
  }

  // A panel has a row in each lane: [word][kRows] of weights, [slot][kRows] of scales, and
  // [group][kRows] of what the offsets add.
  struct Panel {
    float *words, *scales, *shifts;
    Index blocks, groups;
  };

  static Panel panel_for(const Weight& w) {
    thread_local Scratch<float> scratch;
    Index floats = spans_of(w) * kLanes * kRows;
    float* words = scratch.get(floats * (kBlockWords + kScales + 1));
    float* scales = words + floats * kBlockWords;
    return {words, w.scale.data ? scales : nullptr, scales + floats * kScales,
            ceil_div(w.k, kBlock), w.offset.data ? groups_per_row(w) : 0};
  }

  // A short panel repeats its last row, so no loop needs a ragged edge.
  static void pack(Reader& reader, Index row, Index count, const Panel& panel) {
    RowPointers top = reader.get(row, count);
    for (Index first = 0; first < kRows; first += kLanes) {
      RowPointers rows[kLanes];
      for (int r = 0; r < kLanes; ++r) rows[r] = reader.below(top, std::min(first + r, count - 1));
      float* to = panel.words + first;
      for (Index at = 0; at < bytes_of<Format>(panel.blocks * kBlock); at += kPackBytes) {
        to = pack_words(rows, at, to);
      }
      if (panel.scales) pack_scales(reader, rows, first, panel);
    }
  }

  template <int Tokens>
  static void tile(const Panel& panel, const Token* x, float* y, Index stride, Lookahead next) {
    with_scaling<IntegerMath>(
        panel.scales, [&](auto scaled) { run_tile<Tokens, scaled>(panel, x, y, stride, next); });
    if (panel.groups) add_offsets<Tokens>(panel, x, y, stride);
  }

 protected:
  // The products of the panel's next Words words with each token's.
  template <int Words, Index MasksAt, int Tokens>
  static QMOE_INLINE void add_words(const float* words, const Byte* const (&codes)[Tokens],
                                    Ints (&sums)[Tokens][Vectors]) {
    using namespace simd;
    QMOE_UNROLL for (int word = 0; word < Words; ++word, words += kRows) {
      Ints w[Vectors];
      QMOE_UNROLL for (int v = 0; v < Vectors; ++v) w[v] = load_ints(words + v * kLanes);
      QMOE_UNROLL for (int t = 0; t < Tokens; ++t) {
        QMOE_UNROLL for (int v = 0; v < Vectors; ++v) {
          sums[t][v] = Kind::template mac<splat_word, MasksAt>(sums[t][v], w[v],
                                                               codes[t] + Kind::place_of(word));
        }
      }
    }
  }

 private:
  static constexpr int kSlots = Token::kSlots, kSlotWords = Token::kSlotWords;
  static constexpr int kScales = kScalesPerBlock<Format>;
  static constexpr int kStored = Format::kBits;  // words of a block, and so vectors of a span
  static constexpr Index kSpanBytes = bytes_of<Format>(kSpan);
  static constexpr Index kPackBytes = (Format::kBits == 3 ? 3 : 1) * simd::kVectorBytes;

  // A span's int8 scales, each in the lane of its block. This reads 16 bytes.
  static QMOE_INLINE Floats dealt_scales(const RowPointers& row, Index span) {
    using namespace simd;
    static constexpr auto kPlaces = by_lane([](int lane) { return Kind::dealt_to(lane) << 24; });
    return to_floats(shift_right<24>(
        shuffle_bytes(splat_quad(row.scales + span * kLanes), load_ints(kPlaces.data()))));
  }

  // The same times 256, as pairs of int16, whose products with narrow sums just fit an int32. Only
  // x86 has such sums, and there a place with its top bit set gives a zero.
  static QMOE_INLINE Ints dealt_pairs(const RowPointers& row, Index span) {
    using namespace simd;
    static constexpr auto kPlaces =
        by_lane([](int lane) { return (Kind::dealt_to(lane) << 8 | 0x80) * 0x10001; });
    return shuffle_bytes(splat_quad(row.scales + span * kLanes), load_ints(kPlaces.data()));
  }

  // The integer sums of one span of the row at w, with a lane for each block.
  template <int Tokens>
  static QMOE_INLINE void dot_span(const Byte* w, Index span, const Token* x,
                                   Ints (&dots)[Tokens][kSlots]) {
    using namespace simd;
    Ints stored[kStored];
    Kind::read_dealt(w + span * kSpanBytes, stored);
    QMOE_UNROLL for (int i = 0; i < kBlockWords; ++i) {
      Ints word = Kind::unpack(stored, i);
      QMOE_UNROLL for (int t = 0; t < Tokens; ++t) {
        const auto& token = x[t].spans[span];
        Ints& sum = dots[t][i / kSlotWords];
        if (i % kSlotWords == 0) sum = load_ints(token.unbias[i / kSlotWords]);
        sum = Kind::template mac<load_ints>(sum, word, token.codes + i * kVectorBytes);
      }
    }
  }

  // The same for some rows and a lone token, which has nobody to share the dealing of weights with.
  // Adding up its products across the lanes takes less.
  template <int Rows>
  static QMOE_INLINE void dot_span_alone(const RowPointers* w, Index span,
                                         const typename Token::Span& x, Ints (&dots)[Rows][1][1]) {
    using namespace simd;
    Ints quads[4][Rows];
    QMOE_UNROLL for (int i = 0; i < 4; ++i) {
      QMOE_UNROLL for (int r = 0; r < Rows; ++r) {
        const Byte* codes = w[r].codes + span * kSpanBytes + i * kSpanBytes / 4;
        quads[i][r] = Kind::quads(codes, x.undealt + i * kSpan / 4);
      }
      QMOE_UNROLL for (int r = 0; r < Rows; ++r) {
        if (i % 2) quads[i][r] = in_order(add_lanes<Kind::kNarrow>(quads[i - 1][r], quads[i][r]));
      }
    }
    QMOE_UNROLL for (int r = 0; r < Rows; ++r) {
      Ints sums = add_lanes<Kind::kNarrow>(quads[1][r], quads[3][r]);
      dots[r][0][0] = simd::add_sums<Kind::kNarrow>(sums, load_ints(x.unbias[0]));
    }
  }

  template <int Tokens, bool Scaled>
  static QMOE_NOINLINE void run_tile(const Panel& panel, const Token* x, float* y, Index stride,
                                     Lookahead next) {
    using namespace simd;
    Floats totals[Tokens][Vectors] = {};
    const float *words = panel.words, *scales = panel.scales;
    const typename Token::Block* tokens[Tokens];
    QMOE_UNROLL for (int t = 0; t < Tokens; ++t) tokens[t] = x[t].blocks;
    for (Index b = 0, blocks = panel.blocks; b < blocks; ++b) {
      next.fetch();
      QMOE_UNROLL for (int slot = 0; slot < kSlots; ++slot, words += kSlotWords * kRows) {
        Ints sums[Tokens][Vectors];
        const Byte* codes[Tokens];
        QMOE_UNROLL for (int t = 0; t < Tokens; ++t) {
          codes[t] = tokens[t][b].codes + Kind::place_of(slot * kSlotWords);
          QMOE_UNROLL for (Ints& sum : sums[t]) sum = splat_int(tokens[t][b].unbias[slot]);
        }
        add_words<kSlotWords, kBlock>(words, codes, sums);
        QMOE_UNROLL for (int t = 0; t < Tokens; ++t) {
          QMOE_UNROLL for (int v = 0; v < Vectors; ++v) {
            Floats scale = splat(tokens[t][b].scale);
            if constexpr (Scaled) scale = mul(scale, load(scales + v * kLanes));
            totals[t][v] = simd::fma(to_floats(widened(sums[t][v])), scale, totals[t][v]);
          }
        }
        if (Scaled && slot >= kSlots - kScales) scales += kRows;
      }
    }
    store_tile(totals, y, stride);
  }

  template <int Tokens>
  static QMOE_NOINLINE void add_offsets(const Panel& panel, const Token* x, float* y,
                                        Index stride) {
    const float* group_sums[Tokens];
    QMOE_UNROLL for (int t = 0; t < Tokens; ++t) group_sums[t] = x[t].sums;
    Floats totals[Tokens][Vectors];
    load_tile(y, stride, totals);
    outer_products(panel.shifts, kRows, group_sums, 1, panel.groups, totals);
    store_tile(totals, y, stride);
  }

  static QMOE_INLINE Ints widened(Ints sums) {
    if constexpr (Kind::kNarrow) return simd::widen_sums(sums);
    return sums;
  }

  // Takes kPackBytes of each row, which are whole blocks.
  static QMOE_INLINE float* pack_words(const RowPointers* rows, Index at, float* to) {
    using namespace simd;
    constexpr int kVectors = kPackBytes / kVectorBytes;
    Floats words[kVectors][kLanes];
    QMOE_UNROLL for (int v = 0; v < kVectors; ++v) {
      QMOE_UNROLL for (int r = 0; r < kLanes; ++r) {
        words[v][r] = as_floats(Kind::read(rows[r].codes + at + v * kVectorBytes));
      }
      transpose(words[v]);
    }
    QMOE_UNROLL for (int first = 0; first < kVectors * kLanes; first += kStored) {
      Ints block[kStored];
      QMOE_UNROLL for (int i = first; i < first + kStored; ++i) {
        block[i - first] = as_ints(words[i / kLanes][i % kLanes]);
      }
      QMOE_UNROLL for (int i = 0; i < kBlockWords; ++i, to += kRows) {
        store(to, Kind::unpack(block, i));
      }
    }
    return to;
  }

  // For the kLanes rows from `first` on.
  static void pack_scales(const Reader& reader, const RowPointers (&rows)[kLanes], Index first,
                          const Panel& panel) {
    thread_local Scratch<float> scratch;
    Index padded = round_up(panel.blocks, kLanes);
    float* scales = scratch.get(padded * (kScales + 1) * kLanes);
    float* shifts = scales + padded * kScales * kLanes;
    reader.decode_scales(rows, scales, shifts);
    for (Index i = 0; i < padded / kLanes * kScales; ++i) {
      Floats v[kLanes];
      QMOE_UNROLL for (int r = 0; r < kLanes; ++r) v[r] =
          simd::load(scales + (i * kLanes + r) * kLanes);
      simd::transpose(v);
      float* to = panel.scales + (i / kScales * kScales * kLanes + i % kScales) * kRows + first;
      QMOE_UNROLL for (int lane = 0; lane < kLanes; ++lane)
          simd::store(to + block_in(lane) * kScales * kRows, v[lane]);
    }
    for (Index i = 0; i < panel.groups; i += kLanes) {
      transpose_rows(shifts + i * kLanes, kLanes, panel.shifts + i * kRows + first);
    }
  }
};

}  // namespace qmoe
