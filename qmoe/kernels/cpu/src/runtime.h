// Threads, scratch memory and the boundary where exceptions become a Status.
#pragma once

#include <cstddef>
#include <cstring>
#include <memory>
#include <new>

#include "api.h"

namespace qmoe {

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

struct BadValue {};

// What Python packed may be unaligned.
template <class Struct>
Struct unpacked(const void* packed) {
  Struct copy;
  std::memcpy(&copy, packed, sizeof copy);
  return copy;
}

template <class Work>
Status status_of(const Work& work) {
  try {
    work();
    return Status::ok;
  } catch (const BadValue&) {
    return Status::bad_value;
  } catch (const std::bad_alloc&) {
    return Status::out_of_memory;
  } catch (...) {
    return Status::failed;
  }
}

// Runs a kernel on the struct that Python packed.
template <class Args>
Status guarded(void (*kernel)(const Args&), const void* packed) {
  return status_of([&] { kernel(unpacked<Args>(packed)); });
}

Index thread_count();
void run_on_pool(Index tasks, void (*run)(const void*, Index), const void* context);

constexpr Index kWorthWaking = 1 << 15;  // elements; a trip through the pool costs microseconds

// Calls task(0) ... task(tasks - 1). `work` is about how many elements all of them touch.
template <class Task>
void parallel(Index tasks, Index work, const Task& task) {
  if (tasks < 2 || work < kWorthWaking) {
    for (Index i = 0; i < tasks; ++i) task(i);
    return;
  }
  run_on_pool(tasks, [](const void* f, Index i) { (*static_cast<const Task*>(f))(i); }, &task);
}

// Uninitialized memory that is kept between calls, which spares each call its page faults. Declare
// it thread_local, and hand other threads the pointer: to them the name means their own copy.
template <class T>
class Scratch {
 public:
  T* get(Index count) {
    if (count > size_ || kExact) {
      size_ = 0;
      data_.reset();
      data_.reset(static_cast<T*>(::operator new(count * sizeof(T), kCacheLine)));
      size_ = count;
    }
    return data_.get();
  }

 private:
#ifdef __SANITIZE_ADDRESS__
  static constexpr bool kExact = true;  // spare room would hide an overrun from the sanitizer
#else
  static constexpr bool kExact = false;
#endif
  static constexpr std::align_val_t kCacheLine{64};
  struct Free {
    void operator()(T* p) const { ::operator delete(p, kCacheLine); }
  };
  std::unique_ptr<T, Free> data_;
  Index size_ = -1;
};

}  // namespace qmoe
