#include <algorithm>
#include <stdexcept>

#include "pool.h"

namespace qmoe {
namespace {

ParallelFor torch_run = nullptr;
ThreadCount torch_threads = nullptr;
thread_local Pool* playing = nullptr;

}  // namespace

Status Pool::play() {
  Status status = Status::ok;
  playing = this;
  while (next_call_ < tape.size() && status == Status::ok) {
    status = tape.advance(next_call_);
    after_call();
  }
  playing = nullptr;
  return status;
}

Index thread_count() {
  if (playing) return playing->threads;
  std::uint32_t count = 1;
  torch_threads(&count);
  return std::max<Index>(count, 1);
}

void run_on_pool(Index tasks, void (*run)(const void*, Index), const void* context) {
  Queue queue{tasks, run, context};
  auto drain = [](Index, Index, void* shared) { static_cast<Queue*>(shared)->drain(); };
  if (playing) {
    playing->share(queue);
  } else if (torch_run(0, std::min(tasks, thread_count()), 1, drain, &queue) != 0) {
    throw std::runtime_error("torch_parallel_for failed");
  }
  if (queue.error) std::rethrow_exception(queue.error);
}

std::uint32_t qmoe_api_checksum() { return QMOE_API_CHECKSUM; }

void qmoe_use_pool(ParallelFor run, ThreadCount size) {
  torch_run = run;
  torch_threads = size;
}

}  // namespace qmoe
