// Here the outputs already lie side by side in memory, as a panel wants them. So a block of rows is
// unpacked without any transposing, and the sums wait in y between blocks.
#include "block.h"
#include "math_exact.h"
#include "math_float.h"
#include "matmul.h"

namespace qmoe {
namespace {

using PairToken = ExactToken<true>;

// Steps in a block. A few tokens keep it in L1; many spread the cost of visiting y over more.
Index block_depth(Index tokens) { return tokens < kFewTokens ? 4 : 128; }

constexpr Index kPrefetchRows = 4;

Weight with_rows_of(const Weight& w, Index length) {
  return {w.codes, {}, {}, 1, length, length, 1, w.activations, DType::f32};
}

// One step of a block from rows a and b of int8 codes.
void pack_pairs(const Byte* a, const Byte* b, Index ahead, const Block block, float* to) {
  auto pack = [](const Byte* first, const Byte* second, float* panel) {
    QMOE_UNROLL for (Index j = 0; j < kPanel; j += kLanes) {
      simd::store(panel + j, simd::pair_int8(first + j, second + j));
    }
  };
  Index j = 0;
  for (; j + kPanel <= block.columns; j += kPanel, to += block.stride()) {
    if (j % simd::kCacheLine == 0) simd::prefetch(a, j + ahead), simd::prefetch(b, j + ahead);
    pack(a + j, b + j, to);
  }
  if (j < block.columns) {
    Byte tails[2][kPanel] = {};
    std::memcpy(tails[0], a + j, block.columns - j);
    std::memcpy(tails[1], b + j, block.columns - j);
    pack(tails[0], tails[1], to);
  }
}

// pack(first, block) fills a block with the steps from `first` on.
template <MultiplyAdd multiply_add, class Pack>
void sum_blocks(Index steps, Index columns, Byte* const* tokens, Index count, float* y,
                Index stride, const Pack& pack) {
  thread_local Scratch<float> scratch;
  Index depth = block_depth(count);
  float* panels = scratch.get(Block::floats(depth, columns));

  for (Index first = 0; first < steps; first += depth) {
    Block block{panels, std::min(depth, steps - first), columns};
    block.clear_last_panel();
    pack(first, block);
    const float* rows[kTokenChunk];
    for (Index t = 0; t < count; ++t) rows[t] = reinterpret_cast<const float*>(tokens[t]) + first;
    add_products<multiply_add>(block, rows, 1, count, y, stride);
  }
}

}  // namespace

TransposedMatmul::TransposedMatmul(const Weight& w, Index depth, Array bias)
    : TokenCoder(with_rows_of(w, depth)), weight_(w), bias_(bias) {
  w.activations == Activations::floating ? code_for<FloatToken>() : code_for<PairToken>();
}

void TransposedMatmul::multiply(Index row, Index column, Index columns, Byte* const* tokens,
                                Index count, float* y, Index stride) const {
  const Weight& w = weight_;
  Index depth = partner_.k;
  for (Index t = 0; t < count; ++t) std::fill_n(y + t * stride, round_up(columns, kPanel), 0.0f);

  if (w.activations == Activations::floating) {
    if (count == 1)
      return add_scaled_rows(w, {row, depth, column, columns}, reinterpret_cast<float*>(tokens[0]),
                             y);
    auto pack = [&](Index first, const Block& block) {
      dequantize(w, {row + first, block.depth, column, columns}, block.panels, kPanel,
                 block.stride());
    };
    return sum_blocks<simd::fma>(depth, columns, tokens, count, y, stride, pack);
  }

  const Byte* start = codes_of_row<Int8>(w, row) + column;
  auto pack = [&](Index first, const Block& block) {
    for (Index i = 0; i < block.depth; ++i) {
      // An odd depth repeats the last row, which meets a zero.
      Index a = 2 * (first + i), b = std::min(a + 1, depth - 1);
      pack_pairs(start + a * w.k, start + b * w.k, kPrefetchRows * w.k, block,
                 block.panels + i * kPanel);
    }
  };
  sum_blocks<add_pair_products>(ceil_div(depth, 2), columns, tokens, count, y, stride, pack);
  PairToken x[kTokenChunk];
  for (Index t = 0; t < count; ++t) x[t] = {tokens[t], partner_};
  ExactMath::scale_sums(w.scale, bias_, row / w.n * w.k + column, columns, x, count, y, stride);
}

}  // namespace qmoe
