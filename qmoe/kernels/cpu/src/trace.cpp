// Timing a tape's tasks, from which a benchmark works out what more threads could gain.
#include <chrono>

#include "pool.h"

namespace qmoe {
namespace {

class Trace final : public Pool {
 public:
  explicit Trace(const TraceArgs& args) : Pool(args.calls, args.threads), a_(args) {}

  void share(Queue& queue) override {
    end_span(0);
    ++loop_;
    for (Index i = 0; i < queue.tasks; ++i) {
      queue.run(i);
      end_span(loop_);
    }
  }

  bool overflowed() const { return count_ > a_.room; }

 private:
  using Clock = std::chrono::steady_clock;

  void after_call() override {
    end_span(0);
    call_ = next_call_, loop_ = 0;
  }

  void end_span(Index loop) {
    Clock::time_point now = Clock::now();
    Index span[] = {call_, loop, std::chrono::nanoseconds(now - start_).count()};
    if (count_ < a_.room) {
      std::memcpy(static_cast<char*>(a_.spans.data) + count_ * sizeof span, span, sizeof span);
    }
    ++count_, start_ = now;
  }

  const TraceArgs& a_;
  Index count_ = 0, call_ = 0, loop_ = 0;
  Clock::time_point start_ = Clock::now();
};

}  // namespace

Status qmoe_trace(const void* packed) {
  TraceArgs args = unpacked<TraceArgs>(packed);
  Trace trace(args);
  Status status = trace.play();
  return status == Status::ok && trace.overflowed() ? Status::out_of_memory : status;
}

}  // namespace qmoe
