// GGUF's Q4_K and Q5_K, which differ in one bit a weight. Each block has a small whole multiplier
// and minimum, in units of two floats that the superblock shares.
#pragma once

#include "formats/block.h"

namespace outrider {

template <int Bits>
struct MinBlock : Traits {
  static constexpr const char* kName = Bits == 4 ? "q4k" : "q5k";
  static constexpr const char* kGgufName = Bits == 4 ? "Q4_K" : "Q5_K";
  static constexpr int kBits = Bits, kSpan = kParts, kGgufBytes = 16 + 32 * Bits;
  static constexpr int kHalves = Bits == 4 ? 1 : 2;  // so that each sum fits 16 bits
  static constexpr bool kOneScale = true;
  static constexpr int kMins = 1;

  Half scales[kTile], min_scales[kTile];
  int8_t multipliers[kParts][kTile];
  int8_t mins[kParts / 2][kTile][2];  // those of two blocks share a lane
  Values<Bits> parts[kParts];

  Unpacked unpack(int part, int output) const {
    Unpacked w;
    w.scale = from_half(scales[output]);
    w.min_scale = from_half(min_scales[output]);
    w.multipliers[0] = w.multipliers[1] = multipliers[part][output];
    w.mins[0] = w.mins[1] = mins[part / 2][output][part % 2];
    for (int i = 0; i < kBlock; ++i) w.values[i] = int8_t(parts[part].get(output, i));
    return w;
  }

  template <class Isa>
  OUTRIDER_INLINE auto quad(int part, int i, int lane) const {
    return parts[part].template quad<Isa>(i, lane);
  }
  template <class Isa>
  OUTRIDER_INLINE auto scale(int, int lane) const {
    return Isa::halves(scales + lane);
  }
  template <class Isa>
  OUTRIDER_INLINE auto multiplier(int part, int, int lane) const {
    return Isa::multipliers(multipliers[part] + lane);
  }
  template <class Isa>
  OUTRIDER_INLINE auto min_scale(int lane) const {
    return Isa::halves(min_scales + lane);
  }
  template <class Isa>
  OUTRIDER_INLINE auto min_pair(int pair, int lane) const {
    return Isa::widened(mins[pair][lane]);
  }

  bool from_gguf(const uint8_t* bytes, int output) {
    const uint8_t *six = bytes + 4, *low = bytes + kGgufBytes - 128;
    for (int n = 0; n < kParts; ++n) {
      // 12 bytes hold 16 numbers of 6 bits. The later blocks use the earlier ones' spare bits.
      multipliers[n][output] =
          int8_t(n < 4 ? six[n] & 63 : (six[n + 4] & 15) | six[n - 4] >> 6 << 4);
      mins[n / 2][output][n % 2] =
          int8_t(n < 4 ? six[n + 4] & 63 : six[n + 4] >> 4 | six[n] >> 6 << 4);
      for (int i = 0; i < kBlock; ++i) {
        const int fifth = Bits == 5 ? bytes[16 + i] >> n & 1 : 0;
        parts[n].set(output, i, (low[n / 2 * kBlock + i] >> n % 2 * 4 & 15) | fifth << 4);
      }
    }
    return read_half(bytes, scales[output]) && read_half(bytes + 2, min_scales[output]);
  }
};

using Q4KBlock = MinBlock<4>;
using Q5KBlock = MinBlock<5>;

}  // namespace outrider
