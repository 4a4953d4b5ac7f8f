// GGUF's Q6_K. Each half of a block has a small whole scale, in units of a float that 8 blocks
// share.
#pragma once

#include "formats/block.h"

namespace outrider {

struct Q6KBlock : Traits {
  static constexpr const char *kName = "q6k", *kGgufName = "Q6_K";
  static constexpr int kBits = 6, kSpan = 8, kGgufBytes = 210;
  static constexpr Coding kCoding{32, 2};

  Half unit[kTile];
  struct {
    int8_t scales[2][kTile];
    Nibbles values;
    Quads high[2];  // for each half, four pairs of bits
  } parts[kSpan];

  Unpacked unpack(int part, int output) const {
    const auto& p = parts[part];
    Unpacked w;
    for (int half : {0, 1}) w.scales[half] = from_half(unit[output]) * p.scales[half][output];
    for (int i = 0; i < kBlock; ++i) {
      const int high = p.high[i / 16][output][i % 4] >> i / 4 % 4 * 2 & 3;
      w.values[i] = int8_t((high << 4 | p.values.get(output, i)) - kCoding.zero);
    }
    return w;
  }

  template <class Isa>
  OUTRIDER_INLINE auto quad(int part, int i, ptrdiff_t gap) const {
    const auto& p = parts[part];
    return p.values.quad<Isa>(i, gap) | bits<Isa>(p.high[i / 4], gap, i % 4 * 2, 2) << 4;
  }
  template <class Isa>
  OUTRIDER_INLINE auto scale(int part, int half, ptrdiff_t gap) const {
    return Isa::halves(unit, gap) * Isa::bytes(parts[part].scales[half], gap);
  }

  bool from_gguf(const uint8_t* bytes, int output) {
    for (int n = 0; n < kSpan; ++n) {
      auto& p = parts[n];
      // Four blocks share 64 bytes of low bits and 32 bytes of high bits.
      const uint8_t *low = bytes + n / 4 * 64 + n % 2 * 32, *high = bytes + 128 + n / 4 * 32;
      for (int half : {0, 1}) p.scales[half][output] = int8_t(bytes[192 + 2 * n + half]);
      for (int i = 0; i < kBlock; ++i) {
        p.values.set(output, i, low[i] >> n % 4 / 2 * 4);
        p.high[i / 16][output][i % 4] |= (high[i] >> n % 4 * 2 & 3) << i / 4 % 4 * 2;
      }
    }
    return read_half(bytes + 208, unit[output]);
  }
};

}  // namespace outrider
