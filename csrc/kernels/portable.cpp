// Plain C++ for any processor. It defines the bits that every tuned kernel set must reproduce.
#include <algorithm>
#include <bit>
#include <cmath>

#include "kernels/kernel_set.h"
#include "scalar.h"

namespace outrider {
namespace {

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
  void store_shorts(int16_t* p) const { for (int i = 0; i < 8; ++i) p[i] = std::lrint(x[i]); }
  // clang-format on
};

struct Rounding {
  static constexpr bool kPairedSums = false;

  static float block_scale(const float* x) {
    float scale = kSmallestScale;
    for (int i = 0; i < kBlock; ++i) scale = std::max(scale, std::fabs(x[i]) * (1 / kLargestValue));
    for (int i = 0; i < 16; i += 2) {
      const float group =
          (std::fabs(x[i]) + std::fabs(x[i + 16])) + (std::fabs(x[i + 1]) + std::fabs(x[i + 17]));
      scale = std::max(scale, group * (1 / kLargestGroup));
    }
    return scale;
  }

  static BlockSums round_block(const float* x, float inverse, int8_t* out) {
    BlockSums sums{};
    for (int i = 0; i < kBlock; ++i) {
      out[i] = int8_t(std::lrint(x[i] * inverse));
      sums.of[i / 16][i / 2 % 2] += out[i];
    }
    return sums;
  }
};

template <class Block>
constexpr int kBlocksPerScale = Block::kOneScale ? kParts : 1;

// Adds the blocks of one output that share a scale, from block b on, to its sum for each row.
template <class Block>
void add_weights(const Product& p, const Block* tile, int output, int b, float* sums) {
  Unpacked w[kBlocksPerScale<Block>];
  for (int n = 0; n < kBlocksPerScale<Block>; ++n) {
    w[n] = tile[b / Block::kSpan].unpack((b + n) % Block::kSpan, output);
  }
  for (int r = 0; r < p.rows; ++r) {
    const Activations& a = p.activations[b / kParts * p.activation_stride + r];
    int32_t total = 0, mins = 0;
    for (int n = 0; n < kBlocksPerScale<Block>; ++n) {
      const int8_t* x = a.values[b % kParts + n];
      for (int half : {0, 1}) {
        int32_t dot = 0;
        for (int i = 16 * half; i < 16 * half + 16; ++i) dot += w[n].values[i] * x[i];
        total += w[n].multipliers[half] * dot;
      }
      for (int m = 0; m < Block::kMins; ++m) {
        mins += w[n].mins[m] * a.sums[(b % kParts + n) * Block::kMins + m];
      }
    }
    const float scale = a.scales[b % kParts];
    sums[r] = std::fma(float(total), w[0].scale * scale, sums[r]);
    if (Block::kMins) sums[r] = std::fma(float(mins), w[0].min_scale * -scale, sums[r]);
  }
}

template <class Block>
  requires Block::kFloats
void add_weights(const Product& p, const Block* tile, int output, int b, float* sums) {
  for (int r = 0; r < p.rows; ++r) {
    const float* x = p.in + r * p.in_stride + b * kBlock;
    for (int i = 0; i < kBlock; ++i) sums[r] = std::fma(tile[b].weight(output, i), x[i], sums[r]);
  }
}

void multiply_plainly(const Product& p) {
  with_block(p.format, [&]<class Block>(const Block*) {
    for (int output = 0; output < p.outputs; ++output) {
      const auto* tile = reinterpret_cast<const Block*>(p.tile(output / kTile));
      float sums[kPanelRows] = {};
      for (int b = 0; b < p.blocks; b += kBlocksPerScale<Block>)
        add_weights(p, tile, output % kTile, b, sums);
      for (int r = 0; r < p.rows; ++r) {
        float& out = *p.result(r, output);
        out = p.accumulate ? out + sums[r] : sums[r];
      }
    }
  });
}

int64_t multiply_in_registers_plainly(int rounds) {
  int8_t bytes[2][256] = {};
  int32_t sum = 0;
  for (int round = 0; round < rounds; ++round) {
    asm volatile("" : "+m"(bytes), "+r"(sum));  // so that the compiler repeats the work
    for (int i = 0; i < 256; ++i) sum += bytes[0][i] * bytes[1][i];
  }
  return int64_t(rounds) * 256;
}

// Slots that no query sees may hold anything, so these sums are unsigned, and may wrap.
template <class Number>
void score_keys_plainly(const HeadProduct& p) {
  for (int slot = p.first; slot < p.end; ++slot) {
    uint8_t* head = p.pages[slot / kPageSlots] + p.offset;
    const Number* key = p.layout.keys<Number>(head) + slot % kPageSlots * 2;
    for (int q = 0; q < p.count; ++q) {
      uint32_t dot = 0;
      for (int i = 0; i < p.layout.size; ++i)
        dot += p.in[q][i] * key[i / 2 * 2 * kPageSlots + i % 2];
      p.out[q][slot] = float(int32_t(dot)) * p.layout.key_scales(head)[slot % kPageSlots];
    }
  }
}

template <class Number>
void add_values_plainly(const HeadProduct& p) {
  for (int q = 0; q < p.count; ++q) {
    uint32_t sums[kLargestHead] = {};
    for (int slot = p.first; slot < p.end; ++slot) {
      const Number* value = p.layout.values<Number>(p.pages[slot / kPageSlots] + p.offset) +
                            slot % kPageSlots / 2 * 2 * p.layout.padded_size() + slot % 2;
      for (int i = 0; i < p.layout.size; ++i) sums[i] += p.in[q][slot] * value[2 * i];
    }
    for (int i = 0; i < p.layout.size; ++i) p.out[q][i] = float(int32_t(sums[i]));
  }
}

}  // namespace

constinit const Kernels kPortableKernels = [] {
  Kernels set = kernels_without_products<Lanes, Rounding>("portable");
  set.multiply = multiply_plainly;
  set.multiply_in_registers = multiply_in_registers_plainly;
  set.score_keys = [](const HeadProduct& p) {
    p.layout.with_number([&]<class Number>() { score_keys_plainly<Number>(p); });
  };
  set.add_values = [](const HeadProduct& p) {
    p.layout.with_number([&]<class Number>() { add_values_plainly<Number>(p); });
  };
  return set;
}();

}  // namespace outrider
