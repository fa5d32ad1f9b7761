// The whole expert pass: quantize, sort, gate and up, activate, requantize, down, weighted sum.
#include <atomic>
#include <numeric>

#include "activation.h"
#include "input_map.h"
#include "matmul.h"
#include "paging.h"

namespace qmoe {
namespace {

// Adds bias[first, first + columns), if there is a bias, to `count` rows.
void add_bias(Array bias, Index first, Index columns, float* y, Index count, Index stride) {
  if (!bias.data) return;
  thread_local Scratch<float> scratch;
  float* values = scratch.get(stride);
  read(bias, first, columns, values);
  for (Index t = 0; t < count; ++t, y += stride) {
    for (Index j = 0; j < columns; ++j) y[j] += values[j];
  }
}

// Calls part(whole, i) for each of the parts of each whole, in parallel. The thread that ends a
// whole's last part goes on to finish(whole), which so needs no loop and no barrier of its own.
template <class Part, class Finish>
void in_parts(Index wholes, Index parts, Index work, const Part& part, const Finish& finish) {
  struct alignas(simd::kCacheLine) Count {
    std::atomic<Index> ended{0};
  };
  thread_local Scratch<Count> scratch;
  Count* counts = scratch.get(wholes);
  std::uninitialized_default_construct_n(counts, wholes);
  parallel(wholes * parts, work, [&](Index task) {
    part(task / parts, task % parts);
    if (++counts[task / parts].ended == parts) finish(task / parts);
  });
}

// One pass over at most kTokenPass tokens. A "pick" is one (token, expert) pair.
class Pass {
 public:
  Pass(const ExpertsArgs& args, const Index* ids, Index first, Index tokens)
      : a_(args), gate_up_(args.gate_up), down_(args.down), first_(first), tokens_(tokens) {
    sort(ids + first * a_.top_k);
  }

  void run() {
    thread_local Scratch<Byte> input_scratch, inner_scratch;
    thread_local Scratch<float> activation_scratch;
    Index picks = token_.size(), hidden = a_.down.n, inner = a_.down.k;
    Index work = picks * hidden * inner;
    if (is_paging()) page_in_experts();

    // A token is prepared once for all experts, unless each maps it in a way of its own.
    Index parts = a_.gate_up_map.parts;
    Byte* inputs = input_scratch.get((parts ? picks * parts : tokens_) * gate_up_.token_bytes());
    if (parts) {
      gate_up_.prepare(picks * parts, inputs, [&](Index i, float* row, Index padded) {
        Index pick = i / parts, part = expert_[pick] * parts + i % parts;
        read_mapped(a_.x, first_ + token_[pick], hidden, a_.gate_up_map, part, row, padded);
      });
    } else {
      gate_up_.prepare(a_.x, {}, first_, tokens_, inputs);
    }

    Array activations{activation_scratch.get(picks * inner), DType::f32};
    Byte* inners = inner_scratch.get(picks * down_.token_bytes());
    Index batches = batches_.size(), each = picks / std::max<Index>(batches, 1);
    Index width = columns_per_task(inner, batches, each);
    in_parts(
        batches, ceil_div(inner, width), work,
        [&](Index b, Index split) {
          project_up(batches_[b], inputs, split * width, width, activations);
        },
        [&](Index b) { requantize(batches_[b], activations, inners); });

    // Mixing a kept product costs more than starting a stream, unless several threads share it.
    width = columns_per_task(hidden, batches, each);
    bool few = picks > 0 && each < kFewTokens && 2 * picks <= batches * ceil_div(hidden, width);
    few ? down_by_experts(inners, width, work)
        : down_by_columns(inners, columns_per_task(hidden, 1, each), work);
  }

 private:
  // In the order of their use, so that the first are multiplied while the others are on their way.
  void page_in_experts() const {
    for (const Weight* stack : {&a_.gate_up, &a_.down}) {
      for (const Batch& batch : batches_) page_in(*stack, batch.group);
    }
  }

  // A task takes some columns of every expert, and mixes each product as it comes.
  void down_by_columns(Byte* inners, Index width, Index work) const {
    parallel(ceil_div(a_.down.n, width), work, [&](Index split) {
      thread_local Scratch<float> scratch;
      float* y = scratch.get(kTokenChunk * width);
      mix(split * width, width, [&](const Batch& batch) {
        project_down(batch, inners, split * width, width, y);
        return y;
      });
    });
  }

  // A task reads one long run of one expert's rows, and the products are kept until all are there.
  void down_by_experts(Byte* inners, Index width, Index work) const {
    thread_local Scratch<float> scratch;
    Index splits = ceil_div(a_.down.n, width), picks = token_.size();
    float* products = scratch.get(splits * picks * width);
    auto place = [&](Index split, const Batch& batch) {
      return products + (split * picks + batch.first) * width;
    };
    in_parts(
        splits, batches_.size(), work,
        [&](Index split, Index b) {
          project_down(batches_[b], inners, split * width, width, place(split, batches_[b]));
        },
        [&](Index split) {
          mix(split * width, width, [&](const Batch& batch) { return place(split, batch); });
        });
  }

  // A counting sort of the picks by expert, dropping those marked "skip".
  void sort(const Index* ids) {
    Index count = tokens_ * a_.top_k;
    std::vector<float> mixing(round_up(count, kLanes));
    read(a_.mixing, first_ * a_.top_k, count, mixing.data());

    std::vector<Index> next(a_.experts + 1);
    for (Index i = 0; i < count; ++i) {
      if (ids[i] < a_.experts) ++next[ids[i] + 1];
    }
    std::partial_sum(next.begin(), next.end(), next.begin());
    token_.resize(next.back());
    expert_.resize(next.back());
    mixing_.resize(next.back());
    for (Index i = 0; i < count; ++i) {
      if (ids[i] >= a_.experts) continue;
      Index place = next[ids[i]]++;
      token_[place] = i / a_.top_k;
      expert_[place] = ids[i];
      mixing_[place] = mixing[i];
    }
    batches_ = batches_of(next, 0, token_.size());  // each start has moved on to its end
  }

  // Some columns of the activated first projection, for one batch of picks.
  void project_up(const Batch& batch, Byte* inputs, Index column, Index width, Array out) const {
    thread_local Scratch<float> scratch;
    float* gate = scratch.get(2 * batch.count * width);
    float* up = gate + batch.count * width;
    Index inner = a_.down.k, columns = std::min(width, inner - column);

    Index halves = a_.gated ? 2 : 1;
    for (Index half = 0, parts = a_.gate_up_map.parts; half < halves; ++half) {
      Byte* tokens[kTokenChunk];
      for (Index t = 0, pick = batch.first; t < batch.count; ++t, ++pick) {
        Index input = parts ? pick * parts + half % parts : token_[pick];
        tokens[t] = inputs + input * gate_up_.token_bytes();
      }
      Index row = (halves * batch.group + half) * inner + column;
      gate_up_.multiply(row, columns, tokens, batch.count, half ? up : gate, width);
      add_bias(a_.gate_up_bias, row, columns, half ? up : gate, batch.count, width);
    }

    SwiGLU swiglu(a_.clamp);
    for (Index t = 0; t < batch.count; ++t, gate += width, up += width) {
      if (a_.gated && a_.activation == Activation::silu) {
        for (Index j = 0; j < columns; j += kLanes) {
          simd::store(gate + j, swiglu(simd::load(gate + j), simd::load(up + j)));
        }
      } else {
        activate(a_.activation, gate, columns);
        for (Index j = 0; a_.gated && j < columns; ++j) gate[j] *= up[j];
      }
      write(out, (batch.first + t) * inner + column, columns, gate);
    }
  }

  // Brings a batch's activations into the form that the second projection reads.
  void requantize(const Batch& batch, Array activations, Byte* inners) const {
    for (Index pick = batch.first; pick < batch.first + batch.count; ++pick) {
      down_.prepare(1, inners + pick * down_.token_bytes(), [&](Index, float* row, Index padded) {
        read_mapped(activations, pick, a_.down.k, a_.down_map, batch.group, row, padded);
      });
    }
  }

  // Some columns of the second projection, for one batch of picks. The rows of y are `width` apart.
  void project_down(const Batch& batch, Byte* inners, Index column, Index width, float* y) const {
    Byte* tokens[kTokenChunk];
    for (Index t = 0; t < batch.count; ++t) {
      tokens[t] = inners + (batch.first + t) * down_.token_bytes();
    }
    Index row = batch.group * a_.down.n + column, columns = std::min(width, a_.down.n - column);
    down_.multiply(row, columns, tokens, batch.count, y, width);
    add_bias(a_.down_bias, row, columns, y, batch.count, width);
  }

  // Some columns of the output, from each batch's projected(batch). One thread visits every expert
  // in turn, so the order of the weighted sum is fixed and no two add to the same place.
  template <class Projected>
  void mix(Index column, Index width, const Projected& projected) const {
    thread_local Scratch<float> scratch;
    float* sums = scratch.get(tokens_ * width);
    std::fill_n(sums, tokens_ * width, 0.0f);
    Index hidden = a_.down.n, columns = std::min(width, hidden - column);
    prefetch(a_.out, first_ * hidden + column, columns);

    for (const Batch& batch : batches_) {
      const float* y = projected(batch);
      for (Index t = 0; t < batch.count; ++t) {
        float* sum = sums + token_[batch.first + t] * width;
        Floats share = simd::splat(mixing_[batch.first + t]);
        for (Index j = 0; j < columns; j += kLanes) {
          simd::store(sum + j,
                      simd::fma(simd::load(y + t * width + j), share, simd::load(sum + j)));
        }
      }
    }
    for (Index t = 0; t < tokens_; ++t) {
      write(a_.out, (first_ + t) * hidden + column, columns, sums + t * width);
    }
  }

  const ExpertsArgs& a_;
  const Matmul gate_up_, down_;
  const Index first_, tokens_;
  std::vector<Index> token_, expert_;  // of each pick, sorted by expert
  std::vector<float> mixing_;
  std::vector<Batch> batches_;
};

void experts(const ExpertsArgs& a) {
  std::vector<Index> ids = read_indices(a.ids, 0, a.tokens * a.top_k);
  if (std::any_of(ids.begin(), ids.end(), [](Index id) { return id < 0; })) throw BadValue{};
  Index pass = a.gate_up_map.parts ? kTokenPass / 2 : kTokenPass;  // a map takes more scratch
  for (Index first = 0; first < a.tokens; first += pass) {
    Pass(a, ids.data(), first, std::min(pass, a.tokens - first)).run();
  }
}

}  // namespace

Status qmoe_experts(const void* args) { return guarded(experts, args); }

}  // namespace qmoe
