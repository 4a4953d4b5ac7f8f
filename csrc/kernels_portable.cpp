// Plain C++ for any processor. It defines the bits that every tuned kernel set must reproduce.
#include <algorithm>
#include <bit>
#include <cmath>

#include "attention_kernel.h"
#include "scalar.h"
#include "weights.h"

namespace outrider {
namespace {

struct Lanes {
  float x[8];

  template <class Lane>
  static Lanes each(Lane lane) {
    Lanes result;
    for (int i = 0; i < 8; ++i) result.x[i] = lane(i);
    return result;
  }
  // clang-format off
  static Lanes all(float value) { return each([&](int) { return value; }); }
  static Lanes load(const float* p) { return each([&](int i) { return p[i]; }); }
  static Lanes load_halves(const Half* p) { return each([&](int i) { return from_half(p[i]); }); }
  static Lanes fma(Lanes a, Lanes b, Lanes c) {
    return each([&](int i) { return std::fma(a.x[i], b.x[i], c.x[i]); });
  }
  static Lanes max(Lanes a, Lanes b) {
    return each([&](int i) { return a.x[i] > b.x[i] ? a.x[i] : b.x[i]; });
  }
  static Lanes min(Lanes a, Lanes b) {
    return each([&](int i) { return a.x[i] < b.x[i] ? a.x[i] : b.x[i]; });
  }
  Lanes operator+(Lanes b) const { return each([&](int i) { return x[i] + b.x[i]; }); }
  Lanes operator-(Lanes b) const { return each([&](int i) { return x[i] - b.x[i]; }); }
  Lanes operator*(Lanes b) const { return each([&](int i) { return x[i] * b.x[i]; }); }
  Lanes operator/(Lanes b) const { return each([&](int i) { return x[i] / b.x[i]; }); }
  Lanes low_bits_as_exponent() const {
    return each([&](int i) { return std::bit_cast<float>(std::bit_cast<uint32_t>(x[i]) << 23); });
  }
  void store(float* p) const { std::copy_n(x, 8, p); }
  void store_halves(Half* p) const { std::transform(x, x + 8, p, to_half); }
  // clang-format on
};

void quantize(const float* x, int blocks, ActivationBlock* first, int stride) {
  for (int b = 0; b < blocks; ++b, x += kBlock) {
    ActivationBlock* out = first + size_t(b) * stride;
    float scale = kSmallestScale;
    for (int i = 0; i < kBlock; ++i) scale = std::max(scale, std::fabs(x[i]) * (1 / kLargestValue));
    for (int i = 0; i < 16; i += 2) {
      const float group =
          (std::fabs(x[i]) + std::fabs(x[i + 16])) + (std::fabs(x[i + 1]) + std::fabs(x[i + 17]));
      scale = std::max(scale, group * (1 / kLargestGroup));
    }
    const float inverse = 1 / scale;
    out->scale = scale;
    out->offset = 0;
    for (int i = 0; i < kBlock; ++i) {
      out->values[i] = int8_t(std::lrint(x[i] * inverse));
      out->offset -= 8 * out->values[i];
    }
  }
}

template <class Block>
void sweep(const Product& p, int tile, RowGroup group) {
  const Block* block = static_cast<const Block*>(p.weights) + size_t(tile) * p.blocks;
  const ActivationBlock* a = p.activations + size_t(group.first) * p.blocks;
  Lanes sums[kRowsAtOnce] = {};
  for (int b = 0; b < p.blocks; ++b, ++block) {
    int8_t weights[kTile][kBlock];
    for (int output = 0; output < kTile; ++output) unpack(*block, output, weights[output]);
    const Lanes scales = Lanes::load_halves(block->scales);
    for (int r = 0; r < group.size; ++r, ++a) {
      const Lanes dots = Lanes::each([&](int output) {
        int32_t dot = 0;
        for (int i = 0; i < kBlock; ++i) dot += weights[output][i] * a->values[i];
        return float(dot);
      });
      sums[r] = Lanes::fma(dots, scales * Lanes::all(a->scale), sums[r]);
    }
  }
  for (int r = 0; r < group.size; ++r) {
    float* out = p.out + size_t(group.first + r) * p.out_stride + tile * kTile;
    (p.accumulate ? Lanes::load(out) + sums[r] : sums[r]).store(out);
  }
}

template <class Block>
void multiply(const Product& p) {
  for (int first = p.first; first < p.end; ++first) {
    for (int tile = first; tile < p.tiles; tile += p.stripe) {
      for (int i = 0; i < p.group_count; ++i) sweep<Block>(p, tile, p.groups[i]);
    }
  }
}

}  // namespace

const Kernels kPortableKernels = {
    .name = "portable",
    .quantize = quantize,
    .multiply_q8 = multiply<Q8Block>,
    .multiply_q4 = multiply<Q4Block>,
    .attend = attend<Lanes>,
    .rms_norm = rms_norm<Lanes>,
    .layer_norm = layer_norm<Lanes>,
    .gelu = gelu<Lanes>,
    .swiglu = swiglu<Lanes>,
    .to_halves = to_halves<Lanes>,
    .exponentiate = exponentiate<Lanes>,
};

}  // namespace outrider
