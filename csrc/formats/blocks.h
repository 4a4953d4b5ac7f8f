// How weights and activations lie in memory. Every kernel set reads these same layouts.
#pragma once

#include <cstddef>
#include <cstdint>

namespace outrider {

using Half = uint16_t;  // the bits of an IEEE binary16 number

constexpr int kBlock = 32;  // inputs that share one scale
constexpr int kTile = 8;    // outputs that are computed side by side, one per 32-bit lane

enum class Format { q8, q4, q4k, q5k, q6k, bf16 };

// How a format's unsigned values stand for whole numbers.
struct Coding {
  int zero;    // the value that means 0
  int halves;  // 2 if inputs 0-15 and 16-31 have scales of their own, else 1
};

// Each struct below is `kSpan` blocks of inputs for one tile of outputs. A lane holds 4 consecutive
// inputs of one output, so a kernel broadcasts 4 activations at a time and never sums across lanes.
using Quads = uint8_t[kTile][4];  // (output, input % 4)

struct Q8Block {
  static constexpr int kSpan = 1;
  static constexpr Coding kCoding{128, 1};  // for processors that must flip the sign bit
  Half scales[kTile];
  Quads values[8];  // signed, from -127 to 127
};

struct Q4Block {
  static constexpr int kSpan = 1;
  static constexpr Coding kCoding{8, 1};
  Half scales[kTile];
  Quads values[4];  // low nibbles hold inputs 0-15, high nibbles 16-31
};

// GGUF's K formats give each block a small whole scale, in units of a float that 8 blocks share.
// Q4_K and Q5_K also subtract a minimum, stored in the same way.
struct Q4KBlock {
  static constexpr int kSpan = 8;
  static constexpr Coding kCoding{0, 1};
  Half unit[kTile], min_unit[kTile];
  struct {
    int8_t scales[1][kTile], mins[kTile];
    Quads values[4];
  } parts[kSpan];
};

struct Q5KBlock {
  static constexpr int kSpan = 8;
  static constexpr Coding kCoding{0, 1};
  Half unit[kTile], min_unit[kTile];
  struct {
    int8_t scales[1][kTile], mins[kTile];
    Quads values[4];
    Quads high;  // bit i belongs to inputs 4i to 4i + 3
  } parts[kSpan];
};

struct Q6KBlock {
  static constexpr int kSpan = 8;
  static constexpr Coding kCoding{32, 2};
  Half unit[kTile];
  struct {
    int8_t scales[2][kTile];
    Quads values[4];
    Quads high[2];  // for each half, four pairs of bits
  } parts[kSpan];
};

// Meets activations as floats, input by input.
struct Bf16Block {
  static constexpr int kSpan = 1;
  static constexpr Coding kCoding{0, 1};
  uint16_t values[kBlock / 2][kTile][2];
};

template <class Block>
constexpr bool kHasMins = requires(Block block) { block.min_unit; };

// Calls `use` with a null pointer to the format's struct.
template <class Use>
auto with_block(Format format, Use use) {
  // clang-format off
  switch (format) {
    case Format::q8: return use(static_cast<const Q8Block*>(nullptr));
    case Format::q4: return use(static_cast<const Q4Block*>(nullptr));
    case Format::q4k: return use(static_cast<const Q4KBlock*>(nullptr));
    case Format::q5k: return use(static_cast<const Q5KBlock*>(nullptr));
    case Format::q6k: return use(static_cast<const Q6KBlock*>(nullptr));
    default: return use(static_cast<const Bf16Block*>(nullptr));
  }
  // clang-format on
}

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
constexpr float kSmallestScale = 1e-30f;

// A page holds the keys and values of this many slots. For each layer and KV head in turn, it has
// keys as (dimension, slot) and then values as (slot, dimension). Either way, lanes are outputs.
constexpr int kPageSlots = 32;

}  // namespace outrider
