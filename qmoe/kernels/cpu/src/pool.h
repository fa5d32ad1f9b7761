// What runs the tasks of a parallel loop while a tape is played.
#pragma once

#include <atomic>
#include <exception>

#include "tape.h"

namespace qmoe {

// What one thread writes lies this far from what others use. Processors fetch lines in pairs.
constexpr std::size_t kApart = 128;

// Threads take tasks from a shared counter, so a slow core or a busy expert delays nobody.
struct Queue {
  Index tasks;
  void (*task)(const void*, Index);
  const void* context;
  std::atomic<bool> failed{false};
  std::exception_ptr error{};
  alignas(kApart) std::atomic<Index> next{0};

  void run(Index i) noexcept {
    try {
      task(context, i);
    } catch (...) {
      if (!failed.exchange(true)) error = std::current_exception();
    }
  }

  void drain() noexcept {
    for (Index i; (i = next.fetch_add(1, std::memory_order_relaxed)) < tasks;) run(i);
  }
};

// Stands in for torch's pool.
class Pool {
 public:
  const Tape tape;
  const Index threads;

  // Makes the tape's calls, and gets their loops.
  Status play();

  // Returns when all the tasks have run.
  virtual void share(Queue& queue) = 0;

 protected:
  Pool(const void* calls, Index count) : tape(calls), threads(count) {}
  ~Pool() = default;

  virtual void after_call() {}

  alignas(kApart) Index next_call_ = 0;  // the first that has not begun
};

}  // namespace qmoe
