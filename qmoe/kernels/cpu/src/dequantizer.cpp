#include "dequantizer.h"

#include <type_traits>

namespace qmoe {
namespace {

using namespace simd;

constexpr Index kSegment = 1024;  // columns whose scales are held at once

// Vectors that take each step together. One alone is a chain of some forty cycles, and the
// processor cannot look far enough ahead to overlap enough of them.
constexpr int kRun = 8;
constexpr Index kRunColumns = kRun * kLanes;

// The scales and offsets of some columns of a row, one per column, or one vector for all.
class HeldScales {
 public:
  float scales[kSegment + kLanes], offsets[kSegment + kLanes];
  Index step = 0;  // 0 if one vector serves all

  // For each run: no integer code can give a sum or a W that is subnormal or infinite in fp16.
  bool normal[kSegment / kRunColumns] = {};

  HeldScales(const Weight& w, Index column, Index columns)
      : w_(w),
        column_(column),
        columns_(columns),
        group_(column / w.group),
        groups_((column + columns - 1) / w.group - group_ + 1),
        per_row_(groups_per_row(w)) {
    step = groups_ > 1;
    store(scales, splat(1));
  }

  // Rows must not go backwards.
  void move_to(Index row) {
    if (row < valid_until_ || !w_.scale.data) return;
    valid_until_ = row + 1;
    if (w_.row_group > 1) {
      Index matrix = row / w_.n, run = row % w_.n / w_.row_group;
      valid_until_ = matrix * w_.n + std::min((run + 1) * w_.row_group, w_.n);
      row = matrix * ceil_div(w_.n, w_.row_group) + run;
    }
    spread(w_.scale, row * per_row_ + group_, scales);
    if (w_.row_scale.data) {
      Floats factor = splat(read_one(w_.row_scale, row));
      for (Index i = 0; i < (step ? columns_ : 1); i += kLanes) {
        store(scales + i, mul(load(scales + i), factor));
      }
    }
    if (w_.offset.data) spread(w_.offset, row * per_row_ + group_, offsets);
    if (w_.rounding == DType::f16) find_normal_runs();
  }

 private:
  void find_normal_runs() {
    std::fill(std::begin(normal), std::end(normal), true);
    for (Index i = 0; i < (step ? columns_ : 1); i += kLanes) {
      Floats size = simd::abs(load(scales + i)),
             offset = w_.offset.data ? load(offsets + i) : splat(0);
      Floats fraction = simd::abs(sub(offset, simd::round(offset)));
      Floats least = mul(min(splat(1), size), if_less(splat(0), fraction, fraction, splat(1)));
      Floats most = mul(max(splat(1), size), add(simd::abs(offset), splat(128)));
      Floats fits = if_less(splat(0x1.01p-14f), least,
                            if_less(most, splat(65000), splat(1), splat(0)), splat(0));
      normal[i / kRunColumns] &= reduce<min>(fits) == 1;
    }
  }

  void spread(Array source, Index at, float* to) const {
    if (groups_ == 1) return store(to, splat(read_one(source, at)));
    if (w_.group == 1) return read(source, at, columns_, to);
    float entries[kSegment];
    read(source, at, groups_, entries);
    for (Index g = 0, start = 0; g < groups_; ++g) {
      Index end =
          g + 1 < groups_ ? (group_ + g + 1) * w_.group - column_ : round_up(columns_, kLanes);
      // Whole vectors, whose excess the next group overwrites.
      for (Floats entry = splat(entries[g]); start < end; start += kLanes) store(to + start, entry);
      start = end;
    }
  }

  const Weight& w_;
  const Index column_, columns_, group_, groups_, per_row_;
  Index valid_until_ = 0;
};

// Veltkamp's split: rounds to `Bits` significant bits, ties to even, more cheaply than a
// conversion. It ignores the narrow type's range, so it is for values that are far from both its
// ends.
template <int Bits>
QMOE_INLINE Floats round_to_bits(Floats x) {
  Floats shifted = pinned(mul(x, splat((1 << (24 - Bits)) + 1)));  // or GCC would fuse the steps
  return sub(shifted, sub(shifted, x));
}

// From codes to W. Ascend rounds fp16 after the addition too, and bf16 only at the end.
template <class Format, bool Shifted, DType Rounding, int Count>
QMOE_INLINE void restore(const HeldScales& held, Index at, Index step, Floats (&v)[Count]) {
  auto each = [&](auto function) {
    QMOE_UNROLL for (int i = 0; i < Count; ++i) v[i] = pinned(function(v[i], at + i * step));
  };
  auto round_all = [&] {
    if (Rounding == DType::bf16 && kIsInteger<Format>) {
      each([](Floats q, Index) { return round_to_bits<8>(q); });
    } else if (Rounding == DType::f16 && kIsInteger<Format> && held.normal[at / kRunColumns]) {
      each([](Floats q, Index) { return round_to_bits<11>(q); });
    } else if (Rounding != DType::f32) {
      each([](Floats q, Index) { return rounded_to(Rounding, q); });
    }
  };
  if constexpr (Shifted) each([&](Floats q, Index i) { return add(q, load(held.offsets + i)); });
  if constexpr (Shifted && Rounding == DType::f16) round_all();
  each([&](Floats q, Index i) { return mul(q, load(held.scales + i)); });
  round_all();
}

// A vector of a row from `column` on, of which only `count` values need exist.
template <class Format>
QMOE_INLINE Floats decode_at(const Byte* row, Index column, Index count) {
  if constexpr (kIsTable<Format>) {
    BlockOfFloats block;
    Format::decode_block(row + column / kBlock * bytes_of<Format>(kBlock), block);
    return block[column % kBlock / kLanes];
  } else {
    const Byte* codes = row + bytes_of<Format>(column);
    return count < kLanes ? decode_tail<Format>(codes, count) : Format::decode(codes);
  }
}

// Calls sink.take(r, j, vectors) for the values from column j of row r of the patch, and then
// sink.end_row(r). `done` columns of the patch came before this one.
template <class Format, bool Shifted, DType Rounding, class Sink>
void walk(const Weight& w, const Patch patch, Index done, Sink sink) {
  constexpr Index kPrefetchBytes = 2048;
  HeldScales held(w, patch.column, patch.columns);
  const Index pitch = bytes_of<Format>(w.k), step = held.step * kLanes;
  const Index width = bytes_of<Format>(patch.columns);
  const Index ahead = width == pitch ? kPrefetchBytes : ceil_div(kPrefetchBytes, width) * pitch;
  const Index in_runs = kIsTable<Format> && patch.column % kBlock ? 0 : patch.columns;

  for (Index r = 0; r < patch.rows; ++r) {
    held.move_to(patch.row + r);
    const Byte* row = codes_of_row<Format>(w, patch.row + r);
    const Byte* codes = row + bytes_of<Format>(patch.column);
    Index j = 0, at = 0;
    for (; j + kRunColumns <= in_runs; j += kRunColumns, at += kRun * step) {
      prefetch_range(codes, ahead, ahead + bytes_of<Format>(kRunColumns));
      Floats v[kRun];
      QMOE_UNROLL for (int i = 0; i < kRun; i += kBlockVectors, codes += bytes_of<Format>(kBlock)) {
        BlockOfFloats block;
        decode_block<Format>(codes, block);
        QMOE_UNROLL for (int n = 0; n < kBlockVectors; ++n) v[i + n] = pinned(block[n]);
      }
      restore<Format, Shifted, Rounding>(held, at, step, v);
      sink.take(r, done + j, v);
    }
    prefetch_range(codes, ahead, ahead + bytes_of<Format>(patch.columns - j) + kCacheLine);
    for (; j < patch.columns; j += kLanes, at += step) {
      Index rest = patch.columns - j;
      Floats v[1] = {decode_at<Format>(row, patch.column + j, rest)};
      restore<Format, Shifted, Rounding>(held, at, step, v);
      if (rest < kLanes) v[0] = keep_first(v[0], rest);
      sink.take(r, done + j, v);
    }
    sink.end_row(r);
  }
}

template <class Sink>
void visit(const Weight& w, const Patch& whole, const Sink& sink) {
  Index segment = w.group >= w.k ? whole.columns : kSegment;
  for (Index done = 0; done < whole.columns; done += segment) {
    Patch patch{whole.row, whole.rows, whole.column + done,
                std::min(segment, whole.columns - done)};
    with_format(w.codes.dtype, [&](auto format) {
      using Format = decltype(format);
      auto with_rounding = [&](auto shifted) {
        if (w.rounding == DType::f16)
          return walk<Format, shifted, DType::f16>(w, patch, done, sink);
        if (w.rounding == DType::bf16)
          return walk<Format, shifted, DType::bf16>(w, patch, done, sink);
        walk<Format, shifted, DType::f32>(w, patch, done, sink);
      };
      w.offset.data ? with_rounding(std::bool_constant<kIsInteger<Format>>{})
                    : with_rounding(std::false_type{});
    });
  }
}

struct Store {
  float* to;
  Index row_step, stride;

  template <int Count>
  QMOE_INLINE void take(Index r, std::size_t j, const Floats (&v)[Count]) const {
    float* at = to + r * row_step + j / kPanel * stride + j % kPanel;
    QMOE_UNROLL for (int i = 0; i < Count; ++i) {
      store(at + i / kPanelVectors * stride + i % kPanelVectors * kLanes, v[i]);
    }
  }
  void end_row(Index) const {}
};

struct Dot {
  const float* x;
  float* y;
  Floats sums[2] = {};

  template <int Count>
  QMOE_INLINE void take(Index, Index j, const Floats (&v)[Count]) {
    QMOE_UNROLL for (int i = 0; i < Count; ++i) {
      sums[i % 2] = simd::fma(v[i], load(x + j + i * kLanes), sums[i % 2]);
    }
  }
  QMOE_INLINE void end_row(Index r) {
    y[r] += reduce<add>(add(sums[0], sums[1]));
    sums[0] = sums[1] = splat(0);
  }
};

struct AddScaled {
  const float* x;
  float* y;

  template <int Count>
  QMOE_INLINE void take(Index r, Index j, const Floats (&v)[Count]) const {
    Floats factor = splat(x[r]);
    QMOE_UNROLL for (int i = 0; i < Count; ++i, j += kLanes) {
      store(y + j, simd::fma(v[i], factor, load(y + j)));
    }
  }
  void end_row(Index) const {}
};

}  // namespace

void dequantize(const Weight& w, const Patch& patch, float* to, Index row_step, Index stride) {
  visit(w, patch, Store{to, row_step, stride});
}

void dot_with_rows(const Weight& w, const Patch& patch, const float* x, float* y) {
  visit(w, patch, Dot{x, y});
}

void add_scaled_rows(const Weight& w, const Patch& patch, const float* x, float* y) {
  visit(w, patch, AddScaled{x, y});
}

}  // namespace qmoe
