// The grouped linear map. A dense one is the case of a single group.
#include "matmul.h"

namespace qmoe {
namespace {

void multiply_batch(const LinearArgs& a, const Matmul& matmul, const Batch& batch, Byte* prepared,
                    Index column, Index width) {
  thread_local Scratch<float> scratch;
  Index n = a.weight.n, columns = std::min(width, n - column), row = batch.group * n + column;
  float* y = scratch.get((batch.count + 1) * width);
  float* bias = y + batch.count * width;
  if (a.bias.data) read(a.bias, row, columns, bias);

  Byte* tokens[kTokenChunk];
  for (Index t = 0; t < batch.count; ++t) tokens[t] = prepared + t * matmul.token_bytes();
  matmul.multiply(row, columns, tokens, batch.count, y, width);

  for (Index t = 0; t < batch.count; ++t, y += width) {
    if (a.bias.data) {
      for (Index j = 0; j < columns; ++j) y[j] += bias[j];
    }
    write(a.out, (batch.first + t) * n + column, columns, y);
  }
}

}  // namespace

void linear(const LinearArgs& a) {
  std::vector<Index> ends = read_group_ends(a.ends, a.groups, a.rows);
  Index n = a.weight.n, covered = ends.back();
  Matmul matmul(a.weight);
  thread_local Scratch<Byte> scratch;

  for (Index first = 0; first < covered; first += kTokenPass) {
    Index count = std::min(kTokenPass, covered - first);
    Byte* prepared = scratch.get(count * matmul.token_bytes());
    matmul.prepare(a.x, a.x_scale, first, count, prepared);

    std::vector<Batch> batches = batches_of(ends, first, first + count);
    Index width = columns_per_task(n, batches.size()), splits = ceil_div(n, width);
    parallel(batches.size() * splits, count * n * a.weight.k, [&](Index task) {
      const Batch& batch = batches[task / splits];
      Byte* tokens = prepared + (batch.first - first) * matmul.token_bytes();
      multiply_batch(a, matmul, batch, tokens, task % splits * width, width);
    });
  }

  for_each_row(a.rows - covered, round_up(n, kLanes), [&](Index i, float* zeros) {
    std::fill_n(zeros, round_up(n, kLanes), 0.0f);
    write(a.out, (covered + i) * n, n, zeros);
  });
}

Status qmoe_linear(const void* args) { return guarded(linear, args); }

}  // namespace qmoe
