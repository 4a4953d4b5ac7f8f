// Rounding activations to 8 bits, written once under the rules of kernels/elementwise.h.
//
// An Isa has `block_scale`, the least scale at which a block meets the bounds of
// formats/activations.h, and `round_block`.
#pragma once

#include "kernels/elementwise.h"

namespace outrider {

// The sums of a rounded block's values, by half and by `input / 2 % 2`.
struct BlockSums {
  int of[2][2];
};

template <class V>
float superblock_scale(const float* x) {
  V peaks = V::all(0);
  float scale = kSmallestScale;
  for (int i = 0; i < kSuperblock; i += 16) {
    const V first = magnitudes(V::load(x + i)), second = magnitudes(V::load(x + i + 8));
    peaks = V::max(peaks, V::max(first, second));
    scale = larger<V>(scale, sum_lanes(first + second) * (1 / kLargestHalf));
  }
  return larger<V>(scale, largest_lane(peaks) * (1 / kLargestValue));
}

// An Isa with kPairedSums has two sums of 16 bits in a lane, and each starts at its own offset.
template <class Isa>
int32_t offset(int zero, int even, int odd) {
  if (!Isa::kPairedSums) return -zero * (even + odd);
  return int32_t(uint32_t(-zero * odd) << 16 | uint16_t(-zero * even));
}

template <class V, class Isa>
void quantize(const float* x, int blocks, Coding coding, Activations& out) {
  const float shared = coding.one_scale ? superblock_scale<V>(x) : 0;
  for (int b = 0; b < blocks; ++b) {
    out.scales[b] = coding.one_scale ? shared : Isa::block_scale(x + b * kBlock);
  }
  for (int b = 0; b < blocks; ++b) {
    const auto [sums] = Isa::round_block(x + b * kBlock, 1 / out.scales[b], out.values[b]);
    const int even = sums[0][0] + sums[1][0], odd = sums[0][1] + sums[1][1];
    if (coding.half_sums) {
      for (int half : {0, 1}) out.sums[2 * b + half] = int16_t(sums[half][0] + sums[half][1]);
    } else {
      out.sums[b] = int16_t(even + odd);
    }
    out.offsets[b][0] = coding.one_scale ? offset<Isa>(coding.zero, sums[0][0], sums[0][1])
                                         : offset<Isa>(coding.zero, even, odd);
    out.offsets[b][1] = offset<Isa>(coding.zero, sums[1][0], sums[1][1]);
  }
}

}  // namespace outrider
