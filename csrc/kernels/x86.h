// What the x86 kernel sets share: 256-bit vectors. Each set compiles its own copy.
#pragma once

#include <immintrin.h>

#include "kernels/kernel_set.h"

namespace outrider {
namespace {

#ifdef __AVX512F__
using WidestLanes = struct WideLanes;
#else
using WidestLanes = struct Lanes;
#endif

struct Lanes {
  using Widest = WidestLanes;
  static constexpr int kLanes = 8;
  __m256 x;

  static Lanes all(float value) { return {_mm256_set1_ps(value)}; }
  static Lanes load(const float* p) { return {_mm256_loadu_ps(p)}; }
  static Lanes load_halves(const Half* p) {
    return {_mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(p)))};
  }
  static Lanes fma(Lanes a, Lanes b, Lanes c) { return {_mm256_fmadd_ps(a.x, b.x, c.x)}; }
  static Lanes max(Lanes a, Lanes b) { return {_mm256_max_ps(a.x, b.x)}; }
  static Lanes min(Lanes a, Lanes b) { return {_mm256_min_ps(a.x, b.x)}; }
  Lanes operator+(Lanes b) const { return {_mm256_add_ps(x, b.x)}; }
  Lanes operator-(Lanes b) const { return {_mm256_sub_ps(x, b.x)}; }
  Lanes operator*(Lanes b) const { return {_mm256_mul_ps(x, b.x)}; }
  Lanes operator/(Lanes b) const { return {_mm256_div_ps(x, b.x)}; }
  Lanes low_bits_as_exponent() const {
    return {_mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(x), 23))};
  }
  void store(float* p) const { _mm256_storeu_ps(p, x); }
  void store_halves(Half* p) const {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(p), _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
  }
};

float largest_lane(__m256 v) {
  __m128 m = _mm_max_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
  m = _mm_max_ps(m, _mm_movehl_ps(m, m));
  return _mm_cvtss_f32(_mm_max_ss(m, _mm_movehdup_ps(m)));
}

int32_t sum_of_lanes(__m256i v) {
  __m128i s = _mm_add_epi32(_mm256_castsi256_si128(v), _mm256_extracti128_si256(v, 1));
  s = _mm_add_epi32(s, _mm_unpackhi_epi64(s, s));
  return _mm_cvtsi128_si32(_mm_add_epi32(s, _mm_srli_epi64(s, 32)));
}

void quantize(const float* x, int blocks, Coding coding, ActivationBlock* first, int stride) {
  for (int b = 0; b < blocks; ++b, x += kBlock) {
    ActivationBlock* out = first + size_t(b) * stride;
    Lanes size[4];
    for (int i = 0; i < 4; ++i) {
      size[i].x = _mm256_andnot_ps(_mm256_set1_ps(-0.0f), _mm256_loadu_ps(x + 8 * i));
    }
    const Lanes values = Lanes::max(Lanes::max(size[0], size[1]), Lanes::max(size[2], size[3]));
    const Lanes groups = {_mm256_hadd_ps((size[0] + size[2]).x, (size[1] + size[3]).x)};
    const Lanes scales =
        Lanes::max(values * Lanes::all(1 / kLargestValue), groups * Lanes::all(1 / kLargestGroup));
    out->scale = largest_lane(Lanes::max(scales, Lanes::all(kSmallestScale)).x);

    const Lanes inverse = Lanes::all(1 / out->scale);
    __m256i q[4];
    for (int i = 0; i < 4; ++i) q[i] = _mm256_cvtps_epi32((Lanes::load(x + 8 * i) * inverse).x);
    note_sums(*out, sum_of_lanes(_mm256_add_epi32(q[0], q[1])),
              sum_of_lanes(_mm256_add_epi32(q[2], q[3])), coding);
    // Packing works within 128-bit halves, and the permutation restores the order.
    const __m256i bytes =
        _mm256_packs_epi16(_mm256_packs_epi32(q[0], q[1]), _mm256_packs_epi32(q[2], q[3]));
    const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(out->values),
                        _mm256_permutevar8x32_epi32(bytes, order));
  }
}

inline __m256i load(const void* p) { return _mm256_loadu_si256(static_cast<const __m256i*>(p)); }

// The float broadcast is a bare load; on some processors the integer one also takes a vector unit.
inline __m256i broadcast(const void* four_bytes) {
  return _mm256_castps_si256(_mm256_broadcast_ss(static_cast<const float*>(four_bytes)));
}

// All of an `Isa` (see kernels/multiply.h) but its dot product.
struct Isa256 {
  using Floats = Lanes;
  using Ints = uint32_t __attribute__((vector_size(32)));
  static constexpr int kRows = 6;
  static constexpr bool kSignedWeights = false;

  static Ints words(const void* p, ptrdiff_t) { return Ints(load(p)); }
  static Ints word(const void* p) { return Ints(broadcast(p)); }
  static Floats halves(const Half* p, ptrdiff_t) { return Lanes::load_halves(p); }
  static Floats bytes(const int8_t* p, ptrdiff_t) {
    return to_floats(Ints(_mm256_cvtepi8_epi32(_mm_loadu_si64(p))));
  }
  static Floats to_floats(Ints x) { return {_mm256_cvtepi32_ps(__m256i(x))}; }
  static Floats as_floats(Ints x) { return {__m256(x)}; }
};

}  // namespace
}  // namespace outrider
