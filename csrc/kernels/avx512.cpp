#include "kernels/avx512.h"

namespace outrider {

constinit const Kernels kAvx512Kernels = kernel_set<Lanes, Avx512>("avx512");

}  // namespace outrider
