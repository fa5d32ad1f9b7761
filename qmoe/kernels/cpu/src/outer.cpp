// Each group's sum of outer products, which is the gradient of its weight.
#include "block.h"
#include "dequantizer.h"

namespace qmoe {
namespace {

// A task's share of an output matrix, and the rows it takes at a time; together they fit in L2.
constexpr Index kHeight = 192, kWidth = 256, kDepth = 128;

constexpr Index kAhead = 4;  // rows; their pieces are too short for the processor to foresee

void fetch(Array array, Index first, Index count) {
  Index from = bytes_of(array.dtype, first);
  simd::prefetch_range(array.data, from,
                       from + bytes_of(array.dtype, count) + simd::kCacheLine - 1);
}

void sum_part(const OuterArgs& a, Index group, Index first, Index last, Index top, Index left) {
  constexpr Index kPitch = kHeight + kPanel;  // no power of two, so the rows spread over the cache
  thread_local Scratch<float> scratch;
  float* sums =
      scratch.get((kHeight + 1) * kWidth + kDepth * kPitch + Block::floats(kDepth, kWidth));
  float *old = sums + kHeight * kWidth, *factors = old + kWidth,
        *panels = factors + kDepth * kPitch;
  Index height = std::min(kHeight, a.n - top), width = std::min(kWidth, a.k - left);
  std::fill_n(sums, height * kWidth, 0.0f);

  const float* columns[kHeight];
  for (Index i = 0; i < height; ++i) columns[i] = factors + i;
  Weight b{a.b, {}, {}, a.rows, a.k, a.k, 1, Activations::floating, DType::f32};
  for (; first < last; first += kDepth) {
    Block block{panels, std::min(kDepth, last - first), width};
    block.clear_last_panel();
    for (Index i = 0; i < block.depth; ++i) {
      fetch(a.a, (first + i + kAhead) * a.n + top, height);
      read(a.a, (first + i) * a.n + top, height, factors + i * kPitch);
    }
    dequantize(b, {first, block.depth, left, width}, panels, kPanel, block.stride());
    add_products<simd::fma>(block, columns, kPitch, height, sums, kWidth);
  }

  for (Index i = 0; i < height; ++i, sums += kWidth) {
    Index at = (group * a.n + top + i) * a.k + left;
    fetch(a.out, at + kAhead * a.k, width);
    if (a.accumulate) {
      read(a.out, at, width, old);
      for (Index j = 0; j < width; ++j) sums[j] += old[j];
    }
    write(a.out, at, width, sums);
  }
}

void outer(const OuterArgs& a) {
  std::vector<Index> ends = read_group_ends(a.ends, a.groups, a.rows);
  Index across = ceil_div(a.k, kWidth), parts = ceil_div(a.n, kHeight) * across;
  parallel(a.groups * parts, (a.rows + a.groups) * a.n * a.k, [&](Index task) {
    Index group = task / parts, part = task % parts, first = group ? ends[group - 1] : 0;
    if (a.accumulate && first == ends[group]) return;
    sum_part(a, group, first, ends[group], part / across * kHeight, part % across * kWidth);
  });
}

}  // namespace

Status qmoe_outer(const void* args) { return guarded(outer, args); }

}  // namespace qmoe
