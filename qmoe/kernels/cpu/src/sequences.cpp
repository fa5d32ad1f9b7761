#include "sequences.h"

namespace qmoe {
namespace {

struct Run {
  Index first, count;
};

// Each sequence has `room` rows to itself, or all are packed into `rows` if that is negative.
std::vector<Run> read_runs(Array lengths, Index batch, Index room, Index rows) {
  std::vector<Index> given =
      lengths.data ? read_indices(lengths, 0, batch) : std::vector(batch, room);
  std::vector<Run> runs;
  for (Index b = 0; b < batch; ++b) {
    Index least = room < 0 && b > 0 ? given[b - 1] : 0;
    if (given[b] < least || given[b] > (room < 0 ? rows : room)) throw BadValue{};
    runs.push_back({room < 0 ? least : b * room, given[b] - least});
  }
  return runs;
}

}  // namespace

std::vector<Sequence> read_sequences(const SequenceLayout& l) {
  bool paged = l.table_width >= 0;
  auto queries = read_runs(l.query_lengths, l.batch, l.query_stride, l.query_rows);
  auto keys =
      read_runs(l.key_lengths, l.batch, l.key_stride * (paged ? l.table_width : 1), l.key_rows);
  std::vector<Sequence> sequences;
  for (Index b = 0; b < l.batch; ++b) {
    Index used = paged ? ceil_div(keys[b].count, l.key_stride) : 0;
    std::vector<Index> blocks = read_indices(l.block_table, b * l.table_width, used);
    for (Index block : blocks) {
      if (block < 0 || block >= l.key_rows / l.key_stride) throw BadValue{};
    }
    sequences.push_back({queries[b].first, queries[b].count, keys[b].first, keys[b].count,
                         l.causal != 0, l.key_stride, std::move(blocks)});
  }
  return sequences;
}

}  // namespace qmoe
