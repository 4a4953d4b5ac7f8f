// What all weight formats share. Every kernel set reads the same layouts.
//
// A format is a struct that holds `kSpan` blocks of inputs for one tile of outputs. It has:
//
//   kName, kGgufName   its names here and in GGUF
//   unpack             one block of one output as plain numbers, which defines what it means
//   quad, scale        the same for the outputs from `lane` on, as the vectors of an `Isa` (see
//                      kernels/multiply.h). With kOneScale it also has `multiplier`. With kMins it
//                      has `min_scale`, and with both it has `min_pair`.
//   quantize           optional: fills one output from floats
//   from_gguf          optional: fills one output from kGgufBytes bytes. It returns false if a
//                      value has no place here or is not a number.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <tuple>

#include "require.h"
#include "scalar.h"

#define OUTRIDER_INLINE [[gnu::always_inline]] inline

namespace outrider {

constexpr int kBlock = 32;  // inputs
constexpr int kParts = 8;   // blocks in a superblock
constexpr int kSuperblock = kParts * kBlock;
constexpr int kTile = 16;  // outputs that are stored side by side, one per 32-bit lane
constexpr float kSmallestScale = 1e-30f;
constexpr float kLargestWeight = 5e5f;  // beyond that, a scale would not fit 16 bits

// A format inherits these, and restates those that differ. It also states kBits: how many bits the
// values have that `quad` gives. At 8 they are signed.
struct Traits {
  static constexpr int kSpan = 1;  // the blocks that are stored together: 1 or kParts
  // Whether a superblock has one float scale and small whole multipliers, as K formats do.
  static constexpr bool kOneScale = false;
  static constexpr int kZero = 0;         // the unsigned value that stands for 0
  static constexpr int kHalves = 1;       // 2 if inputs 0-15 and 16-31 of a block are summed apart
  static constexpr int kMins = 0;         // in a block: none, one, or one for each half
  static constexpr bool kFloats = false;  // multiplied as floats, with no quantised activations
};

// A lane holds 4 consecutive inputs of one output. So a kernel broadcasts 4 activations at a time,
// and never sums across lanes.
using Quads = uint8_t[kTile][4];  // (output, input % 4)

// One block of one output. A weight is scale * multiplier * value - min_scale * min.
struct Unpacked {
  int8_t values[kBlock];
  float scale, min_scale = 0;
  int multipliers[2] = {1, 1}, mins[2] = {};  // for each half
};

// `width` bits of every byte in a vector of quads, from bit `shift` up, moved to bit `place`.
template <class Isa>
OUTRIDER_INLINE auto bits(const Quads& quads, int lane, int shift, int width, int place = 0) {
  const auto words = Isa::words(quads[lane]);
  const auto moved = shift >= place ? words >> (shift - place) : words << (place - shift);
  return moved & (((1u << width) - 1) << place) * 0x01010101u;
}

// One byte for each lane, as a number from 0 to 255.
template <class Isa>
OUTRIDER_INLINE auto unsigned_bytes(const int8_t* bytes) {
  return Isa::multipliers(bytes) & 0xff;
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

  void from_gguf(const uint8_t* bytes, int output) {  // 16 of them, in the same order
    for (int i = 0; i < kBlock; ++i) set(output, i, bytes[i % 16] >> i / 16 * 4);
  }
};

// 2 bits for each input. Each half of the block has its own bytes.
struct BitPairs {
  Quads quads[2];

  int get(int output, int i) const { return quads[i / 16][output][i % 4] >> i / 4 % 4 * 2 & 3; }
  void set(int output, int i, int value) {
    quads[i / 16][output][i % 4] |= uint8_t((value & 3) << i / 4 % 4 * 2);
  }
  template <class Isa>
  OUTRIDER_INLINE auto quad(int i, int lane, int place = 0) const {
    return bits<Isa>(quads[i / 4], lane, i % 4 * 2, 2, place);
  }
};

// 1 bit for each input. Bit i of a byte belongs to inputs 4i to 4i + 3.
struct SingleBits {
  Quads quads;

  int get(int output, int i) const { return quads[output][i % 4] >> i / 4 & 1; }
  void set(int output, int i, int value) { quads[output][i % 4] |= uint8_t((value & 1) << i / 4); }
  template <class Isa>
  OUTRIDER_INLINE auto quad(int i, int lane, int place) const {
    return bits<Isa>(quads, lane, i, 1, place);
  }
};

// The two sets of bits of one value.
template <class Low, int LowBits, class High>
struct JoinedBits {
  Low low;
  High high;

  int get(int output, int i) const { return high.get(output, i) << LowBits | low.get(output, i); }
  void set(int output, int i, int value) {
    low.set(output, i, value);
    high.set(output, i, value >> LowBits);
  }
  template <class Isa>
  OUTRIDER_INLINE auto quad(int i, int lane) const {
    return low.template quad<Isa>(i, lane) | high.template quad<Isa>(i, lane, LowBits);
  }
};

// One block of values with 2 to 6 bits each.
template <int Bits>
using Values = std::tuple_element_t<
    Bits - 2, std::tuple<BitPairs, JoinedBits<BitPairs, 2, SingleBits>, Nibbles,
                         JoinedBits<Nibbles, 4, SingleBits>, JoinedBits<Nibbles, 4, BitPairs>>>;

// The value in a block that is furthest from 0.
inline float extreme_value(const float* x) {
  float extreme = 0, size = 0;
  bool finite = true;
  for (int i = 0; i < kBlock; ++i) {
    finite &= std::fabs(x[i]) < kLargestWeight;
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
