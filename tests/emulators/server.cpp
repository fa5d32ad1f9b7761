// Runs under qemu, and makes the kernel calls that ../emulation.py sends. Every number is 8 bytes.
//
//   request  the kernel's name, threads, the arrays, the struct, and (field, array) for each
//   pointer reply    the status, and the arrays as they are now
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <string>
#include <thread>
#include <vector>

#include "api.h"

using qmoe::Index;

namespace {

Index threads = 1;

void receive(void* to, Index bytes) {
  if (Index(std::fread(to, 1, bytes, stdin)) != bytes) std::exit(0);
}

Index number() {
  Index value;
  receive(&value, sizeof value);
  return value;
}

// It ends where a forbidden page begins, so a kernel that goes past the end crashes.
struct Guarded {
  Index bytes = number(), page = getpagesize(), room = (bytes + page - 1) / page * page;
  char* pages = static_cast<char*>(
      mmap(nullptr, room + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  char* data = pages + room - bytes;

  Guarded() {
    mprotect(pages + room, page, PROT_NONE);
    receive(data, bytes);
  }
  ~Guarded() { munmap(pages, room + page); }
};

std::int32_t parallel_for(Index begin, Index end, Index, void (*run)(Index, Index, void*),
                          void* context) {
  std::vector<std::thread> others;
  for (Index i = begin + 1; i < end; ++i) others.emplace_back(run, i, i + 1, context);
  run(begin, begin + 1, context);
  for (std::thread& other : others) other.join();
  return 0;
}

std::int32_t thread_count(std::uint32_t* count) {
  *count = threads;
  return 0;
}

}  // namespace

int main(int, char** arguments) {
  void* library = dlopen(arguments[1], RTLD_NOW);
  if (!library) return std::fprintf(stderr, "%s\n", dlerror());
  reinterpret_cast<decltype(&qmoe::qmoe_use_pool)>(dlsym(library, "qmoe_use_pool"))(parallel_for,
                                                                                    thread_count);
  while (true) {
    Guarded name;
    threads = number();
    std::vector<Guarded> arrays(number());
    Guarded fields;
    for (Index pointers = number(); pointers > 0; --pointers) {
      Index field = number();
      reinterpret_cast<char**>(fields.data)[field] = arrays[number()].data;
    }
    void* kernel = dlsym(library, std::string(name.data, name.bytes).c_str());
    Index status = Index(reinterpret_cast<decltype(&qmoe::qmoe_linear)>(kernel)(fields.data));
    std::fwrite(&status, sizeof status, 1, stdout);
    for (const Guarded& array : arrays) std::fwrite(array.data, 1, array.bytes, stdout);
    std::fflush(stdout);
  }
}
