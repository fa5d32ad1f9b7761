// A token as int8 codes, laid out for one kind of Products.
#pragma once

#include "products.h"
#include "weights.h"

namespace qmoe {

// Padding has zero codes, so whatever weights it meets add nothing.
template <class Kind>
struct IntegerToken {
  Byte* codes;
  float* scales;         // one per block
  float* sums;           // of the dequantized activations in each group, for weight offsets
  std::int32_t* unbias;  // minus the excess of each block

  IntegerToken() = default;
  IntegerToken(Byte* p, Index blocks)
      : codes(p),
        scales(reinterpret_cast<float*>(p + blocks * kBlock * Kind::kCodeBytes)),
        sums(scales + blocks),
        unbias(reinterpret_cast<std::int32_t*>(sums + blocks)) {}

  static Index bytes(Index blocks) { return blocks * (kBlock * Kind::kCodeBytes + 3 * 4); }

  // With a given scale, x holds codes already.
  static void prepare(const Weight& w, const float* x, const float* given_scale, Byte* out) {
    using namespace simd;
    Index blocks = padded_blocks(w);
    IntegerToken token(out, blocks);
    bool per_token = w.activations == Activations::int8_per_token;
    Floats largest = splat(per_token ? largest_magnitude(x, blocks * kBlock) : 0);
    for (Index b = 0; b < blocks; b += kLanes, x += kSpan) {
      Floats each[kLanes], excess[kLanes];
      if (!per_token) {
        for (int i = 0; i < kLanes; ++i) each[i] = largest_magnitudes(x + i * kBlock, kBlock);
        largest = reduce_each<max_magnitude>(each);
      }
      DynamicScales rounding(given_scale ? splat(127) : largest);  // 127 leaves codes as they are
      std::int8_t codes[kSpan];
      for (int i = 0; i < kLanes; ++i) {
        Floats total = splat(0), extra = splat(0);
        QMOE_UNROLL for (Index at = 0; at < kBlock; at += kLanes) {
          Floats q = rounding.codes(x + i * kBlock + at, i);
          store_int8(codes + i * kBlock + at, to_ints(q));
          total = add(total, q), extra = sub(extra, Kind::excess(q));
        }
        each[i] = total, excess[i] = extra;
      }
      Kind::arrange(codes, token.codes + b * kBlock * Kind::kCodeBytes);
      Floats scales = given_scale ? splat(*given_scale) : load(rounding.scale);
      store(token.scales + b, scales);
      if (w.offset.data) store(token.sums + b, mul(reduce_each<add>(each), scales));
      store(token.unbias + b, to_ints(reduce_each<add>(excess)));
    }
    sum_by_group(w, token.sums);
  }
};

}  // namespace qmoe
