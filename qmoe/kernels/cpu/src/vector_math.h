// Float arithmetic that several kernels share. Lengths are multiples of kLanes.
#pragma once

#include <limits>

#include "formats.h"

namespace qmoe {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr int kPanelVectors = 2;
constexpr Index kPanel = kPanelVectors * kLanes;  // rows that a tile keeps across its lanes

// e^x = 2^n e^r with |r| <= ln(2) / 2, where the Taylor series to r^7 is good to 1e-8.
QMOE_INLINE Floats exponential(Floats x) {
  using namespace simd;
  x = min(splat(89), max(splat(-88), x));
  Floats n = simd::round(mul(x, splat(1.44269504f)));
  // ln 2 in two parts, the first with few enough bits that n times it is exact.
  Floats r = simd::fma(n, splat(-1.42860682e-6f), simd::fma(n, splat(-0.693145752f), x));
  Floats series = splat(1.0f / 5040);
  for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = simd::fma(series, r, splat(term));
  }
  return mul(series, power_of_two(n));
}

// x * sigmoid(z)
QMOE_INLINE Floats times_sigmoid(Floats x, Floats z) {
  using namespace simd;
  return simd::div(x, add(splat(1), exponential(sub(splat(0), z))));
}

// The clamped SwiGLU, of which silu(gate) * up is a case.
class SwiGLU {
 public:
  explicit SwiGLU(const Clamp& c)
      : high_(simd::splat(float(c.limit))),
        low_(simd::splat(float(-c.limit))),
        alpha_(simd::splat(float(c.alpha))),
        up_bias_(simd::splat(float(c.up_bias))) {}

  QMOE_INLINE Floats operator()(Floats gate, Floats up) const {
    using namespace simd;
    Floats u = min(high_, gate), v = max(low_, min(high_, up));
    return mul(times_sigmoid(u, mul(u, alpha_)), add(v, up_bias_));
  }

 private:
  const Floats high_, low_, alpha_, up_bias_;
};

inline float sum_of_squares(const float* x, Index count) {
  Floats squares = simd::splat(0);
  for (Index i = 0; i < count; i += kLanes) {
    squares = simd::fma(simd::load(x + i), simd::load(x + i), squares);
  }
  return simd::reduce<simd::add>(squares);
}

// Lane by lane, so the caller still has to reduce it. NaN wins.
QMOE_INLINE Floats largest_magnitudes(const float* x, Index count) {
  Floats largest = simd::splat(0);
  for (Index i = 0; i < count; i += kLanes) {
    largest = simd::max_magnitude(largest, simd::abs(simd::load(x + i)));
  }
  return largest;
}

inline float largest_magnitude(const float* x, Index count) {
  return simd::reduce<simd::max_magnitude>(largest_magnitudes(x, count));
}

// Dynamic quantization that maps the largest magnitude in each lane to `top`. Values too small to
// scale up get zero codes and a scale of 1; NaN or infinity gets zero codes and a NaN scale.
struct DynamicScales {
  float multiplier[kLanes], scale[kLanes];

  explicit DynamicScales(Floats largest, float top = 127) {
    using namespace simd;
    Floats ratio = simd::div(splat(top), largest), infinity = splat(kInfinity);
    Floats step = if_less(ratio, infinity, simd::div(largest, splat(top)), splat(1));
    store(multiplier, if_less(ratio, infinity, ratio, splat(0)));
    store(scale, if_less(largest, infinity, step, splat(std::numeric_limits<float>::quiet_NaN())));
  }

  Floats codes(const float* x, int lane) const {
    if (multiplier[lane] == 0) return simd::splat(0);
    return simd::round(simd::mul(simd::load(x), simd::splat(multiplier[lane])));
  }
};

// Turns kLanes rows of `width` floats into kLanes lanes of a panel: to[i * kPanel + r] = row r[i].
inline void transpose_rows(const float* rows, Index width, float* to) {
  for (Index i = 0; i < width; i += kLanes) {
    Floats v[kLanes];
    QMOE_UNROLL for (int r = 0; r < kLanes; ++r) v[r] = simd::load(rows + r * width + i);
    simd::transpose(v);
    QMOE_UNROLL for (int r = 0; r < kLanes; ++r) simd::store(to + (i + r) * kPanel, v[r]);
  }
}

// As simd::fma, for sums that are int32. Words are four bytes, or pairs of int16 where that is as
// fast.
QMOE_INLINE Floats add_word_products(Floats w, Floats x, Floats sum) {
  using namespace simd;
  constexpr auto dot = kInt8Trick == Int8Trick::magnitudes ? dot_int16 : dot_int8;
  return as_floats(dot(as_ints(sum), as_ints(w), as_ints(x)));
}

using MultiplyAdd = Floats (*)(Floats, Floats, Floats);

template <MultiplyAdd>
inline constexpr bool kOnIntegers = false;
template <>
inline constexpr bool kOnIntegers<add_word_products> = true;

// The tile: sums[r][v] += the sum over i < depth of rows[r][i * step] * panel[i * stride][v].
template <MultiplyAdd multiply_add = simd::fma, int Rows, int Vectors>
QMOE_INLINE void outer_products(const float* panel, Index stride, const float* const* rows,
                                Index step, Index depth, Floats (&sums)[Rows][Vectors]) {
  auto add_step = [&](Index i) QMOE_INLINE_LAMBDA {
    Floats w[Vectors];
    QMOE_UNROLL for (int v = 0; v < Vectors; ++v) {
      w[v] = simd::load(panel + i * stride + v * kLanes);
    }
    QMOE_UNROLL for (int r = 0; r < Rows; ++r) {
      Floats x = simd::as_floats(simd::splat_word(rows[r] + i * step));
      QMOE_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = multiply_add(w[v], x, sums[r][v]);
    }
  };
  // On a Zen 3 unrolling gains floats a tenth. Integers lose as much: they have no spare register.
  if constexpr (kOnIntegers<multiply_add>) {
    for (Index i = 0; i < depth; ++i) add_step(i);
  } else {
    QMOE_UNROLL_TWICE for (Index i = 0; i < depth; ++i) add_step(i);
  }
}

// These two move a tile's sums from and to rows that lie `stride` floats apart.
template <int Rows, int Vectors>
QMOE_INLINE void load_tile(const float* from, Index stride, Floats (&sums)[Rows][Vectors]) {
  QMOE_UNROLL for (int r = 0; r < Rows; ++r) {
    QMOE_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] =
        simd::load(from + r * stride + v * kLanes);
  }
}

template <class Vector, int Rows, int Vectors>
QMOE_INLINE void store_tile(const Vector (&sums)[Rows][Vectors], float* to, Index stride) {
  QMOE_UNROLL for (int r = 0; r < Rows; ++r) {
    QMOE_UNROLL for (int v = 0; v < Vectors; ++v) {
      simd::store(to + r * stride + v * kLanes, sums[r][v]);
    }
  }
}

}  // namespace qmoe
