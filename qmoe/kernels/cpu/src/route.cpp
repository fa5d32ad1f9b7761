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

// Puts out of reach all but the groups whose best ranks, one or two, have the largest sums.
void keep_best_groups(float* ranks, Index experts, Index groups, Index top_groups, Index counted) {
  if (top_groups == groups) return;
  Index size = experts / groups;
  std::vector<float> sums(groups), kept(experts, -kInfinity);
  for (Index g = 0; g < groups; ++g) {
    Index best[2] = {};
    select(&ranks[g * size], size, 2, best);
    sums[g] = ranks[g * size + best[0]];
    if (size > 1 && counted > 1) sums[g] += ranks[g * size + best[1]];
  }
  std::vector<Index> winners(top_groups);
  select(sums.data(), groups, top_groups, winners.data());
  for (Index g : winners) std::copy_n(&ranks[g * size], size, &kept[g * size]);
  std::copy(kept.begin(), kept.end(), ranks);
}

void by_sigmoid(const RouteArgs& a, float* scores, Index* ids, float* mixing) {
  Index experts = a.weight.n;
  std::vector<float> ranks(round_up(experts, kLanes));
  if (a.correction.data) read(a.correction, 0, experts, ranks.data());
  for (Index e = 0; e < experts; ++e) ranks[e] += scores[e] = 1 / (1 + std::exp(-scores[e]));
  keep_best_groups(ranks.data(), experts, a.groups, a.top_groups, 2);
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

void score(Scoring scoring, const float* logits, Index experts, float* scores) {
  if (scoring == Scoring::softmax) {
    float peak = *std::max_element(logits, logits + experts);
    double total = 0;
    for (Index e = 0; e < experts; ++e) total += scores[e] = std::exp(logits[e] - peak);
    for (Index e = 0; e < experts; ++e) scores[e] /= float(total);
    return;
  }
  for (Index e = 0; e < experts; ++e) {
    float x = logits[e];
    scores[e] = scoring == Scoring::sigmoid ? 1 / (1 + std::exp(-x))
                                            : std::sqrt(x > 20 ? x : std::log1p(std::exp(x)));
  }
}

void pick(const PickArgs& a) {
  Index padded = round_up(a.experts, kLanes);
  std::vector<float> correction(padded);
  if (a.correction.data) read(a.correction, 0, a.experts, correction.data());
  for_each_row(a.tokens, padded, [&](Index t, float* row) {
    float* scores = static_cast<float*>(a.scores.data) + t * a.experts;
    read(a.logits, t * a.experts, a.experts, row);
    score(a.scoring, row, a.experts, scores);
    if (a.top_k == 0) return;
    for (Index e = 0; e < a.experts; ++e) row[e] = scores[e] + correction[e];
    keep_best_groups(row, a.experts, a.groups, a.top_groups, a.counted);
    thread_local Scratch<Index> scratch;
    Index* ids = scratch.get(a.top_k);
    select(row, a.experts, a.top_k, ids);

    float total = 0;
    for (Index i = 0; i < a.top_k; ++i) total += row[i] = scores[ids[i]];
    total = a.renormalize ? total + float(a.eps) : 1;
    for (Index i = 0; i < a.top_k; ++i) row[i] = row[i] / total * float(a.scale);
    write(a.mixing, t * a.top_k, a.top_k, row);
    std::copy_n(ids, a.top_k, static_cast<std::int32_t*>(a.ids.data) + t * a.top_k);
  });
}

}  // namespace

Status qmoe_route(const void* args) { return guarded(route, args); }
Status qmoe_pick(const void* args) { return guarded(pick, args); }

}  // namespace qmoe
