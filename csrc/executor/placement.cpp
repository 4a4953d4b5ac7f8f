#include "executor/placement.h"

#ifdef __linux__
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdint>
#endif

namespace outrider {

#ifdef __linux__

void pin_this_thread(const MemoryNode& node) {
  cpu_set_t cpus;
  CPU_ZERO(&cpus);
  for (int cpu : node.cpus) CPU_SET(cpu, &cpus);  // which ignores a number that it cannot hold
  sched_setaffinity(0, sizeof cpus, &cpus);
}

// Pages that another process has mapped too stay where they are.
void move_to_node(const void* data, size_t bytes, const MemoryNode& node) {
  const uintptr_t size = sysconf(_SC_PAGESIZE), start = uintptr_t(data);
  std::vector<uintptr_t> pages;
  for (uintptr_t page = (start + size - 1) / size * size; page < start + bytes; page += size) {
    pages.push_back(page);
  }
  std::vector<int> targets(pages.size(), node.number), results(pages.size());
  syscall(SYS_move_pages, 0, pages.size(), pages.data(), targets.data(), results.data(), 0);
}

#else

void pin_this_thread(const MemoryNode&) {}
void move_to_node(const void*, size_t, const MemoryNode&) {}

#endif

}  // namespace outrider
