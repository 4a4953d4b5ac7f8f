// 4 bits a weight, and a scale for each block: the values of GGUF's Q4_0.
#pragma once

#include "formats/block.h"

namespace outrider {

struct Q4Block : Traits {
  static constexpr const char *kName = "q4", *kGgufName = "Q4_0";
  static constexpr int kBits = 4, kGgufBytes = 18;
  static constexpr int kZero = 8;

  Half scales[kTile];
  Nibbles values;

  Unpacked unpack(int, int output) const {
    Unpacked w;
    w.scale = from_half(scales[output]);
    for (int i = 0; i < kBlock; ++i) w.values[i] = int8_t(values.get(output, i) - kZero);
    return w;
  }

  template <class Isa>
  OUTRIDER_INLINE auto quad(int, int i, int lane) const {
    return values.quad<Isa>(i, lane);
  }
  template <class Isa>
  OUTRIDER_INLINE auto scale(int lane) const {
    return Isa::halves(scales + lane);
  }

  void quantize(const float* x, int output) {
    const float step = extreme_value(x) / -8, inverse = invert(step);
    scales[output] = to_half(step);
    for (int i = 0; i < kBlock; ++i)
      values.set(output, i, std::min(15, int(x[i] * inverse + 8.5f)));
  }

  bool from_gguf(const uint8_t* bytes, int output) {
    for (int i = 0; i < kBlock; ++i) values.set(output, i, bytes[2 + i % 16] >> i / 16 * 4);
    return read_half(bytes, scales[output]);
  }
};

}  // namespace outrider
