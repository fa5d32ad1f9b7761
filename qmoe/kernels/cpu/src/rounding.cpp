// Symmetric, data-free rounding of weights, as formats/_rounding.py defines it. A panel puts one
// row in each lane, so that groups of any size need no horizontal step.
#include <atomic>
#include <cmath>

#include "weights.h"

namespace qmoe {
namespace {

using namespace simd;

// How a format rounds. code() gives the nearest to x, in units of the scale, and level() its value.
template <class Format>
struct Rounder {
  static constexpr float kHalf = 1 << (Format::kBits - 1);
  static Floats level(Floats x) {
    return min(max(simd::round(x), splat(-kHalf)), splat(kHalf - 1));
  }
  static Floats code(Floats x) { return level(x); }
};

template <int Bits>
struct Rounder<Table<Bits>> {
  template <class Entry>
  static QMOE_INLINE Floats nearest(Floats x, const Entry& entry) {
    Floats found = splat(entry(0));
    QMOE_UNROLL for (int i = 1; i < 1 << Bits; ++i) {
      Floats midpoint = splat(0.5f * (kLevels<Bits>[i - 1] + kLevels<Bits>[i]));
      found = if_less(x, midpoint, found, splat(entry(i)));
    }
    return found;
  }
  static Floats level(Floats x) {
    return nearest(x, [](int i) { return float(kLevels<Bits>[i]); });
  }
  static Floats code(Floats x) {
    return nearest(x, [](int i) { return float(i); });
  }
};

constexpr int kTries = 5;
template <class Format>
constexpr float kPeakCodes[kTries] = {-8, -7, -7.5f, -8.5f, -9};
template <>
constexpr float kPeakCodes<Table<4>>[kTries] = {-31, -33.5f, -29.5f, -25, 26.5f};
template <>
constexpr float kPeakCodes<Table<3>>[kTries] = {-16.5f, -14.5f, -19, 15, 13};
template <>
constexpr float kPeakCodes<Table<2>>[kTries] = {-19.5f, -16, -25.5f, 18, 15};

// a == 0 ? yes : no
Floats if_zero(Floats a, Floats yes, Floats no) { return if_less(splat(0), simd::abs(a), no, yes); }

template <class Format>
Floats search_scale(const float* group, Index size, Floats peak) {
  Floats overlap[kTries] = {}, norm[kTries] = {}, divisor = if_zero(peak, splat(1), peak);
  for (Index i = 0; i < size; ++i) {
    Floats unit = simd::div(load(group + i * kPanel), divisor);
    QMOE_UNROLL for (int t = 0; t < kTries; ++t) {
      Floats q = Rounder<Format>::level(mul(unit, splat(kPeakCodes<Format>[t])));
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

// As a float, an all-zero group's is 1, and no other's is zero.
Floats storable(Floats scale, DType dtype) {
  if (dtype == DType::int8) return min(max(simd::round(scale), splat(-127)), splat(127));
  float least = dtype == DType::f16 ? 0x1p-24f : dtype == DType::bf16 ? 0x1p-133f : 0x1p-149f;
  Floats away = if_less(scale, splat(0), min(scale, splat(-least)), max(scale, splat(least)));
  return rounded_to(dtype, if_zero(scale, splat(1), away));
}

// The sums of squares of each row's values, and of what they were rounded to.
struct Energies {
  Floats wanted = splat(0), found = splat(0);
};

// Replaces one group of kLanes rows by its codes. Returns false if it cannot be quantized.
template <class Format>
bool round_group(const Weight& w, float* group, Index size, float* scale_out, Energies& energies) {
  Floats low = splat(0), largest = splat(0), high = splat(0);
  for (Index i = 0; i < size; ++i) {
    Floats x = load(group + i * kPanel);
    low = min(low, x), high = max(high, x), largest = max_magnitude(largest, simd::abs(x));
  }
  Floats scale = Format::kBits == 8
                     ? simd::div(largest, splat(127))
                     : search_scale<Format>(group, size, if_less(high, largest, low, high));
  scale = storable(scale, w.scale.dtype);
  store(scale_out, scale);
  for (Index i = 0; i < size; ++i) {
    float* x = group + i * kPanel;
    Floats units = simd::div(load(x), scale);
    if constexpr (kIsTable<Format>) units = if_zero(scale, splat(0), units);
    if constexpr (Format::kBits < 4) {
      Floats rounded = mul(Rounder<Format>::level(units), scale);
      energies.wanted = simd::fma(load(x), load(x), energies.wanted);
      energies.found = simd::fma(rounded, rounded, energies.found);
    }
    store(x, Rounder<Format>::code(units));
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

template <class Format>
void write_row(const Weight& w, Index row, const float* codes) {
  if constexpr (kIsTable<Format>) {
    constexpr int kBits = Format::kBits, kOwn = 8 * kBits;  // codes with a nibble of their own
    Byte* to = const_cast<Byte*>(codes_of_row<Format>(w, row));
    for (Index first = 0; first < w.k; first += kBlock) {
      Byte block[kBlock] = {};
      std::copy(codes + first, codes + std::min(first + kBlock, w.k), block);
      for (int i = 0; kBits < 4 && i < kOwn; ++i) {
        block[i] |= (kBits == 2 ? block[kOwn + i] : block[kOwn + i % 8] >> i / 8 & 1) << kBits;
      }
      for (int i = 0; i < kOwn; i += 2) *to++ = Byte(block[i] | block[i + 1] << 4);
    }
  } else {
    write(w.codes, row * row_pitch(w.codes, w.k), w.k, codes);
  }
}

void restore_energies(const Weight& w, Index first, Index count, const Energies& energies) {
  float ratios[kLanes], factors[kLanes];
  store(ratios, if_zero(energies.found, splat(1), simd::div(energies.wanted, energies.found)));
  read(w.row_scale, first, count, factors);
  for (Index r = 0; r < count; ++r) factors[r] *= std::sqrt(ratios[r]);
  write(w.row_scale, first, count, factors);
}

// The weight has its row scales already, if it takes any.
template <class Format>
void round_rows(const RoundArgs& a) {
  const Weight& w = a.weight;
  Index width = round_up(w.k, kLanes), groups = groups_per_row(w);
  Index padded_groups = round_up(groups, kLanes);
  std::atomic<bool> refused{false};

  Index floats = (kLanes + kPanel) * width + kPanel * padded_groups;
  for_each_row(ceil_div(a.rows, kLanes), floats, [&](Index task, float* rows) {
    float *panel = rows + kLanes * width, *scales = panel + kPanel * width;
    Index first = task * kLanes, count = std::min<Index>(kLanes, a.rows - first);
    for (Index r = 0; r < kLanes; ++r) {
      Index row = first + std::min(r, count - 1);
      read(a.source, row * w.k, w.k, rows + r * width);
      if (!w.row_scale.data) continue;
      Floats factor = splat(read_one(w.row_scale, row));
      for (float* x = rows + r * width; x < rows + (r + 1) * width; x += kLanes) {
        store(x, simd::div(load(x), factor));
      }
    }
    transpose_rows(rows, width, panel);
    Energies energies;
    for (Index g = 0; g < groups; ++g) {
      Index start = g * w.group, size = std::min(w.group, w.k - start);
      if (!round_group<Format>(w, panel + start * kPanel, size, scales + g * kPanel, energies))
        refused = true;
    }
    if (refused) return;
    if constexpr (Format::kBits < 4) restore_energies(w, first, count, energies);
    transpose_back(panel, width, rows);
    for (Index r = 0; r < count; ++r) write_row<Format>(w, first + r, rows + r * width);
    transpose_back(scales, padded_groups, rows);
    for (Index r = 0; r < count; ++r) {
      write(w.scale, (first + r) * groups, groups, rows + r * padded_groups);
    }
  });
  if (refused) throw BadValue{};
}

void round_weight(const RoundArgs& a) {
  with_format(a.weight.codes.dtype, [&](auto format) {
    using Format = decltype(format);
    if constexpr (kIsTable<Format> || kIsOneOf<Format, Int4, Int8>) return round_rows<Format>(a);
    throw std::invalid_argument("unexpected dtype");
  });
}

}  // namespace

Status qmoe_round_weight(const void* args) { return guarded(round_weight, args); }

}  // namespace qmoe
