// Each group's sum of outer products, which is the gradient of its weight.
#include "block.h"
#include "dequantizer.h"

namespace qmoe {
namespace {

// A task's share of an output matrix, at most, and the rows that it takes at a time.
constexpr Index kHeight = 768, kWidth = 384, kDepth = 192;

// Columns of `a` that are unpacked at once, into strips of [step][kStrip]. They share L2 with the
// block of `b`. A strip has room for the excess of its last vector.
constexpr Index kBand = 16 * kStrip, kStripFloats = kDepth * kStrip + kLanes;

// One task's part of a group's result. Its sums start from zero, so that a large old value is
// rounded into only once.
class Part {
 public:
  Part(const OuterArgs& a, Index group, Index top, Index height, Index left)
      : a_(a),
        top_(top),
        height_(std::min(height, a.n - top)),
        left_(left),
        width_(std::min(kWidth, a.k - left)),
        stride_(round_up(width_, kPanel)),
        corner_((group * a.n + top) * a.k + left) {}

  // Over rows [first, last) of `a` and `b`.
  void sum(Index first, Index last) const {
    thread_local Scratch<float> scratch;
    Index blocks = std::max<Index>(ceil_div(last - first, kDepth), 1);
    Index kept = blocks > 1 ? stride_ : 0;  // a single block's sums are written straight away
    Index sizes[] = {Block::floats(kDepth, width_), kBand / kStrip * kStripFloats};
    float* panels = scratch.get(sizes[0] + sizes[1] + height_ * kept + kStrip * stride_);
    float *strips = panels + sizes[0], *sums = strips + sizes[1];
    Weight b{a_.b, {}, {}, a_.rows, a_.k, a_.k, 1, Activations::floating, DType::f32};

    for (Index done = 0; done < blocks; ++done) {
      Block block{panels, ceil_div(last - first, blocks - done), width_};
      block.clear_last_panel();
      dequantize(b, {first, block.depth, left_, width_}, panels, kPanel, block.stride());
      for (Index top = 0; top < height_; top += kStrip) {
        if (top % kBand == 0) pack_band(first, block.depth, top, strips);
        float* y = sums + top * kept;
        if (!done) std::fill_n(y, rows_at(top) * stride_, 0.0f);
        add(block, strips + top % kBand / kStrip * kStripFloats, top, done + 1 == blocks, y);
      }
      first += block.depth;
    }
  }

 private:
  Index rows_at(Index top) const { return std::min<Index>(kStrip, height_ - top); }

  // Several steps at a time, so that each strip gets whole cache lines.
  void pack_band(Index first, Index depth, Index top, float* strips) const {
    constexpr int kSteps = 8;
    float rows[kSteps][kBand + kLanes] = {};
    Index count = std::min(kBand, height_ - top);
    for (Index step = 0; step < depth; step += kSteps) {
      for (Index i = 0; i < std::min<Index>(kSteps, depth - step); ++i) {
        Index at = (first + step + i) * a_.n + top_ + top;
        prefetch(a_.a, at + kSteps * a_.n, count + kBlock);
        read(a_.a, at, count, rows[i]);
      }
      float* to = strips + step * kStrip;
      for (Index j = 0; j < count; j += kStrip, to += kStripFloats) {
        QMOE_UNROLL for (int i = 0; i < kSteps; ++i)
            simd::store(to + i * kStrip, simd::load(rows[i] + j));
      }
    }
  }

  // After the last block the strip is written, and its place is fetched while it is being summed.
  void add(const Block& block, const float* strip, Index top, bool is_last, float* y) const {
    Index count = rows_at(top), whole = is_last ? count : 0, at = corner_ + top * a_.k;
    Index size = bytes_of(a_.out.dtype, 1);
    // Unless it is inlined, GCC drops a call that only prefetches.
    add_strip<simd::fma>(
        block, Interleaved{strip}, count, y, stride_, [&](Index j) QMOE_INLINE_LAMBDA {
          for (Index t = 0, from = (at + j) * size; t < whole; ++t, from += a_.k * size) {
            simd::prefetch_range(a_.out.data, from, from + kPanel * size);
          }
        });
    for (Index t = 0; t < whole; ++t, at += a_.k, y += stride_) {
      if (!a_.accumulate) {
        write(a_.out, at, width_, y);
        continue;
      }
      float* total = static_cast<float*>(a_.out.data) + at;
      for (Index j = 0; j < width_; ++j) total[j] += y[j];
    }
  }

  const OuterArgs& a_;
  const Index top_, height_, left_, width_, stride_;
  const Index corner_;  // the place of its first value in `out`
};

void outer(const OuterArgs& a) {
  std::vector<Index> ends = read_group_ends(a.ends, a.groups, a.rows);
  if (a.n == 0 || a.k == 0) return;
  Index across = ceil_div(a.k, kWidth);
  // Tall parts share the unpacking of `b`, but every thread should have several.
  Index cuts = std::max(ceil_div(a.n, kHeight), ceil_div(4 * thread_count(), a.groups * across));
  Index height = round_up(ceil_div(a.n, cuts), kBand), parts = ceil_div(a.n, height) * across;
  parallel(a.groups * parts, (a.rows + a.groups) * a.n * a.k, [&](Index task) {
    Index group = task / parts, first = group ? ends[group - 1] : 0;
    Index top = task % parts / across * height, left = task % across * kWidth;
    if (a.accumulate && first == ends[group]) return;
    Part(a, group, top, height, left).sum(first, ends[group]);
  });
}

}  // namespace

Status qmoe_outer(const void* args) { return guarded(outer, args); }

}  // namespace qmoe
