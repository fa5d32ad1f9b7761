// A tape's calls, and what a thread can learn by looking ahead among them.
#pragma once

#include "runtime.h"

namespace qmoe {

struct Bytes {
  const void* data;
  Index count;
};

// A view of what qmoe_replay takes.
class Tape {
 public:
  explicit Tape(const void* packed) : packed_(static_cast<const char*>(packed)) {}

  Index size() const { return unpacked<Index>(packed_); }

  // Makes call `next`, and any that can share its loop, having first moved `next` past them.
  Status advance(Index& next) const;

  // The first call from `from` on whose weights do not depend on the token, or size().
  Index next_dense(Index from) const;

  // The codes that such a call's task of this number begins with, if it has one.
  Bytes codes_of_task(Index call, Index task, Index threads) const;

 private:
  static constexpr Index kMostJoined = 4;

  Call operator[](Index i) const {
    return unpacked<Call>(packed_ + sizeof(Index) + i * sizeof(Call));
  }

  // Unpacks the run of linear maps that starts at this call and can share a loop.
  Index join(Index call, LinearArgs (&maps)[kMostJoined]) const;

  const char* const packed_;
};

}  // namespace qmoe
