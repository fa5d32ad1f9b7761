// The steps around grouped matmuls: giving each pick a row, filling those rows, and mixing them.
#include "arrays.h"

namespace qmoe {
namespace {

// A counting sort, which is stable.
void place(const PlaceArgs& a) {
  std::vector<Index> ids = read_indices(a.ids, 0, a.picks), counts(a.experts), starts(a.experts);
  auto is_local = [&](Index id) { return id >= a.first && id - a.first < a.experts; };
  for (Index id : ids) {
    if (id < -1 || id > a.highest) throw BadValue{};
    if (is_local(id)) ++counts[id - a.first];
  }
  for (Index e = 1; e < a.experts; ++e) {
    starts[e] = starts[e - 1] + (a.capacity ? a.capacity : counts[e - 1]);
  }
  std::vector<Index> taken(a.experts);
  auto* places = static_cast<std::int32_t*>(a.places.data);
  for (Index i = 0; i < a.picks; ++i) {
    Index e = ids[i] - a.first;
    bool fits = is_local(ids[i]) && (!a.capacity || taken[e] < a.capacity);
    places[i] = fits ? std::int32_t(starts[e] + taken[e]++) : -1;
  }
  std::copy(counts.begin(), counts.end(), static_cast<Index*>(a.counts.data));
}

void spread(const SpreadArgs& a) {
  if (a.row_bytes == 0) return;
  std::vector<Index> places = read_indices(a.places, 0, a.tokens * a.top_k), sources(a.rows, -1);
  for (Index t = 0, i = 0; t < a.tokens; ++t) {
    for (Index j = 0; j < a.top_k; ++j, ++i) {
      if (places[i] >= 0 && places[i] < a.rows) sources[places[i]] = t;
    }
  }
  Index batch = ceil_div(1 << 16, a.row_bytes);
  parallel(ceil_div(a.rows, batch), a.rows * a.row_bytes / 4, [&](Index task) {
    for (Index r = task * batch; r < std::min(a.rows, (task + 1) * batch); ++r) {
      Byte* to = static_cast<Byte*>(a.out.data) + r * a.row_bytes;
      if (sources[r] < 0) {
        std::memset(to, 0, a.row_bytes);
      } else {
        std::memcpy(to, static_cast<const Byte*>(a.x.data) + sources[r] * a.row_bytes, a.row_bytes);
      }
    }
  });
}

// One token's sum. Its rows are read side by side, so that the sums stay in registers.
template <class Format>
void mix_token(const MixArgs& a, const Index* places, const float* mixing, float* to) {
  auto at = [&](Index j, Index column) {
    return static_cast<const Byte*>(a.x.data) + bytes_of<Format>(places[j] * a.width + column);
  };
  Index column = 0;
  for (; column + kBlock <= a.width; column += kBlock) {
    BlockOfFloats sums, values;
    QMOE_UNROLL for (Floats& sum : sums) sum = simd::splat(0);
    for (Index j = 0; j < a.top_k; ++j) {
      if (places[j] < 0) continue;
      decode_block<Format>(at(j, column), values);
      QMOE_UNROLL for (int i = 0; i < kBlockVectors; ++i) {
        sums[i] = simd::fma(values[i], simd::splat(mixing[j]), sums[i]);
      }
    }
    QMOE_UNROLL for (int i = 0; i < kBlockVectors; ++i) {
      simd::store(to + column + i * kLanes, sums[i]);
    }
  }
  for (; column < a.width; column += kLanes) {
    Floats sum = simd::splat(0);
    for (Index j = 0; j < a.top_k; ++j) {
      if (places[j] < 0) continue;
      Floats values = decode_tail<Format>(at(j, column), std::min<Index>(kLanes, a.width - column));
      sum = simd::fma(values, simd::splat(mixing[j]), sum);
    }
    simd::store(to + column, sum);
  }
}

void mix(const MixArgs& a) {
  Index picks = a.tokens * a.top_k;
  std::vector<Index> places = read_indices(a.places, 0, picks);
  std::vector<float> mixing(round_up(picks, kLanes));
  if (picks) read(a.mixing, 0, picks, mixing.data());
  for (Index i = 0; i < picks; ++i) {
    Index& place = places[i];
    bool cut_off = place >= a.rows && place < picks;
    if (a.dropping && (place == -1 || cut_off || mixing[i] == 0)) {
      place = -1;
    } else if (place < 0 || place >= a.rows) {
      throw BadValue{};
    }
  }
  if (a.width == 0) return;
  for_each_row(a.tokens, round_up(a.width, kLanes), [&](Index t, float* sum) {
    with_writable_format(a.x.dtype, [&](auto format) {
      mix_token<decltype(format)>(a, places.data() + t * a.top_k, mixing.data() + t * a.top_k, sum);
    });
    write(a.out, t * a.width, a.width, sum);
  });
}

}  // namespace

Status qmoe_place(const void* args) { return guarded(place, args); }
Status qmoe_spread(const void* args) { return guarded(spread, args); }
Status qmoe_mix(const void* args) { return guarded(mix, args); }

}  // namespace qmoe
