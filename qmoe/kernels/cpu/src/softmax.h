// Attention over keys that arrive a block at a time, with an online softmax.
//
// Many queries go across the lanes, which makes both products float tiles. With a few, the channels
// go across the lanes.
#pragma once

#include <cmath>

#include "arrays.h"
#include "vector_math.h"

namespace qmoe::softmax {

using namespace simd;

constexpr Index kKeys = 64;  // keys per step of the softmax; with their values they fill L1
constexpr int kTile = 4;
constexpr Index kHeadPadding = kTile * kLanes;    // value_width is a multiple of this
constexpr Index kPanelFrom = kPanel * 3 / 4 + 1;  // queries; fewer would leave too many lanes empty

// Starting here rather than at minus infinity keeps (score - peak) a number for masked scores.
constexpr float kLowest = std::numeric_limits<float>::lowest();

// Up to kPanel queries that attend to the same keys.
struct Queries {
  const float* values;    // [kPanel, width], scaled
  Index visible[kPanel];  // how many keys each sees; never decreasing
  Index count, width, value_width;
  Index expired[kPanel] = {};  // how many of the first have left its window

  // Hides from query r those of `keys` keys from `first` on that it must not see.
  void mask(Index r, Index first, Index keys, float* scores, Index stride) const {
    for (Index j = std::max<Index>(visible[r] - first, 0); j < keys; ++j) {
      scores[j * stride] = -kInfinity;
    }
    for (Index j = 0; j < std::min(expired[r] - first, keys); ++j) scores[j * stride] = -kInfinity;
  }
};

// Keys or values. A row of int8 codes is followed by its scale, an f32.
struct Rows {
  const Byte* data;
  DType dtype;
  Index pitch;      // in bytes
  Index ahead = 0;  // bytes to the next block's rows, which are fetched while these are worked on

  static Rows of_floats(const float* rows, Index width) {
    return {reinterpret_cast<const Byte*>(rows), DType::f32, bytes_of<F32>(width)};
  }
  const float* floats(Index row) const {
    return reinterpret_cast<const float*>(data + row * pitch);
  }
  float scale(Index row) const {
    float scale;
    std::memcpy(&scale, data + (row + 1) * pitch - sizeof scale, sizeof scale);
    return scale;
  }
};

// kKeys or fewer keys, as wide as the queries, and their values.
struct Keys {
  Rows keys, values;
  Index first, count;
};

// Lane i of the result is lane i ^ distance.
QMOE_INLINE Floats exchange_lanes(Floats a, int distance) {
  return permute(a, xor_bits(load_ints(kLaneNumbers.data()), splat_int(distance)));
}

// e^(score - peak), to 3e-7. It is `exponential` in fewer steps, as the exponent is never positive.
QMOE_INLINE Floats odds_against(Floats score, Floats peak) {
  constexpr float kWhole = 0x1.8p23f + 127;  // adding it rounds, and leaves a biased exponent
  Floats x = max(splat(-88), sub(score, peak));
  Floats biased = simd::fma(x, splat(1.44269504f), splat(kWhole));
  Floats r = simd::fma(sub(biased, splat(kWhole)), splat(-0.693147181f), x), r2 = mul(r, r);
  auto pair = [r](float a, float b) { return simd::fma(r, splat(b), splat(a)); };
  Floats high = simd::fma(r2, splat(1.0f / 720), pair(1.0f / 24, 1.0f / 120));
  Floats series = simd::fma(simd::fma(high, r2, pair(0.5f, 1.0f / 6)), r2, add(r, splat(1)));
  return mul(series, as_floats(shift_left<23>(as_ints(biased))));
}

// Both kinds of softmax give, for query r, its largest score so far as peak(r), its sum of
// e^(score - peak) as total(r), and the values weighted likewise as sum(r, d). They read queries in
// multiples of kTogether. Their scratch is kPanel * (width + value_width) floats.

// Reads rows of any format in place, and decodes each once for a group of queries. Lane i of the
// scores belongs to query i % Group.
template <int Group>
class InGroups {
 public:
  static constexpr Index kTogether = Group;

  InGroups(const Queries& q, float* scratch) : q_(q), sums_(scratch) {
    std::fill_n(sums_, round_up(q.count, Group) * q.value_width, 0.0f);
    std::fill_n(peaks_, ceil_div(q.count, Group) * kLanes, kLowest);
    std::fill_n(totals_, ceil_div(q.count, Group) * kLanes, 0.0f);
  }

  void attend(const Keys& block) {
    float key_scales[kKeys + kLanes], value_scales[kKeys + kLanes];
    bool scaled = block.keys.dtype == DType::int8;
    if (scaled) gather_scales(block.keys, block.count, key_scales);
    for (Index r = 0; r < q_.count; r += Group) {
      float odds[kScores], decay[kLanes];
      with_writable_format(block.keys.dtype, [&](auto format) {
        score<decltype(format)>(r, block.keys, block.count, key_scales, odds);
      });
      mask(r, block, odds);
      // No sooner, since the last of these rows have only just been asked for.
      if (scaled && r == 0) gather_scales(block.values, block.count, value_scales);
      store(decay, soften(r, block.count, scaled ? value_scales : nullptr, odds));
      with_writable_format(block.values.dtype, [&](auto format) {
        add_values<decltype(format)>(r, block.values, block.count, odds, decay);
      });
    }
  }

  float peak(Index r) const { return peaks_[r / Group * kLanes + r % Group]; }
  float total(Index r) const {
    float total = 0;
    for (Index i = r % Group; i < kLanes; i += Group) total += totals_[r / Group * kLanes + i];
    return total;
  }
  float sum(Index r, Index d) const { return sums_[r * q_.value_width + d]; }

 private:
  static constexpr int kKeysPerVector = kLanes / Group, kScores = kKeys * Group;

  static void gather_scales(Rows rows, Index count, float* scales) {
    QMOE_UNROLL for (Index j = 0; j < count; ++j) scales[j] = rows.scale(j);
    store(scales + count, splat(0));
  }

  // The scales from this one on, each in the lanes that its key's scores have.
  static QMOE_INLINE Floats spread(const float* scales) {
    static constexpr auto kKeyOfLane = by_lane([](int i) { return i / Group; });
    return permute(load(scales), load_ints(kKeyOfLane.data()));
  }

  template <class Format>
  QMOE_NOINLINE void score(Index r, Rows rows, Index count, const float* scales,
                           float* scores) const {
    const Index width = q_.width;
    const float* queries = q_.values + r * width;
    for (Index j = 0; j < count; j += kKeysPerVector) {
      Floats dots[kLanes] = {};
      const Byte* keys[kKeysPerVector];
      QMOE_UNROLL for (int i = 0; i < kKeysPerVector; ++i) {
        keys[i] = rows.data + std::min(j + i, count - 1) * rows.pitch;
      }
      Index next = rows.ahead + j * rows.pitch;
      QMOE_UNROLL_TWICE for (Index d = 0; d < width; d += kLanes) {
        // A step's share of the next block, whose rows are as close together as these.
        constexpr Index kShare = bytes_of<Format>(kKeysPerVector * kLanes);
        QMOE_UNROLL for (Index i = 0; i < kShare; i += kCacheLine) prefetch(rows.data, next + i);
        next += kShare;
        Floats query[Group];
        QMOE_UNROLL for (int g = 0; g < Group; ++g) query[g] = load(queries + g * width + d);
        QMOE_UNROLL for (int i = 0; i < kKeysPerVector; ++i) {
          Floats key = Format::decode(keys[i] + d * (Format::kBits / 8));
          QMOE_UNROLL for (int g = 0; g < Group; ++g) {
            dots[i * Group + g] = simd::fma(key, query[g], dots[i * Group + g]);
          }
        }
      }
      Floats found = reduce_each<add>(dots);
      if constexpr (std::is_same_v<Format, Int8>) found = mul(found, spread(scales + j));
      store(scores + j * Group, found);
    }
  }

  void mask(Index r, const Keys& block, float* scores) const {
    std::fill(scores + block.count * Group, scores + round_up(block.count * Group, kLanes),
              -kInfinity);
    for (Index g = 0; g < std::min<Index>(Group, q_.count - r); ++g) {
      q_.mask(r + g, block.first, block.count, scores + g, Group);
    }
  }

  // Turns scores into odds against the new peaks; returns what that does to the earlier sums.
  Floats soften(Index r, Index count, const float* value_scales, float* scores) {
    float *peaks = peaks_ + r / Group * kLanes, *totals = totals_ + r / Group * kLanes;
    Floats peak = load(peaks);
    for (Index i = 0; i < count * Group; i += kLanes) peak = max(load(scores + i), peak);
    for (int i = Group; i < kLanes; i *= 2) peak = max(exchange_lanes(peak, i), peak);
    Floats decay = odds_against(load(peaks), peak), total = mul(load(totals), decay);
    for (Index i = 0; i < count * Group; i += kLanes) {
      Floats odds = odds_against(load(scores + i), peak);
      total = add(total, odds);
      store(scores + i, value_scales ? mul(odds, spread(value_scales + i / Group)) : odds);
    }
    store(peaks, peak);
    store(totals, total);
    return decay;
  }

  template <class Format>
  QMOE_NOINLINE void add_values(Index r, Rows rows, Index count, const float* odds,
                                const float* decay) const {
    constexpr int kVectors = std::min(kTile, kRegisters / 2 / Group);
    constexpr Index kShare = bytes_of<Format>(kVectors * kLanes);
    const Index width = q_.value_width;
    for (Index d = 0, next = rows.ahead; d < width; d += kVectors * kLanes) {
      Index step = rows.pitch * kVectors * kLanes / width;  // through the next block, for each key
      Floats tile[Group][kVectors];
      load_tile(sums_ + r * width + d, width, tile);
      QMOE_UNROLL for (int g = 0; g < Group; ++g) {
        QMOE_UNROLL for (Floats& sum : tile[g]) sum = mul(sum, splat(decay[g]));
      }
      const Byte* row = rows.data + bytes_of<Format>(d);
      for (Index j = 0; j < count; ++j, next += step) {
        QMOE_UNROLL for (Index i = 0; i < kShare; i += kCacheLine) prefetch(rows.data, next + i);
        Floats values[kVectors];
        QMOE_UNROLL for (int v = 0; v < kVectors; ++v) {
          values[v] = Format::decode(row + j * rows.pitch + bytes_of<Format>(v * kLanes));
        }
        QMOE_UNROLL for (int g = 0; g < Group; ++g) {
          Floats weight = splat(odds[j * Group + g]);
          QMOE_UNROLL for (int v = 0; v < kVectors; ++v) {
            tile[g][v] = simd::fma(values[v], weight, tile[g][v]);
          }
        }
      }
      store_tile(tile, sums_ + r * width + d, width);
    }
  }

  const Queries& q_;
  float* sums_;  // [query, width]
  float peaks_[kPanel / Group * kLanes], totals_[kPanel / Group * kLanes];
};

// Takes rows of floats only.
class AcrossLanes {
 public:
  static constexpr Index kTogether = kPanel;

  AcrossLanes(const Queries& q, float* scratch)
      : q_(q), panel_(scratch), sums_(scratch + q.width * kPanel) {
    for (Index r = 0; r < kPanel; r += kLanes) {
      transpose_rows(q.values + r * q.width, q.width, panel_ + r);
    }
    std::fill_n(sums_, q.value_width * kPanel, 0.0f);
    std::fill_n(peak_, kPanel, kLowest);
  }

  void attend(const Keys& block) {
    float odds[kKeys * kPanel];
    score(block, odds);
    Floats decay[kPanelVectors];
    soften(odds, block.count, decay);

    for (Index d = 0; d < q_.value_width; d += kTile) {
      Floats tile[kTile][kPanelVectors];
      const float* channels[kTile];
      QMOE_UNROLL for (int i = 0; i < kTile; ++i) {
        channels[i] = block.values.floats(0) + d + i;
        QMOE_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          tile[i][v] = mul(load(sums_ + (d + i) * kPanel + v * kLanes), decay[v]);
        }
      }
      outer_products(odds, kPanel, channels, block.values.pitch / sizeof(float), block.count, tile);
      store_tile(tile, sums_ + d * kPanel, kPanel);
    }
  }

  float peak(Index r) const { return peak_[r]; }
  float total(Index r) const { return total_[r]; }
  float sum(Index r, Index d) const { return sums_[d * kPanel + r]; }

 private:
  void score(const Keys& block, float* scores) const {
    for (Index j = 0; j < block.count; j += kTile) {
      Floats tile[kTile][kPanelVectors] = {};
      const float* keys[kTile];
      for (int i = 0; i < kTile; ++i) {
        keys[i] = block.keys.floats(std::min(j + i, block.count - 1));
      }
      outer_products(panel_, kPanel, keys, 1, q_.width, tile);
      store_tile(tile, scores + j * kPanel, kPanel);
    }
    for (Index r = 0; r < q_.count; ++r) q_.mask(r, block.first, block.count, scores + r, kPanel);
  }

  // As InGroups::soften.
  void soften(float* scores, Index count, Floats (&decay)[kPanelVectors]) {
    Floats peak[kPanelVectors], total[kPanelVectors];
    QMOE_UNROLL for (int v = 0; v < kPanelVectors; ++v) peak[v] = load(peak_ + v * kLanes);
    for (Index j = 0; j < count; ++j) {
      QMOE_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        peak[v] = max(load(scores + j * kPanel + v * kLanes), peak[v]);
      }
    }
    QMOE_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      decay[v] = odds_against(load(peak_ + v * kLanes), peak[v]);
      total[v] = mul(load(total_ + v * kLanes), decay[v]);
      store(peak_ + v * kLanes, peak[v]);
    }
    for (float* row = scores; row < scores + count * kPanel; row += kPanel) {
      QMOE_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        Floats odds = odds_against(load(row + v * kLanes), peak[v]);
        store(row + v * kLanes, odds);
        total[v] = add(total[v], odds);
      }
    }
    QMOE_UNROLL for (int v = 0; v < kPanelVectors; ++v) store(total_ + v * kLanes, total[v]);
  }

  const Queries& q_;
  float *panel_, *sums_;  // [width, query]
  float peak_[kPanel], total_[kPanel] = {};
};

template <class T>
struct Tag {
  using Type = T;
};

// Calls visit(Tag<Kind>{}) with the kind of softmax that suits so many queries.
template <class Visit>
void with_softmax_for(Index queries, const Visit& visit) {
  if (queries >= kPanelFrom) return visit(Tag<AcrossLanes>{});
  if (queries > 2) return visit(Tag<InGroups<4>>{});
  return queries == 2 ? visit(Tag<InGroups<2>>{}) : visit(Tag<InGroups<1>>{});
}

}  // namespace qmoe::softmax
