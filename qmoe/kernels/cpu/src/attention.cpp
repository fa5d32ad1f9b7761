// Rotary embedding, cache write and causal grouped-query attention, with an online softmax.
//
// The queries that share a key head are numbered position-major, and a task takes kPanel of them.
// Many queries go across the lanes, which makes both products float tiles; a few go one at a time.
#include <cmath>

#include "arrays.h"
#include "vector_math.h"

namespace qmoe {
namespace {

using namespace simd;

constexpr Index kKeys = 64;  // keys per step of the softmax; with their values they fill L1
constexpr int kTile = 4;
constexpr Index kHeadPadding = kTile * kLanes;
constexpr Index kPanelFrom = 6;  // queries; fewer would leave most lanes empty

// Starting here rather than at minus infinity keeps (score - peak) a number for masked scores.
constexpr float kLowest = std::numeric_limits<float>::lowest();

// Up to kPanel queries of one sequence and one key head.
struct Queries {
  const float* values;    // [kPanel, width], rotated and scaled
  Index visible[kPanel];  // how many keys each sees; never decreasing
  Index count, width;
};

// kKeys or fewer cached keys and values, as float rows of Queries::width.
struct Keys {
  const float *keys, *values;
  Index first, count;
};

class OneByOne {
 public:
  OneByOne(const Queries& q, float* scratch) : q_(q), sums_(scratch) {
    std::fill_n(sums_, q.count * q.width, 0.0f);
    std::fill_n(peak_, kPanel, kLowest);
  }

  void attend(const Keys& block) {
    for (Index r = 0; r < q_.count; ++r) {
      Index count = std::min(block.count, q_.visible[r] - block.first);
      if (count <= 0) continue;
      float odds[kKeys];
      score(q_.values + r * q_.width, block.keys, count, odds);
      float decay = soften(r, odds, round_up(count, kLanes));
      const float* row = odds;
      for (Index d = 0; d < q_.width; d += kHeadPadding) {
        float* sum = sums_ + r * q_.width + d;
        Floats tile[1][kTile];
        for (int v = 0; v < kTile; ++v) tile[0][v] = mul(load(sum + v * kLanes), splat(decay));
        outer_products(block.values + d, q_.width, &row, 1, count, tile);
        store_tile(tile, sum, 0);
      }
    }
  }

  float result(Index r, Index d) const { return sums_[r * q_.width + d] / total_[r]; }

 private:
  void score(const float* query, const float* keys, Index count, float* scores) const {
    for (Index j = 0; j < count; j += kLanes) {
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
  float peak_[kPanel], total_[kPanel] = {};
};

class AcrossLanes {
 public:
  AcrossLanes(const Queries& q, float* scratch)
      : q_(q), panel_(scratch), sums_(scratch + q.width * kPanel) {
    for (Index r = 0; r < kPanel; r += kLanes) {
      transpose_rows(q.values + r * q.width, q.width, panel_ + r);
    }
    std::fill_n(sums_, q.width * kPanel, 0.0f);
    std::fill_n(peak_, kPanel, kLowest);
  }

  void attend(const Keys& block) {
    float odds[kKeys * kPanel];
    score(block, odds);
    Floats decay[kPanelVectors];
    for (int v = 0; v < kPanelVectors; ++v) decay[v] = soften(v * kLanes, odds, block.count);

    for (Index d = 0; d < q_.width; d += kTile) {
      Floats tile[kTile][kPanelVectors];
      const float* channels[kTile];
      QMOE_UNROLL for (int i = 0; i < kTile; ++i) {
        channels[i] = block.values + d + i;
        QMOE_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          tile[i][v] = mul(load(sums_ + (d + i) * kPanel + v * kLanes), decay[v]);
        }
      }
      outer_products(odds, kPanel, channels, q_.width, block.count, tile);
      store_tile(tile, sums_ + d * kPanel, kPanel);
    }
  }

  float result(Index r, Index d) const { return sums_[d * kPanel + r] / total_[r]; }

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
  float peak_[kPanel], total_[kPanel] = {};
};

class Attention {
 public:
  explicit Attention(const AttentionArgs& args)
      : a_(args),
        slot_(read_indices(args.slot, args.batch)),
        start_(read_indices(args.start, args.batch)),
        width_(round_up(args.dim, kHeadPadding)),
        sharing_(args.heads / args.kv_heads) {
    for (Index b = 0; b < a_.batch; ++b) {
      if (slot_[b] < 0 || slot_[b] >= a_.slots) throw BadValue{};
      if (start_[b] < 0 || start_[b] > a_.capacity - a_.length) throw BadValue{};
    }
  }

  void run() {
    thread_local Scratch<float> scratch;
    Index tokens = a_.batch * a_.length;
    turns_ = scratch.get(tokens * a_.dim);
    parallel(tokens, tokens * a_.kv_heads * a_.dim * 8, [this](Index token) { append(token); });

    Index panels = ceil_div(a_.length * sharing_, kPanel), keys = 0;
    for (Index start : start_) keys += start + a_.length;
    parallel(a_.batch * a_.kv_heads * panels, keys * a_.length * a_.heads * a_.dim, [&](Index i) {
      Index head = i / panels, panel = panels - 1 - i % panels;  // the longest tasks first
      attend(head / a_.kv_heads, head % a_.kv_heads, panel * kPanel);
    });
  }

 private:
  Index cache_at(Index b, Index head, Index position) const {
    return ((slot_[b] * a_.kv_heads + head) * a_.capacity + position) * a_.dim;
  }

  // Channel i pairs with channel i + dim / 2.
  void rotate(Index token, float scale, float* x) const {
    Index half = a_.dim / 2;
    const float *cos = turns_ + token * a_.dim, *sin = cos + half;
    for (Index i = 0; i < half; ++i) {
      float first = x[i], second = x[i + half];
      x[i] = (first * cos[i] - second * sin[i]) * scale;
      x[i + half] = (second * cos[i] + first * sin[i]) * scale;
    }
  }

  void append(Index token) const {
    Index b = token / a_.length, position = start_[b] + token % a_.length, half = a_.dim / 2;
    for (Index i = 0; i < half; ++i) {
      float angle = float(position) * static_cast<const float*>(a_.frequencies.data)[i];
      turns_[token * a_.dim + i] = std::cos(angle);
      turns_[token * a_.dim + half + i] = std::sin(angle);
    }
    thread_local Scratch<float> scratch;
    float* x = scratch.get(width_);
    for (Index head = 0; head < a_.kv_heads; ++head) {
      Index from = (token * a_.kv_heads + head) * a_.dim, to = cache_at(b, head, position);
      read(a_.k, from, a_.dim, x);
      rotate(token, 1, x);
      write(a_.keys, to, a_.dim, x);
      read(a_.v, from, a_.dim, x);
      write(a_.values, to, a_.dim, x);
    }
  }

  // Cached rows as floats: where they lie if they already have that form, else in `spare`.
  const float* rows(Array cache, Index at, Index count, float* spare) const {
    if (cache.dtype == DType::f32 && a_.dim == width_) return static_cast<float*>(cache.data) + at;
    for (Index j = 0; j < count; ++j) {
      read(cache, at + j * a_.dim, a_.dim, spare + j * width_, width_);
    }
    return spare;
  }

  void attend(Index b, Index head, Index first) const {
    thread_local Scratch<float> scratch;
    float* values = scratch.get((3 * kPanel + 2 * kKeys) * width_);
    float *state = values + kPanel * width_, *spare = state + 2 * kPanel * width_;

    Queries q{values, {}, std::min(kPanel, a_.length * sharing_ - first), width_};
    Index place[kPanel];
    for (Index r = 0; r < q.count; ++r) {
      Index step = (first + r) / sharing_, token = b * a_.length + step;
      place[r] = (token * a_.heads + head * sharing_ + (first + r) % sharing_) * a_.dim;
      q.visible[r] = start_[b] + step + 1;
      read(a_.q, place[r], a_.dim, values + r * width_, width_);
      rotate(token, float(a_.scale), values + r * width_);
    }

    auto run = [&](auto softmax) {
      for (Index j = 0, end = q.visible[q.count - 1]; j < end; j += kKeys) {
        Index at = cache_at(b, head, j), count = std::min(kKeys, end - j);
        softmax.attend({rows(a_.keys, at, count, spare),
                        rows(a_.values, at, count, spare + kKeys * width_), j, count});
      }
      for (Index r = 0; r < q.count; ++r) {
        for (Index d = 0; d < width_; ++d) spare[d] = softmax.result(r, d);
        write(a_.out, place[r], a_.dim, spare);
      }
    };
    if (q.count < kPanelFrom) return run(OneByOne(q, state));
    std::fill(values + q.count * width_, state, 0.0f);
    run(AcrossLanes(q, state));
  }

  const AttentionArgs& a_;
  const std::vector<Index> slot_, start_;
  const Index width_, sharing_;
  float* turns_ = nullptr;  // [token, dim]: cosines, then sines
};

void attention(const AttentionArgs& args) { Attention(args).run(); }

}  // namespace

Status qmoe_attention(const void* args) { return guarded(attention, args); }

}  // namespace qmoe
