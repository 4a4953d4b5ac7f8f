// AVX-512 without VNNI, as in Intel's Skylake servers: the arithmetic of kernels/avx2.cpp, twice as
// wide.
#include "kernels/avx512.h"

namespace outrider {
namespace {

struct Avx512Bw : Isa512 {
  static constexpr bool kSignedWeights = true, kPairedSums = true;
  template <class Block>
  static constexpr bool kUnpacks = !kPlainBytes<Block>;

  static Ints dot(Ints sums, Ints weights, Ints x) {
    const __m512i pairs = _mm512_maddubs_epi16(__m512i(weights), __m512i(x));
    return settled(Ints(_mm512_add_epi16(__m512i(sums), pairs)));
  }
  static Ints total(Ints sums) {
    return Ints(_mm512_madd_epi16(__m512i(sums), _mm512_set1_epi16(1)));
  }
  static Ints dot_shorts(Ints sums, Ints a, Ints b) {
    return settled(sums + Ints(_mm512_madd_epi16(__m512i(a), __m512i(b))));
  }
  static Ints multipliers(const int8_t* p) {  // each in both halves of its lane
    const Ints low = Isa512::multipliers(p);
    return low | low << 16;
  }
  static Ints add_multiple(Ints totals, Ints sums, Ints by) { return dot_shorts(totals, sums, by); }

  // Signed weights as maddubs takes them: their signs move to the activations.
  struct SignedBytes {
    __m512i sizes;
    __mmask64 negative;

    static SignedBytes of(Ints w) {
      return {_mm512_abs_epi8(__m512i(w)), _mm512_movepi8_mask(__m512i(w))};
    }
    __m512i times(const int8_t* four) const {
      // Loaded for each use: negating overwrites it, and a load is cheaper than a copy.
      __m512i x;
      asm volatile("vpbroadcastd %1, %0"
                   : "=v"(x)
                   : "m"(*reinterpret_cast<const int8_t (*)[4]>(four)));
      return _mm512_maddubs_epi16(sizes, _mm512_mask_sub_epi8(x, negative, __m512i{}, x));
    }
  };

  template <class W, int S, int R>
    requires(W::Block::kBits == 8)
  OUTRIDER_INLINE static void specialised_dot_products(const W* w, int part, int,
                                                       const Activations* a, Ints (&dots)[S][R]) {
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
#pragma GCC unroll 2
      for (int s = 0; s < S; ++s) {
        const auto low = SignedBytes::of(w[s].quad(part, i));
        const auto high = SignedBytes::of(w[s].quad(part, i + 4));
#pragma GCC unroll 8
        for (int r = 0; r < R; ++r) {
          const int8_t* x = a[r].values[part] + 4 * i;
          // Cannot overflow: see kLargestGroup.
          const Ints sum = total(Ints(_mm512_add_epi16(low.times(x), high.times(x + 16))));
          dots[s][r] = settled(i ? dots[s][r] + sum : sum);
        }
      }
    }
  }
};

}  // namespace

constinit const Kernels kAvx512BwKernels = kernel_set<Lanes, Avx512Bw>("avx512bw");

}  // namespace outrider
