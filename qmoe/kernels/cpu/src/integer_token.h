// Tokens as int8 codes, laid out for the loop that will read them. Padding has zero codes, so
// whatever weights it meets add nothing.
#pragma once

#include "products.h"
#include "weights.h"

namespace qmoe {

// Rounds x and calls take(span, codes, scales), with a scale for each of the span's blocks. With a
// given scale, x holds codes already. `sums`, if not null, gets each block's sum of rounded values.
template <class Take>
QMOE_INLINE void round_spans(const Weight& w, const float* x, const float* given_scale, float* sums,
                             const Take& take) {
  using namespace simd;
  bool per_token = w.activations == Activations::int8_per_token;
  Floats largest = splat(per_token ? largest_magnitude(x, spans_of(w) * kSpan) : 0);
  for (Index span = 0; span < spans_of(w); ++span, x += kSpan) {
    Floats each[kLanes];
    if (!per_token) {
      for (int i = 0; i < kLanes; ++i) each[i] = largest_magnitudes(x + i * kBlock, kBlock);
      largest = reduce_each<max_magnitude>(each);
    }
    DynamicScales rounding(given_scale ? splat(127) : largest);  // 127 leaves codes as they are
    std::int8_t codes[kSpan];
    for (int i = 0; i < kLanes; ++i) {
      each[i] = splat(0);
      QMOE_UNROLL for (Index at = i * kBlock; at < (i + 1) * kBlock; at += kLanes) {
        Floats q = rounding.codes(x + at, i);
        store_int8(codes + at, to_ints(q));
        each[i] = add(each[i], q);
      }
    }
    Floats scales = given_scale ? splat(*given_scale) : load(rounding.scale);
    if (sums) store(sums + span * kLanes, mul(reduce_each<add>(each), scales));
    take(span, codes, scales);
  }
}

// For sums that are scaled block by block. A token is small beside the weights that it meets, so it
// is laid out for each of the loops.
template <class Format>
struct IntegerToken {
  using Kind = Products<Format>;
  static constexpr int kSlots = Kind::kSlots, kSlotWords = kBlockWords / kSlots;

  // For streams. All but the last have a block in each lane.
  struct Span {
    Byte codes[kSpan * Kind::kCodeBytes];
    float scales[kLanes];
    std::int32_t unbias[kSlots][kLanes];
    Byte undealt[kSpan * Kind::kCodeBytes];
  };

  // For tiles.
  struct Block {
    Byte codes[kBlock * Kind::kCodeBytes];
    std::int32_t unbias[kSlots];
    float scale;
  };

  Span* spans;
  float* sums;  // of the rounded activations in each group, for weight offsets
  Block* blocks;

  IntegerToken() = default;
  IntegerToken(Byte* p, const Weight& w)
      : spans(reinterpret_cast<Span*>(p)),
        sums(reinterpret_cast<float*>(spans + spans_of(w))),
        blocks(reinterpret_cast<Block*>(sums + spans_of(w) * kLanes)) {}

  static Index bytes(const Weight& w) {
    return spans_of(w) * (sizeof(Span) + kLanes * (sizeof(float) + sizeof(Block)));
  }

  static void prepare(const Weight& w, const float* x, const float* given_scale, Byte* out) {
    using namespace simd;
    IntegerToken token(out, w);
    auto take = [&](Index i, const std::int8_t* codes, Floats scales) {
      Span& span = token.spans[i];
      Ints words[kBlockWords];
      QMOE_UNROLL for (int j = 0; j < kBlockWords; ++j) {
        words[j] = Kind::order(load_ints(codes + j * kVectorBytes));
      }
      Kind::arrange_undealt(words, span.undealt);
      deal_blocks(words);
      Kind::arrange(words, span.codes);
      store(span.scales, mul(permute(scales, load_ints(kBlockOrder.data())), splat(Kind::kUnit)));
      QMOE_UNROLL for (int slot = 0; slot < kSlots; ++slot) {
        const Byte* first = span.codes + slot * kSlotWords * kVectorBytes;
        store(span.unbias[slot], unbias_of<Kind>(first, kSlotWords));
      }
      QMOE_UNROLL for (int b = 0; b < kLanes; ++b) {
        Block& block = token.blocks[i * kLanes + b];
        Kind::copy_block(span.undealt, b, block.codes);
        for (int slot = 0; slot < kSlots; ++slot)
          block.unbias[slot] = span.unbias[slot][lane_of(b)];
        block.scale = span.scales[lane_of(b)];
      }
      if constexpr (Format::kBits < 4) redeal(span);
    };
    round_spans(w, x, given_scale, w.offset.data ? token.sums : nullptr, take);
    sum_by_group(w, token.sums);
  }

 private:
  // Moves each block from the lane that block_in() gives it to that of its weights.
  static void redeal(Span& span) {
    using namespace simd;
    static constexpr auto kFrom =
        by_lane([](int lane) { return int(lane_of(Kind::dealt_to(lane))); });
    auto move = [](void* lanes) { store(lanes, permute(load(lanes), load_ints(kFrom.data()))); };
    for (int i = 0; i < kBlockWords; ++i) move(span.codes + i * kVectorBytes);
    move(span.scales), move(span.unbias[0]);
  }
};

// For sums that stay exact to their end. The channels keep their order: as Products<Int8> wants
// them, or if Pairs as int16, for the loops that take two at a time.
template <bool Pairs>
struct ExactToken {
  using Kind = Products<Int8>;
  static constexpr Index kSpanBytes = kSpan * (Pairs ? 2 : Kind::kCodeBytes);

  struct Ending {
    float scale;
    std::uint32_t unbias;
  };

  Byte* codes;
  Ending* ending;

  ExactToken() = default;
  ExactToken(Byte* p, const Weight& w)
      : codes(p), ending(reinterpret_cast<Ending*>(p + spans_of(w) * kSpanBytes)) {}

  static Index bytes(const Weight& w) { return spans_of(w) * kSpanBytes + sizeof(Ending); }

  static void prepare(const Weight& w, const float* x, const float* given_scale, Byte* out) {
    using namespace simd;
    ExactToken token(out, w);
    Ints unbias = splat_int(0);
    round_spans(w, x, given_scale, nullptr, [&](Index i, const std::int8_t* codes, Floats scales) {
      Byte* to = token.codes + i * kSpanBytes;
      token.ending->scale = first_lane(scales);
      if (Pairs) return void(std::copy_n(codes, kSpan, reinterpret_cast<std::int16_t*>(to)));
      Ints words[kBlockWords];
      std::memcpy(words, codes, kSpan);
      Kind::arrange(words, to);
      unbias = add(unbias, unbias_of<Kind>(to, kBlockWords));
    });
    std::uint32_t lanes[kLanes];
    store(lanes, unbias);
    token.ending->unbias = std::accumulate(lanes, lanes + kLanes, 0u);
  }
};

}  // namespace qmoe
