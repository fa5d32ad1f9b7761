// Attention over keys that arrive a block at a time, with an online softmax.
//
// Many queries go across the lanes, which makes both products float tiles; a few go one at a time.
#pragma once

#include <cmath>

#include "arrays.h"
#include "vector_math.h"

namespace qmoe::softmax {

using namespace simd;

constexpr Index kKeys = 64;  // keys per step of the softmax; with their values they fill L1
constexpr int kTile = 4;
constexpr Index kHeadPadding = kTile * kLanes;  // value_width is a multiple of this
constexpr Index kPanelFrom = kPanel * 3 / 8;    // queries; fewer would leave most lanes empty

// Starting here rather than at minus infinity keeps (score - peak) a number for masked scores.
constexpr float kLowest = std::numeric_limits<float>::lowest();

// Up to kPanel queries that attend to the same keys.
struct Queries {
  const float* values;    // [kPanel, width], scaled
  Index visible[kPanel];  // how many keys each sees; never decreasing
  Index count, width, value_width;
  Index expired[kPanel] = {};  // how many of the first have left its window
};

// The memory of the next keys and values, to fetch while these are worked on.
struct Upcoming {
  const Byte *keys, *values;
  Index bytes, fetched = 0;

  QMOE_INLINE void fetch(Index more) {
    for (Index due = std::min(fetched + more, bytes); fetched < due; fetched += kCacheLine) {
      prefetch(keys, fetched), prefetch(values, fetched);
    }
  }
};

// kKeys or fewer keys, as float rows of Queries::width, and their values.
struct Keys {
  const float *keys, *values;
  Index value_stride, first, count;
  Upcoming next{};
};

// Each query's largest score so far, and its sum of e^(score - peak). The two kinds below add
// sum(r, d), the values weighted likewise. Their scratch is kPanel * (width + value_width) floats.
class Softmax {
 public:
  Softmax() { std::fill_n(peak_, kPanel, kLowest); }
  float peak(Index r) const { return peak_[r]; }
  float total(Index r) const { return total_[r]; }

 protected:
  float peak_[kPanel], total_[kPanel] = {};
};

class OneByOne : public Softmax {
 public:
  OneByOne(const Queries& q, float* scratch) : q_(q), sums_(scratch) {
    std::fill_n(sums_, q.count * q.value_width, 0.0f);
  }

  void attend(const Keys& block) {
    next_ = block.next;
    share_ = ceil_div(next_.bytes, q_.count * kKeys / kLanes);
    for (Index r = 0; r < q_.count; ++r) {
      Index skip = std::max<Index>(q_.expired[r] - block.first, 0);
      Index count = std::min(block.count, q_.visible[r] - block.first) - skip;
      if (count <= 0) continue;
      float odds[kKeys];
      score(q_.values + r * q_.width, block.keys + skip * q_.width, count, odds);
      const float* values = block.values + skip * block.value_stride;
      float decay = soften(r, odds, round_up(count, kLanes));
      const float* row = odds;
      for (Index d = 0; d < q_.value_width; d += kHeadPadding) {
        float* sum = sums_ + r * q_.value_width + d;
        Floats tile[1][kTile];
        for (int v = 0; v < kTile; ++v) tile[0][v] = mul(load(sum + v * kLanes), splat(decay));
        outer_products(values + d, block.value_stride, &row, 1, count, tile);
        store_tile(tile, sum, 0);
      }
    }
  }

  float sum(Index r, Index d) const { return sums_[r * q_.value_width + d]; }

 private:
  void score(const float* query, const float* keys, Index count, float* scores) {
    for (Index j = 0; j < count; j += kLanes) {
      next_.fetch(share_);
      Floats dots[kLanes] = {};
      const float* key[kLanes];
      for (int i = 0; i < kLanes; ++i) key[i] = keys + std::min(j + i, count - 1) * q_.width;
      for (Index d = 0; d < q_.width; d += kLanes) {
        QMOE_UNROLL for (int i = 0; i < kLanes; ++i) {
          dots[i] = simd::fma(load(key[i] + d), load(query + d), dots[i]);
        }
      }
      store(scores + j, reduce_each<add>(dots));
    }
    std::fill(scores + count, scores + round_up(count, kLanes), -kInfinity);
  }

  // Turns scores into odds against the new peak; returns what that does to the earlier sums.
  float soften(Index r, float* scores, Index count) {
    Floats peaks = splat(peak_[r]), totals = splat(0);
    for (Index j = 0; j < count; j += kLanes) peaks = max(load(scores + j), peaks);
    float peak = reduce<max>(peaks), decay = std::exp(peak_[r] - peak);
    for (Index j = 0; j < count; j += kLanes) {
      Floats odds = exponential(sub(load(scores + j), splat(peak)));
      store(scores + j, odds);
      totals = add(totals, odds);
    }
    peak_[r] = peak;
    total_[r] = total_[r] * decay + reduce<add>(totals);
    return decay;
  }

  const Queries& q_;
  float* sums_;  // [query, width]
  Upcoming next_{};
  Index share_ = 0;  // of it to fetch for each vector of scores
};

class AcrossLanes : public Softmax {
 public:
  AcrossLanes(const Queries& q, float* scratch)
      : q_(q), panel_(scratch), sums_(scratch + q.width * kPanel) {
    for (Index r = 0; r < kPanel; r += kLanes) {
      transpose_rows(q.values + r * q.width, q.width, panel_ + r);
    }
    std::fill_n(sums_, q.value_width * kPanel, 0.0f);
  }

  void attend(const Keys& block) {
    float odds[kKeys * kPanel];
    score(block, odds);
    Floats decay[kPanelVectors];
    for (int v = 0; v < kPanelVectors; ++v) decay[v] = soften(v * kLanes, odds, block.count);

    for (Index d = 0; d < q_.value_width; d += kTile) {
      Floats tile[kTile][kPanelVectors];
      const float* channels[kTile];
      QMOE_UNROLL for (int i = 0; i < kTile; ++i) {
        channels[i] = block.values + d + i;
        QMOE_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          tile[i][v] = mul(load(sums_ + (d + i) * kPanel + v * kLanes), decay[v]);
        }
      }
      outer_products(odds, kPanel, channels, block.value_stride, block.count, tile);
      store_tile(tile, sums_ + d * kPanel, kPanel);
    }
  }

  float sum(Index r, Index d) const { return sums_[d * kPanel + r]; }

 private:
  void score(const Keys& block, float* scores) const {
    for (Index j = 0; j < block.count; j += kTile) {
      Floats tile[kTile][kPanelVectors] = {};
      const float* keys[kTile];
      for (int i = 0; i < kTile; ++i) {
        keys[i] = block.keys + std::min(j + i, block.count - 1) * q_.width;
      }
      outer_products(panel_, kPanel, keys, 1, q_.width, tile);
      store_tile(tile, scores + j * kPanel, kPanel);
    }
    for (Index r = 0; r < q_.count; ++r) {
      for (Index j = std::max<Index>(q_.visible[r] - block.first, 0); j < block.count; ++j) {
        scores[j * kPanel + r] = -kInfinity;
      }
      for (Index j = 0; j < std::min(q_.expired[r] - block.first, block.count); ++j) {
        scores[j * kPanel + r] = -kInfinity;
      }
    }
  }

  // As OneByOne::soften, for the kLanes queries from r on.
  Floats soften(Index r, float* scores, Index count) {
    Floats peak = load(peak_ + r);
    for (Index j = 0; j < count; ++j) peak = max(load(scores + j * kPanel + r), peak);
    Floats decay = exponential(sub(load(peak_ + r), peak)), total = mul(load(total_ + r), decay);
    for (Index j = 0; j < count; ++j) {
      Floats odds = exponential(sub(load(scores + j * kPanel + r), peak));
      store(scores + j * kPanel + r, odds);
      total = add(total, odds);
    }
    store(peak_ + r, peak);
    store(total_ + r, total);
    return decay;
  }

  const Queries& q_;
  float *panel_, *sums_;  // [width, query]
};

}  // namespace qmoe::softmax
