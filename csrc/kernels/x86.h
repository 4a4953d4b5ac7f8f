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
  void store_shorts(int16_t* p) const {
    const __m256i whole = _mm256_cvtps_epi32(x);
    _mm_storeu_si128(
        reinterpret_cast<__m128i*>(p),
        _mm_packs_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1)));
  }
};

// Faster than the general forms of kernels/elementwise.h, with the same results.
inline float largest_lane(Lanes v) {
  __m128 m = _mm_max_ps(_mm256_castps256_ps128(v.x), _mm256_extractf128_ps(v.x, 1));
  m = _mm_max_ps(m, _mm_movehl_ps(m, m));
  return _mm_cvtss_f32(_mm_max_ss(m, _mm_movehdup_ps(m)));
}

inline float sum_lanes(Lanes v) {
  __m128 s = _mm_add_ps(_mm256_castps256_ps128(v.x), _mm256_extractf128_ps(v.x, 1));
  s = _mm_add_ps(s, _mm_movehl_ps(s, s));
  return _mm_cvtss_f32(_mm_add_ss(s, _mm_movehdup_ps(s)));
}

inline __m128i load_128(const void* p) { return _mm_loadu_si128(static_cast<const __m128i*>(p)); }
inline __m256i load(const void* p) { return _mm256_loadu_si256(static_cast<const __m256i*>(p)); }

// The float broadcast is a bare load; on some processors the integer one also takes a vector unit.
inline __m256i broadcast(const void* four_bytes) {
  return _mm256_castps_si256(_mm256_broadcast_ss(static_cast<const float*>(four_bytes)));
}

// Makes the compiler finish a sum here. Left alone it reorders integer additions, and spills.
template <class Ints>
OUTRIDER_INLINE Ints settled(Ints sum) {
  asm volatile("" : "+v"(sum));
  return sum;
}

// The part of an `Isa` that kernels/quantize.h needs.
struct Rounding {
  static float block_scale(const float* x) {
    Lanes size[4];
    for (int i = 0; i < 4; ++i) {
      size[i].x = _mm256_andnot_ps(_mm256_set1_ps(-0.0f), _mm256_loadu_ps(x + 8 * i));
    }
    const Lanes values = Lanes::max(Lanes::max(size[0], size[1]), Lanes::max(size[2], size[3]));
    const Lanes groups = {_mm256_hadd_ps((size[0] + size[2]).x, (size[1] + size[3]).x)};
    const Lanes scales =
        Lanes::max(values * Lanes::all(1 / kLargestValue), groups * Lanes::all(1 / kLargestGroup));
    return largest_lane(Lanes::max(scales, Lanes::all(kSmallestScale)));
  }

  static BlockSums round_block(const float* x, float inverse, int8_t* out) {
    __m256i q[4];
    for (int i = 0; i < 4; ++i) {
      q[i] = _mm256_cvtps_epi32((Lanes::load(x + 8 * i) * Lanes::all(inverse)).x);
    }
    // Packing works within 128-bit halves, and the permutation restores the order.
    const __m256i bytes =
        _mm256_packs_epi16(_mm256_packs_epi32(q[0], q[1]), _mm256_packs_epi32(q[2], q[3]));
    const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(out), _mm256_permutevar8x32_epi32(bytes, order));

    const __m256i pairs =
        _mm256_hadd_epi32(_mm256_add_epi32(q[0], q[1]), _mm256_add_epi32(q[2], q[3]));
    return __builtin_bit_cast(BlockSums, _mm_add_epi32(_mm256_castsi256_si128(pairs),
                                                       _mm256_extracti128_si256(pairs, 1)));
  }
};

// All of an `Isa` of 256 bits (see kernels/multiply.h) but its products.
struct Isa256 : Rounding {
  using Floats = Lanes;
  using Ints = uint32_t __attribute__((vector_size(32)));
  template <class Block>
  static constexpr int kMostRows = 6;

  static Ints words(const void* p) { return Ints(load(p)); }
  static Ints word(const void* p) { return Ints(broadcast(p)); }
  static Floats halves(const Half* p) { return {_mm256_cvtph_ps(load_128(p))}; }
  static Ints widened(const int8_t* p) { return Ints(_mm256_cvtepi8_epi16(load_128(p))); }
  static Ints look_up(const int8_t* table, Ints codes) {
    return Ints(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_128(table)), __m256i(codes)));
  }
  // Each in the low 16 bits of its lane.
  static Ints multipliers(const int8_t* p) {
    return Ints(_mm256_cvtepi8_epi32(_mm_loadu_si64(p))) & 0xffff;
  }
  static Floats to_floats(Ints x) { return {_mm256_cvtepi32_ps(__m256i(x))}; }
  static Floats as_floats(Ints x) { return {__m256(x)}; }
};

}  // namespace
}  // namespace outrider
