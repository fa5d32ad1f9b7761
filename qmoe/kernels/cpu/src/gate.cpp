// The gates of a dense SwiGLU network and of a shared expert.
#include "arrays.h"
#include "vector_math.h"

namespace qmoe {
namespace {

void gate(const GateArgs& a) {
  using namespace simd;
  Index padded = round_up(a.width, kLanes);
  for_each_row(a.rows, 2 * padded, [&](Index row, float* x) {
    float* gates = x + padded;
    read(a.x, row * a.width, a.width, x);
    if (a.per_row) {
      Floats share = times_sigmoid(splat(1), splat(read_one(a.gate, row)));
      for (Index i = 0; i < padded; i += kLanes) store(x + i, mul(load(x + i), share));
    } else {
      read(a.gate, row * a.width, a.width, gates);
      for (Index i = 0; i < padded; i += kLanes) {
        store(x + i, mul(load(x + i), times_sigmoid(load(gates + i), load(gates + i))));
      }
    }
    write(a.out, row * a.width, a.width, x);
  });
}

}  // namespace

Status qmoe_gate(const void* args) { return guarded(gate, args); }

}  // namespace qmoe
