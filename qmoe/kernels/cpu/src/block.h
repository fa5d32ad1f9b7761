// The product with a block of panels, which serves the sums that run down the rows of a matrix.
#pragma once

#include "arrays.h"
#include "vector_math.h"

namespace qmoe {

// Panels of `depth` steps, side by side, that cover `columns` outputs.
struct Block {
  float* panels;
  Index depth, columns;

  // The spare step keeps a row's pieces from all falling into one set of the cache.
  static constexpr Index stride_for(Index depth) { return (depth + 1) * kPanel; }
  static constexpr Index floats(Index depth, Index columns) {
    return ceil_div(columns, kPanel) * stride_for(depth);
  }
  Index stride() const { return stride_for(depth); }

  // Packing writes whole vectors only, which may be less than the last panel.
  void clear_last_panel() const {
    if (columns % kPanel) std::fill_n(panels + columns / kPanel * stride(), stride(), 0.0f);
  }
};

// y[t * stride + j] += the sum over i of rows[t][i * step] * block[i][j], for t < count.
template <MultiplyAdd multiply_add, int Rows = 6>
void add_products(const Block block, const float* const* rows, Index step, Index count, float* y,
                  Index stride) {
  for (; count >= Rows; count -= Rows, rows += Rows, y += Rows * stride) {
    const float* own[Rows];
    QMOE_UNROLL for (int r = 0; r < Rows; ++r) own[r] = rows[r];
    const float* panel = block.panels;
    for (Index j = 0; j < block.columns; j += kPanel, panel += block.stride()) {
      Floats sums[Rows][kPanelVectors];
      load_tile(y + j, stride, sums);
      outer_products<multiply_add>(panel, kPanel, own, step, block.depth, sums);
      store_tile(sums, y + j, stride);
    }
  }
  if constexpr (Rows > 1) {
    if (count) add_products<multiply_add, Rows - 1>(block, rows, step, count, y, stride);
  }
}

}  // namespace qmoe
