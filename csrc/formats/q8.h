// 8 bits a weight, and a scale for each block: the values of GGUF's Q8_0.
#pragma once

#include "formats/block.h"

namespace outrider {

struct Q8Block : Traits {
  static constexpr const char *kName = "q8", *kGgufName = "Q8_0";
  static constexpr int kBits = 8, kGgufBytes = 34;
  static constexpr int kZero = 128;  // for processors that must flip the sign bit

  Half scales[kTile];
  Quads values[8];  // signed, from -127 to 127

  Unpacked unpack(int, int output) const {
    Unpacked w;
    w.scale = from_half(scales[output]);
    for (int i = 0; i < kBlock; ++i) w.values[i] = int8_t(values[i / 4][output][i % 4]);
    return w;
  }

  template <class Isa>
  OUTRIDER_INLINE auto quad(int, int i, int lane) const {
    return Isa::words(values[i][lane]) ^ (Isa::kSignedWeights ? 0 : 0x80808080u);
  }
  template <class Isa>
  OUTRIDER_INLINE auto scale(int, int lane) const {
    return Isa::halves(scales + lane);
  }

  void quantize(const float* x, int output) {
    const float step = std::fabs(extreme_value(x)) / 127, inverse = invert(step);
    scales[output] = to_half(step);
    for (int i = 0; i < kBlock; ++i) {
      const float value = x[i] * inverse;  // rounded with halves away from zero
      values[i / 4][output][i % 4] = uint8_t(int(value + std::copysign(0.49999997f, value)));
    }
  }

  bool from_gguf(const uint8_t* bytes, int output) {
    const uint8_t* stored = bytes + 2;
    for (int i = 0; i < kBlock; ++i) values[i / 4][output][i % 4] = stored[i];
    return read_half(bytes, scales[output]) && std::count(stored, stored + kBlock, 128) == 0;
  }
};

}  // namespace outrider
