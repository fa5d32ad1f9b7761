#include "runtime.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <stdexcept>

namespace qmoe {
namespace {

ParallelFor pool_run = nullptr;
ThreadCount pool_size = nullptr;

struct Queue {
  Index tasks;
  void (*run)(const void*, Index);
  const void* context;
  std::atomic<Index> next{0};
  std::atomic<bool> failed{false};
  std::exception_ptr error{};
};

// Threads take tasks from a shared counter, so a slow core or a busy expert delays nobody.
void drain(Index, Index, void* shared) {
  Queue& queue = *static_cast<Queue*>(shared);
  try {
    for (Index i; (i = queue.next.fetch_add(1, std::memory_order_relaxed)) < queue.tasks;) {
      queue.run(queue.context, i);
    }
  } catch (...) {
    if (!queue.failed.exchange(true)) queue.error = std::current_exception();
  }
}

}  // namespace

Index thread_count() {
  std::uint32_t count = 1;
  pool_size(&count);
  return std::max<Index>(count, 1);
}

void run_on_pool(Index tasks, void (*run)(const void*, Index), const void* context) {
  Queue queue{tasks, run, context};
  if (pool_run(0, std::min(tasks, thread_count()), 1, drain, &queue) != 0) {
    throw std::runtime_error("torch_parallel_for failed");
  }
  if (queue.error) std::rethrow_exception(queue.error);
}

Status qmoe_replay(const void* packed) {
  Index count;
  std::memcpy(&count, packed, sizeof count);
  const char* calls = static_cast<const char*>(packed) + sizeof count;
  for (Index i = 0; i < count; ++i) {
    Call call;
    std::memcpy(&call, calls + i * sizeof call, sizeof call);
    if (Status status = call.kernel(call.args); status != Status::ok) return status;
  }
  return Status::ok;
}

std::uint32_t qmoe_api_checksum() { return QMOE_API_CHECKSUM; }

void qmoe_use_pool(ParallelFor run, ThreadCount size) {
  pool_run = run;
  pool_size = size;
}

}  // namespace qmoe
