// W as floats, for the loops that cannot factor the scales out of their sums.
#pragma once

#include "weights.h"

namespace qmoe {

// Columns [column, column + columns) of some rows, which count on through the stack. `column` is a
// multiple of kPanel.
struct Patch {
  Index row, rows, column, columns;
};

// Rows go `row_step` floats apart, padded with zeros to whole vectors. Within a row, each run of
// kPanel values goes `stride` floats after the one before.
void dequantize(const Weight& w, const Patch& patch, float* to, Index row_step,
                Index stride = kPanel);

// For a single token these two use the values while they are in registers. Its x, or y, is padded
// with zeros to whole vectors.
void dot_with_rows(const Weight& w, const Patch& patch, const float* x, float* y);    // y += W x
void add_scaled_rows(const Weight& w, const Patch& patch, const float* x, float* y);  // y += x W

}  // namespace qmoe
