// AVX-VNNI's two instructions in plain C++, after Intel's manual, so that our kernels can run
// without them. It is included before csrc/kernels/avxvnni.cpp.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstring>

// Adds to each 32-bit lane of `sums` the products of the same lane's As and Bs.
template <class A, class B>
[[gnu::noinline]] static __m256i emulated_dot(__m256i sums, __m256i a, __m256i b) {
  uint32_t lanes[8];
  A left[32 / sizeof(A)];
  B right[32 / sizeof(B)];
  std::memcpy(lanes, &sums, 32);
  std::memcpy(left, &a, 32);
  std::memcpy(right, &b, 32);
  for (size_t i = 0; i < 32 / sizeof(A); ++i) lanes[i * sizeof(A) / 4] += left[i] * right[i];
  std::memcpy(&sums, lanes, 32);
  return sums;
}

#undef _mm256_dpbusd_avx_epi32
#undef _mm256_dpwssd_avx_epi32
#define _mm256_dpbusd_avx_epi32 emulated_dot<uint8_t, int8_t>
#define _mm256_dpwssd_avx_epi32 emulated_dot<int16_t, int16_t>
