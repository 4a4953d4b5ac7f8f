// AVX-VNNI: AVX2 with the dot product of bytes, as in Intel's recent laptops.
#include "kernels/x86.h"

namespace outrider {
namespace {

struct AvxVnni : Isa256 {
  template <class Block, int R>
  static constexpr int kTogether = 2;

  static Ints dot(Ints sums, Ints weights, Ints x) {
    return Ints(_mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(weights), __m256i(x)));
  }
};

}  // namespace

const Kernels kAvxVnniKernels =
    kernel_set<Lanes>("avxvnni", AvxVnni::kRows, quantize, multiply<AvxVnni>);

}  // namespace outrider
