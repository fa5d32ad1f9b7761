#include "paging.h"

#ifdef __linux__
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "weights.h"
#endif

namespace qmoe {

#ifdef __linux__
namespace {

constexpr Index kPassesPerLook = 8;  // a look is a system call
constexpr Index kQuietLooks = 16;    // without a read, after which the paging has ended
// Linux cuts a request down to the disk's readahead, which by default is this.
constexpr std::uintptr_t kRequest = 128 << 10;

// Part i of an array whose parts have so many bytes.
void request(Array array, Index i, Index bytes) {
  static const std::uintptr_t page = sysconf(_SC_PAGESIZE);
  std::uintptr_t start = reinterpret_cast<std::uintptr_t>(array.data) + i * bytes;
  for (std::uintptr_t at = start / page * page, end = start + bytes; at < end; at += kRequest) {
    madvise(reinterpret_cast<void*>(at), std::min(kRequest, end - at), MADV_WILLNEED);
  }
}

}  // namespace

bool is_paging() {
  thread_local Index passes = 0, looks_left = 0;
  thread_local rusage before{};
  if (rusage now; passes++ % kPassesPerLook == 0 && getrusage(RUSAGE_SELF, &now) == 0) {
    // Pages that were requested do not fault, but still count as blocks.
    bool faulted = passes > 1 && now.ru_majflt != before.ru_majflt;
    bool goes_on = looks_left > 0 && now.ru_inblock != before.ru_inblock;
    looks_left = faulted || goes_on ? kQuietLooks : std::max<Index>(looks_left - 1, 0);
    before = now;
  }
  return looks_left > 0;
}

void page_in(const Weight& w, Index matrix) {
  request(w.codes, matrix, w.n * bytes_per_row(w));
  for (Array array : {w.scale, w.offset}) {
    if (!array.data) continue;
    request(array, matrix, bytes_of(array.dtype, ceil_div(w.n, w.row_group) * groups_per_row(w)));
  }
  if (w.row_scale.data) request(w.row_scale, matrix, bytes_of(w.row_scale.dtype, w.n));
}

#else
bool is_paging() { return false; }
void page_in(const Weight&, Index) {}
#endif

}  // namespace qmoe
