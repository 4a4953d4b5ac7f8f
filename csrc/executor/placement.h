// Keeping threads and their memory on the same node. All of it is advice that the system may
// refuse.
#pragma once

#include <cstddef>
#include <vector>

namespace outrider {

struct MemoryNode {
  int number;
  std::vector<int> cpus;  // those that we may use
};

void pin_this_thread(const MemoryNode& node);
void move_to_node(const void* data, size_t bytes, const MemoryNode& node);

}  // namespace outrider
