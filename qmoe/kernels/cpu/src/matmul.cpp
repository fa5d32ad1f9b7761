// A few tokens stream the weights straight from memory, which is all that bounds them. Many tokens
// first unpack a strip into a panel with one weight row per lane, so a tile needs no horizontal
// sum.
#include "matmul.h"

#include <numeric>
#include <type_traits>
#include <utility>

#include "block.h"
#include "math_exact.h"
#include "math_float.h"
#include "stream.h"

namespace qmoe {
namespace {

constexpr Index kTaskColumns = 256;  // at most, with many tokens

// Runs the tile of the right height for the `count` tokens at x.
template <class Math, int Tokens = Math::kTile>
void tile(const typename Math::Panel& panel, const typename Math::Token* x, Index count, float* y,
          Index stride, Lookahead next) {
  if constexpr (Tokens > 1) {
    if (count < Tokens) return tile<Math, Tokens - 1>(panel, x, count, y, stride, next);
  }
  Math::template tile<Tokens>(panel, x, y, stride, next);
}

template <class Math>
void by_panels(const Weight& w, Index row, Index columns, const typename Math::Token* x,
               Index count, float* y, Index stride) {
  if (!columns) return;
  typename Math::Reader reader(w, row, Math::kRows);
  typename Math::Panel panel = Math::panel_for(w);
  Index parts = ceil_div(count, Math::kTile), blocks = ceil_div(w.k, kBlock);
  Index step = ceil_div(Math::kRows * reader.codes.pitch, parts * blocks);
  Index share = ceil_div(Math::kRows, parts);
  for (Index j = 0; j < columns; j += Math::kRows) {
    Math::pack(reader, row + j, std::min(Math::kRows, columns - j), panel);
    // The next rows are fetched a step for each block of each tile, so memory works while they do.
    Index next = row + j + Math::kRows;
    Lookahead codes{reader.codes.in_place(next), step};
    for_each_part(count, Math::kTile, [&](Index first, Index height) {
      reader.prefetch_scales(next, share);
      tile<Math>(panel, x + first, height, y + first * stride + j, stride, codes);
      next += share, codes.from += blocks * step;
    });
  }
}

// With magnitudes a token takes two broadcasts, each of which costs a Zen 3 as much as an addition.
// Twice the rows share them here, which saves 6% of the time.
template <class Math>
void by_wide_panels(const Weight& w, Index row, Index columns, const typename Math::Token* x,
                    Index count, float* y, Index stride) {
  using Wide = IntegerMath<typename Math::Format, 2 * kPanelVectors>;
  Index wide = w.scale.data || w.offset.data ? 0 : columns - columns % Wide::kRows;
  by_panels<Wide>(w, row, wide, x, count, y, stride);
  by_panels<Math>(w, row + wide, columns - wide, x, count, y + wide, stride);
}

// A tall batch would not stay in the cache while panels go by, so a block of them stays instead.
// The sums are added up in the order of by_panels().
void by_blocks(const Weight& w, Index row, Index columns, Byte* const* tokens, Index count,
               float* y, Index stride) {
  auto pack = [&](Index first, const Block& block) {
    float rows[kLanes * kDeepestBlock];
    for (Index j = 0; j < columns; j += kPanel) {
      Patch patch{row + j, std::min(kPanel, columns - j), first, block.depth};
      pack_panel(w, patch, rows, block.panels + j / kPanel * block.stride());
    }
  };
  sum_blocks<simd::fma>(w.k, columns, tokens, count, y, stride, pack);
}

// y[t * stride + j] *= factors[row + j]
void scale_columns(Array factors, Index row, Index columns, Index count, float* y, Index stride) {
  if (!factors.data) return;
  thread_local Scratch<float> scratch;
  float* values = scratch.get(round_up(columns, kLanes));
  read(factors, row, columns, values);
  for (Index t = 0; t < count; ++t, y += stride) {
    for (Index j = 0; j < columns; j += kLanes)
      simd::store(y + j, simd::mul(simd::load(y + j), simd::load(values + j)));
  }
}

// For a token or two, and a weight that cannot be streamed.
void dot_rows(const Weight& w, Index row, Index columns, Byte* const* tokens, Index count, float* y,
              Index stride) {
  for (Index t = 0; t < count; ++t, y += stride) {
    std::fill_n(y, round_up(columns, kPanel), 0.0f);
    dot_with_rows(w, {row, columns, 0, w.k}, reinterpret_cast<const float*>(tokens[t]), y);
  }
}

template <class Math>
void multiply_with(const Weight& w, Array bias, Index row, Index columns, Byte* const* tokens,
                   Index count, float* y, Index stride) {
  if (count <= 2 && !Math::can_stream(w))
    return dot_rows(w, row, columns, tokens, count, y, stride);
  typename Math::Token x[kTokenChunk];
  auto run = [&](auto loop, const Weight& weight) {
    if (count > kTokenChunk) return by_blocks(weight, row, columns, tokens, count, y, stride);
    for (Index t = 0; t < count; ++t) x[t] = {tokens[t], w};
    loop(weight, row, columns, x, count, y, stride);
  };
  if (!Math::can_stream(w)) return run(by_panels<Math>, w);

  Weight inner = w;
  bool deferred = kDefersRowScales<typename Math::Format> && w.group >= w.k && !w.offset.data;
  Array whole_rows = deferred ? std::exchange(inner.scale, {}) : Array{};
  inner.row_scale = {};
  for (Array factors : {whole_rows, w.row_scale}) {
    if (factors.data) prefetch(factors, row, columns);
  }
  auto loop = count < Math::kPanelFrom ? Streams<Math>::multiply : by_panels<Math>;
  if constexpr (std::is_same_v<Math, IntegerMath<Int8>> && Products<Int8>::kMagnitudes) {
    if (count >= Math::kPanelFrom) loop = by_wide_panels<Math>;
  }
  run(loop, inner);

  if constexpr (std::is_same_v<Math, ExactMath>) {
    Math::scale_sums(whole_rows, bias, row, columns, x, count, y, stride);
  } else {
    scale_columns(whole_rows, row, columns, count, y, stride);
    scale_columns(w.row_scale, row, columns, count, y, stride);
  }
}

}  // namespace

void TokenCoder::prepare(Array x, Array x_scale, Index first, Index count, Byte* tokens) const {
  Index k = partner_.k, padded = round_up(k, kSpan);
  bool coded = x.dtype == DType::int8 || x.dtype == DType::int4;
  for_each_row(count, padded, [&](Index i, float* row) {
    read(x, (first + i) * row_pitch(x, k), k, row, padded);
    float scale = x_scale.data ? read_one(x_scale, first + i) : 1;
    prepare_(partner_, row, coded ? &scale : nullptr, tokens + i * token_bytes_);
  });
}

template <class Math>
void Matmul::use() {
  code_for<typename Math::Token>();
  multiply_ = multiply_with<Math>;
}

Matmul::Matmul(const Weight& w, Array bias) : TokenCoder(w), bias_(bias) {
  bool one_scale = w.activations == Activations::int8_per_token && w.group >= w.k;
  bool floating = w.activations == Activations::floating;
  if (w.codes.dtype == DType::fp4 && w.scale.dtype == DType::fp8) {
    floating ? use<FloatMath<NvFp4>>() : use<IntegerMath<NvFp4>>();
  } else if (floating) {
    with_format(w.codes.dtype, [this](auto format) { use<FloatMath<decltype(format)>>(); });
  } else if (w.codes.dtype != DType::int8) {
    with_format(w.codes.dtype, [this](auto format) {
      if constexpr (decltype(format)::kBits <= 4) use<IntegerMath<decltype(format)>>();
    });
  } else if (one_scale && !w.offset.data && w.k <= ExactMath::kDeepest) {
    use<ExactMath>();
  } else {
    use<IntegerMath<Int8>>();
  }
}

Index columns_per_task(Index columns, Index batches, Index tokens, Index threads) {
  batches = std::max<Index>(batches, 1);
  Index plenty = ceil_div(4 * threads, batches);  // splits that even out whatever their number
  if (tokens >= kFewTokens) {                     // tiles want their outputs to stay in L2
    return round_up(ceil_div(columns, std::max(plenty, ceil_div(columns, kTaskColumns))), kPanel);
  }
  // Streams start cold, so they are as long as they can be while each thread gets as many.
  Index even = std::min(threads / std::gcd(threads, batches), plenty);
  Index width = ceil_div(columns, round_up(ceil_div(columns, 4096), even));
  return width <= kPanel ? kPanel : round_up(width, 2 * kPanel);
}

Index batch_height(const Weight& w, Index columns, Index tokens) {
  if (w.activations != Activations::floating) return kTokenChunk;
  Index share = tokens * ceil_div(columns, kTaskColumns) / (4 * thread_count());
  return std::clamp(share, kTokenChunk, kTallBatch);
}

std::vector<Batch> batches_of(const std::vector<Index>& ends, Index first, Index last,
                              Index height) {
  std::vector<Batch> batches;
  for (Index group = 0; group < Index(ends.size()); ++group) {
    Index end = std::min(ends[group], last);
    while (first < end) {
      Index count = ceil_div(end - first, ceil_div(end - first, height));
      batches.push_back({group, first, count});
      first += count;
    }
  }
  return batches;
}

}  // namespace qmoe
