#include "weights.h"

namespace qmoe {
namespace {

void round_to(DType dtype, float* values, Index count) {
  for (Index i = 0; i < count; i += kLanes) {
    simd::store(values + i, rounded_to(dtype, simd::load(values + i)));
  }
}

// values[i] = combine(values[i], the entry of `per_group` for channel i of this row)
template <class Combine>
void apply(const Weight& w, Array per_group, Index row, float* values, const Combine& combine) {
  thread_local Scratch<float> scratch;
  Index groups = groups_per_row(w);
  float* entries = scratch.get(round_up(groups, kLanes));
  read(per_group, row * groups, groups, entries);
  for (Index g = 0, i = 0; g < groups; ++g) {
    float entry = entries[g];
    for (Index end = std::min(i + w.group, w.k); i < end; ++i) {
      values[i] = combine(values[i], entry);
    }
  }
}

}  // namespace

void dequantize_row(const Weight& w, Index row, float* out) {
  Index padded = round_up(w.k, kLanes);
  with_format(w.codes.dtype, [&](auto format) {
    using Format = decltype(format);
    decode<Format>(codes_of_row<Format>(w, row), w.k, out);
  });
  std::fill(out + w.k, out + padded, 0.0f);
  if (w.offset.data) {
    apply(w, w.offset, row, out, [](float code, float offset) { return code + offset; });
    // Ascend rounds fp16 after the addition too, and bf16 only at the end.
    if (w.rounding == DType::f16) round_to(DType::f16, out, padded);
  }
  if (w.scale.data) apply(w, w.scale, row, out, [](float q, float scale) { return q * scale; });
  if (w.rounding != DType::f32) round_to(w.rounding, out, padded);
}

}  // namespace qmoe
