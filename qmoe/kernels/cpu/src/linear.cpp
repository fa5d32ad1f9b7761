// The grouped linear map. A dense one is the case of a single group.
#include <cmath>

#include "activation.h"
#include "matmul.h"

namespace qmoe {
namespace {

// Bias, activation and the output's type, for some columns of a batch.
void finish(const LinearArgs& a, Index outputs, const Batch& batch, Index column, Index columns,
            float* y, Index stride) {
  float* bias = y + batch.count * stride;
  bool biased = a.bias.data && a.bias.dtype != DType::int32;
  if (biased) read(a.bias, batch.group * outputs + column, columns, bias);
  for (Index t = 0; t < batch.count; ++t, y += stride) {
    for (Index j = 0; biased && j < columns; ++j) y[j] += bias[j];
    activate(a.activation, y, columns);
    for (Index j = 0; a.out.dtype == DType::int8 && j < columns; ++j) {
      y[j] = std::isnan(y[j]) ? 0 : std::clamp(y[j], -128.0f, 127.0f);
    }
    write(a.out, (batch.first + t) * outputs + column, columns, y);
  }
}

// multiply(row, column, ...) gives some columns of the product with the window that starts at row.
template <class Multiply>
void run(const LinearArgs& a, const TokenCoder& coder, Index outputs, const Multiply& multiply) {
  std::vector<Index> ends = read_group_ends(a.ends, a.groups, a.rows);
  Index covered = ends.back(), bytes = coder.token_bytes();
  thread_local Scratch<Byte> token_scratch;

  for (Index first = 0; first < covered; first += kTokenPass) {
    Index count = std::min(kTokenPass, covered - first);
    Byte* prepared = token_scratch.get(count * bytes);
    coder.prepare(a.x, a.x_scale, first, count, prepared);

    std::vector<Batch> batches = batches_of(ends, first, first + count);
    Index width = columns_per_task(outputs, batches.size(), count / batches.size());
    Index splits = ceil_div(outputs, width);
    parallel(batches.size() * splits, count * a.window * a.weight.k, [&](Index task) {
      thread_local Scratch<float> scratch;
      const Batch& batch = batches[task / splits];
      Index column = task % splits * width, columns = std::min(width, outputs - column);
      float* y = scratch.get((batch.count + 1) * width);
      Byte* tokens[kTokenChunk];
      for (Index t = 0; t < batch.count; ++t)
        tokens[t] = prepared + (batch.first - first + t) * bytes;
      multiply(batch.group * a.weight.n + a.first_row, column, columns, tokens, batch.count, y,
               width);
      finish(a, outputs, batch, column, columns, y, width);
    });
  }

  for_each_row(a.rows - covered, round_up(outputs, kLanes), [&](Index i, float* zeros) {
    std::fill_n(zeros, round_up(outputs, kLanes), 0.0f);
    write(a.out, (covered + i) * outputs, outputs, zeros);
  });
}

}  // namespace

void linear(const LinearArgs& a) {
  Array exact_bias = a.bias.dtype == DType::int32 ? a.bias : Array{};
  if (a.transposed) {
    TransposedMatmul matmul(a.weight, a.window, exact_bias);
    return run(a, matmul, a.weight.k, [&](auto... all) { matmul.multiply(all...); });
  }
  Matmul matmul(a.weight, exact_bias);
  run(a, matmul, a.window,
      [&](Index row, Index column, auto... rest) { matmul.multiply(row + column, rest...); });
}

Status qmoe_linear(const void* args) { return guarded(linear, args); }

}  // namespace qmoe
