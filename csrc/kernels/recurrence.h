// The arithmetic of recurrent layers, under the rules of kernels/elementwise.h. Lanes run across
// channels or columns and never meet, so their number changes no bit.
#pragma once

#include "kernels/elementwise.h"

namespace outrider {

template <class V>
void convolve(const float* const* inputs, const float* weights, size_t stride, int taps, int size,
              float* out) {
  each_vector<V>(size, [&]<class W>(int i) {
    W sum = W::all(0);
    for (int tap = 0; tap < taps; ++tap) {
      sum = W::fma(W::load(inputs[tap] + i), W::load(weights + tap * stride + i), sum);
    }
    sum.store(out + i);
  });
}

// The sum of weights[i] * row(i). It is taken in eight parts, so that the additions overlap.
template <class V, class Row>
OUTRIDER_INLINE V weighted_rows(const float* weights, int size, Row row) {
  V sums[8] = {};
  for (int first = 0; first < size; first += 8) {
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i)
      sums[i] = V::fma(V::all(weights[first + i]), row(first + i), sums[i]);
  }
  return ((sums[0] + sums[1]) + (sums[2] + sums[3])) + ((sums[4] + sums[5]) + (sums[6] + sums[7]));
}

// Steps and replays share this, so that they give the same bits.
template <class V>
OUTRIDER_INLINE V changed(V state, V decay, float key, V update) {
  return V::fma(V::all(key), update, state * decay);
}

template <class V>
void delta_step(const DeltaChange& change, const float* state, const float* query,
                const float* value, float rate, float* next, float* out) {
  const float* key = change.key;
  const V decay = V::all(change.decay);
  for (int column = 0; column < kStripWidth; column += V::kLanes) {
    const auto row = [&](int i) { return V::load(state + i * kStripWidth + column); };
    const V recalled = weighted_rows<V>(key, change.size, row) * decay;
    const V update = (V::load(value + column) - recalled) * V::all(rate);
    update.store(change.update + column);
    const auto next_row = [&](int i) {
      const V result = changed(row(i), decay, key[i], update);
      result.store(next + i * kStripWidth + column);
      return result;
    };
    weighted_rows<V>(query, change.size, next_row).store(out + column);
  }
}

template <class V>
void delta_replay(const DeltaChange& change, float* state) {
  const float* key = change.key;
  const int size = change.size;
  for (int column = 0; column < kStripWidth; column += V::kLanes) {
    const V decay = V::all(change.decay), update = V::load(change.update + column);
    float* row = state + column;
    for (int i = 0; i < size; ++i, row += kStripWidth) {
      changed(V::load(row), decay, key[i], update).store(row);
    }
  }
}

}  // namespace outrider
