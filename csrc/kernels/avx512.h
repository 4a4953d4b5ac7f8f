// The vectors of AVX-512. One of them holds a whole tile.
#pragma once

#include "kernels/x86.h"

namespace outrider {
namespace {

struct WideLanes {
  static constexpr int kLanes = 16;
  __m512 x;

  static WideLanes all(float value) { return {_mm512_set1_ps(value)}; }
  static WideLanes load(const float* p) { return {_mm512_loadu_ps(p)}; }
  static WideLanes fma(WideLanes a, WideLanes b, WideLanes c) {
    return {_mm512_fmadd_ps(a.x, b.x, c.x)};
  }
  static WideLanes max(WideLanes a, WideLanes b) { return {_mm512_max_ps(a.x, b.x)}; }
  static WideLanes min(WideLanes a, WideLanes b) { return {_mm512_min_ps(a.x, b.x)}; }
  WideLanes operator+(WideLanes b) const { return {_mm512_add_ps(x, b.x)}; }
  WideLanes operator-(WideLanes b) const { return {_mm512_sub_ps(x, b.x)}; }
  WideLanes operator*(WideLanes b) const { return {_mm512_mul_ps(x, b.x)}; }
  WideLanes operator/(WideLanes b) const { return {_mm512_div_ps(x, b.x)}; }
  WideLanes low_bits_as_exponent() const {
    return {_mm512_castsi512_ps(_mm512_slli_epi32(_mm512_castps_si512(x), 23))};
  }
  Lanes low() const { return {_mm512_castps512_ps256(x)}; }
  Lanes high() const { return {_mm512_extractf32x8_ps(x, 1)}; }
  void store(float* p) const { _mm512_storeu_ps(p, x); }
  void store_shorts(int16_t* p) const {
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(p),
                        _mm512_cvtepi32_epi16(_mm512_cvtps_epi32(x)));
  }
};

inline float largest_lane(WideLanes v) { return largest_lane(Lanes::max(v.low(), v.high())); }

// All of an `Isa` of 512 bits (see kernels/multiply.h) but its products.
struct Isa512 : Rounding {
  using Floats = WideLanes;
  using Ints = uint32_t __attribute__((vector_size(64)));
  template <class Block>
  static constexpr int kMostRows = 8;
  template <class Block, int R>
  static constexpr int kTogether = 2;

  static Ints words(const void* p) { return Ints(_mm512_loadu_si512(p)); }
  static Ints word(const void* p) {
    int32_t value;
    __builtin_memcpy(&value, p, sizeof value);
    return Ints(_mm512_set1_epi32(value));
  }
  static Floats halves(const Half* p) { return {_mm512_cvtph_ps(load(p))}; }
  static Ints widened(const int8_t* p) { return Ints(_mm512_cvtepi8_epi16(load(p))); }
  static Ints look_up(const int8_t* table, Ints codes) {
    return Ints(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load_128(table)), __m512i(codes)));
  }
  // Each in the low 16 bits of its lane.
  static Ints multipliers(const int8_t* p) {
    return Ints(_mm512_cvtepi8_epi32(load_128(p))) & 0xffff;
  }
  static Floats to_floats(Ints x) { return {_mm512_cvtepi32_ps(__m512i(x))}; }
  static Floats as_floats(Ints x) { return {__m512(x)}; }
};

// With VNNI's dot products.
struct Avx512 : Isa512 {
  static constexpr bool kSignedWeights = false, kPairedSums = false;
  template <class Block>
  static constexpr bool kUnpacks = true;

  // Given the intrinsics, GCC copies the sums to another register before every use.
  static Ints dot(Ints sums, Ints weights, Ints x) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(x));
    return sums;
  }
  static Ints dot_shorts(Ints sums, Ints a, Ints b) {
    asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
  }
  static Ints total(Ints sums) { return sums; }
  static Ints add_multiple(Ints totals, Ints sums, Ints by) { return dot_shorts(totals, sums, by); }
};

}  // namespace
}  // namespace outrider
