// Reordering and static rounding of a weight's input.
#pragma once

#include "arrays.h"

namespace qmoe {

// to[0, padded) = row `row` of x, which is k wide, as part `part` takes it, and then zeros.
void read_mapped(Array x, Index row, Index k, const InputMap& map, Index part, float* to,
                 Index padded);

}  // namespace qmoe
