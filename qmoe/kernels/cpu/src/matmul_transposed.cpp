// Here the outputs already lie side by side in memory, as a panel wants them. So a block of rows is
// unpacked without any transposing, and the sums wait in y between blocks.
#include "block.h"
#include "math_exact.h"
#include "math_float.h"
#include "matmul.h"

namespace qmoe {
namespace {

// A word holds as many rows' codes as one instruction multiplies: four, or without a dot product
// of bytes two, as int16.
constexpr bool kPairs = Products<Int8>::kMagnitudes;
constexpr Index kWordRows = kPairs ? 2 : 4;
using WordToken = ExactToken<kPairs>;

constexpr Index kRowsTogether = 8;  // that are streamed at once, and fetched ahead

Weight with_rows_of(const Weight& w, Index length) {
  return {w.codes, {}, {}, 1, length, length, 1, w.activations, DType::f32};
}

// The rows of one step. A ragged end repeats the last row, which meets zeros.
struct Step {
  const Byte* rows[kWordRows];

  // kLanes words from column j on, of which only `count` need exist.
  QMOE_INLINE Floats words(Index j, Index count = kLanes) const {
    using namespace simd;
    if (count < kLanes) return last_words(j, count);
    if constexpr (kPairs) return as_floats(pair_int8(rows[0] + j, rows[1] + j));
    auto bytes = [&](int r) QMOE_INLINE_LAMBDA {
      return and_bits(pair_int8(rows[r] + j, rows[r + kWordRows / 2] + j), splat_int(0x00FF00FF));
    };
    return as_floats(xor_bits(xor_bits(bytes(0), shift_left<8>(bytes(1))), Products<Int8>::zero()));
  }

  QMOE_NOINLINE Floats last_words(Index j, Index count) const {
    Byte copies[kWordRows][kLanes] = {};
    Step padded;
    for (int r = 0; r < kWordRows; ++r) {
      std::memcpy(copies[r], rows[r] + j, count);
      padded.rows[r] = copies[r];
    }
    return padded.words(0);
  }

  QMOE_INLINE void prefetch(Index ahead) const {
    QMOE_UNROLL for (const Byte* row : rows) simd::prefetch(row, ahead);
  }
};

// Some columns of a matrix of int8 codes.
struct Codes {
  const Byte* start;
  Index pitch, depth, columns;

  Index steps() const { return ceil_div(depth, kWordRows); }

  Step step(Index i) const {
    Step step;
    for (int r = 0; r < kWordRows; ++r)
      step.rows[r] = start + std::min(kWordRows * i + r, depth - 1) * pitch;
    return step;
  }

  // Calls take(j, count) for each vector of columns, and fetches the rows after these steps.
  template <int Steps, class Take>
  QMOE_INLINE void for_each_vector(const Step (&steps)[Steps], const Take& take) const {
    Index j = 0;
    for (; j + simd::kCacheLine <= columns; j += simd::kCacheLine) {
      QMOE_UNROLL for (const Step& step : steps) step.prefetch(j + kRowsTogether * pitch);
      for (Index i = 0; i < simd::kCacheLine; i += kLanes) take(j + i, kLanes);
    }
    for (; j < columns; j += kLanes) take(j, columns - j);
  }
};

void pack_words(const Codes& codes, Index first, const Block block) {
  for (Index i = 0; i < block.depth; ++i) {
    const Step steps[] = {codes.step(first + i)};
    float* to = block.panels + i * kPanel;
    codes.for_each_vector(steps, [&](std::size_t j, Index count) QMOE_INLINE_LAMBDA {
      simd::store(to + j / kPanel * block.stride() + j % kPanel, steps[0].words(j, count));
    });
  }
}

// A few tokens meet the words in registers.
template <int Tokens = kFewTokens - 1>
void stream_words(const Codes codes, Byte* const* tokens, Index count, float* y, Index stride) {
  if constexpr (Tokens > 1) {
    if (count < Tokens) return stream_words<Tokens - 1>(codes, tokens, count, y, stride);
  }
  constexpr int kSteps = kRowsTogether / kWordRows;
  for (int t = 0; t < Tokens; ++t)
    std::fill_n(y + t * stride, round_up(codes.columns, kPanel), 0.0f);
  for (Index first = 0; first < codes.steps(); first += kSteps) {
    Step steps[kSteps];
    Floats x[Tokens][kSteps];
    for (int i = 0; i < kSteps; ++i) {
      steps[i] = codes.step(first + i);
      for (int t = 0; t < Tokens; ++t)
        x[t][i] = simd::as_floats(simd::splat_word(tokens[t] + 4 * (first + i)));
    }
    codes.for_each_vector(steps, [&](Index j, Index rest) QMOE_INLINE_LAMBDA {
      Floats w[kSteps];
      QMOE_UNROLL for (int i = 0; i < kSteps; ++i) w[i] = steps[i].words(j, rest);
      QMOE_UNROLL for (int t = 0; t < Tokens; ++t) {
        Floats sum = simd::load(y + t * stride + j);
        QMOE_UNROLL for (int i = 0; i < kSteps; ++i) sum = add_word_products(w[i], x[t][i], sum);
        simd::store(y + t * stride + j, sum);
      }
    });
  }
}

}  // namespace

TransposedMatmul::TransposedMatmul(const Weight& w, Index depth, Array bias)
    : TokenCoder(with_rows_of(w, depth)), weight_(w), bias_(bias) {
  w.activations == Activations::floating ? code_for<FloatToken>() : code_for<WordToken>();
}

void TransposedMatmul::multiply(Index row, Index column, Index columns, Byte* const* tokens,
                                Index count, float* y, Index stride) const {
  const Weight& w = weight_;
  Index depth = partner_.k;

  if (w.activations == Activations::floating) {
    if (count == 1) {
      std::fill_n(y, round_up(columns, kPanel), 0.0f);
      return add_scaled_rows(w, {row, depth, column, columns}, reinterpret_cast<float*>(tokens[0]),
                             y);
    }
    auto pack = [&](Index first, const Block& block) {
      dequantize(w, {row + first, block.depth, column, columns}, block.panels, kPanel,
                 block.stride());
    };
    return sum_blocks<simd::fma>(depth, columns, tokens, count, y, stride, pack);
  }

  Codes codes{codes_of_row<Int8>(w, row) + column, w.k, depth, columns};
  if (count < kFewTokens) {
    stream_words(codes, tokens, count, y, stride);
  } else {
    auto pack = [&](Index first, const Block& block) { pack_words(codes, first, block); };
    sum_blocks<add_word_products>(codes.steps(), columns, tokens, count, y, stride, pack);
  }
  WordToken x[kTokenChunk];
  for (Index t = 0; t < count; ++t) x[t] = {tokens[t], partner_};
  ExactMath::scale_sums(w.scale, bias_, row / w.n * w.k + column, columns, x, count, y, stride);
}

}  // namespace qmoe
