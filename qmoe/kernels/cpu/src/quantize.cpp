// Quantizing rows in one pass: dequantize, SwiGLU, smooth, round. Each step is optional.
#include <cmath>
#include <functional>

#include "arrays.h"
#include "vector_math.h"

namespace qmoe {
namespace {

using namespace simd;

// The steps for one row. `h` and `spare` each have room for a row of x and a vector more.
struct Row {
  const QuantizeArgs& a;
  Index row, group;
  float *h, *spare;

  bool grouped() const { return group < a.groups; }
  Index padded() const { return round_up(a.width, kLanes); }

  // h[i] = combine(h[i], the group's entry i), if the array is given.
  template <class Combine>
  void apply(Array per_group, Index count, const Combine& combine) const {
    if (!per_group.data || !grouped()) return;
    read(per_group, group * count, count, spare);
    for (Index i = 0; i < count; ++i) h[i] = combine(h[i], spare[i]);
  }

  void read_input() const {
    Index count = a.gate == Gate::none ? a.width : 2 * a.width;
    read(a.x, row * count, count, h, round_up(count, kLanes) + kLanes);
    if (a.x.dtype != DType::int32) return;
    if (!grouped()) return std::fill(h, h + count, 0.0f);

    if (a.bias.dtype == DType::int32) {
      auto sums = read_indices(a.x, row * count, count);
      auto biases = read_indices(a.bias, group * count, count);
      for (Index i = 0; i < count; ++i) h[i] = float(sums[i] + biases[i]);
    }
    apply(a.weight_scale, count, std::multiplies<>());
    if (a.x_scale.data) {
      float scale = read_one(a.x_scale, row);
      for (Index i = 0; i < count; ++i) h[i] *= scale;
    }
    if (a.bias.dtype != DType::int32) apply(a.bias, count, std::plus<>());
  }

  void gate() const {
    if (a.gate == Gate::none) return;
    const float *gates = h, *ups = h + a.width;
    if (a.gate == Gate::second) std::swap(gates, ups);
    if (a.gate == Gate::even) {
      Index count = padded();
      for (Index i = 0; i < count; ++i) spare[i] = h[2 * i], spare[count + i] = h[2 * i + 1];
      gates = spare, ups = spare + count;
    }
    SwiGLU swiglu(a.clamp);
    // Memory would stand idle during the exponentials, so they fetch the next row.
    Index step = bytes_of(a.x.dtype, 2 * kLanes),
          next = bytes_of(a.x.dtype, 2 * a.width * (row + 1));
    for (Index i = 0; i < a.width; i += kLanes, next += step) {
      prefetch(a.x.data, next);
      store(h + i, swiglu(load(gates + i), load(ups + i)));
    }
    std::fill(h + a.width, h + padded(), 0.0f);
  }

  void smooth() const {
    if (a.scaling == Scaling::fixed_divisor) {
      apply(a.smooth, a.width, std::divides<>());
    } else {
      apply(a.smooth, a.width, std::multiplies<>());
    }
    apply(a.offset, a.width, std::plus<>());
  }

  // Turns h into codes, and returns the row's scale.
  float quantize() const {
    Index count = padded();
    float largest = largest_magnitude(h, count), top = a.codes.dtype == DType::int4 ? 7 : 127;

    if (a.scaling == Scaling::fixed || a.scaling == Scaling::fixed_divisor) {
      bool finite = std::isfinite(largest);
      for (Index i = 0; i < count; i += kLanes) {
        Floats codes = min(splat(top), max(splat(-top - 1), simd::round(load(h + i))));
        store(h + i, finite ? codes : splat(0));
      }
      return finite ? 1 : std::numeric_limits<float>::quiet_NaN();
    }
    DynamicScales rounding(splat(largest), top);
    for (Index i = 0; i < count; i += kLanes) store(h + i, rounding.codes(h + i, 0));
    bool inverse = a.scaling == Scaling::dynamic_multiplier && rounding.multiplier[0] != 0;
    return inverse ? rounding.multiplier[0] : rounding.scale[0];
  }
};

void quantize(const QuantizeArgs& a) {
  std::vector<Index> ends = read_group_ends(a.ends, a.groups, a.rows);
  Index room = 2 * round_up(a.width, kLanes) + kLanes;
  for_each_row(a.rows, 2 * room, [&](Index i, float* scratch) {
    Index group = std::upper_bound(ends.begin(), ends.end(), i) - ends.begin();
    Row row{a, i, group, scratch, scratch + room};
    row.read_input();
    row.gate();
    row.smooth();
    if (a.scale.data) static_cast<float*>(a.scale.data)[i] = row.quantize();
    write(a.codes, i * row_pitch(a.codes, a.width), a.width, row.h);
  });
}

}  // namespace

Status qmoe_quantize(const void* args) { return guarded(quantize, args); }

}  // namespace qmoe
