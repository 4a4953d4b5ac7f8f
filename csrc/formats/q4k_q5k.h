// GGUF's Q4_K and Q5_K, which differ in one bit a weight. Each block has a small whole scale and
// minimum, in units of two floats that 8 blocks share.
#pragma once

#include <type_traits>

#include "formats/block.h"

namespace outrider {

template <int Bits>
struct MinBlock : Traits {
  static constexpr const char* kName = Bits == 4 ? "q4k" : "q5k";
  static constexpr const char* kGgufName = Bits == 4 ? "Q4_K" : "Q5_K";
  static constexpr int kBits = Bits, kSpan = 8, kGgufBytes = 16 + 32 * Bits;
  static constexpr bool kHasMins = true;

  struct FourBits {
    int8_t scales[kTile], mins[kTile];
    Nibbles values;
  };
  struct FiveBits : FourBits {
    Quads high;  // bit i belongs to inputs 4i to 4i + 3
  };
  Half unit[kTile], min_unit[kTile];
  std::conditional_t<Bits == 4, FourBits, FiveBits> parts[kSpan];

  Unpacked unpack(int part, int output) const {
    const auto& p = parts[part];
    Unpacked w;
    w.scales[0] = w.scales[1] = from_half(unit[output]) * p.scales[output];
    w.min = from_half(min_unit[output]) * p.mins[output];
    for (int i = 0; i < kBlock; ++i) {
      w.values[i] = int8_t(p.values.get(output, i));
      if constexpr (Bits == 5) w.values[i] |= (p.high[output][i % 4] >> i / 4 & 1) << 4;
    }
    return w;
  }

  template <class Isa>
  OUTRIDER_INLINE auto quad(int part, int i, ptrdiff_t gap) const {
    const auto low = parts[part].values.template quad<Isa>(i, gap);
    if constexpr (Bits == 5) {
      return low | bits<Isa>(parts[part].high, gap, i, 1) << 4;
    } else {
      return low;
    }
  }
  template <class Isa>
  OUTRIDER_INLINE auto scale(int part, int, ptrdiff_t gap) const {
    return Isa::halves(unit, gap) * Isa::bytes(parts[part].scales, gap);
  }
  template <class Isa>
  OUTRIDER_INLINE auto min(int part, ptrdiff_t gap) const {
    return Isa::halves(min_unit, gap) * Isa::bytes(parts[part].mins, gap);
  }

  bool from_gguf(const uint8_t* bytes, int output) {
    const uint8_t *six = bytes + 4, *low = bytes + kGgufBytes - 128;
    for (int n = 0; n < kSpan; ++n) {
      auto& p = parts[n];
      // 12 bytes hold 16 numbers of 6 bits. The later blocks use the earlier ones' spare bits.
      p.scales[output] = int8_t(n < 4 ? six[n] & 63 : (six[n + 4] & 15) | six[n - 4] >> 6 << 4);
      p.mins[output] = int8_t(n < 4 ? six[n + 4] & 63 : six[n + 4] >> 4 | six[n] >> 6 << 4);
      for (int i = 0; i < kBlock; ++i) {
        p.values.set(output, i, low[n / 2 * kBlock + i] >> n % 2 * 4);
        if constexpr (Bits == 5) p.high[output][i % 4] |= (bytes[16 + i] >> n & 1) << i / 4;
      }
    }
    return read_half(bytes, unit[output]) && read_half(bytes + 2, min_unit[output]);
  }
};

using Q4KBlock = MinBlock<4>;
using Q5KBlock = MinBlock<5>;

}  // namespace outrider
