// The matrix products under every linear layer, the router, the expert pass and the indexer.
#pragma once

#include <vector>

#include "weights.h"

namespace qmoe {

// Tokens given to one multiply(): their prepared rows stay in L2 while the panels go by.
constexpr Index kTokenChunk = 128;

// Floats may come in taller batches, which share the unpacking of a block of weights.
constexpr Index kTallBatch = 512;

// Tokens that a kernel prepares at once, which bounds its scratch memory.
constexpr Index kTokenPass = 1024;

// With fewer tokens than this for each matrix, memory is what bounds a product.
constexpr Index kFewTokens = 8;

// Output columns in one task, when each column is needed by `batches` sets of about `tokens`.
// This follows the thread count, which is safe: no sum is ever split between tasks.
Index columns_per_task(Index columns, Index batches, Index tokens, Index threads = thread_count());

// Brings tokens into the form that some arithmetic reads.
class TokenCoder {
 public:
  Index token_bytes() const { return token_bytes_; }

  // Prepares rows [first, first + count) of x, token_bytes() apart. If x holds integer codes,
  // x_scale has a scale for each row, or is absent for scales of 1.
  void prepare(Array x, Array x_scale, Index first, Index count, Byte* tokens) const;

  // The same for `count` rows of floats, each of which fill(i, row, padded) writes and pads.
  template <class Fill>
  void prepare(Index count, Byte* tokens, const Fill& fill) const {
    Index padded = round_up(partner_.k, kSpan);
    for_each_row(count, padded, [&](Index i, float* row) {
      fill(i, row, padded);
      prepare_(partner_, row, nullptr, tokens + i * token_bytes_);
    });
  }

 protected:
  // The tokens will be as long as the rows of `partner`, and coded as it asks.
  explicit TokenCoder(const Weight& partner) : partner_(partner) {}

  template <class Token>
  void code_for() {
    token_bytes_ = round_up(Token::bytes(partner_), simd::kCacheLine);
    prepare_ = Token::prepare;
  }

  const Weight partner_;

 private:
  Index token_bytes_ = 0;
  void (*prepare_)(const Weight&, const float*, const float*, Byte*) = nullptr;
};

// x W^T, with the arithmetic that the weight's format and activations call for.
class Matmul : public TokenCoder {
 public:
  // `bias` is int32, one per row of the stack. Only exact sums can take it.
  explicit Matmul(const Weight& weight, Array bias = {});

  // y[t * stride + j] = tokens[t] . W[row + j], for t < count and j < columns. Rows count on
  // through the stack of matrices. Up to a whole panel, the rest of y is spoilt.
  void multiply(Index row, Index columns, Byte* const* tokens, Index count, float* y,
                Index stride) const {
    multiply_(partner_, bias_, row, columns, tokens, count, y, stride);
  }

 private:
  template <class Math>
  void use();

  const Array bias_;
  void (*multiply_)(const Weight&, Array, Index, Index, Byte* const*, Index, float*, Index);
};

// x W, where the sums run down `depth` rows: the backward pass, and weights that are stored [K, N].
// Integer activations need int8 weights with a scale per column.
class TransposedMatmul : public TokenCoder {
 public:
  TransposedMatmul(const Weight& weight, Index depth, Array bias = {});

  // y[t * stride + j] = the sum over i of tokens[t][i] * W[row + i][column + j].
  void multiply(Index row, Index column, Index columns, Byte* const* tokens, Index count, float* y,
                Index stride) const;

 private:
  const Weight weight_;
  const Array bias_;
};

// A run of rows that share a matrix.
struct Batch {
  Index group, first, count;
};

// Cuts the part of each group that lies in rows [first, last) into even runs of at most `height`.
std::vector<Batch> batches_of(const std::vector<Index>& ends, Index first, Index last,
                              Index height = kTokenChunk);

// The height for `tokens` that meet `columns` of a weight: as tall as leaves every thread work.
Index batch_height(const Weight& weight, Index columns, Index tokens);

// Several maps share one loop. They must be dense, and take the same tokens in the same form.
void linear(const LinearArgs* maps, Index count);

}  // namespace qmoe
