#include "kernels/kernels.h"

#include <stdexcept>
#if defined(OUTRIDER_X86)
#include <cpuid.h>
#elif defined(OUTRIDER_ARM) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace outrider {

std::vector<RowGroup> group_rows(int rows, int largest) {
  std::vector<RowGroup> groups;
  for (int left = (rows + largest - 1) / largest, first = 0; left > 0; --left) {
    groups.push_back({first, (rows - first) / left});
    first += groups.back().size;
  }
  return groups;
}

std::vector<const Kernels*> usable_kernels() {
  std::vector<const Kernels*> sets;
#if defined(OUTRIDER_X86)
  // Every processor with these two also has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512vl") &&
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq")) {
      sets.push_back(&kAvx512Kernels);
    }
    sets.push_back(&kAvx2Kernels);
    // This set has only been compiled, never run, so it is used only if it is named.
    unsigned features, other;
    if (__get_cpuid_count(7, 1, &features, &other, &other, &other) && features & 1 << 4) {
      sets.push_back(&kAvxVnniKernels);
    }
  }
#elif defined(OUTRIDER_ARM) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) sets.push_back(&kNeonKernels);
#elif defined(OUTRIDER_ARM) && defined(__APPLE__)
  sets.push_back(&kNeonKernels);  // every Mac with an Arm processor has the dot product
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
