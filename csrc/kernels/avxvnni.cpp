// AVX-VNNI: AVX2 with dot products, as in Intel's recent laptops.
#include "kernels/x86.h"

namespace outrider {
namespace {

struct AvxVnni : Isa256 {
  static constexpr bool kSignedWeights = false, kPairedSums = false;
  template <class Block, int R>
  static constexpr int kTogether = 2;
  template <class Block>
  static constexpr bool kUnpacks = true;

  static Ints dot(Ints sums, Ints weights, Ints x) {
    return Ints(_mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(weights), __m256i(x)));
  }
  static Ints dot_shorts(Ints sums, Ints a, Ints b) {
    return Ints(_mm256_dpwssd_avx_epi32(__m256i(sums), __m256i(a), __m256i(b)));
  }
  static Ints total(Ints sums) { return sums; }
  static Ints add_multiple(Ints totals, Ints sums, Ints by) { return dot_shorts(totals, sums, by); }
};

}  // namespace

constinit const Kernels kAvxVnniKernels = kernel_set<Lanes, AvxVnni>("avxvnni");

}  // namespace outrider
