#include "runtime.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <stdexcept>
#include <thread>

#include "compiler.h"

namespace qmoe {
namespace {

ParallelFor pool_run = nullptr;
ThreadCount pool_size = nullptr;

// Threads take tasks from a shared counter, so a slow core or a busy expert delays nobody.
struct Queue {
  Index tasks;
  void (*run)(const void*, Index);
  const void* context;
  std::atomic<Index> next{0};
  std::atomic<bool> failed{false};
  std::exception_ptr error{};

  void drain() noexcept {
    try {
      for (Index i; (i = next.fetch_add(1, std::memory_order_relaxed)) < tasks;) run(context, i);
    } catch (...) {
      if (!failed.exchange(true)) error = std::current_exception();
    }
  }
};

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
class Team {
 public:
  void share(Queue& queue) {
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

thread_local Team* led_team = nullptr;

Status run_calls(const char* packed) {
  Index count;
  std::memcpy(&count, packed, sizeof count);
  for (Index i = 0; i < count; ++i) {
    Call call;
    std::memcpy(&call, packed + sizeof count + i * sizeof call, sizeof call);
    if (Status status = call.kernel(call.args); status != Status::ok) return status;
  }
  return Status::ok;
}

}  // namespace

Index thread_count() {
  std::uint32_t count = 1;
  pool_size(&count);
  return std::max<Index>(count, 1);
}

void run_on_pool(Index tasks, void (*run)(const void*, Index), const void* context) {
  Queue queue{tasks, run, context};
  auto drain = [](Index, Index, void* shared) { static_cast<Queue*>(shared)->drain(); };
  if (led_team) {
    led_team->share(queue);
  } else if (pool_run(0, std::min(tasks, thread_count()), 1, drain, &queue) != 0) {
    throw std::runtime_error("torch_parallel_for failed");
  }
  if (queue.error) std::rethrow_exception(queue.error);
}

// One thread makes the calls while the others stand by for their tasks, so a step's two hundred
// parallel loops cost a few cache misses each, instead of a fork and a join.
Status qmoe_replay(const void* packed) {
  Team team;
  Status status = Status::failed;
  // Tasks are taken in order, so there is a leader before anyone waits for one.
  auto play_role = [&](Index task) {
    if (task > 0) return team.help();
    led_team = &team;
    status = run_calls(static_cast<const char*>(packed));
    led_team = nullptr;
    team.dismiss();
  };
  try {
    parallel(thread_count(), kWorthWaking, play_role);
  } catch (...) {
    return Status::failed;
  }
  return status;
}

std::uint32_t qmoe_api_checksum() { return QMOE_API_CHECKSUM; }

void qmoe_use_pool(ParallelFor run, ThreadCount size) {
  pool_run = run;
  pool_size = size;
}

}  // namespace qmoe
