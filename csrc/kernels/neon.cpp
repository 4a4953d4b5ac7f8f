#include "kernels/neon.h"

namespace outrider {

constinit const Kernels kNeonKernels = kernel_set<Lanes, Neon>("neon");

}  // namespace outrider
