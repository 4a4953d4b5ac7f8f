// Arm's 8-bit matrix instruction: 2 rows times 2 outputs, over 8 inputs. The rest is NEON's.
#include "kernels/neon.h"

namespace outrider {
namespace {

struct I8mm : Neon {
  static int8x16_t pairs(uint32x4_t first, uint32x4_t second, int pair) {
    return int8x16_t(pair ? vzip2q_u32(first, second) : vzip1q_u32(first, second));
  }

  // An odd last row is paired with itself.
  template <class W, int S, int R>
    requires(R > 1)
  OUTRIDER_INLINE static void specialised_dot_products(const W* w, int part, int half,
                                                       const Activations* a, Ints (&dots)[S][R]) {
    using Block = typename W::Block;
    constexpr int kQuads = 8 / Block::kHalves, kRowPairs = (R + 1) / 2;
#pragma GCC unroll 2
    for (int s = 0; s < S; ++s) {
      int32x4_t sums[kRowPairs][4] = {};  // by pair of outputs, each (row, output)
#pragma GCC unroll 4
      for (int i = half * kQuads; i < (half + 1) * kQuads; i += 2) {
        const Ints first = w[s].quad(part, i), second = w[s].quad(part, i + 1);
        const int8x16_t outputs[4] = {
            pairs(first.low, second.low, 0), pairs(first.low, second.low, 1),
            pairs(first.high, second.high, 0), pairs(first.high, second.high, 1)};
#pragma GCC unroll 4
        for (int r = 0; r < R; r += 2) {
          const int8x16_t rows = vcombine_s8(vld1_s8(a[r].values[part] + 4 * i),
                                             vld1_s8(a[r + (r + 1 < R)].values[part] + 4 * i));
#pragma GCC unroll 4
          for (int o = 0; o < 4; ++o) sums[r / 2][o] = vmmlaq_s32(sums[r / 2][o], rows, outputs[o]);
        }
      }
#pragma GCC unroll 8
      for (int r = 0; r < R; ++r) {
        const auto four = [&](int o) {
          const int64x2_t x = int64x2_t(sums[r / 2][o]), y = int64x2_t(sums[r / 2][o + 1]);
          const uint32_t offset = kUnbiased<I8mm, Block> ? 0 : a[r].offsets[part][half];
          return uint32x4_t(r % 2 ? vzip2q_s64(x, y) : vzip1q_s64(x, y)) + offset;
        };
        dots[s][r] = {four(0), four(2)};
      }
    }
  }
};

}  // namespace

void multiply_with_i8mm(const Product& p) { multiply<I8mm>(p); }

}  // namespace outrider
