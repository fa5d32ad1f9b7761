// Adding a block's output to the residual stream.
#include "arrays.h"

namespace qmoe {
namespace {

void add_scaled(const AddArgs& a) {
  constexpr Index kRun = 1024;
  for_each_row(ceil_div(a.count, kRun), 2 * kRun, [&](Index run, float* x) {
    Index first = run * kRun, count = std::min(kRun, a.count - first);
    float *y = x + kRun, alpha = float(a.alpha);
    prefetch(a.out, first, count);
    a.x.data ? read(a.x, first, count, x) : std::fill(x, y, -0.0f);  // keeps a zero's sign
    read(a.y, first, count, y);
    for (Index i = 0; i < count; ++i) x[i] += alpha * y[i];
    write(a.out, first, count, x);
  });
}

}  // namespace

Status qmoe_add_scaled(const void* args) { return guarded(add_scaled, args); }

}  // namespace qmoe
