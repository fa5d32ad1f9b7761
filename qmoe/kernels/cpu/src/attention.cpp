// Rotary embedding, cache write and causal grouped-query attention.
//
// The queries that share a key head are numbered position-major, and a task takes kPanel of them.
#include "softmax.h"

namespace qmoe {
namespace {

using namespace softmax;

constexpr Index kLastPosition = Index(1) << 62;  // adding a length cannot overflow

class Attention {
 public:
  explicit Attention(const AttentionArgs& args)
      : a_(args),
        table_(read_indices(args.table, 0, args.batch * args.table_width)),
        start_(read_indices(args.start, 0, args.batch)),
        width_(round_up(args.dim, kHeadPadding)),
        sharing_(args.heads / args.kv_heads) {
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
    turns_ = scratch.get(tokens * a_.dim);
    // Threads that took turns by token would both fault on each new page of the cache.
    constexpr Index kRun = 64;
    parallel(ceil_div(tokens, kRun), tokens * a_.kv_heads * a_.dim * 8, [&](Index run) {
      for (Index t = run * kRun; t < std::min(tokens, (run + 1) * kRun); ++t) append(t);
    });

    Index panels = ceil_div(a_.length * sharing_, kPanel), keys = 0;
    for (Index start : start_) keys += start + a_.length;
    parallel(a_.batch * a_.kv_heads * panels, keys * a_.length * a_.heads * a_.dim, [&](Index i) {
      Index head = i / panels, panel = panels - 1 - i % panels;  // the longest tasks first
      attend(head / a_.kv_heads, head % a_.kv_heads, panel * kPanel);
    });
  }

 private:
  Index cache_at(Index b, Index head, Index position) const {
    Index block = table_[b * a_.table_width + position / a_.block_size % a_.table_width];
    return ((block * a_.kv_heads + head) * a_.block_size + position % a_.block_size) * a_.dim;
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
      Index from = (token * a_.kv_heads + head) * a_.dim, to = cache_at(b, head, position);
      read(a_.k, from, a_.dim, x);
      rotate(token, 1, x);
      write(a_.keys, to, a_.dim, x);
      read(a_.v, from, a_.dim, x);
      write(a_.values, to, a_.dim, x);
    }
  }

  // Cached rows as floats: where they lie if they already have that form, else in `spare`.
  const float* rows(Array cache, Index b, Index head, Index first, Index count,
                    float* spare) const {
    bool unpadded = a_.dim == width_;
    if (cache.dtype == DType::f32 && unpadded && adjacent(first, count) == count) {
      return static_cast<float*>(cache.data) + cache_at(b, head, first);
    }
    for (Index j = 0, run; j < count; j += run) {
      run = unpadded ? adjacent(first + j, count - j) : 1;
      read(cache, cache_at(b, head, first + j), run * a_.dim, spare + j * width_, run * width_);
    }
    return spare;
  }

  Upcoming upcoming(Index b, Index head, Index first, Index count) const {
    if (count == 0) return {nullptr, nullptr, 0};
    auto place = [&](Array cache) {
      return static_cast<Byte*>(cache.data) + bytes_of(cache.dtype, cache_at(b, head, first));
    };
    Index bytes = bytes_of(a_.keys.dtype, adjacent(first, count) * a_.dim);
    return {place(a_.keys), place(a_.values), bytes};
  }

  void attend(Index b, Index head, Index first) const {
    thread_local Scratch<float> scratch;
    float* values = scratch.get((3 * kPanel + 2 * kKeys) * width_);
    float *state = values + kPanel * width_, *spare = state + 2 * kPanel * width_;

    Queries q{values, {}, std::min(kPanel, a_.length * sharing_ - first), width_, width_};
    Index place[kPanel];
    for (Index r = 0; r < q.count; ++r) {
      Index step = (first + r) / sharing_, token = b * a_.length + step;
      place[r] = (token * a_.heads + head * sharing_ + (first + r) % sharing_) * a_.dim;
      q.visible[r] = start_[b] + step + 1;
      if (a_.window) q.expired[r] = std::max<Index>(q.visible[r] - a_.window, 0);
      read(a_.q, place[r], a_.dim, values + r * width_, width_);
      rotate(token, float(a_.scale), values + r * width_);
    }

    auto run = [&](auto softmax) {
      for (Index j = q.expired[0], end = q.visible[q.count - 1]; j < end; j += kKeys) {
        Index count = std::min(kKeys, end - j);
        softmax.attend({rows(a_.keys, b, head, j, count, spare),
                        rows(a_.values, b, head, j, count, spare + kKeys * width_), width_, j,
                        count, upcoming(b, head, j + count, std::min(kKeys, end - j - count))});
      }
      for (Index r = 0; r < q.count; ++r) {
        float total = softmax.total(r);
        if (a_.sinks.data) {
          total += std::exp(read_one(a_.sinks, place[r] / a_.dim % a_.heads) - softmax.peak(r));
        }
        for (Index d = 0; d < width_; ++d) spare[d] = softmax.sum(r, d) / total;
        write(a_.out, place[r], a_.dim, spare);
      }
    };
    if (q.count < kPanelFrom) return run(OneByOne(q, state));
    std::fill(values + q.count * width_, state, 0.0f);
    run(AcrossLanes(q, state));
  }

  const AttentionArgs& a_;
  const std::vector<Index> table_, start_;
  const Index width_, sharing_;
  float* turns_ = nullptr;  // [token, dim]: cosines, then sines
};

void attention(const AttentionArgs& args) { Attention(args).run(); }

}  // namespace

Status qmoe_attention(const void* args) { return guarded(attention, args); }

}  // namespace qmoe
