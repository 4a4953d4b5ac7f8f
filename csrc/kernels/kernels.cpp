#include "kernels/kernels.h"

#include <stdexcept>
#if defined(OUTRIDER_X86)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace outrider {
namespace {

[[maybe_unused]] Kernels with_product(Kernels set, const char* name,
                                      decltype(Kernels::multiply) multiply) {
  set.name = name;
  set.multiply = multiply;
  return set;
}

bool is_zen_5_or_later() {
#if defined(OUTRIDER_X86)
  unsigned signature, other;
  __builtin_cpu_init();  // as this runs while the library is loaded
  if (!__builtin_cpu_is("amd") || !__get_cpuid(1, &signature, &other, &other, &other)) return false;
  const unsigned family = (signature >> 8 & 0xf) + (signature >> 20 & 0xff);
  return family >= 0x1a;
#else
  return false;
#endif
}

#if defined(OUTRIDER_X86)

bool has_avx_vnni() {
  unsigned features, other;
  return __get_cpuid_count(7, 1, &features, &other, &other, &other) && features & 1 << 4;
}

// Linux gives a process the tile registers only if it asks, and may refuse.
bool may_use_amx() {
#ifdef __linux__
  constexpr unsigned kTilesAndInt8 = 3 << 24, kRequestPermission = 0x1023, kTileData = 18;
  unsigned features, other;
  return __get_cpuid_count(7, 0, &other, &other, &other, &features) &&
         (features & kTilesAndInt8) == kTilesAndInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

std::vector<Kernels> tuned_kernels() {
  // Every processor with these two also has F16C.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return {};
  std::vector<Kernels> sets;
  const bool has_avx512 = __builtin_cpu_supports("avx512vl") &&
                          __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq");
  if (has_avx512 && __builtin_cpu_supports("avx512vnni")) {
    sets.push_back(kAvx512Kernels);
    if (may_use_amx()) sets.push_back(with_product(kAvx512Kernels, "amx", multiply_with_amx));
  }
  if (has_avx512) sets.push_back(kAvx512BwKernels);
  if (has_avx_vnni()) sets.push_back(kAvxVnniKernels);
  sets.push_back(kAvx2Kernels);
  return sets;
}

#elif defined(OUTRIDER_ARM) && (defined(__linux__) || defined(__APPLE__))

#ifdef __linux__
bool has_dot_product() { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
bool has_i8mm() { return getauxval(AT_HWCAP2) & 1 << 13; }
#else
bool has_dot_product() { return true; }  // as every Mac with an Arm processor has
bool has_i8mm() {
  int present = 0;
  size_t size = sizeof present;
  return !sysctlbyname("hw.optional.arm.FEAT_I8MM", &present, &size, nullptr, 0) && present;
}
#endif

std::vector<Kernels> tuned_kernels() {
  if (!has_dot_product()) return {};
  std::vector<Kernels> sets{kNeonKernels};
  if (has_i8mm()) sets.push_back(with_product(kNeonKernels, "i8mm", multiply_with_i8mm));
  return sets;
}

#else

std::vector<Kernels> tuned_kernels() { return {}; }

#endif

}  // namespace

const bool kDeepFirstLevel = is_zen_5_or_later();

const std::vector<Kernels>& usable_kernels() {
  static const std::vector<Kernels> sets = [] {
    std::vector<Kernels> all = tuned_kernels();
    all.push_back(kPortableKernels);
    return all;
  }();
  return sets;
}

const Kernels& sampling_kernels() {
  const std::vector<Kernels>& sets = usable_kernels();
  return sets[sets.size() > 1 ? sets.size() - 2 : 0];
}

const Kernels& find_kernels(const std::string& name) {
  for (const Kernels& set : usable_kernels()) {
    if (name == set.name) return set;
  }
  throw std::invalid_argument("this processor has no kernel set named " + name);
}

}  // namespace outrider
