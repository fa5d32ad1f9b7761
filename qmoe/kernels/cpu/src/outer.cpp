// Each group's sum of outer products, which is the gradient of its weight.
#include "block.h"
#include "dequantizer.h"

namespace qmoe {
namespace {

// A task's share of an output matrix, at most, and the rows that it takes at a time.
constexpr Index kHeight = 1056, kWidth = 1024, kDepth = 576;

constexpr Index kSmall = 192;  // a part with no longer side is not cut

constexpr Index kBlockFloats = 3 << 14;  // of `b`, which stay in L2 while the strips of `a` go by

// Steps that are packed at once, so that each strip gets whole cache lines.
constexpr int kSteps = 8;

// One task's part of a group's result. Its sums start from zero, so that a large old value is
// rounded into only once.
class Part {
 public:
  // Its sums run over rows [first, last) of `a` and `b`.
  Part(const OuterArgs& a, Index group, Index first, Index last)
      : a_(a), group_(group), first_(first), last_(last), height_(a.n), width_(a.k) {}

  Index work() const { return (last_ - first_ + 1) * height_ * width_; }

  // Large parts share the most unpacking. They shrink as the `remaining` work does, so that the
  // threads end together.
  void cut_into(std::vector<Part>& parts, Index& remaining) const {
    bool fair =
        work() <= remaining / (2 * thread_count() - 1) || std::max(height_, width_) <= kSmall;
    if (fair && height_ <= kHeight && width_ <= kWidth) {
      remaining -= work();
      return parts.push_back(*this);
    }
    Part one = *this, other = *this;
    if (height_ > kHeight || (width_ <= kWidth && height_ > width_)) {
      one.height_ = round_up(height_ / 2, kStrip);
      other.top_ += one.height_, other.height_ -= one.height_;
    } else {
      one.width_ = round_up(width_ / 2, kPanel);
      other.left_ += one.width_, other.width_ -= one.width_;
    }
    one.cut_into(parts, remaining), other.cut_into(parts, remaining);
  }

  void sum() const {
    Index first = first_, last = last_, corner = (group_ * a_.n + top_) * a_.k + left_;
    thread_local Scratch<float> scratch;
    Index blocks = std::max<Index>(ceil_div(last - first, kDepth), 1);
    Index deepest = round_up(ceil_div(last - first, blocks), kSteps);
    Index span = round_up(kBlockFloats / std::max<Index>(deepest, 128), 2 * kPanel);  // of a block
    Index pitch = deepest * kStrip + kLanes;  // of strips, with room for the last vector's excess
    bool kept = blocks > 1;                   // a single block's sums are written straight away
    Index sizes[] = {Block::floats(deepest, span),
                     (kept ? height_ : kStrip) * round_up(width_, kPanel)};
    float* panels = scratch.get(sizes[0] + sizes[1] + ceil_div(height_, kStrip) * pitch);
    float *sums = panels + sizes[0], *strips = sums + sizes[1];
    Weight b{a_.b, {}, {}, a_.rows, a_.k, a_.k, 1, Activations::floating, DType::f32};

    for (Index done = 0; done < blocks; ++done) {
      Index depth = ceil_div(last - first, blocks - done);
      pack_strips(first, depth, strips, pitch);
      for (Index j = 0; j < width_; j += span) {
        Block block{panels, depth, std::min(span, width_ - j)};
        block.clear_last_panel();
        dequantize(b, {first, depth, left_ + j, block.columns}, panels, kPanel, block.stride());
        for (Index i = 0; i < height_; i += kStrip) {
          Index count = std::min<Index>(kStrip, height_ - i),
                stride = round_up(block.columns, kPanel);
          float* y = sums + (kept ? j * height_ + i * stride : 0);
          if (!done) std::fill_n(y, count * stride, 0.0f);
          add(block, {strips + i / kStrip * pitch}, count, y, corner + i * a_.k + j,
              done + 1 == blocks);
        }
      }
      first += depth;
    }
  }

 private:
  void pack_strips(Index first, Index depth, float* strips, Index pitch) const {
    float rows[kSteps][kHeight + kLanes] = {};
    for (Index step = 0; step < depth; step += kSteps) {
      for (Index i = 0; i < std::min<Index>(kSteps, depth - step); ++i) {
        Index at = (first + step + i) * a_.n + top_;
        prefetch(a_.a, at + 2 * a_.n, height_ + kBlock);
        read(a_.a, at, height_, rows[i]);
      }
      float* to = strips + step * kStrip;
      for (Index j = 0; j < height_; j += kStrip, to += pitch) {
        QMOE_UNROLL for (int i = 0; i < kSteps; ++i)
            simd::store(to + i * kStrip, simd::load(rows[i] + j));
      }
    }
  }

  // After the last block the strip is written, and its place is fetched while it is being summed.
  void add(const Block& block, Interleaved strip, Index count, float* y, Index at,
           bool is_last) const {
    Index whole = is_last ? count : 0, stride = round_up(block.columns, kPanel);
    Index size = bytes_of(a_.out.dtype, 1);
    // Unless it is inlined, GCC drops a call that only prefetches.
    add_strip<simd::fma>(block, strip, count, y, stride, [&](Index j) QMOE_INLINE_LAMBDA {
      for (Index t = 0, from = (at + j) * size; t < whole; ++t, from += a_.k * size) {
        simd::prefetch_range(a_.out.data, from, from + kPanel * size);
      }
    });
    for (Index t = 0; t < whole; ++t, at += a_.k, y += stride) {
      if (!a_.accumulate) {
        write(a_.out, at, block.columns, y);
        continue;
      }
      float* total = static_cast<float*>(a_.out.data) + at;
      for (Index j = 0; j < block.columns; ++j) total[j] += y[j];
    }
  }

  const OuterArgs& a_;
  Index group_, first_, last_, height_, width_, top_ = 0, left_ = 0;
};

void outer(const OuterArgs& a) {
  std::vector<Index> ends = read_group_ends(a.ends, a.groups, a.rows);
  if (a.n == 0 || a.k == 0) return;
  std::vector<Part> groups, parts;
  Index work = 0;
  for (Index group = 0, first = 0; group < a.groups; first = ends[group++]) {
    if (a.accumulate && first == ends[group]) continue;
    work += groups.emplace_back(a, group, first, ends[group]).work();
  }
  Index remaining = work;
  for (const Part& whole : groups) whole.cut_into(parts, remaining);
  parallel(parts.size(), work, [&](Index task) { parts[task].sum(); });
}

}  // namespace

Status qmoe_outer(const void* args) { return guarded(outer, args); }

}  // namespace qmoe
