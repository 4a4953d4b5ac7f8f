// NEON with the dot product of bytes. Eight lanes are two registers.
#pragma once

#include <arm_neon.h>

#include "kernels/kernel_set.h"

namespace outrider {
namespace {

struct Lanes {
  using Widest = Lanes;
  static constexpr int kLanes = 8;
  float32x4_t low, high;

  static Lanes all(float value) { return {vdupq_n_f32(value), vdupq_n_f32(value)}; }
  static Lanes load(const float* p) { return {vld1q_f32(p), vld1q_f32(p + 4)}; }
  static Lanes fma(Lanes a, Lanes b, Lanes c) {
    return {vfmaq_f32(c.low, a.low, b.low), vfmaq_f32(c.high, a.high, b.high)};
  }
  static Lanes max(Lanes a, Lanes b) {
    return {vmaxnmq_f32(a.low, b.low), vmaxnmq_f32(a.high, b.high)};
  }
  static Lanes min(Lanes a, Lanes b) {
    return {vminnmq_f32(a.low, b.low), vminnmq_f32(a.high, b.high)};
  }
  Lanes operator+(Lanes b) const { return {low + b.low, high + b.high}; }
  Lanes operator-(Lanes b) const { return {low - b.low, high - b.high}; }
  Lanes operator*(Lanes b) const { return {low * b.low, high * b.high}; }
  Lanes operator/(Lanes b) const { return {low / b.low, high / b.high}; }
  Lanes low_bits_as_exponent() const {
    return {float32x4_t(uint32x4_t(low) << 23), float32x4_t(uint32x4_t(high) << 23)};
  }
  void store(float* p) const {
    vst1q_f32(p, low);
    vst1q_f32(p + 4, high);
  }
  void store_shorts(int16_t* p) const { vst1q_s16(p, rounded()); }
  int16x8_t rounded() const {
    return vmovn_high_s32(vmovn_s32(vcvtnq_s32_f32(low)), vcvtnq_s32_f32(high));
  }
};

struct Neon {
  using Floats = Lanes;
  struct Ints {
    uint32x4_t low, high;
    Ints operator>>(int bits) const { return {low >> bits, high >> bits}; }
    Ints operator<<(int bits) const { return {low << bits, high << bits}; }
    Ints operator&(uint32_t mask) const { return {low & mask, high & mask}; }
    Ints operator^(uint32_t mask) const { return {low ^ mask, high ^ mask}; }
    Ints operator|(Ints b) const { return {low | b.low, high | b.high}; }
  };
  template <class Block>
  static constexpr int kMostRows = 6;
  static constexpr bool kSignedWeights = true, kPairedSums = false;
  template <class Block, int R>
  static constexpr int kTogether = R <= 3 ? 2 : 1;
  template <class Block>
  static constexpr bool kUnpacks = !kPlainBytes<Block>;

  static float block_scale(const float* x) {
    float32x4_t scales = vdupq_n_f32(kSmallestScale);
    for (int i = 0; i < 16; i += 4) {
      const float32x4_t near = vabsq_f32(vld1q_f32(x + i)), far = vabsq_f32(vld1q_f32(x + i + 16));
      scales = vmaxnmq_f32(scales, vmaxnmq_f32(near, far) * (1 / kLargestValue));
      scales = vmaxnmq_f32(scales, vpaddq_f32(near + far, near + far) * (1 / kLargestGroup));
    }
    return vmaxnmvq_f32(scales);
  }

  static BlockSums round_block(const float* x, float inverse, int8_t* out) {
    BlockSums sums;
    for (int half : {0, 1}) {
      const int16x8_t first = (Lanes::load(x + 16 * half) * Lanes::all(inverse)).rounded();
      const int16x8_t second = (Lanes::load(x + 16 * half + 8) * Lanes::all(inverse)).rounded();
      vst1q_s8(out + 16 * half, vmovn_high_s16(vmovn_s16(first), second));
      const int32x4_t pairs = vpadalq_s16(vpaddlq_s16(first), second);
      vst1_s32(sums.of[half], vget_low_s32(pairs) + vget_high_s32(pairs));
    }
    return sums;
  }

  static Ints words(const void* p) {
    const uint8_t* bytes = static_cast<const uint8_t*>(p);
    return {uint32x4_t(vld1q_u8(bytes)), uint32x4_t(vld1q_u8(bytes + 16))};
  }
  static Ints word(const void* p) {
    uint32_t value;
    __builtin_memcpy(&value, p, sizeof value);
    return {vdupq_n_u32(value), vdupq_n_u32(value)};
  }
  static Floats halves(const Half* p) {
    const float16x8_t halves = vreinterpretq_f16_u16(vld1q_u16(p));
    return {vcvt_f32_f16(vget_low_f16(halves)), vcvt_high_f32_f16(halves)};
  }
  static Ints widened(const int8_t* p) {
    return {uint32x4_t(vmovl_s8(vld1_s8(p))), uint32x4_t(vmovl_s8(vld1_s8(p + 8)))};
  }
  static Ints look_up(const int8_t* table, Ints codes) {
    const int8x16_t entries = vld1q_s8(table);
    return {uint32x4_t(vqtbl1q_s8(entries, uint8x16_t(codes.low))),
            uint32x4_t(vqtbl1q_s8(entries, uint8x16_t(codes.high)))};
  }
  static Ints multipliers(const int8_t* p) {
    const int16x8_t wide = vmovl_s8(vld1_s8(p));
    return {uint32x4_t(vmovl_s16(vget_low_s16(wide))), uint32x4_t(vmovl_high_s16(wide))};
  }
  static Floats to_floats(Ints x) {
    return {vcvtq_f32_s32(int32x4_t(x.low)), vcvtq_f32_s32(int32x4_t(x.high))};
  }
  static Floats as_floats(Ints x) { return {float32x4_t(x.low), float32x4_t(x.high)}; }

  static Ints dot(Ints sums, Ints weights, Ints x) {
    return {uint32x4_t(vdotq_s32(int32x4_t(sums.low), int8x16_t(weights.low), int8x16_t(x.low))),
            uint32x4_t(vdotq_s32(int32x4_t(sums.high), int8x16_t(weights.high), int8x16_t(x.low)))};
  }
  static Ints total(Ints sums) { return sums; }
  static Ints add_multiple(Ints totals, Ints sums, Ints by) {
    return {vmlaq_u32(totals.low, sums.low, by.low), vmlaq_u32(totals.high, sums.high, by.high)};
  }
  // `b` comes from `word`. The first and the second numbers of a's pairs are taken apart.
  static Ints dot_shorts(Ints sums, Ints a, Ints b) {
    const int16x8_t firsts = vuzp1q_s16(int16x8_t(a.low), int16x8_t(a.high));
    const int16x8_t seconds = vuzp2q_s16(int16x8_t(a.low), int16x8_t(a.high));
    const int16x8_t pair = int16x8_t(b.low);
    const int32x4_t low = vmlal_laneq_s16(int32x4_t(sums.low), vget_low_s16(firsts), pair, 0);
    const int32x4_t high = vmlal_high_laneq_s16(int32x4_t(sums.high), firsts, pair, 0);
    return {uint32x4_t(vmlal_laneq_s16(low, vget_low_s16(seconds), pair, 1)),
            uint32x4_t(vmlal_high_laneq_s16(high, seconds, pair, 1))};
  }
};

}  // namespace
}  // namespace outrider
