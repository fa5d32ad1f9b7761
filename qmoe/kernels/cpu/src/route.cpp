// Top-k routing: logits, selection and mixing weights.
#include <cmath>

#include "matmul.h"

namespace qmoe {
namespace {

// The order of torch.sort: NaN outranks every number, so it reaches the mixing weights.
bool outranks(float a, float b) { return a > b || (std::isnan(a) && !std::isnan(b)); }

// An insertion sort that keeps the best top_k; of equal logits, the lower index comes first.
void select(const float* logits, Index experts, Index top_k, Index* ids) {
  for (Index e = 0; e < experts; ++e) {
    Index place = std::min(e, top_k);
    for (; place > 0 && outranks(logits[e], logits[ids[place - 1]]); --place) {
      if (place < top_k) ids[place] = ids[place - 1];
    }
    if (place < top_k) ids[place] = e;
  }
}

void by_softmax(const RouteArgs& a, const float* logits, Index* ids, float* mixing) {
  select(logits, a.weight.n, a.top_k, ids);
  auto odds = [&](Index e) { return std::exp(logits[e] - logits[ids[0]]); };
  float total = 0;
  for (Index i = 0; i < (a.renormalize ? a.top_k : a.weight.n); ++i) {
    total += odds(a.renormalize ? ids[i] : i);
  }
  for (Index i = 0; i < a.top_k; ++i) mixing[i] = odds(ids[i]) / total;
}

// Puts out of reach all but the groups whose two best ranks have the largest sums.
void keep_best_groups(const RouteArgs& a, std::vector<float>& ranks) {
  Index size = a.weight.n / a.groups;
  std::vector<float> sums(a.groups), kept(ranks.size(), -kInfinity);
  for (Index g = 0; g < a.groups; ++g) {
    Index best[2] = {};
    select(&ranks[g * size], size, 2, best);
    sums[g] = ranks[g * size + best[0]] + (size > 1 ? ranks[g * size + best[1]] : 0);
  }
  std::vector<Index> winners(a.top_groups);
  select(sums.data(), a.groups, a.top_groups, winners.data());
  for (Index g : winners) std::copy_n(&ranks[g * size], size, &kept[g * size]);
  ranks.swap(kept);
}

void by_sigmoid(const RouteArgs& a, float* scores, Index* ids, float* mixing) {
  Index experts = a.weight.n;
  std::vector<float> ranks(round_up(experts, kLanes));
  if (a.correction.data) read(a.correction, 0, experts, ranks.data());
  for (Index e = 0; e < experts; ++e) ranks[e] += scores[e] = 1 / (1 + std::exp(-scores[e]));
  if (a.top_groups < a.groups) keep_best_groups(a, ranks);
  select(ranks.data(), experts, a.top_k, ids);
  float total = 0;
  for (Index i = 0; i < a.top_k; ++i) total += mixing[i] = scores[ids[i]];
  for (Index i = 0; a.renormalize && i < a.top_k; ++i) mixing[i] /= total + float(a.eps);
}

void route(const RouteArgs& a) {
  thread_local Scratch<float> scratch;
  Index experts = a.weight.n;
  float* logits = scratch.get(a.tokens * experts);
  Array out{logits, DType::f32};
  LinearArgs map{out, a.x, {}, a.bias, {}, a.weight, a.tokens, 1, 0, experts, false, {}};
  linear(&map, 1);

  parallel(a.tokens, a.tokens * experts * a.top_k, [&](Index t) {
    Index* ids = static_cast<Index*>(a.ids.data) + t * a.top_k;
    float* mixing = static_cast<float*>(a.mixing.data) + t * a.top_k;
    if (a.sigmoid) {
      by_sigmoid(a, logits + t * experts, ids, mixing);
    } else {
      by_softmax(a, logits + t * experts, ids, mixing);
    }
    for (Index i = 0; i < a.top_k; ++i) mixing[i] *= float(a.scale);
  });
}

}  // namespace

Status qmoe_route(const void* args) { return guarded(route, args); }

}  // namespace qmoe
