// SwiGLU, smoothing and int8 quantization in one pass over each row.
#include <cmath>

#include "arrays.h"
#include "vector_math.h"

namespace qmoe {
namespace {

// These two turn h into codes in place, and return the row's scale.
float quantize_dynamic(float* h, Index count) {
  Int8Scales rounding(simd::splat(largest_magnitude(h, count)));
  for (Index i = 0; i < count; i += kLanes) simd::store(h + i, rounding.codes(h + i, 0));
  return rounding.scale[0];
}

float quantize_static(float* h, Index count) {
  bool finite = std::isfinite(largest_magnitude(h, count));
  for (Index i = 0; i < count; ++i) h[i] = finite ? std::clamp(h[i], -128.0f, 127.0f) : 0;
  return finite ? 1 : std::numeric_limits<float>::quiet_NaN();
}

void swiglu_quant(const SwigluArgs& a) {
  std::vector<Index> ends = read_group_ends(a.ends, a.groups, a.rows);
  Index padded = round_up(a.width, kLanes);

  for_each_row(a.rows, 2 * padded, [&](Index row, float* h) {
    float* other = h + padded;
    read(a.x, 2 * row * a.width, a.width, h);
    read(a.x, (2 * row + 1) * a.width, a.width, other);
    swiglu(h, other, padded, h);

    Index group = std::upper_bound(ends.begin(), ends.end(), row) - ends.begin();
    if (group < a.groups && a.smooth.data) {
      read(a.smooth, group * a.width, a.width, other);
      for (Index i = 0; i < padded; ++i) h[i] *= other[i];
    }
    if (group < a.groups && a.offset.data) {
      read(a.offset, group * a.width, a.width, other);
      for (Index i = 0; i < padded; ++i) h[i] += other[i];
    }
    float scale = a.dynamic ? quantize_dynamic(h, padded) : quantize_static(h, padded);
    static_cast<float*>(a.scale.data)[row] = scale;
    write(a.codes, row * a.width, a.width, h);
  });
}

}  // namespace

Status qmoe_swiglu_quant(const void* args) { return guarded(swiglu_quant, args); }

}  // namespace qmoe
