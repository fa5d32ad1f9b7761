// Playing a tape on a team of threads.
#include <algorithm>
#include <thread>

#include "compiler.h"
#include "pool.h"

namespace qmoe {
namespace {

template <class Condition>
void wait_until(const Condition& condition) {
  // Yielding lets the awaited thread run when there are more threads than free cores.
  for (int spins = 0; !condition(); spins = std::min(spins + 1, 1000)) {
    if (spins < 1000) {
      QMOE_PAUSE();
    } else {
      std::this_thread::yield();
    }
  }
}

// The leader never waits for a helper to arrive, only for those that took tasks to finish them.
class Team final : public Pool {
 public:
  Team() : Pool(thread_count()) {}

  void share(Queue& queue) override {
    queue_ = &queue;
    ++round_;
    queue.drain();
    queue_ = nullptr;
    wait_until([this] { return busy_ == 0; });
  }

  void help() {
    for (Index seen = 0; seen != kDismissed;) {
      wait_until([&] { return round_ != seen; });
      seen = round_;
      ++busy_;  // before reading queue_, so that the leader keeps the queue alive
      if (Queue* queue = queue_) queue->drain();
      --busy_;
    }
  }

  void dismiss() { round_ = kDismissed; }

 private:
  static constexpr Index kDismissed = -1;
  std::atomic<Queue*> queue_{nullptr};
  std::atomic<Index> round_{0}, busy_{0};
};

}  // namespace

// One thread makes the calls while the others stand by for their tasks, so a step's two hundred
// parallel loops cost a few cache misses each, instead of a fork and a join.
Status qmoe_replay(const void* packed) {
  Team team;
  Status status = Status::failed;
  // Tasks are taken in order, so there is a leader before anyone waits for one.
  auto play_role = [&](Index task) {
    if (task > 0) return team.help();
    status = team.play(packed);
    team.dismiss();
  };
  try {
    parallel(team.threads, kWorthWaking, play_role);
  } catch (...) {
    return Status::failed;
  }
  return status;
}

}  // namespace qmoe
