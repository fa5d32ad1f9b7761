// The one matrix product under every linear layer, the router and the expert pass.
#pragma once

#include <vector>

#include "arrays.h"
#include "vector_math.h"

namespace qmoe {

// Tokens given to one multiply(): their prepared rows stay in L2 while the panels go by.
constexpr Index kTokenChunk = 128;

// Tokens that a kernel prepares at once, which bounds its scratch memory.
constexpr Index kTokenPass = 1024;

// Output columns in one task, when each column is needed by `batches` separate sets of tokens.
// This follows the thread count, which is safe: no sum is ever split between tasks.
Index columns_per_task(Index columns, Index batches);

// A weight, with the arithmetic that its format and its activations call for.
class Matmul {
 public:
  explicit Matmul(const Weight& weight);

  Index token_bytes() const { return token_bytes_; }

  // Brings rows [first, first + count) of x into the form that multiply() reads, token_bytes()
  // apart. If x holds int8 codes, x_scale has a scale for each row.
  void prepare(Array x, Array x_scale, Index first, Index count, Byte* tokens) const;

  // y[t * stride + j] = tokens[t] . W[row + j], for t < count and j < columns. Rows count on
  // through the stack of matrices. The columns of y are written in whole panels.
  void multiply(Index row, Index columns, Byte* const* tokens, Index count, float* y,
                Index stride) const {
    multiply_(weight_, row, columns, tokens, count, y, stride);
  }

 private:
  template <class Math>
  void use();

  const Weight& weight_;
  Index token_bytes_;
  void (*prepare_)(const Weight&, const float*, const float*, Byte*);
  void (*multiply_)(const Weight&, Index, Index, Byte* const*, Index, float*, Index);
};

// A run of rows that share a matrix.
struct Batch {
  Index group, first, count;
};

// Cuts the part of each group that lies in rows [first, last) into even runs of at most
// kTokenChunk.
std::vector<Batch> batches_of(const std::vector<Index>& ends, Index first, Index last);

void linear(const LinearArgs& args);

}  // namespace qmoe
