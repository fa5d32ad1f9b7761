// What runs the tasks of a parallel loop while a tape is played.
#pragma once

#include <atomic>
#include <exception>

#include "runtime.h"

namespace qmoe {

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

// Stands in for torch's pool.
class Pool {
 public:
  const Index threads;

  // Makes the calls that qmoe_replay takes, and gets their loops.
  Status play(const void* calls);

  // Returns when all the tasks have run.
  virtual void share(Queue& queue) = 0;

 protected:
  explicit Pool(Index count) : threads(count) {}
  ~Pool() = default;

  virtual void after_call() {}
};

}  // namespace qmoe
