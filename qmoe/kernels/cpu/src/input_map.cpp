#include "input_map.h"

namespace qmoe {
namespace {

void map_input(const MapArgs& a) {
  Index padded = round_up(a.k, kLanes);
  for_each_row(a.rows, padded, [&](Index i, float* row) {
    read_mapped(a.x, i, a.k, a.map, 0, row, padded);
    write(a.out, i * a.k, a.k, row);
  });
}

}  // namespace

void read_mapped(Array x, Index row, Index k, const InputMap& map, Index part, float* to,
                 Index padded) {
  using namespace simd;
  if (map.order.data) {
    thread_local Scratch<float> scratch;
    float* natural = scratch.get(round_up(k, kLanes));
    read(x, row * k, k, natural);
    const Byte* order = static_cast<const Byte*>(map.order.data) + 4 * part * k;
    for (Index i = 0; i < k; ++i) {
      std::uint32_t channel;  // a negative one is then too large
      std::memcpy(&channel, order + 4 * i, 4);
      if (channel >= k) throw BadValue{};
      to[i] = natural[channel];
    }
  } else {
    read(x, row * k, k, to);
  }
  if (map.scale.data) {
    Floats scale = splat(read_one(map.scale, part)), offset = splat(read_one(map.offset, part));
    for (Index i = 0; i < k; i += kLanes) {
      Floats value = keep_first(load(to + i), k - i);
      Floats code = simd::round(add(simd::div(value, scale), offset));
      code = min(splat(127), max(splat(-128), code));
      // The difference is zero, but turns infinity into NaN, as dynamic rounding does.
      store(to + i, simd::fma(sub(code, offset), scale, sub(value, value)));
    }
  }
  std::fill(to + k, to + padded, 0.0f);
}

Status qmoe_map_input(const void* args) { return guarded(map_input, args); }

}  // namespace qmoe
