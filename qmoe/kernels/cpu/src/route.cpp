// Top-k routing: logits, selection and softmax.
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

void route(const RouteArgs& a) {
  thread_local Scratch<float> scratch;
  Index experts = a.weight.n;
  float* all_logits = scratch.get(a.tokens * experts);
  linear({{all_logits, DType::f32},
          a.x,
          {},
          {},
          {},
          a.weight,
          a.tokens,
          1,
          0,
          experts,
          false,
          Activation::none});

  parallel(a.tokens, a.tokens * experts * a.top_k, [&](Index t) {
    const float* logits = all_logits + t * experts;
    Index* ids = static_cast<Index*>(a.ids.data) + t * a.top_k;
    float* mixing = static_cast<float*>(a.mixing.data) + t * a.top_k;
    select(logits, experts, a.top_k, ids);

    auto odds = [&](Index e) { return std::exp(logits[e] - logits[ids[0]]); };
    float total = 0;
    for (Index i = 0; i < (a.renormalize ? a.top_k : experts); ++i) {
      total += odds(a.renormalize ? ids[i] : i);
    }
    for (Index i = 0; i < a.top_k; ++i) mixing[i] = odds(ids[i]) / total;
  });
}

}  // namespace

Status qmoe_route(const void* args) { return guarded(route, args); }

}  // namespace qmoe
