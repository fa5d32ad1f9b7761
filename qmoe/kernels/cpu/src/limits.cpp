// The machine's two limits, for benchmarks to hold the kernels against.
#include "arrays.h"
#include "vector_math.h"

namespace qmoe {
namespace {

using namespace simd;

template <int Runs>
Ints read_runs(const Byte* from, Index bytes, Index ahead) {
  Ints sums[Runs] = {};
  Index run = bytes / Runs / kCacheLine * kCacheLine;
  for (Index i = 0; i < run; i += kCacheLine) {
    QMOE_UNROLL for (int r = 0; r < Runs; ++r) {
      if (ahead) prefetch(from, r * run + i + ahead);
      QMOE_UNROLL for (Index j = 0; j < kCacheLine; j += kVectorBytes) {
        sums[r] = add(sums[r], load_ints(from + r * run + i + j));
      }
    }
  }
  for (int r = 1; r < Runs; ++r) sums[0] = add(sums[0], sums[r]);
  return sums[0];
}

// From registers alone. A long step hides the copies that GCC makes around a loop of VNNI.
template <Ints (*dot)(Ints, Ints, Ints)>
Ints multiply(Ints w, Index products) {
  constexpr int kSums = 12, kRepeats = 8;
  Ints sums[kSums] = {}, x = w;
  for (Index done = 0; done < products; done += kRepeats * kSums * kVectorBytes) {
    QMOE_UNROLL for (int i = 0; i < kRepeats; ++i) {
      QMOE_UNROLL for (Ints& sum : sums) sum = dot(sum, w, x = as_ints(pinned(as_floats(x))));
    }
  }
  for (int i = 1; i < kSums; ++i) sums[0] = add(sums[0], sums[i]);
  return sums[0];
}

// The sums stay zero, since a subnormal on the way would slow the processor down.
Ints multiply_floats(Ints, Index products) {
  constexpr int kSums = 12;
  Floats sums[kSums] = {}, w = pinned(splat(0));
  for (Index done = 0; done < products; done += kSums * kLanes) {
    QMOE_UNROLL for (Floats& sum : sums) sum = pinned(simd::fma(w, w, pinned(sum)));
  }
  for (int i = 1; i < kSums; ++i) sums[0] = add(sums[0], sums[i]);
  return as_ints(sums[0]);
}

void limit(const LimitArgs& a) {
  Index threads = thread_count(), share = a.count / threads;
  parallel(threads, kWorthWaking, [&](Index task) {
    auto read = a.runs == 8   ? read_runs<8>
                : a.runs == 4 ? read_runs<4>
                : a.runs == 2 ? read_runs<2>
                              : read_runs<1>;
    auto products = a.bits == 4   ? multiply<dot_nibbles>
                    : a.bits == 8 ? multiply<dot_int8>
                                  : multiply_floats;
    Ints result = a.memory.data
                      ? read(static_cast<const Byte*>(a.memory.data) + task * share, share, a.ahead)
                      : products(splat_int(std::int32_t(task)), share);
    [[maybe_unused]] volatile float used = reduce<max>(as_floats(result));
  });
}

}  // namespace

Status qmoe_limit(const void* args) { return guarded(limit, args); }

}  // namespace qmoe
