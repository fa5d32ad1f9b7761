// A few tokens stream the weights straight from memory, which is all that bounds them. Many tokens
// first unpack a strip into a panel with one weight row per lane, so a tile needs no horizontal
// sum.
#include "matmul.h"

#include <type_traits>

#include "math_exact.h"
#include "math_float.h"

namespace qmoe {
namespace {

using simd::kCacheLine;

// Both were tuned on Granite's decode step on a Zen 3: a nearer prefetch arrives late, and a longer
// step issues its prefetches in bursts that stall.
constexpr Index kPrefetchBytes = 2048, kStepBytes = 256;

template <class Math>
using StripOf = Strip<typename Math::Format>;

template <class Math>
void stream(const StripOf<Math>& strip, const typename Math::Token x, float* y) {
  constexpr Index kSpanBytes = bytes_of<typename Math::Format>(kSpan);
  constexpr int kRows = std::max<int>(1, kStepBytes / kSpanBytes);
  Index whole = strip.row_bytes / kSpanBytes * kLanes, rest = strip.row_bytes % kSpanBytes;
  Floats dots[kPanelVectors][kLanes];
  for (Index first = 0; first < kPanel; first += kRows) {
    const Byte* w[kRows];
    QMOE_UNROLL for (int r = 0; r < kRows; ++r) w[r] = strip.codes(first + r);
    const Byte* start = w[0];
    const float* scales = strip.scales(first);
    Floats sums[kRows] = {};
    // The rows are read side by side, but the prefetches run straight on through memory.
    for (Index b = 0, ahead = kPrefetchBytes; b < whole; b += kLanes) {
      QMOE_UNROLL for (Index line = 0; line < kRows * kSpanBytes; line += kCacheLine) {
        simd::prefetch(start, ahead + line);
      }
      ahead += kRows * kSpanBytes;
      Math::dot_span(w, scales, strip.blocks, x, b, sums);
      QMOE_UNROLL for (int r = 0; r < kRows; ++r) w[r] += kSpanBytes;
    }
    if (rest) {
      Byte tails[kRows][kSpanBytes] = {};
      QMOE_UNROLL for (int r = 0; r < kRows; ++r) w[r] =
          static_cast<Byte*>(std::memcpy(tails[r], w[r], rest));
      Math::dot_span(w, scales, strip.blocks, x, whole, sums);
    }
    QMOE_UNROLL for (int r = 0; r < kRows; ++r) dots[first / kLanes][first % kLanes + r] = sums[r];
  }
  for (int v = 0; v < kPanelVectors; ++v)
    simd::store(y + v * kLanes, simd::reduce_each<Math::add_sums>(dots[v]));
}

// Runs the tile of the right height for the `count` tokens at x.
template <class Math, int Tokens = Math::kTile>
void tile(const StripOf<Math>& strip, const float* panel, const typename Math::Token* x,
          Index count, float* y, Index stride) {
  if constexpr (Tokens > 1) {
    if (count < Tokens) return tile<Math, Tokens - 1>(strip, panel, x, count, y, stride);
  }
  Math::template tile<Tokens>(strip, panel, x, y, stride);
}

template <class Math>
void tiles(const StripOf<Math>& strip, const float* panel, const typename Math::Token* x,
           Index count, float* y, Index stride) {
  // The next strip is fetched a share per tile, so that memory works while the tiles do.
  const Byte* next = strip.codes(kPanel - 1) + strip.row_bytes;
  Index share = ceil_div(kPanel * strip.row_bytes, ceil_div(count, Math::kTile)), fetched = 0;
  for (Index t = 0, due = share; t < count; t += Math::kTile, due += share) {
    for (; fetched < due; fetched += kCacheLine) simd::prefetch(next, fetched);
    tile<Math>(strip, panel, x + t, count - t, y + t * stride, stride);
  }
}

// Offsets stay out of the inner loops: each group adds offset * scale * (its activations' sum).
// A row's last vector may reach into the next row's shifts, where the sums are zero.
template <class Format>
void add_offsets(const Strip<Format>& strip, const float* sums, float* y) {
  Index groups = groups_per_row(strip.weight);
  for (Index first = 0; first < kPanel; first += kLanes) {
    Floats dots[kLanes] = {};
    for (Index b = 0; b < groups; b += kLanes) {
      QMOE_UNROLL for (int r = 0; r < kLanes; ++r) {
        dots[r] = simd::fma(simd::load(strip.shifts(first + r) + b), simd::load(sums + b), dots[r]);
      }
    }
    simd::store(y + first, simd::add(simd::load(y + first), simd::reduce_each<simd::add>(dots)));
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
  bool streams = count < Math::kPanelFrom && Math::can_stream(w);
  if (count <= 2 && !streams) return dot_rows(w, row, columns, tokens, count, y, stride);

  StripOf<Math> strip(w);
  typename Math::Token x[kTokenChunk];
  for (Index t = 0; t < count; ++t) x[t] = {tokens[t], strip.blocks};

  thread_local Scratch<float> scratch;
  bool factors_scales = streams ? Math::kStreamScales : Math::kPanelScales;
  float* panel = streams ? nullptr : scratch.get(Math::panel_floats(strip.blocks));

  for (Index j = 0; j < columns; j += kPanel) {
    strip.move_to(row + j, std::min(kPanel, columns - j));
    if (j == 0) simd::prefetch_range(strip.codes(0), 0, kPrefetchBytes);
    if (factors_scales) strip.load_scales();
    if (streams) {
      for (Index t = 0; t < count; ++t) stream<Math>(strip, x[t], y + t * stride + j);
    } else {
      Math::pack(strip, panel);
      tiles<Math>(strip, panel, x, count, y + j, stride);
    }
    if (factors_scales && w.offset.data) {
      for (Index t = 0; t < count; ++t) add_offsets(strip, x[t].sums, y + t * stride + j);
    }
  }
  if constexpr (std::is_same_v<Math, ExactMath>) {
    Math::scale_sums(w.scale, bias, row, columns, x, count, y, stride);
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
  code_for<Math>();
  multiply_ = multiply_with<Math>;
}

Matmul::Matmul(const Weight& w, Array bias) : TokenCoder(w), bias_(bias) {
  bool one_scale = w.activations == Activations::int8_per_token && w.group >= w.k;
  if (w.codes.dtype == DType::fp4 && w.group == FloatMath<NvFp4>::kSlot) {
    use<FloatMath<NvFp4>>();
  } else if (w.activations == Activations::floating) {
    with_format(w.codes.dtype, [this](auto format) { use<FloatMath<decltype(format)>>(); });
  } else if (w.codes.dtype == DType::int4) {
    use<IntegerMath<Int4>>();
  } else if (w.codes.dtype == DType::int4_signed) {
    use<IntegerMath<SignedInt4>>();
  } else if (one_scale && !w.offset.data && w.k <= ExactMath::kDeepest) {
    use<ExactMath>();
  } else {
    use<IntegerMath<Int8>>();
  }
}

Index columns_per_task(Index columns, Index batches) {
  // Each task starts its streams cold, so a few long ones beat many short ones.
  constexpr Index kTasksPerThread = 2, kWidest = 512;
  Index splits = ceil_div(kTasksPerThread * thread_count(), std::max<Index>(batches, 1));
  return std::min(round_up(ceil_div(columns, splits), kPanel), kWidest);
}

Index columns_per_streaming_task(Index columns, Index batches) {
  constexpr Index kWidest = 1024;
  Index splits = std::max(ceil_div(thread_count(), batches), ceil_div(columns, kWidest));
  return round_up(ceil_div(columns, splits), kPanel);
}

std::vector<Batch> batches_of(const std::vector<Index>& ends, Index first, Index last) {
  std::vector<Batch> batches;
  for (Index group = 0; group < Index(ends.size()); ++group) {
    Index end = std::min(ends[group], last);
    while (first < end) {
      Index count = ceil_div(end - first, ceil_div(end - first, kTokenChunk));
      batches.push_back({group, first, count});
      first += count;
    }
  }
  return batches;
}

}  // namespace qmoe
