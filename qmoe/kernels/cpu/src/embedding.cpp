// Looking up rows of a quantized table.
#include "dequantizer.h"

namespace qmoe {
namespace {

void embedding(const EmbeddingArgs& a) {
  std::vector<Index> ids = read_indices(a.ids, 0, a.count);
  for (Index id : ids) {
    if (id < 0 || id >= a.weight.n) throw BadValue{};
  }
  for_each_row(a.count, round_up(a.weight.k, kLanes), [&](Index i, float* row) {
    dequantize(a.weight, {ids[i], 1, 0, a.weight.k}, row, 0);
    write(a.out, i * a.weight.k, a.weight.k, row);
  });
}

}  // namespace

Status qmoe_embedding(const void* args) { return guarded(embedding, args); }

}  // namespace qmoe
