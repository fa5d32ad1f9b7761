// One of torch's elementwise operations, with torch's bits, so that a tape need not break for it.
#include <cmath>

#include "arrays.h"

namespace qmoe {
namespace {

void apply(Elementwise operation, float* x, const float* y, Index count) {
  auto each = [&](auto function) {
    for (Index i = 0; i < count; ++i) x[i] = function(x[i], y[i]);
  };
  switch (operation) {
    case Elementwise::copy:
      return;
    case Elementwise::add:
      return each([](float a, float b) { return a + b; });
    case Elementwise::sub:
      return each([](float a, float b) { return a - b; });
    case Elementwise::mul:
      return each([](float a, float b) { return a * b; });
    case Elementwise::div:
      return each([](float a, float b) { return a / b; });
    case Elementwise::rsqrt:
      return each([](float a, float) { return 1 / std::sqrt(a); });
  }
}

void elementwise(const ElementwiseArgs& a) {
  constexpr Index kRun = 1024;
  const Index *size = a.sizes, runs = ceil_div(size[3], kRun);
  for_each_row(size[0] * size[1] * size[2] * runs, 2 * kRun, [&](Index task, float* x) {
    Index row = task / runs, first = task % runs * kRun, count = std::min(kRun, size[3] - first);
    auto start = [&](const Stepped& array) {
      const Index* step = array.steps;
      return row / size[2] / size[1] * step[0] + row / size[2] % size[1] * step[1] +
             row % size[2] * step[2] + first * step[3];
    };
    auto load = [&](const Stepped& from, float* to) {
      if (from.array.data && from.steps[3]) return read(from.array, start(from), count, to);
      float value = from.array.data ? read_one(from.array, start(from)) : float(a.constant);
      std::fill(to, to + round_up(count, kLanes), value);
    };
    load(a.x, x);
    load(a.y, x + kRun);
    apply(a.operation, x, x + kRun, count);
    write(a.out.array, start(a.out), count, x);
  });
}

}  // namespace

Status qmoe_elementwise(const void* args) { return guarded(elementwise, args); }

}  // namespace qmoe
