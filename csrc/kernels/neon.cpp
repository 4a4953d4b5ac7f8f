// NEON with the dot product of bytes. Eight lanes are two registers.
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
  static Lanes load_halves(const Half* p) {
    const float16x8_t halves = vreinterpretq_f16_u16(vld1q_u16(p));
    return {vcvt_f32_f16(vget_low_f16(halves)), vcvt_high_f32_f16(halves)};
  }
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
  void store_halves(Half* p) const {
    vst1q_u16(p, vreinterpretq_u16_f16(vcvt_high_f16_f32(vcvt_f16_f32(low), high)));
  }
};

void quantize(const float* x, int blocks, Coding coding, ActivationBlock* first, int stride) {
  for (int b = 0; b < blocks; ++b, x += kBlock) {
    ActivationBlock* out = first + size_t(b) * stride;
    float32x4_t scales = vdupq_n_f32(kSmallestScale);
    for (int i = 0; i < 16; i += 4) {
      const float32x4_t near = vabsq_f32(vld1q_f32(x + i)), far = vabsq_f32(vld1q_f32(x + i + 16));
      scales = vmaxnmq_f32(scales, vmaxnmq_f32(near, far) * (1 / kLargestValue));
      scales = vmaxnmq_f32(scales, vpaddq_f32(near + far, near + far) * (1 / kLargestGroup));
    }
    out->scale = vmaxnmvq_f32(scales);

    const float inverse = 1 / out->scale;
    const auto rounded = [&](int i) {
      return vmovn_s32(vcvtnq_s32_f32(vld1q_f32(x + i) * inverse));
    };
    for (int i = 0; i < kBlock; i += 8) {
      vst1_s8(out->values + i, vmovn_s16(vcombine_s16(rounded(i), rounded(i + 4))));
    }
    note_sums(*out, vaddlvq_s8(vld1q_s8(out->values)), vaddlvq_s8(vld1q_s8(out->values + 16)),
              coding);
  }
}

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
  static constexpr int kRows = 6;
  static constexpr bool kSignedWeights = true;
  template <class Block, int R>
  static constexpr int kTogether = R <= 3 ? 2 : 1;

  static Ints words(const void* p, ptrdiff_t) {
    const uint8_t* bytes = static_cast<const uint8_t*>(p);
    return {uint32x4_t(vld1q_u8(bytes)), uint32x4_t(vld1q_u8(bytes + 16))};
  }
  static Ints word(const void* p) {
    uint32_t value;
    __builtin_memcpy(&value, p, sizeof value);
    return {vdupq_n_u32(value), vdupq_n_u32(value)};
  }
  static Floats halves(const Half* p, ptrdiff_t) { return Lanes::load_halves(p); }
  static Floats bytes(const int8_t* p, ptrdiff_t) {
    const int16x8_t wide = vmovl_s8(vld1_s8(p));
    return {vcvtq_f32_s32(vmovl_s16(vget_low_s16(wide))), vcvtq_f32_s32(vmovl_high_s16(wide))};
  }
  static Floats to_floats(Ints x) {
    return {vcvtq_f32_s32(int32x4_t(x.low)), vcvtq_f32_s32(int32x4_t(x.high))};
  }
  static Floats as_floats(Ints x) { return {float32x4_t(x.low), float32x4_t(x.high)}; }
  static Ints dot(Ints sums, Ints weights, Ints x) {
    return {uint32x4_t(vdotq_s32(int32x4_t(sums.low), int8x16_t(weights.low), int8x16_t(x.low))),
            uint32x4_t(vdotq_s32(int32x4_t(sums.high), int8x16_t(weights.high), int8x16_t(x.low)))};
  }
};

}  // namespace

const Kernels kNeonKernels = kernel_set<Lanes>("neon", Neon::kRows, quantize, multiply<Neon>);

}  // namespace outrider
