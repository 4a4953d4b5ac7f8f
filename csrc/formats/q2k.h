// GGUF's Q2_K. Each half of a block has a multiplier and a minimum of 4 bits, in units of two
// floats that the superblock shares.
#pragma once

#include "formats/block.h"

namespace outrider {

struct Q2KBlock : Traits {
  static constexpr const char *kName = "q2k", *kGgufName = "Q2_K";
  static constexpr int kBits = 2, kSpan = kParts, kGgufBytes = 84, kHalves = 2, kMins = 2;
  static constexpr bool kOneScale = true;

  Half scales[kTile], min_scales[kTile];
  int8_t factors[kParts][2][kTile];  // the multiplier in the low nibble, and the minimum above it
  BitPairs parts[kParts];

  Unpacked unpack(int part, int output) const {
    Unpacked w;
    w.scale = from_half(scales[output]);
    w.min_scale = from_half(min_scales[output]);
    for (int half : {0, 1}) {
      w.multipliers[half] = factors[part][half][output] & 15;
      w.mins[half] = factors[part][half][output] >> 4 & 15;
    }
    for (int i = 0; i < kBlock; ++i) w.values[i] = int8_t(parts[part].get(output, i));
    return w;
  }

  template <class Isa>
  OUTRIDER_INLINE auto quad(int part, int i, int lane) const {
    return parts[part].quad<Isa>(i, lane);
  }
  template <class Isa>
  OUTRIDER_INLINE auto scale(int, int lane) const {
    return Isa::halves(scales + lane);
  }
  template <class Isa>
  OUTRIDER_INLINE auto multiplier(int part, int half, int lane) const {
    return Isa::multipliers(factors[part][half] + lane) & (Isa::kPairedSums ? 0xf000f : 0xf);
  }
  template <class Isa>
  OUTRIDER_INLINE auto min_scale(int lane) const {
    return Isa::halves(min_scales + lane);
  }
  template <class Isa>
  OUTRIDER_INLINE auto min_pair(int part, int lane) const {
    return unsigned_bytes<Isa>(factors[part][0] + lane) >> 4 |
           unsigned_bytes<Isa>(factors[part][1] + lane) >> 4 << 16;
  }

  bool from_gguf(const uint8_t* bytes, int output) {
    for (int n = 0; n < kParts; ++n) {
      for (int half : {0, 1}) factors[n][half][output] = int8_t(bytes[2 * n + half]);
      for (int i = 0; i < kBlock; ++i) {
        parts[n].set(output, i, bytes[16 + n / 4 * 32 + i] >> n % 4 * 2);
      }
    }
    return read_half(bytes + 80, scales[output]) && read_half(bytes + 82, min_scales[output]);
  }
};

}  // namespace outrider
