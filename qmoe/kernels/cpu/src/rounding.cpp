// Symmetric, data-free rounding of weights, as formats/_rounding.py defines it. A panel puts one
// row in each lane, so that groups of any size need no horizontal step.
#include <atomic>
#include <cmath>

#include "weights.h"

namespace qmoe {
namespace {

using namespace simd;

Floats nearest_code(Floats x, float half) {
  return min(max(simd::round(x), splat(-half)), splat(half - 1));
}

// a == 0 ? yes : no
Floats if_zero(Floats a, Floats yes, Floats no) { return if_less(splat(0), simd::abs(a), no, yes); }

Floats search_int4_scale(const float* group, Index size, Floats peak) {
  constexpr int kTries = 5;
  constexpr float kPeakCodes[kTries] = {-8, -7, -7.5f, -8.5f, -9};
  Floats overlap[kTries] = {}, norm[kTries] = {}, divisor = if_zero(peak, splat(1), peak);
  for (Index i = 0; i < size; ++i) {
    Floats unit = simd::div(load(group + i * kPanel), divisor);
    QMOE_UNROLL for (int t = 0; t < kTries; ++t) {
      Floats q = nearest_code(mul(unit, splat(kPeakCodes[t])), 8);
      overlap[t] = simd::fma(q, unit, overlap[t]);
      norm[t] = simd::fma(q, q, norm[t]);
    }
  }
  Floats best_scale = splat(0), best_fit = splat(0);
  for (int t = 0; t < kTries; ++t) {
    Floats scale = simd::div(overlap[t], max(norm[t], splat(1))), fit = mul(scale, overlap[t]);
    best_scale = if_less(best_fit, fit, scale, best_scale);
    best_fit = max(fit, best_fit);
  }
  return mul(best_scale, peak);
}

// An all-zero group gets 1, and no other is flushed to zero.
Floats storable(Floats scale, DType dtype) {
  float least = dtype == DType::f16 ? 0x1p-24f : dtype == DType::bf16 ? 0x1p-133f : 0x1p-149f;
  Floats away = if_less(scale, splat(0), min(scale, splat(-least)), max(scale, splat(least)));
  return rounded_to(dtype, if_zero(scale, splat(1), away));
}

// Replaces one group of kLanes rows by its codes. Returns false if it cannot be quantized.
bool round_group(const Weight& w, float* group, Index size, float* scale_out) {
  Floats low = splat(0), largest = splat(0), high = splat(0);
  for (Index i = 0; i < size; ++i) {
    Floats x = load(group + i * kPanel);
    low = min(low, x), high = max(high, x), largest = max_magnitude(largest, simd::abs(x));
  }
  bool four_bits = w.codes.dtype == DType::int4;
  Floats scale = four_bits ? search_int4_scale(group, size, if_less(high, largest, low, high))
                           : simd::div(largest, splat(127));
  scale = storable(scale, w.scale.dtype);
  store(scale_out, scale);
  for (Index i = 0; i < size; ++i) {
    float* x = group + i * kPanel;
    store(x, nearest_code(simd::div(load(x), scale), four_bits ? 8 : 128));
  }
  return std::isfinite(reduce<max_magnitude>(max_magnitude(largest, simd::abs(scale))));
}

// The inverse of transpose_rows.
void transpose_back(const float* panel, Index width, float* rows) {
  for (Index i = 0; i < width; i += kLanes) {
    Floats v[kLanes];
    QMOE_UNROLL for (int r = 0; r < kLanes; ++r) v[r] = load(panel + (i + r) * kPanel);
    transpose(v);
    QMOE_UNROLL for (int r = 0; r < kLanes; ++r) store(rows + r * width + i, v[r]);
  }
}

void round_weight(const RoundArgs& a) {
  const Weight& w = a.weight;
  Index width = round_up(w.k, kLanes), groups = groups_per_row(w);
  Index padded_groups = round_up(groups, kLanes), pitch = row_pitch(w.codes, w.k);
  std::atomic<bool> refused{false};

  Index floats = (kLanes + kPanel) * width + kPanel * padded_groups;
  for_each_row(ceil_div(a.rows, kLanes), floats, [&](Index task, float* rows) {
    float *panel = rows + kLanes * width, *scales = panel + kPanel * width;
    Index first = task * kLanes, count = std::min<Index>(kLanes, a.rows - first);
    for (Index r = 0; r < kLanes; ++r) {
      read(a.source, (first + std::min(r, count - 1)) * w.k, w.k, rows + r * width);
    }
    transpose_rows(rows, width, panel);
    for (Index g = 0; g < groups; ++g) {
      Index start = g * w.group, size = std::min(w.group, w.k - start);
      if (!round_group(w, panel + start * kPanel, size, scales + g * kPanel)) refused = true;
    }
    if (refused) return;
    transpose_back(panel, width, rows);
    for (Index r = 0; r < count; ++r) write(w.codes, (first + r) * pitch, w.k, rows + r * width);
    transpose_back(scales, padded_groups, rows);
    for (Index r = 0; r < count; ++r) {
      write(w.scale, (first + r) * groups, groups, rows + r * padded_groups);
    }
  });
  if (refused) throw BadValue{};
}

}  // namespace

Status qmoe_round_weight(const void* args) { return guarded(round_weight, args); }

}  // namespace qmoe
