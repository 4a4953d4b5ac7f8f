// AVX2 with FMA and F16C. It has no dot product of bytes, but multiplies pairs of them into 16
// bits. So `dot` keeps two sums of 16 bits in each lane.
#include "kernels/x86.h"

namespace outrider {
namespace {

struct Avx2 : Isa256 {
  static constexpr bool kSignedWeights = true, kPairedSums = true;
  template <class Block>
  static constexpr int kMostRows = kPlainBytes<Block> ? 4 : 6;
  template <class Block, int R>
  static constexpr int kTogether = R <= 4 || Block::kBits != 8 ? 2 : 1;
  template <class Block>
  static constexpr bool kUnpacks = !kPlainBytes<Block>;

  // Keeps weights out of registers from here on: loading them again is cheaper than spilling sums.
  static void reload() { asm volatile("" ::: "memory"); }

  static Ints dot(Ints sums, Ints weights, Ints x) {
    const __m256i pairs = _mm256_maddubs_epi16(__m256i(weights), __m256i(x));
    return settled(Ints(_mm256_add_epi16(__m256i(sums), pairs)));
  }
  static Ints total(Ints sums) {
    return Ints(_mm256_madd_epi16(__m256i(sums), _mm256_set1_epi16(1)));
  }
  static Ints dot_shorts(Ints sums, Ints a, Ints b) {
    return settled(sums + Ints(_mm256_madd_epi16(__m256i(a), __m256i(b))));
  }
  static Ints multipliers(const int8_t* p) {  // each in both halves of its lane
    const __m128i bytes = _mm_loadu_si64(p);
    return Ints(_mm256_cvtepi8_epi16(_mm_unpacklo_epi8(bytes, bytes)));
  }
  static Ints add_multiple(Ints totals, Ints sums, Ints by) { return dot_shorts(totals, sums, by); }

  // For 8-bit weights. maddubs wants one unsigned operand, so their signs move to the activations.
  template <class W, int S, int R>
    requires(W::Block::kBits == 8)
  OUTRIDER_INLINE static void specialised_dot_products(const W* w, int part, int,
                                                       const Activations* a, Ints (&dots)[S][R]) {
    // The weights are loaded anew for each row. Those that take unpacking get it only once.
    constexpr bool kStored = kPlainBytes<typename W::Block>;
    std::conditional_t<kStored, W, int> own[S];
    __m256i unpacked[S][8];
#pragma GCC unroll 2
    for (int s = 0; s < S; ++s) {
      if constexpr (kStored) {
        own[s] = w[s];
      } else {
#pragma GCC unroll 8
        for (int i = 0; i < 8; ++i) unpacked[s][i] = __m256i(w[s].quad(part, i));
      }
    }
    const auto quad = [&](int s, int i) {
      if constexpr (kStored) {
        return __m256i(own[s].quad(part, i));
      } else {
        return unpacked[s][i];
      }
    };
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      __m256i low_size[S], high_size[S];
#pragma GCC unroll 2
      for (int s = 0; s < S; ++s) {
        low_size[s] = _mm256_abs_epi8(quad(s, i));
        high_size[s] = _mm256_abs_epi8(quad(s, i + 4));
      }
#pragma GCC unroll 8
      for (int r = 0; r < R; ++r) {
        if constexpr (S > 1) reload();
        const __m256i low = broadcast(a[r].values[part] + 4 * i);
        const __m256i high = broadcast(a[r].values[part] + 4 * i + 16);
#pragma GCC unroll 2
        for (int s = 0; s < S; ++s) {
          const Ints sum = total(Ints(_mm256_add_epi16(  // cannot overflow: see kLargestGroup
              _mm256_maddubs_epi16(low_size[s], _mm256_sign_epi8(low, quad(s, i))),
              _mm256_maddubs_epi16(high_size[s], _mm256_sign_epi8(high, quad(s, i + 4))))));
          dots[s][r] = settled(i ? dots[s][r] + sum : sum);
        }
      }
    }
  }
};

}  // namespace

constinit const Kernels kAvx2Kernels = kernel_set<Lanes, Avx2>("avx2");

}  // namespace outrider
