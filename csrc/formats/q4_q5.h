// 4 or 5 bits a weight, and a scale for each block: the values of GGUF's Q4_0 and Q5_0. Q4_1 and
// Q5_1 also have a minimum for each block.
#pragma once

#include "formats/block.h"

namespace outrider {

// GGUF stores the fifth bits as one word, in front of the nibbles.
template <int Bits>
void values_from_gguf(const uint8_t* bytes, int output, Values<Bits>& values) {
  const uint8_t* nibbles = bytes + (Bits == 5 ? 4 : 0);
  for (int i = 0; i < kBlock; ++i) {
    const int fifth = Bits == 5 ? bytes[i / 8] >> i % 8 & 1 : 0;
    values.set(output, i, (nibbles[i % 16] >> i / 16 * 4 & 15) | fifth << 4);
  }
}

template <int Bits>
struct SymmetricBlock : Traits {
  static constexpr const char* kName = Bits == 4 ? "q4" : "q5";
  static constexpr const char* kGgufName = Bits == 4 ? "Q4_0" : "Q5_0";
  static constexpr int kBits = Bits, kGgufBytes = 2 + 4 * Bits;
  static constexpr int kZero = 1 << (Bits - 1);

  Half scales[kTile];
  Values<Bits> values;

  Unpacked unpack(int, int output) const {
    Unpacked w;
    w.scale = from_half(scales[output]);
    for (int i = 0; i < kBlock; ++i) w.values[i] = int8_t(values.get(output, i) - kZero);
    return w;
  }

  template <class Isa>
  OUTRIDER_INLINE auto quad(int, int i, int lane) const {
    return values.template quad<Isa>(i, lane);
  }
  template <class Isa>
  OUTRIDER_INLINE auto scale(int, int lane) const {
    return Isa::halves(scales + lane);
  }

  void quantize(const float* x, int output) {
    const float step = extreme_value(x) / -kZero, inverse = invert(step);
    scales[output] = to_half(step);
    for (int i = 0; i < kBlock; ++i) {
      values.set(output, i, std::min(2 * kZero - 1, int(x[i] * inverse + (kZero + 0.5f))));
    }
  }

  bool from_gguf(const uint8_t* bytes, int output) {
    values_from_gguf<Bits>(bytes + 2, output, values);
    return read_half(bytes, scales[output]);
  }
};

template <int Bits>
struct AsymmetricBlock : Traits {
  static constexpr const char* kName = Bits == 4 ? "q4_1" : "q5_1";
  static constexpr const char* kGgufName = Bits == 4 ? "Q4_1" : "Q5_1";
  static constexpr int kBits = Bits, kGgufBytes = 4 + 4 * Bits, kMins = 1;

  Half scales[kTile], min_scales[kTile];
  Values<Bits> values;

  Unpacked unpack(int, int output) const {
    Unpacked w;
    w.scale = from_half(scales[output]);
    w.min_scale = from_half(min_scales[output]);
    w.mins[0] = w.mins[1] = 1;
    for (int i = 0; i < kBlock; ++i) w.values[i] = int8_t(values.get(output, i));
    return w;
  }

  template <class Isa>
  OUTRIDER_INLINE auto quad(int, int i, int lane) const {
    return values.template quad<Isa>(i, lane);
  }
  template <class Isa>
  OUTRIDER_INLINE auto scale(int, int lane) const {
    return Isa::halves(scales + lane);
  }
  template <class Isa>
  OUTRIDER_INLINE auto min_scale(int lane) const {
    return Isa::halves(min_scales + lane);
  }

  bool from_gguf(const uint8_t* bytes, int output) {
    values_from_gguf<Bits>(bytes + 4, output, values);
    const bool finite =
        read_half(bytes, scales[output]) && read_half(bytes + 2, min_scales[output]);
    min_scales[output] ^= 0x8000;  // GGUF adds what we subtract
    return finite;
  }
};

using Q4Block = SymmetricBlock<4>;
using Q5Block = SymmetricBlock<5>;
using Q41Block = AsymmetricBlock<4>;
using Q51Block = AsymmetricBlock<5>;

}  // namespace outrider
