// GGUF's Q6_K. Each half of a block has a small whole multiplier, in units of a float that the
// superblock shares.
#pragma once

#include "formats/activations.h"

namespace outrider {

struct Q6KBlock : Traits {
  static constexpr const char *kName = "q6k", *kGgufName = "Q6_K";
  static constexpr int kBits = 6, kSpan = kParts, kGgufBytes = 210;
  static constexpr int kZero = kZeroOfKFormats, kHalves = 2;

  Half scales[kTile];
  int8_t multipliers[kParts][2][kTile];
  struct {
    Nibbles values;
    Quads high[2];  // for each half, four pairs of bits
  } parts[kParts];

  Unpacked unpack(int part, int output) const {
    const auto& p = parts[part];
    Unpacked w;
    w.scale = from_half(scales[output]);
    for (int half : {0, 1}) w.multipliers[half] = multipliers[part][half][output];
    for (int i = 0; i < kBlock; ++i) {
      const int high = p.high[i / 16][output][i % 4] >> i / 4 % 4 * 2 & 3;
      w.values[i] = int8_t((high << 4 | p.values.get(output, i)) - kZero);
    }
    return w;
  }

  template <class Isa>
  OUTRIDER_INLINE auto quad(int part, int i, int lane) const {
    const auto& p = parts[part];
    return p.values.quad<Isa>(i, lane) | bits<Isa>(p.high[i / 4], lane, i % 4 * 2, 2) << 4;
  }
  template <class Isa>
  OUTRIDER_INLINE auto scale(int lane) const {
    return Isa::halves(scales + lane);
  }
  template <class Isa>
  OUTRIDER_INLINE auto multiplier(int part, int half, int lane) const {
    return Isa::multipliers(multipliers[part][half] + lane);
  }

  bool from_gguf(const uint8_t* bytes, int output) {
    for (int n = 0; n < kParts; ++n) {
      auto& p = parts[n];
      // Four blocks share 64 bytes of low bits and 32 bytes of high bits.
      const uint8_t *low = bytes + n / 4 * 64 + n % 2 * 32, *high = bytes + 128 + n / 4 * 32;
      for (int half : {0, 1}) multipliers[n][half][output] = int8_t(bytes[192 + 2 * n + half]);
      for (int i = 0; i < kBlock; ++i) {
        p.values.set(output, i, low[i] >> n % 4 / 2 * 4);
        p.high[i / 16][output][i % 4] |= (high[i] >> n % 4 * 2 & 3) << i / 4 % 4 * 2;
      }
    }
    return read_half(bytes + 208, scales[output]);
  }
};

}  // namespace outrider
