// The product with a block of panels, which serves the sums that run down the rows of a matrix.
#pragma once

#include "loops.h"
#include "matmul.h"

namespace qmoe {

// Panels of `depth` steps, side by side, that cover `columns` outputs.
struct Block {
  float* panels;
  Index depth, columns;

  // Transposing writes kLanes steps at a time. The spare step keeps a row's pieces from all falling
  // into one set of the cache.
  static constexpr Index stride_for(Index depth) { return (round_up(depth, kLanes) + 1) * kPanel; }
  static constexpr Index floats(Index depth, Index columns) {
    return ceil_div(columns, kPanel) * stride_for(depth);
  }
  Index stride() const { return stride_for(depth); }

  // Packing writes whole vectors only, which may be less than the last panel.
  void clear_last_panel() const {
    if (columns % kPanel) std::fill_n(panels + columns / kPanel * stride(), stride(), 0.0f);
  }
};

constexpr int kStrip = 6;  // rows of a tile

// A tile's rows either lie anywhere, or are interleaved as [step][kStrip].
struct Apart {
  const float* rows[kStrip];
  static constexpr Index kStep = 1;
  const float* row(int r) const { return rows[r]; }
};

struct Interleaved {
  const float* values;
  static constexpr Index kStep = kStrip;
  const float* row(int r) const { return values + r; }
};

// y[t * stride + j] += the sum over i of strip[t][i] * block[i][j], for t < count <= kStrip.
// fetch(j) comes before each tile, to ask for a little of what will be needed next.
template <MultiplyAdd multiply_add, int Rows = kStrip, class Strip, class Fetch>
QMOE_NOINLINE void add_strip(const Block block, const Strip& strip, Index count, float* y,
                             Index stride, const Fetch& fetch) {
  if constexpr (Rows > 1) {
    if (count < Rows)
      return add_strip<multiply_add, Rows - 1>(block, strip, count, y, stride, fetch);
  }
  const float *rows[Rows], *panel = block.panels;
  QMOE_UNROLL for (int r = 0; r < Rows; ++r) rows[r] = strip.row(r);
  for (Index j = 0; j < block.columns; j += kPanel, panel += block.stride()) {
    fetch(j);
    Floats sums[Rows][kPanelVectors];
    load_tile(y + j, stride, sums);
    outer_products<multiply_add>(panel, kPanel, rows, Strip::kStep, block.depth, sums);
    store_tile(sums, y + j, stride);
  }
}

constexpr Index kDeepestBlock = 256;

// Steps in a block. A few tokens keep it in L1; many spread the cost of visiting y over more.
inline Index block_depth(Index tokens) {
  return tokens < kFewTokens ? 4 : tokens <= kTokenChunk ? 128 : kDeepestBlock;
}

// y = tokens times a matrix of `steps` rows. pack(first, block) fills a block from step `first` on.
template <MultiplyAdd multiply_add, class Pack>
void sum_blocks(Index steps, Index columns, Byte* const* tokens, Index count, float* y,
                Index stride, const Pack& pack) {
  thread_local Scratch<float> scratch;
  Index depth = block_depth(count);
  float* panels = scratch.get(Block::floats(depth, columns));
  for (Index t = 0; t < count; ++t) std::fill_n(y + t * stride, round_up(columns, kPanel), 0.0f);

  for (Index first = 0; first < steps; first += depth) {
    Block block{panels, std::min(depth, steps - first), columns};
    block.clear_last_panel();
    pack(first, block);
    for_each_part(count, kStrip, [&](Index top, Index height) {
      Apart strip;
      for (Index t = 0; t < height; ++t)
        strip.rows[t] = reinterpret_cast<float*>(tokens[top + t]) + first;
      add_strip<multiply_add>(block, strip, height, y + top * stride, stride, [](Index) {});
    });
  }
}

}  // namespace qmoe
