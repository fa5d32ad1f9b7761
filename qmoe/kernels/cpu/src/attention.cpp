// Rotary embedding, cache write and causal grouped-query attention.
//
// The queries that share a key head are numbered position-major, and a task takes a bundle of them.
// Where that makes few tasks, as in decoding, each takes only a span of the keys.
#include <atomic>
#include <optional>

#include "softmax.h"

namespace qmoe {
namespace {

using namespace softmax;

constexpr Index kLastPosition = Index(1) << 62;  // adding a length cannot overflow
constexpr Index kEnoughTasks = 64;               // for one sequence: two each for 32 threads
constexpr Index kLeastSpan = 256;                // keys; fewer would not repay a task's start
constexpr Index kMostPanels = 4;                 // in a bundle

// The orthonormal Hadamard transform, on runs of the largest power of two that divides `dim`. An
// int8 cache holds keys in that form. x is padded to whole vectors.
void hadamard(float* x, Index dim) {
  Index run = dim & -dim;
  for (Index d = 0; d < dim; d += kLanes) {
    Floats v = mul(load(x + d), splat(1 / std::sqrt(float(run))));
    for (int step = 1; step < std::min<Index>(run, kLanes); step *= 2) {
      Floats second = to_floats(and_bits(load_ints(kLaneNumbers.data()), splat_int(step)));
      v = simd::fma(v, if_less(splat(0), second, splat(-1), splat(1)), exchange_lanes(v, step));
    }
    store(x + d, v);
  }
  for (Index step = kLanes; step < run; step *= 2) {
    for (Index d = 0; d < dim; d += kLanes) {
      if (d & step) continue;
      Floats first = load(x + d), second = load(x + d + step);
      store(x + d, add(first, second));
      store(x + d + step, sub(first, second));
    }
  }
}

class Attention {
 public:
  explicit Attention(const AttentionArgs& args)
      : a_(args),
        table_(read_indices(args.table, 0, args.batch * args.table_width)),
        start_(read_indices(args.start, 0, args.batch)),
        width_(round_up(args.dim, kHeadPadding)),
        sharing_(args.heads / args.kv_heads),
        bundle_(bundle_for(args.length * sharing_, args.kv_heads)),
        bundles_(ceil_div(args.length * sharing_, bundle_)),
        partial_(width_ + kCacheLine / sizeof(float)) {
    for (Index b = 0; b < a_.batch; ++b) {
      Index start = start_[b], room = a_.table_width * a_.block_size;
      Index kept = a_.rolling ? std::min(start, a_.window - 1) : start;
      if (kept < 0 || kept > room - a_.length || start > kLastPosition) throw BadValue{};
      for (Index i = 0; i * a_.block_size < std::min(start + a_.length, room); ++i) {
        Index block = table_[b * a_.table_width + i];
        if (block < 0 || block >= a_.blocks) throw BadValue{};
      }
    }
  }

  void run() {
    thread_local Scratch<float> scratch;
    Index tokens = a_.batch * a_.length;
    if (tokens == 0) return;
    turns_ = scratch.get(tokens * a_.dim);
    // Threads that took turns by token would both fault on each new page of the cache.
    Index run = std::min<Index>(a_.length, 64);
    parallel(ceil_div(tokens, run), tokens * a_.kv_heads * a_.dim * 8, [&](Index i) {
      for (Index t = i * run; t < std::min(tokens, (i + 1) * run); ++t) append(t);
    });
    attend_all();
  }

 private:
  // Whichever of a bundle's tasks ends last merges their results, which spares a barrier.
  void attend_all() const {
    Index keys = 0, most_spans = 1, bundles = a_.batch * a_.kv_heads * bundles_;
    for (Index b = 0; b < a_.batch; ++b) {
      keys += start_[b] + a_.length;
      most_spans = std::max(most_spans, spans_of(b));
    }
    thread_local Scratch<float> shared_scratch;
    Index split = most_spans > 1 ? bundles : 0, room = bundle_ * most_spans * partial_;
    float* shared = shared_scratch.get(split * room);
    std::vector<std::atomic<Index>> ended(split);

    parallel(bundles * most_spans, keys * a_.length * a_.heads * a_.dim, [&](Index task) {
      Index bundle = task / most_spans, span = task % most_spans;
      Index b = bundle / bundles_ / a_.kv_heads, head = bundle / bundles_ % a_.kv_heads;
      Index first = (bundles_ - 1 - bundle % bundles_) * bundle_;  // the longest tasks first
      Index count = std::min(bundle_, a_.length * sharing_ - first), spans = spans_of(b);
      if (span >= spans) return;
      thread_local Scratch<float> scratch;
      float* partials = spans > 1 ? shared + bundle * room : scratch.get(count * partial_);
      with_softmax_for(count, [&](auto kind) {
        attend<typename decltype(kind)::Type>(b, head, first, count, span,
                                              partials + span * partial_, spans * partial_);
      });
      if (spans > 1 && ++ended[bundle] < spans) return;
      for (Index r = 0; r < count; ++r) {
        finish(place(b, head, first + r), partials + r * spans * partial_, spans);
      }
    });
  }

  // Several panels share the decoding of each block of keys, if that leaves enough tasks.
  static Index bundle_for(Index queries, Index kv_heads) {
    Index panels = kv_heads * ceil_div(queries, kPanel) / (2 * kEnoughTasks);
    return std::clamp<Index>(queries, 1, std::clamp<Index>(panels, 1, kMostPanels) * kPanel);
  }

  Index row_at(Index b, Index head, Index position) const {
    Index block = table_[b * a_.table_width + position / a_.block_size % a_.table_width];
    return (block * a_.kv_heads + head) * a_.block_size + position % a_.block_size;
  }

  Index pitch_of(Array cache) const {
    return bytes_of(cache.dtype, a_.dim) + (cache.dtype == DType::int8 ? sizeof(float) : 0);
  }

  // How many of the `count` positions from this one on lie in one block.
  Index adjacent(Index position, Index count) const {
    return std::min(count, a_.block_size - position % a_.block_size);
  }

  // Channel i pairs with channel i + pairs.
  void rotate(Index token, float scale, float* x) const {
    Index half = a_.pairs;
    const float *cos = turns_ + token * a_.dim, *sin = cos + half;
    for (Index i = 0; i < half; ++i) {
      float first = x[i], second = x[i + half];
      x[i] = (first * cos[i] - second * sin[i]) * scale;
      x[i + half] = (second * cos[i] + first * sin[i]) * scale;
    }
    for (Index i = 2 * half; i < a_.dim; ++i) x[i] *= scale;
  }

  void append(Index token) const {
    Index b = token / a_.length, position = start_[b] + token % a_.length, half = a_.pairs;
    for (Index i = 0; i < half; ++i) {
      float angle = float(position) * static_cast<const float*>(a_.frequencies.data)[i];
      turns_[token * a_.dim + i] = std::cos(angle) * float(a_.amplitude);
      turns_[token * a_.dim + half + i] = std::sin(angle) * float(a_.amplitude);
    }
    thread_local Scratch<float> scratch;
    float* x = scratch.get(width_);
    for (Index head = 0; head < a_.kv_heads; ++head) {
      Index from = (token * a_.kv_heads + head) * a_.dim, row = row_at(b, head, position);
      read(a_.k, from, a_.dim, x);
      rotate(token, 1, x);
      if (a_.keys.dtype == DType::int8) hadamard(x, a_.dim);
      keep(a_.keys, row, x);
      read(a_.v, from, a_.dim, x);
      keep(a_.values, row, x);
    }
  }

  // Writes a row of the cache, and may overwrite x.
  void keep(Array cache, Index row, float* x) const {
    if (cache.dtype != DType::int8) return write(cache, row * a_.dim, a_.dim, x);
    DynamicScales scales(splat(largest_magnitude(x, round_up(a_.dim, kLanes))));
    for (Index d = 0; d < a_.dim; d += kLanes) store(x + d, scales.codes(x + d, 0));
    Index at = row * pitch_of(cache);
    write(cache, at, a_.dim, x);
    std::memcpy(static_cast<Byte*>(cache.data) + at + a_.dim, scales.scale, sizeof(float));
  }

  // Cached rows in their own format: where they lie, or in `spare` if they span several blocks.
  Rows stored(Array cache, Index b, Index head, Index first, Index count, bool last,
              float* spare) const {
    Index pitch = pitch_of(cache);
    auto at = [&](Index position) {
      return static_cast<const Byte*>(cache.data) + row_at(b, head, position) * pitch;
    };
    if (adjacent(first, count) == count) {
      return {at(first), cache.dtype, pitch, last ? 0 : at(first + count) - at(first)};
    }
    Byte* copy = reinterpret_cast<Byte*>(spare);
    for (Index j = 0, run; j < count; j += run) {
      run = adjacent(first + j, count - j);
      std::memcpy(copy + j * pitch, at(first + j), run * pitch);
    }
    return {copy, cache.dtype, pitch};
  }

  // Rows as floats, padded to width_: where they lie if they have that form, else in `spare`.
  Rows decoded(Rows rows, Index count, float* spare) const {
    if (rows.dtype == DType::f32 && a_.dim == width_) return rows;
    with_writable_format(rows.dtype, [&](auto format) {
      using Format = decltype(format);
      for (Index j = 0; j < count; ++j) {
        const Byte* from = rows.data + j * rows.pitch;
        prefetch_range(from, rows.ahead, rows.ahead + rows.pitch);
        Floats scale = splat(std::is_same_v<Format, Int8> ? rows.scale(j) : 1);
        float* to = spare + j * width_;
        Index d = 0;
        for (; d + kLanes <= a_.dim; d += kLanes, from += bytes_of<Format>(kLanes)) {
          store(to + d, mul(Format::decode(from), scale));
        }
        if (d == width_) continue;
        std::fill(to + d, to + width_, 0.0f);
        store(to + d, mul(decode_tail<Format>(from, a_.dim - d), scale));
      }
    });
    return Rows::of_floats(spare, width_);
  }

  // Where query `number` of a key head lies in q and out, counted in heads.
  Index place(Index b, Index head, Index number) const {
    return (b * a_.length + number / sharing_) * a_.heads + head * sharing_ + number % sharing_;
  }

  Index expired(Index visible) const {
    return a_.window ? std::max<Index>(visible - a_.window, 0) : 0;
  }

  // Into how many spans a sequence's keys are split. It depends on nothing but that sequence, so
  // neither the threads nor the rest of the batch can change a result.
  Index spans_of(Index b) const {
    Index keys = start_[b] + a_.length - expired(start_[b] + 1);
    return std::max<Index>(std::min(keys / kLeastSpan, kEnoughTasks / (a_.kv_heads * bundles_)), 1);
  }

  // A panel of queries from `first` on, in `values`.
  Queries queries(Index b, Index head, Index first, Index together, float* values) const {
    Queries q{values, {}, std::min(kPanel, a_.length * sharing_ - first), width_, width_};
    for (Index r = 0; r < q.count; ++r) {
      Index step = (first + r) / sharing_;
      q.visible[r] = start_[b] + step + 1;
      q.expired[r] = expired(q.visible[r]);
      read(a_.q, place(b, head, first + r) * a_.dim, a_.dim, values + r * width_, width_);
      rotate(b * a_.length + step, float(a_.scale), values + r * width_);
      if (a_.keys.dtype == DType::int8) hadamard(values + r * width_, a_.dim);
    }
    std::fill(values + q.count * width_, values + round_up(q.count, together) * width_, 0.0f);
    return q;
  }

  // Attends with `count` queries from `first` on to one span of their keys. Query r leaves its
  // partial result at partials[r * stride].
  template <class Kind>
  void attend(Index b, Index head, Index first, Index count, Index span, float* partials,
              Index stride) const {
    thread_local Scratch<float> scratch;
    Index panels = ceil_div(count, kPanel), block = kKeys * width_, panel = kPanel * width_;
    float *spare = scratch.get(4 * block + panels * 3 * panel), *state = spare + 4 * block;
    std::optional<Queries> q[kMostPanels];
    std::optional<Kind> softmax[kMostPanels];
    for (Index p = 0; p < panels; ++p, state += 3 * panel) {
      q[p] = queries(b, head, first + p * kPanel, Kind::kTogether, state);
      softmax[p].emplace(*q[p], state + panel);
    }

    // Steps end at multiples of kKeys, so that they seldom straddle two of the cache's blocks.
    Index oldest = q[0]->expired[0], visible = q[panels - 1]->visible[(count - 1) % kPanel];
    Index steps = ceil_div(visible, kKeys) - oldest / kKeys, spans = spans_of(b);
    for (Index step = steps * span / spans; step < steps * (span + 1) / spans; ++step) {
      Index from = (oldest / kKeys + step) * kKeys, j = std::max(from, oldest);
      Index keys = std::min(from + kKeys, visible) - j;
      bool last = step + 1 == steps * (span + 1) / spans;
      Keys next{stored(a_.keys, b, head, j, keys, last, spare),
                stored(a_.values, b, head, j, keys, last, spare + block), j, keys};
      if (std::is_same_v<Kind, AcrossLanes> || a_.dim != width_) {
        next.keys = decoded(next.keys, keys, spare + 2 * block);
        next.values = decoded(next.values, keys, spare + 3 * block);
      }
      for (Index p = 0; p < panels; ++p) {
        next.count = std::min(keys, q[p]->visible[q[p]->count - 1] - j);
        if (next.count > 0) softmax[p]->attend(next);
      }
    }
    for (Index r = 0; r < count; ++r, partials += stride) {
      const Kind& own = *softmax[r / kPanel];
      for (Index d = 0; d < width_; ++d) partials[d] = own.sum(r % kPanel, d);
      partials[width_] = own.peak(r % kPanel);
      partials[width_ + 1] = own.total(r % kPanel);
    }
  }

  // Merges a query's partial results in the order of their keys, and writes its result.
  void finish(Index place, float* partials, Index spans) const {
    float peak = kLowest, total = 0;
    for (Index s = 0; s < spans; ++s) peak = std::max(peak, partials[s * partial_ + width_]);
    for (Index s = 0; s < spans; ++s) {
      const float* own = partials + s * partial_;
      float decay = std::exp(own[width_] - peak);
      total += own[width_ + 1] * decay;
      for (Index d = 0; d < width_; d += kLanes) {
        store(partials + d,
              simd::fma(load(own + d), splat(decay), s ? load(partials + d) : splat(0)));
      }
    }
    if (a_.sinks.data) total += std::exp(read_one(a_.sinks, place % a_.heads) - peak);
    for (Index d = 0; d < width_; ++d) partials[d] /= total;
    write(a_.out, place * a_.dim, a_.dim, partials);
  }

  const AttentionArgs& a_;
  const std::vector<Index> table_, start_;
  const Index width_, sharing_;
  const Index bundle_, bundles_;  // queries that a task takes, and such bundles for each key head
  const Index partial_;           // floats for one query and span: width_ sums, peak and total
  float* turns_ = nullptr;        // [token, dim]: cosines, then sines
};

void attention(const AttentionArgs& args) { Attention(args).run(); }

}  // namespace

Status qmoe_attention(const void* args) { return guarded(attention, args); }

}  // namespace qmoe
