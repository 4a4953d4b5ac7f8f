// MXFP4: a float of 4 bits for each weight, and a power of 2 for each block.
#pragma once

#include <bit>

#include "formats/block.h"

namespace outrider {

struct Mxfp4Block : Traits {
  static constexpr const char *kName = "mxfp4", *kGgufName = "MXFP4";
  static constexpr int kBits = 5, kZero = 16, kGgufBytes = 17;
  // Twice each float, which is a whole number, plus kZero.
  static constexpr int8_t kValues[16] = {16, 17, 18, 19, 20, 22, 24, 28,
                                         16, 15, 14, 13, 12, 10, 8,  4};

  int8_t exponents[kTile];  // of the scale, as the bits of a float's
  Nibbles codes;

  Unpacked unpack(int, int output) const {
    Unpacked w;
    w.scale = std::bit_cast<float>(uint32_t(uint8_t(exponents[output])) << 23);
    for (int i = 0; i < kBlock; ++i) w.values[i] = int8_t(kValues[codes.get(output, i)] - kZero);
    return w;
  }

  template <class Isa>
  OUTRIDER_INLINE auto quad(int, int i, int lane) const {
    return Isa::look_up(kValues, codes.quad<Isa>(i, lane));
  }
  template <class Isa>
  OUTRIDER_INLINE auto scale(int, int lane) const {
    return Isa::as_floats(unsigned_bytes<Isa>(exponents + lane) << 23);
  }

  // The two smallest scales are subnormal, and become 0. So does the scale of a block of zeros.
  bool from_gguf(const uint8_t* bytes, int output) {
    codes.from_gguf(bytes + 1, output);
    int largest = 0;
    for (int i = 0; i < kBlock; ++i) {
      largest = std::max(largest, std::abs(kValues[codes.get(output, i)] - kZero));
    }
    exponents[output] = int8_t(largest ? std::max(bytes[0] - 1, 0) : 0);
    return std::ldexp(float(largest), bytes[0] - 128) < kLargestWeight;
  }
};

}  // namespace outrider
