// AVX2 with FMA and F16C. It has no dot product of bytes, but multiplies pairs of them into 16
// bits.
#include "kernels/x86.h"

namespace outrider {
namespace {

struct Avx2 : Isa256 {
  template <class Block, int R>
  static constexpr int kTogether = R <= 4 || (Block::kBits == 4 && !Block::kHasMins) ? 2 : 1;

  static Ints widen(__m256i pairs) { return Ints(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1))); }

  // Makes the compiler finish a sum here. Left alone it reorders integer additions, and spills.
  static Ints settled(Ints sum) {
    asm volatile("" : "+x"(sum));
    return sum;
  }

  // Keeps weights out of registers from here on: loading them again is cheaper than spilling sums.
  static void reload() { asm volatile("" ::: "memory"); }

  // For weights of up to 7 bits.
  static Ints dot(Ints sums, Ints weights, Ints x) {
    return settled(sums + widen(_mm256_maddubs_epi16(__m256i(weights), __m256i(x))));
  }

  // maddubs wants one unsigned operand, so the weights' signs move to the activations.
  template <int S, int R>
  OUTRIDER_INLINE static void own_dot_products(const Column<Q8Block> (&w)[S], int,
                                               const ActivationBlock* a, Ints (&dots)[S][R]) {
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      __m256i low_size[S], high_size[S];
#pragma GCC unroll 2
      for (int s = 0; s < S; ++s) {
        low_size[s] = _mm256_abs_epi8(load(w[s].block->values[i]));
        high_size[s] = _mm256_abs_epi8(load(w[s].block->values[i + 4]));
      }
#pragma GCC unroll 8
      for (int r = 0; r < R; ++r) {
        if constexpr (S > 1) reload();
        const __m256i low = broadcast(a[r].values + 4 * i);
        const __m256i high = broadcast(a[r].values + 4 * i + 16);
#pragma GCC unroll 2
        for (int s = 0; s < S; ++s) {
          const Quads* values = w[s].block->values;
          const Ints sum = widen(_mm256_add_epi16(  // cannot overflow: see ActivationBlock
              _mm256_maddubs_epi16(low_size[s], _mm256_sign_epi8(low, load(values[i]))),
              _mm256_maddubs_epi16(high_size[s], _mm256_sign_epi8(high, load(values[i + 4])))));
          dots[s][r] = settled(i ? dots[s][r] + sum : sum);
        }
      }
    }
  }

  // With 4-bit weights a whole block's sums fit 16 bits: at most 16 * 15 * 127 < 2^15.
  template <class Block, int S, int R>
    requires(Block::kBits == 4 && Block::kCoding.halves == 1)
  OUTRIDER_INLINE static void own_dot_products(const Column<Block> (&w)[S], int part,
                                               const ActivationBlock* a, Ints (&dots)[S][R]) {
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) {
      __m256i values[S];
#pragma GCC unroll 2
      for (int s = 0; s < S; ++s) values[s] = __m256i(w[s].template quad<Isa256>(part, i));
#pragma GCC unroll 8
      for (int r = 0; r < R; ++r) {
        const __m256i x = broadcast(a[r].values + 4 * i);
#pragma GCC unroll 2
        for (int s = 0; s < S; ++s) {
          const __m256i sum = _mm256_maddubs_epi16(values[s], x);
          dots[s][r] = settled(Ints(i ? _mm256_add_epi16(__m256i(dots[s][r]), sum) : sum));
        }
      }
      reload();
    }
#pragma GCC unroll 16
    for (int i = 0; i < S * R; ++i) {
      Ints& sums = dots[i % S][i / S];
      sums = widen(__m256i(sums)) + (Block::kCoding.zero ? word(a[i / S].offsets) : Ints{});
    }
  }
};

}  // namespace

const Kernels kAvx2Kernels = kernel_set<Lanes>("avx2", Avx2::kRows, quantize, multiply<Avx2>);

}  // namespace outrider
