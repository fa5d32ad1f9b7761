#include "arrays.h"

namespace qmoe {
namespace {

void write_int4(Byte* to, Index count, const float* from) {
  for (Index i = 0; i < count / 2; ++i)
    to[i] = Byte(int(from[2 * i] + 16 * from[2 * i + 1]) + 0x88);
  if (count % 2) to[count / 2] = Byte(int(from[count - 1]) + 8);
}

template <class Format>
void decode_run(const Byte* from, Index count, float* to) {
  for (; count >= kBlock; count -= kBlock, from += bytes_of<Format>(kBlock), to += kBlock) {
    BlockOfFloats v;
    decode_block<Format>(from, v);
    QMOE_UNROLL for (int i = 0; i < kBlockVectors; ++i) simd::store(to + i * kLanes, v[i]);
  }
  for (; count >= kLanes; count -= kLanes, from += bytes_of<Format>(kLanes), to += kLanes) {
    simd::store(to, Format::decode(from));
  }
  if (count) simd::store(to, decode_tail<Format>(from, count));
}

template <class Format>
void encode_run(const float* from, Index count, Byte* to) {
  constexpr Index kStep = bytes_of<Format>(kLanes);
  for (; count >= kLanes; count -= kLanes, from += kLanes, to += kStep) {
    Format::encode(to, simd::load(from));
  }
  if (count) {
    Byte tail[kStep];
    Format::encode(tail, simd::load(from));
    std::memcpy(to, tail, bytes_of<Format>(count));
  }
}

}  // namespace

void read(Array array, Index first, Index count, float* to, Index padded) {
  std::fill(to + round_up(count, kLanes), to + padded, 0.0f);
  with_readable_format(array.dtype, [&](auto format) {
    using Format = decltype(format);
    decode_run<Format>(static_cast<const Byte*>(array.data) + bytes_of<Format>(first), count, to);
  });
}

float read_one(Array array, Index at) {
  return with_readable_format(array.dtype, [&](auto format) {
    using Format = decltype(format);
    // Decoding from a register spares the stall of a wide load after a narrow store.
    std::uint32_t word = 0;
    std::memcpy(&word, static_cast<const Byte*>(array.data) + bytes_of<Format>(at),
                bytes_of<Format>(1));
    Byte bytes[sizeof(Floats)];
    simd::store(bytes, simd::splat_word(&word));
    return simd::first_lane(Format::decode(bytes));
  });
}

void write(Array array, Index first, Index count, const float* from) {
  if (array.dtype == DType::int4) {
    return write_int4(static_cast<Byte*>(array.data) + first / 2, count, from);
  }
  with_writable_format(array.dtype, [&](auto format) {
    using Format = decltype(format);
    encode_run<Format>(from, count, static_cast<Byte*>(array.data) + bytes_of<Format>(first));
  });
}

std::vector<Index> read_indices(Array array, Index first, Index count) {
  std::vector<Index> indices(count);
  const Byte* from = static_cast<const Byte*>(array.data);
  for (Index i = 0; i < count; ++i) {
    if (array.dtype == DType::int64) {
      std::memcpy(&indices[i], from + 8 * (first + i), 8);
    } else {
      std::int32_t narrow;
      std::memcpy(&narrow, from + 4 * (first + i), 4);
      indices[i] = narrow;
    }
  }
  return indices;
}

std::vector<Index> read_group_ends(Array array, Index groups, Index rows) {
  if (!array.data) return {rows};
  std::vector<Index> ends = read_indices(array, 0, groups);
  if (ends.front() < 0 || ends.back() > rows || !std::is_sorted(ends.begin(), ends.end())) {
    throw BadValue{};
  }
  return ends;
}

}  // namespace qmoe
