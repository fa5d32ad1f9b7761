// RMS normalization.
#include <cmath>

#include "arrays.h"
#include "vector_math.h"

namespace qmoe {
namespace {

void rms_norm(const NormArgs& a) {
  thread_local Scratch<float> scratch;
  Index width = a.width / a.groups, padded = round_up(width, kLanes);
  float* weights = scratch.get(a.groups * padded);
  for (Index g = 0; g < a.groups; ++g) read(a.weight, g * width, width, weights + g * padded);
  if (a.offset != 0) {
    for (Index i = 0; i < a.groups * padded; ++i) weights[i] += float(a.offset);
  }

  for_each_row(a.rows * a.groups, padded, [&](Index row, float* x) {
    prefetch(a.out, row * width, width);
    read(a.x, row / a.groups, row % a.groups * width, width, x);
    float mean = sum_of_squares(x, padded) / float(width);
    float factor = 1 / std::sqrt(mean + float(a.eps));
    const float* weight = weights + row % a.groups * padded;
    for (Index i = 0; i < padded; ++i) x[i] = x[i] * factor * weight[i];
    write(a.out, row * width, width, x);
  });
}

}  // namespace

Status qmoe_rms_norm(const void* args) { return guarded(rms_norm, args); }

}  // namespace qmoe
