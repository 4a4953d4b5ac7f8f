// The upper 16 bits of a float. It has `weight` in place of a quantised format's `unpack`.
#pragma once

#include <bit>

#include "formats/block.h"

namespace outrider {

struct Bf16Block : Traits {
  static constexpr const char *kName = "bf16", *kGgufName = "BF16";
  static constexpr int kBits = 16;
  static constexpr bool kFloats = true;

  uint16_t values[kBlock / 2][kTile][2];

  float weight(int output, int i) const {
    return std::bit_cast<float>(uint32_t(values[i / 2][output][i % 2]) << 16);
  }

  // Inputs i and i + 1 of the outputs from `lane` on.
  template <class Isa>
  OUTRIDER_INLINE void pair(int i, int lane, typename Isa::Floats& even,
                            typename Isa::Floats& odd) const {
    const auto both = Isa::words(values[i / 2][lane]);
    even = Isa::as_floats(both << 16);
    odd = Isa::as_floats(both & 0xffff0000u);
  }

  void quantize(const float* x, int output) {
    for (int i = 0; i < kBlock; ++i) {
      const uint32_t word = std::bit_cast<uint32_t>(x[i]);  // rounded with ties to even
      values[i / 2][output][i % 2] = uint16_t((word + 0x7fff + (word >> 16 & 1)) >> 16);
    }
  }
};

}  // namespace outrider
