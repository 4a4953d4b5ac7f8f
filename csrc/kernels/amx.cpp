// Intel's tile unit: 16 rows times a tile of weights, over one block. The rest is AVX-512's.
//
// Each block has its own scales, so every product leaves the unit, and vectors scale it.
#include "kernels/avx512.h"

namespace outrider {
namespace {

constexpr int kUnitRows = 16;
constexpr int kFewestRows = 12;  // below which the unit would mostly multiply padding
static_assert(kUnitRows <= kRowPadding + 1 && kPanelRows % kUnitRows == 0);

// Registers 0 to 3 hold sums, 4 and 5 activations, and 6 and 7 weights.
void configure_unit(int inputs) {
  struct alignas(64) {
    uint8_t palette = 1, start_row = 0, reserved[14] = {};
    uint16_t row_bytes[16] = {};
    uint8_t rows[16] = {};
  } config;
  for (int i = 0; i < 8; ++i) {
    config.row_bytes[i] = uint16_t(i == 4 || i == 5 ? inputs : 64);
    config.rows[i] = uint8_t(i >= 6 ? inputs / 4 : kUnitRows);
  }
  asm volatile("" : : "r"(&config) : "memory");  // GCC's intrinsics do not say what they read
  _tile_loadconfig(&config);
}

// A column whose values are signed, and so need no offsets.
template <class Block>
struct SignedColumn : UnpackedColumn<Avx512, Block> {
  OUTRIDER_INLINE void fill(const Column<Avx512, Block> w, int parts) {
    UnpackedColumn<Avx512, Block>::fill(w, parts);
    for (int part = 0; part < parts && Block::kZero; ++part) {
#pragma GCC unroll 8
      for (Avx512::Ints& quad : this->quads[part]) {
        quad = Avx512::Ints(_mm512_sub_epi8(__m512i(quad), _mm512_set1_epi8(char(Block::kZero))));
      }
    }
  }
};

using Dots = Avx512::Ints[kUnitRows];

// Products take the registers in turn, so that one need not wait for the one before.
template <int Turn>
OUTRIDER_INLINE void multiply_in_unit(const int8_t* rows, const void* weights, Dots& out) {
#define OUTRIDER_TURN(sums, x, w)              \
  if constexpr (Turn == sums) {                \
    _tile_zero(sums);                          \
    _tile_loadd(x, rows, sizeof(Activations)); \
    _tile_loadd(w, weights, 64);               \
    _tile_dpbssd(sums, x, w);                  \
    _tile_stored(sums, out, 64);               \
  }
  OUTRIDER_TURN(0, 4, 6) OUTRIDER_TURN(1, 5, 7) OUTRIDER_TURN(2, 4, 6) OUTRIDER_TURN(3, 5, 7)
#undef OUTRIDER_TURN
}

// One column times 16 rows, over a superblock.
template <class Block>
struct Job {
  const SignedColumn<Block>* w;
  const Activations* a;
  float* sums;
  Dots* dots;  // (kParts * kHalves)
};

// The unit multiplies `next`, while vectors scale the products of `done`. Either may be absent.
template <class Block>
void overlap(const Job<Block> next, const Job<Block> done, int parts) {
  using Floats = WideLanes;
  constexpr int kHalves = Block::kHalves;
  Floats sums[kUnitRows] = {};
  Avx512::Ints totals[kUnitRows] = {};
  if (!Block::kOneScale && done.w) {
    each_sum<1, kUnitRows>(
        OUTRIDER_EACH_SUM { sums[r] = Floats::load(sum_at<Avx512>(done.sums, s, r)); });
  }
  const auto one_product = [&]<int Turn>(int n) __attribute__((always_inline)) {
    const int part = n / kHalves, half = n % kHalves;
    if (part >= parts) return;
    if (next.w) {
      multiply_in_unit<Turn>(next.a->values[part] + 16 * half, next.w->quads[part] + 4 * half,
                             next.dots[n]);
    }
    if (!done.w) return;
    if constexpr (!Block::kOneScale) {
#pragma GCC unroll 16
      for (int r = 0; r < kUnitRows; ++r) {
        sums[r] = add_block<Avx512>(*done.w, part, done.dots[n][r], done.a[r], sums[r]);
      }
    } else {
      const Avx512::Ints by = done.w->multiplier(part, half);
#pragma GCC unroll 16
      for (int r = 0; r < kUnitRows; ++r) {
        totals[r] = Avx512::add_multiple(totals[r], done.dots[n][r], by);
      }
    }
  };
#pragma GCC unroll 1
  for (int n = 0; n < parts * kHalves; n += 4) {
    one_product.template operator()<0>(n);
    one_product.template operator()<1>(n + 1);
    one_product.template operator()<2>(n + 2);
    one_product.template operator()<3>(n + 3);
  }
  if (!done.w) return;
  each_sum<1, kUnitRows>(OUTRIDER_EACH_SUM {
    float* sum = sum_at<Avx512>(done.sums, s, r);
    if constexpr (!Block::kOneScale) {
      sums[r].store(sum);
    } else {
      SuperblockScales<Avx512, Block>(*done.w).add(totals[r], done.a[r], sum);
    }
  });
}

template <class Block>
void multiply_superblock(const Product& p, PanelStep<Avx512, Block>& step, PanelSums* sums) {
  SignedColumn<Block> columns[kPanelTiles];
  for (int c = 0; c < step.column_count; ++c) columns[c].fill(step.columns[c], step.parts);
  Dots dots[2][kParts * Block::kHalves];
  const int jobs = (p.rows + kUnitRows - 1) / kUnitRows * step.column_count;
  Job<Block> done{};
  for (int n = 0; n <= jobs; ++n) {
    const int row = n / step.column_count * kUnitRows, c = n % step.column_count;
    Job<Block> next{};
    if (n < jobs) {
      next = {columns + c, step.activations + row, sums[row] + c * kTile, dots[n % 2]};
      step.ahead.advance(step.kBytes / kParts * step.parts / jobs + 1);
    }
    asm volatile("" : : "r"(columns), "r"(dots) : "memory");  // as in configure_unit
    overlap(next, done, step.parts);
    done = next;
  }
}

}  // namespace

void multiply_with_amx(const Product& p) {
  with_block(p.format, [&]<class Block>(const Block*) {
    if constexpr (!Block::kFloats) {
      if (p.rows >= kFewestRows) {
        configure_unit(kBlock / Block::kHalves);
        for_each_superblock<Avx512, Block, kUnitRows>(
            p, [&](auto& step, PanelSums* sums) { multiply_superblock(p, step, sums); });
        return _tile_release();
      }
    }
    kAvx512Kernels.multiply(p);
  });
}

}  // namespace outrider
