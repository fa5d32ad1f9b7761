// Whether a model's Python objects are still those that a step was recorded with.
#include <algorithm>

#include "compiler.h"
#include "runtime.h"

namespace qmoe {
namespace {

// The weights have just pushed every object out of the caches, so each is fetched this early.
constexpr Index kAhead = 16;

void prefetch_object(const void* object, Index bytes) {
  for (Index i = 0; i <= bytes; i += 64) QMOE_PREFETCH(static_cast<const char*>(object) + i);
}

struct Expected {
  void *const *next, *const *end;
};

int differs(void* referent, void* expected) {
  auto& [next, end] = *static_cast<Expected*>(expected);
  return next == end || *next++ != referent;
}

// Only addresses are compared. Python itself would also touch each referent, to count it.
bool same_referents(const FingerprintArgs& a) {
  void* const* first = a.referents;
  for (Index i = 0; i < a.object_count; ++i) {
    prefetch_object(a.objects[std::min(i + kAhead, a.object_count - 1)].object, 64);
    const auto& [object, traverse, count] = a.objects[i];
    Expected expected{first, first + count};
    if (traverse(object, differs, &expected) || expected.next != expected.end) return false;
    first += count;
  }
  return true;
}

bool same_storage(const FingerprintArgs& a, const WatchedTensor& tensor) {
  void* found = a.get_attribute(tensor.object, a.impl_name);
  if (!found) return false;
  void* impl = a.as_pointer(found);
  a.release(found);
  if (impl != tensor.impl) return false;  // and the old one may be gone
  void* data;
  Index size;
  bool contiguous;
  return !a.data_ptr(&impl, &data) && data == tensor.data && !a.numel(&impl, &size) &&
         size == tensor.size && !a.is_contiguous(&impl, &contiguous) &&
         contiguous == bool(tensor.contiguous);
}

void fingerprint(const FingerprintArgs& a) {
  if (!same_referents(a)) throw BadValue{};
  for (Index i = 0; i < a.tensor_count; ++i) {
    const WatchedTensor& later = a.tensors[std::min(i + kAhead, a.tensor_count - 1)];
    prefetch_object(later.object, 0), prefetch_object(later.impl, 192);
    if (!same_storage(a, a.tensors[i])) throw BadValue{};
  }
}

}  // namespace

Status qmoe_fingerprint(const void* args) { return guarded(fingerprint, args); }

}  // namespace qmoe
