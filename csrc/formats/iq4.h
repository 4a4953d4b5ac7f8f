// GGUF's IQ4_NL and IQ4_XS: 4 bits a weight, which pick one of 16 unevenly spaced values. IQ4_NL
// has a scale for each block. IQ4_XS has 6 bits for each, in units of a float that the superblock
// shares.
#pragma once

#include "formats/block.h"

namespace outrider {

// What the two have in common. To the kernels, the values that they pick are those of q8.
struct Iq4Traits : Traits {
  static constexpr int kBits = 8, kZero = 128;
  static constexpr int8_t kValues[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                         1,    13,   25,  38,  53,  69,  89,  113};

  static Unpacked picked(const Nibbles& codes, int output, float scale) {
    Unpacked w;
    w.scale = scale;
    for (int i = 0; i < kBlock; ++i) w.values[i] = kValues[codes.get(output, i)];
    return w;
  }
  template <class Isa>
  OUTRIDER_INLINE static auto picked(const Nibbles& codes, int i, int lane) {
    return Isa::look_up(kValues, codes.quad<Isa>(i, lane)) ^
           (Isa::kSignedWeights ? 0 : 0x80808080u);
  }
};

struct Iq4NlBlock : Iq4Traits {
  static constexpr const char *kName = "iq4nl", *kGgufName = "IQ4_NL";
  static constexpr int kGgufBytes = 18;

  Half scales[kTile];
  Nibbles codes;

  Unpacked unpack(int, int output) const {
    return picked(codes, output, from_half(scales[output]));
  }

  template <class Isa>
  OUTRIDER_INLINE auto quad(int, int i, int lane) const {
    return picked<Isa>(codes, i, lane);
  }
  template <class Isa>
  OUTRIDER_INLINE auto scale(int, int lane) const {
    return Isa::halves(scales + lane);
  }

  bool from_gguf(const uint8_t* bytes, int output) {
    codes.from_gguf(bytes + 2, output);
    return read_half(bytes, scales[output]);
  }
};

// Its sums outgrow 16 bits, so each block's is scaled as a float, unlike a K format's.
struct Iq4XsBlock : Iq4Traits {
  static constexpr const char *kName = "iq4xs", *kGgufName = "IQ4_XS";
  static constexpr int kSpan = kParts, kGgufBytes = 136, kZeroMultiplier = 32;

  Half scales[kTile];
  int8_t multipliers[kParts][kTile];
  Nibbles parts[kParts];

  Unpacked unpack(int part, int output) const {
    const float multiplier = float(multipliers[part][output] - kZeroMultiplier);
    return picked(parts[part], output, from_half(scales[output]) * multiplier);
  }

  template <class Isa>
  OUTRIDER_INLINE auto quad(int part, int i, int lane) const {
    return picked<Isa>(parts[part], i, lane);
  }
  template <class Isa>
  OUTRIDER_INLINE auto scale(int part, int lane) const {
    const auto stored = Isa::to_floats(unsigned_bytes<Isa>(multipliers[part] + lane));
    return Isa::halves(scales + lane) * (stored - Isa::Floats::all(kZeroMultiplier));
  }

  bool from_gguf(const uint8_t* bytes, int output) {
    for (int n = 0; n < kParts; ++n) {
      const int low = bytes[4 + n / 2] >> n % 2 * 4 & 15, high = bytes[2 + n / 4] >> n % 4 * 2 & 3;
      multipliers[n][output] = int8_t(high << 4 | low);
      parts[n].from_gguf(bytes + 8 + 16 * n, output);
    }
    return read_half(bytes, scales[output]);
  }
};

}  // namespace outrider
