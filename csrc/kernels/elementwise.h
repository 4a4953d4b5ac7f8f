// Float kernels, written once over `V`: eight float lanes, as each kernel set defines them. Where
// lanes do not meet in a sum, `V::Widest` gives the same bits.
//
// This header is compiled with each set's own flags. It must not call inline functions of the
// standard library, or the linker might hand an AVX2 copy of one to the portable set.
#pragma once

#include "kernels/kernels.h"

namespace outrider {

template <class V>  // only so that each kernel set has a copy of its own
float larger(float a, float b) {
  return a > b ? a : b;
}

template <class V>
V magnitudes(V v) {
  return V::max(v, V::all(0) - v);
}

template <class V>
float largest_lane(V v) {
  float lanes[8];
  v.store(lanes);
  float largest = lanes[0];
  for (float lane : lanes) largest = larger<V>(lane, largest);
  return largest;
}

template <class V>
float sum_lanes(V v) {
  float x[8];
  v.store(x);
  return ((x[0] + x[4]) + (x[2] + x[6])) + ((x[1] + x[5]) + (x[3] + x[7]));
}

template <class V>
float sum_of_squares(const float* x, int size) {
  V squares = V::all(0);
  for (int i = 0; i < size; i += 8) squares = V::fma(V::load(x + i), V::load(x + i), squares);
  return sum_lanes(squares);
}

// Calls `use<W>(i)` for each vector of `size` floats, with the widest type W that fits.
template <class V, class Use>
OUTRIDER_INLINE void each_vector(int size, Use use) {
  using Widest = typename V::Widest;
  int i = 0;
  for (; i + Widest::kLanes <= size; i += Widest::kLanes) use.template operator()<Widest>(i);
  for (; i < size; i += 8) use.template operator()<V>(i);
}

// e^x = 2^n * e^r, with n = round(x / ln 2). The clamp keeps results clear of subnormals.
template <class V>
inline V exp_lanes(V x) {
  x = V::min(V::max(x, V::all(-80.0f)), V::all(80.0f));
  const V rounder = V::all(12582912.0f + 127.0f);  // adding it leaves n + 127 in the lowest bits
  const V rounded = V::fma(x, V::all(1.44269504f), rounder);
  const V n = rounded - rounder;
  const V r = V::fma(n, V::all(2.12194440e-4f), V::fma(n, V::all(-0.693359375f), x));
  V series = V::fma(V::all(1.0f / 720), r, V::all(1.0f / 120));
  series = V::fma(series, r, V::all(1.0f / 24));
  series = V::fma(series, r, V::all(1.0f / 6));
  series = V::fma(series, r, V::all(0.5f));
  series = V::fma(series, r, V::all(1.0f));
  series = V::fma(series, r, V::all(1.0f));
  return series * rounded.low_bits_as_exponent();
}

template <class V>
Softmax exponentiate(float* x, int size, float scale) {
  const int padded = (size + 7) / 8 * 8;
  for (int i = size; i < padded; ++i) x[i] = x[0];
  V peaks = V::load(x);
  for (int i = 8; i < padded; i += 8) peaks = V::max(peaks, V::load(x + i));
  const float largest = largest_lane(peaks);

  each_vector<V>(padded, [&]<class W>(int i) {
    exp_lanes((W::load(x + i) - W::all(largest)) * W::all(scale)).store(x + i);
  });
  for (int i = size; i < padded; ++i) x[i] = 0;
  V total = V::all(0);
  for (int i = 0; i < padded; i += 8) total = total + V::load(x + i);
  return {largest, sum_lanes(total)};
}

template <class V>
void rms_norm(const float* x, const float* weight, int size, float epsilon, float* out) {
  const float scale = 1.0f / __builtin_sqrtf(sum_of_squares<V>(x, size) / float(size) + epsilon);
  each_vector<V>(size, [&]<class W>(int i) {
    (W::load(x + i) * W::all(scale) * W::load(weight + i)).store(out + i);
  });
}

template <class V>
void layer_norm(const float* x, const float* weight, int size, float epsilon, float* out) {
  V total = V::all(0);
  for (int i = 0; i < size; i += 8) total = total + V::load(x + i);
  const V mean = V::all(sum_lanes(total) / float(size));
  for (int i = 0; i < size; i += 8) (V::load(x + i) - mean).store(out + i);
  rms_norm<V>(out, weight, size, epsilon, out);
}

// The tanh form, written as x * sigmoid(2 sqrt(2 / pi) (x + 0.044715 x^3)).
template <class V>
inline V gelu_lanes(V v) {
  const V exponent = V::fma(v * v, V::all(0.044715f), V::all(1)) * v * V::all(-1.59576912f);
  return v / (V::all(1) + exp_lanes(exponent));
}

template <class V>
void gelu(float* x, int size) {
  each_vector<V>(size, [&]<class W>(int i) { gelu_lanes(W::load(x + i)).store(x + i); });
}

template <class V>
void geglu(const float* gate, const float* up, int size, float* out) {
  each_vector<V>(size, [&]<class W>(int i) {
    (gelu_lanes(W::load(gate + i)) * W::load(up + i)).store(out + i);
  });
}

template <class V>
void soft_cap(float* x, int size, float scale, float cap) {
  each_vector<V>(size, [&]<class W>(int i) {
    const W power = exp_lanes(W::load(x + i) * W::all(2 * scale / cap));
    ((power - W::all(1)) / (power + W::all(1)) * W::all(cap)).store(x + i);
  });
}

template <class V>
inline V over_sigmoid(V x) {  // 1 / sigmoid(x)
  return V::all(1) + exp_lanes(V::all(0) - x);
}

template <class V>
void sigmoid(const float* x, int size, float* out) {
  each_vector<V>(
      size, [&]<class W>(int i) { (W::all(1) / over_sigmoid(W::load(x + i))).store(out + i); });
}

template <class V>
void silu(float* x, int size) {
  each_vector<V>(
      size, [&]<class W>(int i) { (W::load(x + i) / over_sigmoid(W::load(x + i))).store(x + i); });
}

template <class V>
void swiglu(const float* gate, const float* up, int size, float* out) {
  each_vector<V>(size, [&]<class W>(int i) {
    const W g = W::load(gate + i);
    (g / over_sigmoid(g) * W::load(up + i)).store(out + i);
  });
}

template <class V>
void clamped_swiglu(const float* gate, const float* up, int size, float alpha, float limit,
                    float* out) {
  each_vector<V>(size, [&]<class W>(int i) {
    const W g = W::min(W::load(gate + i), W::all(limit));
    const W u = W::max(W::min(W::load(up + i), W::all(limit)), W::all(-limit));
    (g / over_sigmoid(g * W::all(alpha)) * (u + W::all(1))).store(out + i);
  });
}

}  // namespace outrider
