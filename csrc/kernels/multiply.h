// Rows times a matrix, written once over `Isa` under the rules of kernels/elementwise.h.
//
// An Isa has vectors of Ints and Floats with one output in each lane: a tile, or the tiles of two
// stripes, which lie `gap` bytes apart. Its `dot` adds four products of bytes to each lane.
#pragma once

#include "kernels/kernels.h"

namespace outrider {

// The weights whose outputs share a vector.
template <class Block>
struct Column {
  const Block* block;
  ptrdiff_t gap;

  // Inputs 4i to 4i + 3 of one block, as bytes.
  template <class Isa>
  OUTRIDER_INLINE auto quad(int part, int i) const {
    return block->template quad<Isa>(part, i, gap);
  }
};

// The exact dot products of S columns with R rows, over a block or one half of it.
template <class Isa, class Block, int S, int R>
OUTRIDER_INLINE void dot_products(const Column<Block> (&w)[S], int part, int half,
                                  const ActivationBlock* a, typename Isa::Ints (&dots)[S][R]) {
  constexpr int kQuads = 8 / Block::kCoding.halves;
  constexpr bool kUnbiased =
      Block::kCoding.zero == (Isa::kSignedWeights ? 128 : -1) || Block::kCoding.zero == 0;
#pragma GCC unroll 8
  for (int step = 0; step < kQuads; ++step) {
    // The two nibbles of a byte come in turn, so that one load serves both.
    const int i = kQuads == 8 ? step / 2 + step % 2 * 4 : half * 4 + step;
    typename Isa::Ints values[S];
#pragma GCC unroll 2
    for (int s = 0; s < S; ++s) values[s] = w[s].template quad<Isa>(part, i);
#pragma GCC unroll 8
    for (int r = 0; r < R; ++r) {
      const auto x = Isa::word(a[r].values + 4 * i);
#pragma GCC unroll 2
      for (int s = 0; s < S; ++s) {
        if (step == 0)
          dots[s][r] = kUnbiased ? typename Isa::Ints{} : Isa::word(a[r].offsets + half);
        dots[s][r] = Isa::dot(dots[s][r], values[s], x);
      }
    }
  }
}

template <class Isa, class Block, int S, int R>
OUTRIDER_INLINE void add_block(const Column<Block> (&w)[S], int part, const ActivationBlock* a,
                               typename Isa::Floats (*sums)[R]) {
  using Floats = typename Isa::Floats;
#pragma GCC unroll 2
  for (int half = 0; half < Block::kCoding.halves; ++half) {
    typename Isa::Ints dots[S][R];
    if constexpr (requires { Isa::own_dot_products(w, part, a, dots); }) {
      Isa::own_dot_products(w, part, a, dots);
    } else {
      dot_products<Isa>(w, part, half, a, dots);
    }
#pragma GCC unroll 2
    for (int s = 0; s < S; ++s) {
      const auto [block, gap] = w[s];
      const Floats scales = block->template scale<Isa>(part, half, gap);
      Floats mins;
      if constexpr (Block::kHasMins) mins = block->template min<Isa>(part, gap);
#pragma GCC unroll 8
      for (int r = 0; r < R; ++r) {
        Floats& sum = sums[s][r];
        sum = Floats::fma(Isa::to_floats(dots[s][r]), scales * Floats::all(a[r].scale), sum);
        if constexpr (Block::kHasMins) sum = Floats::fma(mins, Floats::all(a[r].minus_total), sum);
      }
    }
  }
}

template <class Isa, class Block, int S, int R>
OUTRIDER_INLINE void add_floats(const Column<Block> (&w)[S], const float* x, size_t stride,
                                typename Isa::Floats (*sums)[R]) {
  using Floats = typename Isa::Floats;
#pragma GCC unroll 2
  for (int i = 0; i < kBlock; i += 2) {
#pragma GCC unroll 2
    for (int s = 0; s < S; ++s) {
      Floats even, odd;
      w[s].block->template pair<Isa>(i, w[s].gap, even, odd);
#pragma GCC unroll 8
      for (int r = 0; r < R; ++r) {
        sums[s][r] = Floats::fma(even, Floats::all(x[r * stride + i]), sums[s][r]);
        sums[s][r] = Floats::fma(odd, Floats::all(x[r * stride + i + 1]), sums[s][r]);
      }
    }
  }
}

constexpr size_t kPrefetchDistance = 640;

// Where to prefetch, from the block being multiplied: `lead` bytes on, less `lag` for each block.
struct Prefetch {
  size_t lead, lag;
};

// One tile of each stripe, times one group of rows.
template <class Isa, class Block, int R = Isa::kRows>
void sweep(const Product& p, int tile, RowGroup group, Prefetch ahead) {
  if constexpr (R > 1) {
    if (group.size < R) return sweep<Isa, Block, R - 1>(p, tile, group, ahead);
  }
  using Floats = typename Isa::Floats;
  constexpr int kTiles = Floats::kLanes / kTile, kColumns = kStripes / kTiles;
  constexpr int S = Isa::template kTogether<Block, R>;  // columns that share each broadcast
  constexpr size_t kBytes = sizeof(Block) / Block::kSpan;
  const size_t blocks = p.blocks;

  uintptr_t starts[kStripes];  // a stripe that has ended repeats the first, and is not stored
  for (int s = 0, t = tile; s < kStripes; ++s, t += p.stripe) {
    starts[s] = uintptr_t(p.weights) + (t < p.tiles ? t : tile) * blocks * kBytes;
  }
  Floats sums[kColumns][R];
#pragma GCC unroll 32
  for (int i = 0; i < kColumns * R; ++i) sums[i / R][i % R] = Floats::all(0);

  const ActivationBlock* a = p.activations + group.first * blocks;
  for (size_t b = 0; b < blocks; ++b, a += R, ahead.lead -= ahead.lag) {
#pragma GCC unroll 1
    for (int first = 0; first < kColumns; first += S) {
      asm("" : "+r"(a) : "r"(first));  // or the compiler hoists every broadcast, only to spill it
      Column<Block> w[S];
#pragma GCC unroll 2
      for (int s = 0; s < S; ++s) {
        const uintptr_t* own = starts + (first + s) * kTiles;
        w[s] = {reinterpret_cast<const Block*>(own[0]) + b / Block::kSpan,
                ptrdiff_t(own[kTiles - 1] - own[0])};
#pragma GCC unroll 2
        for (int t = 0; t < kTiles; ++t) {
#pragma GCC unroll 8
          for (size_t line = 0; line < kBytes; line += 64) {
            __builtin_prefetch(reinterpret_cast<void*>(own[t] + b * kBytes + ahead.lead + line));
          }
        }
      }
      if constexpr (Block::kFloats) {
        const float* x = p.in + size_t(group.first) * p.in_stride + b * kBlock;
        add_floats<Isa>(w, x, p.in_stride, sums + first);
      } else {
        add_block<Isa>(w, b % Block::kSpan, a, sums + first);
      }
    }
  }

  float results[R][kStripes * kTile];
#pragma GCC unroll 32
  for (int i = 0; i < kColumns * R; ++i) {
    sums[i / R][i % R].store(results[i % R] + i / R * Floats::kLanes);
  }
  for (int s = 0, t = tile; s < kStripes && t < p.tiles; ++s, t += p.stripe) {
    for (int r = 0; r < R; ++r) {
      float* __restrict out = p.out + size_t(group.first + r) * p.out_stride + t * kTile;
      float* result = results[r] + s * kTile;
      if (p.accumulate) {
        for (int i = 0; i < kTile; ++i) result[i] += out[i];
      }
      __builtin_memcpy(out, result, sizeof(float) * kTile);
    }
  }
}

// Several groups take several sweeps over the same tiles while those are in cache. Each sweep
// fetches its share of the next tiles, so that memory never waits for arithmetic.
template <class Isa>
void multiply(const Product& p) {
  with_block(p.format, [&]<class Block>(const Block*) {
    constexpr size_t kBytes = sizeof(Block) / Block::kSpan;
    const int sweeps = p.group_count;
    const size_t share = (kBytes + sweeps - 1) / sweeps;  // bytes per block
    for (int tile = p.first; tile < p.end; ++tile) {
      for (int i = 0; i < sweeps; ++i) {
        const size_t lead = sweeps == 1 ? kPrefetchDistance : p.blocks * (kBytes + i * share);
        sweep<Isa, Block>(p, tile, p.groups[i], {lead, kBytes - share});
      }
    }
  });
}

}  // namespace outrider
