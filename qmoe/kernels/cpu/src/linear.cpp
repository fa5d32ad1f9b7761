// The grouped linear map. A dense one is the case of a single group.
#include <cmath>
#include <cstring>

#include "activation.h"
#include "matmul.h"

namespace qmoe {
namespace {

Index outputs_of(const LinearArgs& a) { return a.transposed ? a.weight.k : a.window; }

Array exact_bias(const LinearArgs& a) { return a.bias.dtype == DType::int32 ? a.bias : Array{}; }

// Exact sums that are wanted as int32 are not scaled.
Weight weight_of(const LinearArgs& a) {
  Weight weight = a.weight;
  if (a.out.dtype == DType::int32) weight.scale = {nullptr, DType::int32};
  return weight;
}

// For an int32 result, y holds its bits.
void store(Array out, Index first, Index count, const float* y) {
  if (out.dtype != DType::int32) return write(out, first, count, y);
  std::memcpy(static_cast<Byte*>(out.data) + first * sizeof *y, y, count * sizeof *y);
}

// Bias, activation and the output's type, for some columns of a batch.
void finish(const LinearArgs& a, const Batch& batch, Index column, Index columns, float* y,
            Index stride) {
  Index outputs = outputs_of(a);
  float* bias = y + batch.count * stride;
  bool biased = a.bias.data && a.bias.dtype != DType::int32;
  if (biased) read(a.bias, batch.group * outputs + column, columns, bias);
  for (Index t = 0; t < batch.count; ++t, y += stride) {
    for (Index j = 0; biased && j < columns; ++j) y[j] += bias[j];
    activate(a.activation, y, columns);
    for (Index j = 0; a.out.dtype == DType::int8 && j < columns; ++j) {
      y[j] = std::isnan(y[j]) ? 0 : std::clamp(y[j], -128.0f, 127.0f);
    }
    store(a.out, (batch.first + t) * outputs + column, columns, y);
  }
}

// Some columns of a batch's result.
void compute(const LinearArgs& a, const Batch& batch, Byte* const* tokens, Index column,
             Index columns) {
  thread_local Scratch<float> scratch;
  Index stride = round_up(columns, kPanel), row = batch.group * a.weight.n + a.first_row;
  float* y = scratch.get((batch.count + 1) * stride);
  if (batch.count == 1) prefetch(a.out, batch.first * outputs_of(a) + column, columns);
  if (a.transposed) {
    TransposedMatmul(weight_of(a), a.window, exact_bias(a))
        .multiply(row, column, columns, tokens, batch.count, y, stride);
  } else {
    Matmul(weight_of(a), exact_bias(a))
        .multiply(row + column, columns, tokens, batch.count, y, stride);
  }
  finish(a, batch, column, columns, y, stride);
}

// The maps' columns are laid end to end, and then cut into tasks.
void run(const LinearArgs* maps, Index map_count, const TokenCoder& coder) {
  const LinearArgs& a = maps[0];
  Index outputs = 0;
  for (Index i = 0; i < map_count; ++i) outputs += outputs_of(maps[i]);
  std::vector<Index> ends = read_group_ends(a.ends, a.groups, a.rows);
  Index covered = ends.back(), bytes = coder.token_bytes();
  thread_local Scratch<Byte> token_scratch;

  for (Index first = 0; first < covered; first += kTokenPass) {
    Index count = std::min(kTokenPass, covered - first);
    Byte* prepared = token_scratch.get(count * bytes);
    coder.prepare(a.x, a.x_scale, first, count, prepared);

    std::vector<Batch> batches =
        batches_of(ends, first, first + count, batch_height(a.weight, outputs, count));
    Index width = columns_per_task(outputs, batches.size(), count / batches.size());
    Index splits = ceil_div(outputs, width);
    parallel(batches.size() * splits, count * outputs * (a.transposed ? a.window : a.weight.k),
             [&](Index task) {
               const Batch& batch = batches[task / splits];
               Byte* tokens[kTallBatch];
               for (Index t = 0; t < batch.count; ++t)
                 tokens[t] = prepared + (batch.first - first + t) * bytes;
               Index start = task % splits * width;
               for (Index i = 0; i < map_count; start -= outputs_of(maps[i++])) {
                 Index from = std::max<Index>(start, 0),
                       to = std::min(start + width, outputs_of(maps[i]));
                 if (from < to) compute(maps[i], batch, tokens, from, to - from);
               }
             });
  }

  for_each_row(a.rows - covered, round_up(outputs, kLanes), [&](Index i, float* zeros) {
    std::fill_n(zeros, round_up(outputs, kLanes), 0.0f);
    store(a.out, (covered + i) * outputs, outputs, zeros);
  });
}

}  // namespace

void linear(const LinearArgs* maps, Index count) {
  const LinearArgs& a = maps[0];
  if (a.transposed) return run(maps, count, TransposedMatmul(a.weight, a.window));
  run(maps, count, Matmul(a.weight));
}

Status qmoe_linear(const void* args) {
  return guarded<LinearArgs>([](const LinearArgs& a) { linear(&a, 1); }, args);
}

}  // namespace qmoe
