// Plain C++ for any processor. It defines the bits that every tuned kernel set must reproduce.
#include <algorithm>
#include <bit>
#include <cmath>

#include "kernels/kernel_set.h"
#include "scalar.h"

namespace outrider {
namespace {

constexpr int kRows = 6;

struct Lanes {
  using Widest = Lanes;
  static constexpr int kLanes = 8;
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

void quantize(const float* x, int blocks, Coding coding, ActivationBlock* first, int stride) {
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
    int sums[2] = {};
    for (int i = 0; i < kBlock; ++i) {
      out->values[i] = int8_t(std::lrint(x[i] * inverse));
      sums[i / 16] += out->values[i];
    }
    note_sums(*out, sums[0], sums[1], coding);
  }
}

// Adds block b of one output to its sum for each row of a group.
template <class Block>
void add_weights(const Product& p, const Block* tile, int output, int b, RowGroup group,
                 float* sums) {
  constexpr int kHalves = Block::kCoding.halves, kSize = kBlock / kHalves;
  const Unpacked w = tile[b / Block::kSpan].unpack(b % Block::kSpan, output);
  const ActivationBlock* a = p.activations + size_t(group.first) * p.blocks + b * group.size;
  for (int r = 0; r < group.size; ++r, ++a) {
    for (int half = 0; half < kHalves; ++half) {
      int32_t dot = 0;
      for (int i = half * kSize; i < (half + 1) * kSize; ++i) dot += w.values[i] * a->values[i];
      sums[r] = std::fma(float(dot), w.scales[half] * a->scale, sums[r]);
    }
    if (Block::kHasMins) sums[r] = std::fma(w.min, a->minus_total, sums[r]);
  }
}

template <class Block>
  requires Block::kFloats
void add_weights(const Product& p, const Block* tile, int output, int b, RowGroup group,
                 float* sums) {
  for (int r = 0; r < group.size; ++r) {
    const float* x = p.in + size_t(group.first + r) * p.in_stride + b * kBlock;
    for (int i = 0; i < kBlock; ++i) sums[r] = std::fma(tile[b].weight(output, i), x[i], sums[r]);
  }
}

template <class Block>
void multiply_tile(const Product& p, int tile, RowGroup group) {
  const auto* blocks =
      static_cast<const Block*>(p.weights) + size_t(tile) * p.blocks / Block::kSpan;
  for (int output = 0; output < kTile; ++output) {
    float sums[kRows] = {};
    for (int b = 0; b < p.blocks; ++b) add_weights(p, blocks, output, b, group, sums);
    for (int r = 0; r < group.size; ++r) {
      float& out = p.out[size_t(group.first + r) * p.out_stride + tile * kTile + output];
      out = p.accumulate ? out + sums[r] : sums[r];
    }
  }
}

void multiply_plainly(const Product& p) {
  with_block(p.format, [&]<class Block>(const Block*) {
    for (int first = p.first; first < p.end; ++first) {
      for (int tile = first; tile < p.tiles; tile += p.stripe) {
        for (int i = 0; i < p.group_count; ++i) multiply_tile<Block>(p, tile, p.groups[i]);
      }
    }
  });
}

}  // namespace

const Kernels kPortableKernels = kernel_set<Lanes>("portable", kRows, quantize, multiply_plainly);

}  // namespace outrider
