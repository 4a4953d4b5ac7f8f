// AVX-512 with VNNI. A vector holds the tiles of two stripes, so the weights' layout is AVX2's.
#include "kernels/x86.h"

namespace outrider {
namespace {

struct WideLanes {
  static constexpr int kLanes = 16;
  __m512 x;

  static WideLanes all(float value) { return {_mm512_set1_ps(value)}; }
  static WideLanes load(const float* p) { return {_mm512_loadu_ps(p)}; }
  static WideLanes load_halves(const Half* p) { return {_mm512_cvtph_ps(outrider::load(p))}; }
  static WideLanes fma(WideLanes a, WideLanes b, WideLanes c) {
    return {_mm512_fmadd_ps(a.x, b.x, c.x)};
  }
  WideLanes operator*(WideLanes b) const { return {_mm512_mul_ps(x, b.x)}; }
  void store(float* p) const { _mm512_storeu_ps(p, x); }
};

struct Avx512 {
  using Floats = WideLanes;
  using Ints = uint32_t __attribute__((vector_size(64)));
  static constexpr int kRows = 8;
  static constexpr bool kSignedWeights = false;
  template <class Block, int R>
  static constexpr int kTogether = 2;

  static const char* beside(const void* p, ptrdiff_t gap) {
    return static_cast<const char*>(p) + gap;
  }
  static Ints words(const void* p, ptrdiff_t gap) {
    return Ints(_mm512_inserti64x4(_mm512_castsi256_si512(load(p)), load(beside(p, gap)), 1));
  }
  static Ints word(const void* p) {
    int32_t value;
    __builtin_memcpy(&value, p, sizeof value);
    return Ints(_mm512_set1_epi32(value));
  }
  static Floats halves(const Half* p, ptrdiff_t gap) {
    return {_mm512_cvtph_ps(_mm256_loadu2_m128i(reinterpret_cast<const __m128i*>(beside(p, gap)),
                                                reinterpret_cast<const __m128i*>(p)))};
  }
  static Floats bytes(const int8_t* p, ptrdiff_t gap) {
    const __m128i both = _mm_unpacklo_epi64(_mm_loadu_si64(p), _mm_loadu_si64(beside(p, gap)));
    return to_floats(Ints(_mm512_cvtepi8_epi32(both)));
  }
  static Floats to_floats(Ints x) { return {_mm512_cvtepi32_ps(__m512i(x))}; }
  static Floats as_floats(Ints x) { return {__m512(x)}; }

  // Given the intrinsic, GCC copies the sums to another register before every use.
  static Ints dot(Ints sums, Ints weights, Ints x) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(x));
    return sums;
  }
};

}  // namespace

const Kernels kAvx512Kernels =
    kernel_set<Lanes>("avx512", Avx512::kRows, quantize, multiply<Avx512>);

}  // namespace outrider
