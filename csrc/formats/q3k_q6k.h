// GGUF's Q3_K and Q6_K. Each half of a block has a small whole multiplier, in units of a float that
// the superblock shares.
#pragma once

#include "formats/block.h"

namespace outrider {

template <int Bits>
struct HalvedBlock : Traits {
  static constexpr const char* kName = Bits == 3 ? "q3k" : "q6k";
  static constexpr const char* kGgufName = Bits == 3 ? "Q3_K" : "Q6_K";
  static constexpr int kBits = Bits, kSpan = kParts, kGgufBytes = Bits == 3 ? 110 : 210;
  static constexpr int kZero = 1 << (Bits - 1), kHalves = 2;
  static constexpr bool kOneScale = true;

  Half scales[kTile];
  int8_t multipliers[kParts][2][kTile];
  Values<Bits> parts[kParts];

  Unpacked unpack(int part, int output) const {
    Unpacked w;
    w.scale = from_half(scales[output]);
    for (int half : {0, 1}) w.multipliers[half] = multipliers[part][half][output];
    for (int i = 0; i < kBlock; ++i) w.values[i] = int8_t(parts[part].get(output, i) - kZero);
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
  OUTRIDER_INLINE auto multiplier(int part, int half, int lane) const {
    return Isa::multipliers(multipliers[part][half] + lane);
  }

  bool from_gguf(const uint8_t* bytes, int output) {
    for (int n = 0; n < kParts; ++n) {
      for (int half : {0, 1}) {
        multipliers[n][half][output] = int8_t(stored_multiplier(bytes, 2 * n + half));
      }
      for (int i = 0; i < kBlock; ++i) parts[n].set(output, i, stored_value(bytes, n, i));
    }
    return read_half(bytes + kGgufBytes - 2, scales[output]);
  }

  static int stored_multiplier(const uint8_t* bytes, int n) {
    if (Bits == 6) return int8_t(bytes[192 + n]);
    const int low = bytes[96 + n % 8] >> n / 8 * 4 & 15, high = bytes[104 + n % 4] >> n / 4 * 2 & 3;
    return (high << 4 | low) - 32;
  }

  // In both types, four blocks share 32 bytes of bit pairs.
  static int stored_value(const uint8_t* bytes, int n, int i) {
    const int pair = bytes[(Bits == 3 ? 32 : 128) + n / 4 * 32 + i] >> n % 4 * 2 & 3;
    if (Bits == 3) return (bytes[i] >> n & 1) << 2 | pair;
    return pair << 4 | (bytes[n / 4 * 64 + n % 2 * 32 + i] >> n % 4 / 2 * 4 & 15);
  }
};

using Q3KBlock = HalvedBlock<3>;
using Q6KBlock = HalvedBlock<6>;

}  // namespace outrider
