// Greedy sampling: where each row is largest.
#include <cmath>

#include "arrays.h"

namespace qmoe {
namespace {

using namespace simd;

constexpr Index kRun = 1024;

// NaN if the run holds one.
float peak_of(const float* x, Index count) {
  Floats peaks = splat(-INFINITY), magnitudes = splat(0);
  for (Index i = 0; i < count; i += kLanes) {
    peaks = max(peaks, load(x + i));
    magnitudes = max_magnitude(magnitudes, abs(load(x + i)));
  }
  return std::isnan(reduce<max_magnitude>(magnitudes)) ? NAN : reduce<max>(peaks);
}

void argmax(const ArgmaxArgs& a) {
  for_each_row(a.rows, kRun, [&](Index row, float* x) {
    auto read_run = [&](Index first) {
      Index count = std::min(kRun, a.width - first), padded = round_up(count, kLanes);
      read(a.x, row * a.width + first, count, x);
      std::fill(x + count, x + padded, -INFINITY);
      return padded;
    };
    float peak = -INFINITY;
    Index start = 0;
    for (Index first = 0; first < a.width && !std::isnan(peak); first += kRun) {
      if (float own = peak_of(x, read_run(first)); !(own <= peak)) peak = own, start = first;
    }
    Index found = start + (std::find(x, x + read_run(start), peak) - x);
    static_cast<Index*>(a.out.data)[row] = std::isfinite(peak) ? found : -1;
  });
}

}  // namespace

Status qmoe_argmax(const void* args) { return guarded(argmax, args); }

}  // namespace qmoe
