// Activations as the quantised products read them.
#pragma once

#include "formats/block.h"

namespace outrider {

// One superblock of one row, rounded to 8 bits.
struct alignas(64) Activations {
  int8_t values[kParts][kBlock];
  float scales[kParts];        // for K formats, the first serves all blocks
  int32_t offsets[kParts][2];  // -zero * sum(values), of a block or each half: where its sum starts
  int16_t sums[2 * kParts];    // of the values that share a minimum: each block's, or each half's
};

// What a format needs of its activations. Formats with the same coding share them.
struct Coding {
  bool one_scale;  // for the whole superblock, so that its sum is a whole number
  int zero;
  bool half_sums;

  bool operator==(const Coding&) const = default;
};

// A format whose zero is 0 reads no offsets. So it can share those of Q6_K or of Q5_0.
template <class Block>
constexpr Coding kCodingOf = {Block::kOneScale,
                              Block::kZero       ? Block::kZero
                              : Block::kOneScale ? 32
                                                 : 16,
                              Block::kMins == 2};

constexpr float kLargestValue = 127.0f;

// The two bounds below let sums stay in 16 bits. They hold before rounding, which adds at most 0.5
// to each value. Most activations meet them anyway; for the others the scale is raised.

// With a scale for each block: the magnitudes of inputs i, i + 1, i + 16 and i + 17 (i even) add up
// to at most 258, and 258 * 127 < 2^15. That spares AVX2 a quarter of its multiplications.
constexpr float kLargestGroup = 256.0f;

// With one scale: the magnitudes in half a block add up to at most 1023, and 1023 * 32 < 2^15.
// One instruction then applies a K format's multiplier and adds the result.
constexpr float kLargestHalf = 1014.0f;

}  // namespace outrider
