// What all weight formats share. Every kernel set reads the same layouts.
//
// A format is a struct that holds `kSpan` blocks of inputs for one tile of outputs. It has:
//
//   kName, kGgufName   its names here and in GGUF
//   unpack             one block of one output as plain numbers, which defines what it means
//   quad, scale        the same for the outputs from `lane` on, as the vectors of an `Isa` (see
//                      kernels/multiply.h). A K format also has `multiplier`, and may have `min_*`.
//   quantize           optional: fills one output from floats
//   from_gguf          optional: fills one output from kGgufBytes bytes. It returns false if a
//                      value has no place here or is not a number.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "require.h"
#include "scalar.h"

#define OUTRIDER_INLINE [[gnu::always_inline]] inline

namespace outrider {

constexpr int kBlock = 32;  // inputs
constexpr int kParts = 8;   // blocks in a superblock
constexpr int kSuperblock = kParts * kBlock;
constexpr int kTile = 16;  // outputs that are stored side by side, one per 32-bit lane
constexpr float kSmallestScale = 1e-30f;

// A format inherits these, states its kBits per value, and restates those that differ.
struct Traits {
  static constexpr int kSpan = 1;  // the blocks that share a float scale: 1, or kParts if K format
  static constexpr int kZero = 0;  // the unsigned value that stands for 0
  static constexpr int kHalves = 1;  // 2 if inputs 0-15 and 16-31 of a block are summed apart
  static constexpr bool kHasMins = false;
  static constexpr bool kFloats = false;  // multiplied as floats, with no quantised activations
};

// A lane holds 4 consecutive inputs of one output. So a kernel broadcasts 4 activations at a time,
// and never sums across lanes.
using Quads = uint8_t[kTile][4];  // (output, input % 4)

// One block of one output. A weight is scale * multiplier * value - min_scale * min.
struct Unpacked {
  int8_t values[kBlock];
  float scale, min_scale = 0;
  int multipliers[2] = {1, 1}, min = 0;  // a multiplier for each half
};

// `width` bits of every byte in a vector of quads, from bit `shift` up.
template <class Isa>
OUTRIDER_INLINE auto bits(const Quads& quads, int lane, int shift, int width) {
  return Isa::words(quads[lane]) >> shift & ((1u << width) - 1) * 0x01010101u;
}

// 4 bits for each input. The low nibbles hold inputs 0-15, and the high ones 16-31.
struct Nibbles {
  Quads quads[4];

  int get(int output, int i) const { return quads[i / 4 % 4][output][i % 4] >> i / 16 * 4 & 15; }
  void set(int output, int i, int value) {  // once, where there are zeros
    quads[i / 4 % 4][output][i % 4] |= uint8_t((value & 15) << i / 16 * 4);
  }
  template <class Isa>
  OUTRIDER_INLINE auto quad(int i, int lane) const {
    return bits<Isa>(quads[i % 4], lane, i / 4 * 4, 4);
  }
};

// The value in a block that is furthest from 0.
inline float extreme_value(const float* x) {
  float extreme = 0, size = 0;
  bool finite = true;
  for (int i = 0; i < kBlock; ++i) {
    finite &= std::fabs(x[i]) < 5e5f;  // beyond that, a scale would not fit 16 bits
    extreme = std::fabs(x[i]) > size ? x[i] : extreme;
    size = std::max(size, std::fabs(x[i]));
  }
  require(finite, "a weight is infinite, huge or not a number");
  return extreme;
}

inline float invert(float scale) { return std::fabs(scale) > kSmallestScale ? 1 / scale : 0; }

// Reads a scale of GGUF's, and returns whether it is finite.
inline bool read_half(const uint8_t* bytes, Half& half) {
  half = Half(bytes[0] | bytes[1] << 8);
  return (half & 0x7c00) != 0x7c00;
}

}  // namespace outrider
