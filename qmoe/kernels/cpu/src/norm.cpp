// RMS normalization.
#include <cmath>

#include "arrays.h"

namespace qmoe {
namespace {

void rms_norm(const NormArgs& a) {
  thread_local Scratch<float> scratch;
  Index padded = round_up(a.width, kLanes);
  float* weight = scratch.get(padded);
  read(a.weight, 0, a.width, weight);

  for_each_row(a.rows, padded, [&](Index row, float* x) {
    read(a.x, row * a.width, a.width, x);
    Floats squares = simd::splat(0);
    for (Index i = 0; i < padded; i += kLanes) {
      squares = simd::fma(simd::load(x + i), simd::load(x + i), squares);
    }
    float mean = simd::reduce<simd::add>(squares) / float(a.width);
    float factor = 1 / std::sqrt(mean + float(a.eps));
    for (Index i = 0; i < padded; ++i) x[i] = x[i] * factor * weight[i];
    write(a.out, row * a.width, a.width, x);
  });
}

}  // namespace

Status qmoe_rms_norm(const void* args) { return guarded(rms_norm, args); }

}  // namespace qmoe
