// How weights and activations lie in memory. Every kernel set reads these same layouts.
#pragma once

#include <cstddef>
#include <cstdint>

namespace outrider {

using Half = uint16_t;  // the bits of an IEEE binary16 number

constexpr int kBlock = 32;  // inputs that share one scale
constexpr int kTile = 8;    // outputs that are computed side by side, one per 32-bit lane

enum class Format { q8, q4 };

// One block of inputs for one tile of outputs. A lane holds 4 consecutive inputs of one output, so
// a kernel broadcasts 4 activations at a time and never sums across lanes.
struct Q8Block {
  Half scales[kTile];
  int8_t values[8][kTile][4];  // (input / 4, output, input % 4), from -127 to 127
};

struct Q4Block {
  Half scales[kTile];
  uint8_t values[4][kTile][4];  // value + 8; low nibbles hold inputs 0-15, high nibbles 16-31
};

// One block of one row's activations.
//
// The scale keeps the magnitudes of inputs i, i + 1, i + 16 and i + 17 (i even) to a sum of at most
// 258. Their products with 8-bit weights then add up exactly in 16 bits, as 258 * 127 < 2^15, which
// spares AVX2 a quarter of its multiplications. Most blocks meet the bound anyway.
struct ActivationBlock {
  int8_t values[kBlock];
  float scale;
  int32_t offset;  // -8 * sum(values): undoes the + 8 in 4-bit weights
};

constexpr float kLargestValue = 127.0f;
constexpr float kLargestGroup = 256.0f;  // before rounding, which adds at most 4 * 0.5
constexpr float kSmallestScale = 1e-30f;

// A page holds the keys and values of this many slots. For each layer and KV head in turn, it has
// keys as (dimension, slot) and then values as (slot, dimension). Either way, lanes are outputs.
constexpr int kPageSlots = 32;

}  // namespace outrider
