// Finding each sequence's queries and keys, whether they are padded, packed or paged.
#pragma once

#include "arrays.h"

namespace qmoe {

struct Sequence {
  Index first_query, queries, first_key, keys;
  bool causal;
  Index block_size;
  std::vector<Index> blocks;  // empty unless the keys are paged

  Index key_row(Index j) const {
    return blocks.empty() ? first_key + j : blocks[j / block_size] * block_size + j % block_size;
  }

  // How many keys from j on lie in consecutive rows, at most.
  Index adjacent(Index j) const { return blocks.empty() ? keys - j : block_size - j % block_size; }

  // How many keys query i sees. Causal queries stand at the end of the sequence.
  Index visible(Index i) const {
    return causal ? std::max<Index>(i + 1 + keys - queries, 0) : keys;
  }
};

// Throws BadValue unless every row that a sequence names exists.
std::vector<Sequence> read_sequences(const SequenceLayout& layout);

}  // namespace qmoe
