// The lightning indexer: score each query's keys, and list the best.
//
// A run of keys serves as the weight of a matmul whose tokens are the query heads. Its products
// are folded into one score per key while they are still in L1.
#include <numeric>

#include "matmul.h"
#include "sequences.h"

namespace qmoe {
namespace {

constexpr Index kKeysPerStep = 64, kKeysPerTask = 2048;
constexpr Index kScoresHeld = 1 << 20;  // bounds the queries of one pass

// A number that is smaller for a better score. NaN is the worst, and -0 equals 0.
std::uint32_t rank_of(float score) {
  std::uint32_t bits;
  score += 0.0f;
  std::memcpy(&bits, &score, sizeof bits);
  return score != score ? ~0u : bits >> 31 ? bits : 0x7FFFFFFF - bits;
}

// Writes the positions of the best min(count, top_k) scores, best first. A histogram of the ranks'
// top bits rules most keys out, and a radix sort orders the rest. It is stable, so of equal scores
// the lower position comes first.
void select(const float* scores, Index count, Index top_k, std::int32_t* best) {
  constexpr int kCoarse = 12, kDigit = 8;
  thread_local Scratch<std::uint64_t> scratch;
  std::uint64_t *from = scratch.get(2 * count), *to = from + count;  // rank, then position
  for (Index j = 0; j < count; ++j) from[j] = std::uint64_t{rank_of(scores[j])} << 32 | j;

  if (count > top_k) {
    std::uint32_t sizes[1 << kCoarse] = {}, last = 0;
    for (Index j = 0; j < count; ++j) ++sizes[from[j] >> (64 - kCoarse)];
    for (Index enough = sizes[0]; enough < top_k;) enough += sizes[++last];
    Index kept = 0;
    for (Index j = 0; j < count; ++j) {
      from[kept] = from[j];
      kept += from[kept] >> (64 - kCoarse) <= last;
    }
    count = kept;
  }
  for (int shift = 32; shift < 64; shift += kDigit, std::swap(from, to)) {
    std::uint32_t next[(1 << kDigit) + 1] = {};
    for (Index j = 0; j < count; ++j) ++next[(from[j] >> shift) % (1 << kDigit) + 1];
    std::partial_sum(std::begin(next), std::end(next), next);
    for (Index j = 0; j < count; ++j) to[next[(from[j] >> shift) % (1 << kDigit)]++] = from[j];
  }
  for (Index j = 0; j < std::min(count, top_k); ++j) best[j] = std::int32_t(from[j] & 0x7FFFFFFF);
}

// Some consecutive queries of one sequence.
class Pass {
 public:
  Pass(const IndexerArgs& args, const Sequence& sequence, Index first, Index count)
      : a_(args),
        sequence_(sequence),
        first_(first),
        count_(count),
        pitch_(round_up(sequence.visible(first + count - 1), kKeysPerStep)) {}

  void run() {
    thread_local Scratch<Byte> token_scratch;
    thread_local Scratch<float> score_scratch;
    Index row = sequence_.first_query + first_, heads = count_ * a_.heads;
    Matmul coder(as_weight(nullptr));
    tokens_ = token_scratch.get(heads * coder.token_bytes());
    coder.prepare(a_.query, {}, row * a_.heads, heads, tokens_);
    read_factors(row * a_.heads, heads);
    scores_ = score_scratch.get(count_ * pitch_);

    Index together = std::max<Index>(kTokenChunk / a_.heads, 1),
          runs = ceil_div(pitch_, kKeysPerTask);
    parallel(ceil_div(count_, together) * runs, heads * pitch_ * a_.dim, [&](Index task) {
      Index query = task / runs * together;
      score(query, std::min(together, count_ - query), task % runs * kKeysPerTask);
    });
    parallel(count_, 16 * count_ * pitch_, [&](Index i) {
      std::int32_t* best = static_cast<std::int32_t*>(a_.indices.data) + (row + i) * a_.top_k;
      select(scores_ + i * pitch_, sequence_.visible(first_ + i), a_.top_k, best);
    });
  }

 private:
  Weight as_weight(void* keys) const {
    bool integers = a_.key.dtype == DType::int8;
    return {{keys, a_.key.dtype},
            {},
            {},
            kKeysPerStep,
            a_.dim,
            a_.dim,
            1,
            integers ? Activations::int8_per_token : Activations::floating,
            DType::f32};
  }

  void read_factors(Index first, Index count) {
    factors_.resize(round_up(count, kLanes));
    std::vector<float> scales(factors_.size(), 1.0f);
    read(a_.weights, first, count, factors_.data());
    if (a_.query_scale.data) read(a_.query_scale, first, count, scales.data());
    for (Index i = 0; i < count; i += kLanes) {
      Floats factor = simd::mul(simd::load(&factors_[i]), simd::load(&scales[i]));
      simd::store(&factors_[i], a_.round_fp16 ? simd::round_f16(factor) : factor);
    }
  }

  void score(Index query, Index queries, Index start) const {
    thread_local Scratch<Byte> key_scratch;
    thread_local Scratch<float> scratch;
    Index key_bytes = bytes_of(a_.key.dtype, a_.dim);
    Byte* spare = key_scratch.get(kKeysPerStep * key_bytes);
    float* dots = scratch.get(kTokenChunk * kKeysPerStep);
    Index end = std::min(start + kKeysPerTask, sequence_.visible(first_ + query + queries - 1));

    for (Index j = start; j < end; j += kKeysPerStep) {
      float key_scales[kKeysPerStep];
      Index count = std::min(kKeysPerStep, end - j);
      Matmul matmul(as_weight(gather(j, count, key_bytes, spare, key_scales)));
      for (Index q = query; q < query + queries; ++q)
        std::fill_n(scores_ + q * pitch_ + j, kKeysPerStep, 0.0f);

      for (Index head = query * a_.heads, last = head + queries * a_.heads; head < last;
           head += kTokenChunk) {
        Byte* tokens[kTokenChunk];
        Index heads = std::min(kTokenChunk, last - head);
        for (Index t = 0; t < heads; ++t) tokens[t] = tokens_ + (head + t) * matmul.token_bytes();
        matmul.multiply(0, kKeysPerStep, tokens, heads, dots, kKeysPerStep);
        for (Index t = 0; t < heads; t += a_.heads) {
          add_heads(dots + t * kKeysPerStep, &factors_[head + t], std::min(a_.heads, heads - t),
                    scores_ + (head + t) / a_.heads * pitch_ + j);
        }
      }
      for (Index q = query; q < query + queries; ++q) {
        for (Index i = 0; i < kKeysPerStep; ++i) scores_[q * pitch_ + j + i] *= key_scales[i];
      }
    }
  }

  // A whole step of keys from position j on, of which `count` are real: where they lie if that is
  // one run, which lets the matmul fetch ahead, or else copied to `spare`.
  Byte* gather(Index j, Index count, Index key_bytes, Byte* spare, float* scales) const {
    std::fill_n(scales, kKeysPerStep, 1.0f);
    for (Index i = 0, run; i < count; i += run) {
      Index row = sequence_.key_row(j + i);
      run = std::min(count - i, sequence_.adjacent(j + i));
      if (a_.key_scale.data) {
        float some[kKeysPerStep];
        read(a_.key_scale, row, run, some);
        std::copy_n(some, run, scales + i);
      }
      Byte* keys = static_cast<Byte*>(a_.key.data) + row * key_bytes;
      if (run == kKeysPerStep) return keys;
      std::memcpy(spare + i * key_bytes, keys, run * key_bytes);
    }
    std::fill(spare + count * key_bytes, spare + kKeysPerStep * key_bytes, 0);
    return spare;
  }

  void add_heads(const float* dots, const float* factors, Index heads, float* scores) const {
    using namespace simd;
    const bool round = a_.round_fp16;
    Floats sums[1][kKeysPerStep / kLanes];
    load_tile(scores, 0, sums);
    for (Index h = 0; h < heads; ++h) {
      QMOE_UNROLL for (Floats& sum : sums[0]) {
        Floats positive = max(splat(0), load(dots));
        if (round) positive = round_f16(mul(positive, splat(1.0f / 1024)));
        sum = simd::fma(positive, splat(factors[h]), sum);
        dots += kLanes;
      }
    }
    store_tile(sums, scores, 0);
  }

  const IndexerArgs& a_;
  const Sequence& sequence_;
  const Index first_, count_, pitch_;
  Byte* tokens_ = nullptr;      // [query, head]
  std::vector<float> factors_;  // [query, head]: weight times scale
  float* scores_ = nullptr;     // [query, pitch]
};

void indexer(const IndexerArgs& a) {
  std::vector<Sequence> sequences = read_sequences(a.layout);
  std::fill_n(static_cast<std::int32_t*>(a.indices.data), a.layout.query_rows * a.top_k, -1);
  for (const Sequence& sequence : sequences) {
    if (sequence.keys == 0) continue;
    if (sequence.keys > std::numeric_limits<std::int32_t>::max()) throw BadValue{};
    Index step =
        std::max<Index>(std::min(kScoresHeld / sequence.keys, 4 * kTokenPass / a.heads), 4);
    for (Index first = 0; first < sequence.queries; first += step) {
      Pass(a, sequence, first, std::min(step, sequence.queries - first)).run();
    }
  }
}

}  // namespace

Status qmoe_indexer(const void* args) { return guarded(indexer, args); }

}  // namespace qmoe
