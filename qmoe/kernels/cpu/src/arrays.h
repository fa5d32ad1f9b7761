// Moving values between the caller's arrays and float scratch, without touching a byte outside.
#pragma once

#include <algorithm>
#include <vector>

#include "formats.h"
#include "runtime.h"

namespace qmoe {

// The last `count` values of an array, at most kLanes, and then zeros.
template <class Format>
Floats decode_tail(const Byte* from, Index count) {
  Byte bytes[bytes_of<Format>(kLanes)] = {};
  std::memcpy(bytes, from, bytes_of<Format>(count));
  return simd::keep_first(Format::decode(bytes), count);
}

// Values from the start of one row to that of the next: a row of nibbles starts on a byte.
inline Index row_pitch(Array array, Index width) {
  return array.dtype == DType::int4 ? round_up(width, 2) : width;
}

// to[0, padded) = array[first, first + count), then zeros. padded is a multiple of kLanes.
void read(Array array, Index first, Index count, float* to, Index padded);

inline void read(Array array, Index first, Index count, float* to) {
  read(array, first, count, to, round_up(count, kLanes));
}

inline void read(const Strided& rows, Index row, Index first, Index count, float* to) {
  read(rows.array, row * rows.pitch + first, count, to);
}

// Worth it for results too: by the time that a step writes one again, its weights have swept it out
// of the caches.
inline void prefetch(Array array, Index first, Index count) {
  Index from = bytes_of(array.dtype, first);
  simd::prefetch_range(array.data, from, from + bytes_of(array.dtype, count));
}

inline void prefetch(const Strided& rows, Index row, Index first, Index count) {
  prefetch(rows.array, row * rows.pitch + first, count);
}

float read_one(Array array, Index at);

// array[first, first + count) = from, which must be readable in whole vectors. Values for an
// integer array must be in range; int4 takes whole ones only, and an even `first`.
void write(Array array, Index first, Index count, const float* from);

// A private copy, so that what was checked cannot change while it is in use.
std::vector<Index> read_indices(Array array, Index first, Index count);

// Checked ends of groups. An absent array is one group of all rows.
std::vector<Index> read_group_ends(Array array, Index groups, Index rows);

// Calls row(i, scratch) for each of `rows` rows, in parallel, with `floats` floats of scratch.
template <class Row>
void for_each_row(Index rows, Index floats, const Row& row) {
  // Long enough to be worth a task, and with many rows long enough to stream.
  Index batch = std::max(ceil_div(8192, floats), std::min<Index>(rows / 64, 32));
  parallel(ceil_div(rows, batch), rows * floats, [&](Index task) {
    thread_local Scratch<float> scratch;
    float* buffer = scratch.get(floats);
    for (Index i = task * batch; i < std::min(rows, (task + 1) * batch); ++i) row(i, buffer);
  });
}

}  // namespace qmoe
