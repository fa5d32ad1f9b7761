// Playing a tape on a team of threads.
#include <algorithm>
#include <chrono>
#include <thread>
#include <vector>

#include "loops.h"
#include "pool.h"

namespace qmoe {
namespace {

// Fetches the weights of a thread's next dense task, so that memory works while the thread waits.
// On two Zen 3 cores that takes 2-3% off a layer of Granite.
class Prefetcher {
 public:
  Prefetcher(const Pool& pool, Index thread) : pool_(pool), thread_(thread) {}

  // A few more lines, for a call from `next_call` on. Returns false if there were none.
  bool step(Index next_call) {
    if (call_ < next_call) {
      call_ = pool_.tape.next_dense(next_call);
      codes_ = pool_.tape.codes_of_task(call_, thread_, pool_.threads);
      done_ = 0;
    }
    if (done_ >= std::min(codes_.count, kMost) / kMostStreams) return false;
    // The start of each run that the task will read side by side. Fetching only the first run gains
    // two thirds as much.
    for (Index run = 0; run < kMostStreams; ++run) {
      Index from = codes_.count / kMostStreams * run + done_;
      simd::prefetch_range(codes_.data, from, from + kStep);
    }
    done_ += kStep;
    return true;
  }

 private:
  static constexpr Index kMost = 1 << 19;  // bytes, which a small L2 holds
  static constexpr Index kStep = 2 * simd::kCacheLine;

  const Pool& pool_;
  const Index thread_;
  Index call_ = -1, done_ = 0;
  Bytes codes_{};
};

// Spins through any wait that a step has when each thread has a core. After that it yields, which
// lets the awaited thread run when there are more threads than free cores.
template <class Condition>
void wait_until(const Condition& condition, Prefetcher& prefetcher, Index next_call) {
  do {
    if (condition()) return;
  } while (prefetcher.step(next_call));

  using Clock = std::chrono::steady_clock;  // since a pause takes from 1 to 140 cycles
  for (auto end = Clock::now() + std::chrono::microseconds(100); Clock::now() < end;) {
    for (int spins = 0; spins < 64; ++spins) {
      if (condition()) return;
      QMOE_PAUSE();
    }
  }
  while (!condition()) std::this_thread::yield();
}

// Thread i is offered task i of each loop, on a cache line that only it and the leader touch, and
// tasks beyond those come from the queue. The leader never waits for a helper to arrive: when it
// has nothing else to do, it takes an offer back.
class Team final : public Pool {
 public:
  explicit Team(const void* calls) : Pool(calls, thread_count()), seats_(threads) {}

  void share(Queue& queue) override {
    Index seated = std::min(queue.tasks, threads);
    queue.next.store(seated, std::memory_order_relaxed);
    for (Index i = 1; i < seated; ++i) {
      seats_[i].queue = &queue, seats_[i].next_call = next_call_;
      seats_[i].state.store(State::offered, std::memory_order_release);
    }
    work(queue, 0);
    for (Index i = 1; i < seated; ++i) {
      if (seats_[i].take(State::idle)) queue.run(i);
    }
    for (Index i = 1; i < seated; ++i) {
      wait_until([&] { return seats_[i].state == State::idle; }, leaders_, next_call_);
    }
  }

  void help(Index thread) {
    Seat& seat = seats_[thread];
    Prefetcher prefetcher(*this, thread);
    for (Index next_call = 0; seat.state != State::dismissed;) {
      wait_until([&] { return seat.state != State::idle; }, prefetcher, next_call);
      if (!seat.take(State::busy)) continue;
      next_call = seat.next_call;
      work(*seat.queue, thread);
      seat.state.store(State::idle, std::memory_order_release);
    }
  }

  void dismiss() {
    for (Seat& seat : seats_) seat.state.store(State::dismissed, std::memory_order_release);
  }

 private:
  enum class State { idle, offered, busy, dismissed };

  struct alignas(kApart) Seat {
    std::atomic<State> state{State::idle};
    Queue* queue = nullptr;
    Index next_call = 0;

    // Of the helper and the leader, only one gets an offer.
    bool take(State then) {
      State offered = State::offered;
      return state == offered && state.compare_exchange_strong(offered, then);
    }
  };

  void work(Queue& queue, Index thread) const {
    queue.run(thread);
    if (queue.tasks > threads) queue.drain();
  }

  std::vector<Seat> seats_;
  Prefetcher leaders_{*this, 0};
};

// One thread makes the calls while the others stand by for their tasks, so each of a step's
// parallel loops costs a few cache misses, instead of a fork and a join.
Status replay(const void* calls) {
  Team team(calls);
  Status status = Status::failed;
  // Tasks are taken in order, so there is a leader before anyone waits for one.
  parallel(team.threads, kWorthWaking, [&](Index thread) {
    if (thread > 0) return team.help(thread);
    status = team.play();
    team.dismiss();
  });
  return status;
}

}  // namespace

Status qmoe_replay(const void* calls) {
  Status played = Status::failed, status = status_of([&] { played = replay(calls); });
  return status == Status::ok ? played : status;
}

}  // namespace qmoe
