// The float arithmetic of attention, under the rules of kernels/elementwise.h.
#pragma once

#include "kernels/elementwise.h"

namespace outrider {

template <class V>
void rotate(float* __restrict head, const float* __restrict turns, int pairs) {
  for (int i = 0; i < pairs; ++i) {
    const float x = head[i], y = head[pairs + i], cos = turns[i], sin = turns[pairs + i];
    head[i] = x * cos - y * sin;
    head[pairs + i] = y * cos + x * sin;
  }
}

template <class V>
float round_in_steps(const float* x, int size, float step, int16_t* out) {
  constexpr float kSmallest = 1e-15f;  // keeps the weights of values clear of subnormals
  const float scale = larger<V>(kSmallest, step);  // in this order, NaN stays NaN
  const V inverse = V::all(1 / scale);
  for (int i = 0; i < size; i += 8) (V::load(x + i) * inverse).store_shorts(out + i);
  return scale;
}

template <class V>
float round_head(const float* x, int size, float norm, int16_t* out) {
  return round_in_steps<V>(x, size, __builtin_sqrtf(sum_of_squares<V>(x, size)) / norm, out);
}

template <class V>
float round_head_to_bytes(const float* x, int size, int16_t* out) {
  V peaks = V::all(0);
  for (int i = 0; i < size; i += 8) peaks = V::max(peaks, magnitudes(V::load(x + i)));
  const float zero_or_nan = 0 * sum_of_squares<V>(x, size);  // `max` may have dropped a NaN
  return round_in_steps<V>(x, size, largest_lane(peaks) / kLargestByte + zero_or_nan, out);
}

// 2^x for x <= 0, to 4 parts in a million, which is finer than the weights are then rounded.
template <class V>
OUTRIDER_INLINE V power_of_2(V x) {
  x = V::max(x, V::all(-60.0f));
  const V rounder = V::all(12582912.0f + 127.0f);  // adding it leaves n + 127 in the lowest bits
  const V rounded = x + rounder, rest = x - (rounded - rounder);
  V series = V::fma(V::all(9.58285e-3f), rest, V::all(5.590642e-2f));
  series = V::fma(series, rest, V::all(0.24024099f));
  series = V::fma(series, rest, V::all(0.69312419f));
  return V::fma(series, rest, V::all(1.0f)) * rounded.low_bits_as_exponent();
}

// A sum of floats that has 16 lanes whatever the width of V, and so one order.
template <class V>
struct SixteenSums {
  V vectors[16 / V::kLanes] = {};

  OUTRIDER_INLINE float total() const {
    if constexpr (V::kLanes == 16) {
      return sum_lanes(vectors[0].low() + vectors[0].high());
    } else {
      return sum_lanes(vectors[0] + vectors[1]);
    }
  }
};

// Each weight takes in its value's scale, and is rounded as finely as two bounds allow: it must fit
// 16 bits, and the sum of all of them times a value must fit 32.
template <class V>
PartialSoftmax weigh(const Weighing& job) {
  constexpr int kStep = Weighing::kPadding, kLanes = V::kLanes;
  float* scores = job.scores;
  const int whole = job.count / kStep * kStep, padded = (job.count + kStep - 1) / kStep * kStep;
  float last_scales[kStep] = {};  // what lies past the end may be anything
  for (int i = whole; i < job.count; ++i) last_scales[i - whole] = job.value_scales[i];
  for (int i = job.count; i < padded; ++i) scores[i] = -__builtin_inff();

  V peaks = V::load(scores);
  for (int i = kLanes; i < padded; i += kLanes) peaks = V::max(peaks, V::load(scores + i));
  const float largest = largest_lane(peaks);

  SixteenSums<V> powers, weights;
  V heaviest = V::all(0);
  const V shift = V::all(largest), factor = V::all(job.factor);
  for (int i = 0; i < padded; i += kStep) {
    const float* scales = i < whole ? job.value_scales + i : last_scales;
#pragma GCC unroll 2
    for (int v = 0; v < kStep / kLanes; ++v) {
      const V power = power_of_2((V::load(scores + i + v * kLanes) - shift) * factor);
      const V weight = power * V::load(scales + v * kLanes);
      weight.store(scores + i + v * kLanes);
      powers.vectors[v] = powers.vectors[v] + power;
      weights.vectors[v] = weights.vectors[v] + weight;
      heaviest = V::max(heaviest, weight);
    }
  }

  const float step =
      larger<V>(largest_lane(heaviest) * (1 / kKeyNorm), weights.total() * (1 / kLargestWeightSum));
  const V inverse = V::all(1 / step);
  for (int i = 0; i < padded; i += kLanes) {
    (V::load(scores + i) * inverse).store_shorts(job.weights + i);
  }
  return {largest * job.factor, powers.total(), step};
}

template <class V>
void merge(const float* part, PartialSoftmax next, int size, float* sum, PartialSoftmax& so_far) {
  const bool rises = next.largest > so_far.largest;
  float lesser[8];  // the weight of the side whose largest score is the lower
  power_of_2(V::all(-__builtin_fabsf(next.largest - so_far.largest))).store(lesser);
  const float kept = rises ? lesser[0] : 1, added = rises ? 1 : lesser[0];
  so_far = {rises ? next.largest : so_far.largest, so_far.total * kept + next.total * added, 1};
  each_vector<V>(size, [&]<class W>(int i) {
    W::fma(W::load(part + i), W::all(added * next.step), W::load(sum + i) * W::all(kept))
        .store(sum + i);
  });
}

}  // namespace outrider
