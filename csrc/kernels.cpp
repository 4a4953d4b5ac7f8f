#include "kernels.h"

#include <stdexcept>

namespace outrider {

std::vector<RowGroup> group_rows(int rows) {
  std::vector<RowGroup> groups;
  for (int left = (rows + kRowsAtOnce - 1) / kRowsAtOnce, first = 0; left > 0; --left) {
    groups.push_back({first, (rows - first) / left});
    first += groups.back().size;
  }
  return groups;
}

std::vector<const Kernels*> usable_kernels() {
  std::vector<const Kernels*> sets;
#ifdef OUTRIDER_X86
  // Every processor with these two also has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    sets.push_back(&kAvx2Kernels);
  }
#endif
  sets.push_back(&kPortableKernels);
  return sets;
}

const Kernels& find_kernels(const std::string& name) {
  for (const Kernels* set : usable_kernels()) {
    if (name == set->name) return *set;
  }
  throw std::invalid_argument("this processor has no kernel set named " + name);
}

}  // namespace outrider
