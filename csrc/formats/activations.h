// Activations as the quantised products read them.
#pragma once

#include "formats/block.h"

namespace outrider {

// One block of one row's activations.
//
// The scale keeps the magnitudes of inputs i, i + 1, i + 16 and i + 17 (i even) to a sum of at most
// 258. Their products with 8-bit weights then add up exactly in 16 bits, as 258 * 127 < 2^15, which
// spares AVX2 a quarter of its multiplications. Most blocks meet the bound anyway.
struct ActivationBlock {
  int8_t values[kBlock];
  float scale;
  float minus_total;   // -scale * sum(values), which a block's minimum multiplies
  int32_t offsets[2];  // -zero * sum(values), of the whole or of each half: where a sum starts
};

static inline void note_sums(ActivationBlock& block, int first_half, int second_half, Coding c) {
  block.minus_total = block.scale * float(-(first_half + second_half));
  block.offsets[0] = -c.zero * (c.halves == 1 ? first_half + second_half : first_half);
  block.offsets[1] = -c.zero * second_half;
}

constexpr float kLargestValue = 127.0f;
constexpr float kLargestGroup = 256.0f;  // before rounding, which adds at most 4 * 0.5

}  // namespace outrider
