// Moving values between the caller's arrays and float scratch, without touching a byte outside.
#pragma once

#include <algorithm>
#include <vector>

#include "formats.h"
#include "runtime.h"

namespace qmoe {

// Writes round_up(count, kLanes) floats; those past count are unspecified for int4, else zero.
template <class Format>
QMOE_INLINE void decode(const Byte* from, Index count, float* to) {
  constexpr Index kStep = bytes_of<Format>(kLanes);
  for (; count >= kLanes; count -= kLanes, from += kStep, to += kLanes) {
    simd::store(to, Format::decode(from));
  }
  if (count) {
    Byte tail[kStep] = {};
    std::memcpy(tail, from, bytes_of<Format>(count));
    simd::store(to, Format::decode(tail));
  }
}

// to[0, padded) = array[first, first + count), then zeros. padded is a multiple of kLanes.
inline void read(Array array, Index first, Index count, float* to, Index padded) {
  with_writable_format(array.dtype, [&](auto format) {
    using Format = decltype(format);
    decode<Format>(static_cast<const Byte*>(array.data) + bytes_of<Format>(first), count, to);
  });
  std::fill(to + round_up(count, kLanes), to + padded, 0.0f);
}

inline void read(Array array, Index first, Index count, float* to) {
  read(array, first, count, to, round_up(count, kLanes));
}

inline float read_one(Array array, Index at) {
  float value[kLanes];
  read(array, at, 1, value);
  return value[0];
}

// array[first, first + count) = from, which must be readable in whole vectors.
inline void write(Array array, Index first, Index count, const float* from) {
  with_writable_format(array.dtype, [&](auto format) {
    using Format = decltype(format);
    constexpr Index kStep = bytes_of<Format>(kLanes);
    Byte* to = static_cast<Byte*>(array.data) + bytes_of<Format>(first);
    for (; count >= kLanes; count -= kLanes, from += kLanes, to += kStep) {
      Format::encode(to, simd::load(from));
    }
    if (count) {
      Byte tail[kStep];
      Format::encode(tail, simd::load(from));
      std::memcpy(to, tail, bytes_of<Format>(count));
    }
  });
}

// A private copy, so that what was checked cannot change while it is in use.
inline std::vector<Index> read_indices(Array array, Index count) {
  std::vector<Index> indices(count);
  const Byte* from = static_cast<const Byte*>(array.data);
  for (Index i = 0; i < count; ++i) {
    if (array.dtype == DType::int64) {
      std::memcpy(&indices[i], from + 8 * i, 8);
    } else {
      std::int32_t narrow;
      std::memcpy(&narrow, from + 4 * i, 4);
      indices[i] = narrow;
    }
  }
  return indices;
}

inline std::vector<Index> read_group_ends(Array array, Index groups, Index rows) {
  if (!array.data) return {rows};
  std::vector<Index> ends = read_indices(array, groups);
  if (ends.front() < 0 || ends.back() > rows || !std::is_sorted(ends.begin(), ends.end())) {
    throw BadValue{};
  }
  return ends;
}

// Calls row(i, scratch) for each of `rows` rows, in parallel, with `floats` floats of scratch.
template <class Row>
void for_each_row(Index rows, Index floats, const Row& row) {
  Index batch = ceil_div(8192, floats);
  parallel(ceil_div(rows, batch), rows * floats, [&](Index task) {
    thread_local Scratch<float> scratch;
    float* buffer = scratch.get(floats);
    for (Index i = task * batch; i < std::min(rows, (task + 1) * batch); ++i) row(i, buffer);
  });
}

}  // namespace qmoe
