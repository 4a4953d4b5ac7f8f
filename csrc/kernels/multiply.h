// Rows times a panel, written once over `Isa` under the rules of kernels/elementwise.h.
//
// An Isa has vectors of Ints and Floats with one output in each lane, and these operations:
//
//   dot(sums, w, x)             adds four products of bytes to each lane
//   total(sums)                 those sums as 32-bit numbers, if `dot` keeps them in another form
//   add_multiple(t, sums, m)    t + sums * m, for sums that fit 16 bits and m from `multipliers`
//   dot_shorts(sums, a, b)      adds two products of 16-bit numbers to each lane
//   look_up(table, codes)       replaces each byte, from 0 to 15, with that entry of the table
//
// It also states kMostRows, up to which one sweep of a format is faster than two, kTogether, the
// columns in a sweep, and kUnpacks, whether unpacking a format first pays with many rows.
#pragma once

#include "kernels/panel.h"

namespace outrider {

constexpr int kGroupRows = 6;  // whose sums stay in registers

// Rows. It pays sooner where each value is joined from two sets of bits. From 20 rows on, no group
// has fewer than kGroupRows - 1.
template <class Block>
constexpr int kWorthUnpacking =
    Block::kBits == 3 || Block::kBits == 5 || Block::kBits == 6 ? 20 : 40;

// The work of the innermost loops: S columns times R rows, over one superblock.
struct Sweep {
  int parts;
  const Activations* activations;  // (R)
  const float* in;                 // (R, in_stride)
  size_t in_stride;
  float* sums;  // (R, kPanelWidth)
  Prefetcher& ahead;
  size_t pace;  // by which to advance `ahead` for each block
};

// Whether the products of a format's stored values need no offset to be the true ones.
template <class Isa, class Block>
constexpr bool kUnbiased = Block::kZero == 0 || (Isa::kSignedWeights && Block::kBits == 8);

// The exact dot products of S columns with R rows, over a block or one half of it.
template <class Isa, class W, int S, int R>
OUTRIDER_INLINE void dot_products(const W* w, int part, int half, const Activations* a,
                                  typename Isa::Ints (&dots)[S][R]) {
  using Block = typename W::Block;
  constexpr int kQuads = 8 / Block::kHalves;
#pragma GCC unroll 8
  for (int step = 0; step < kQuads; ++step) {
    // The two nibbles of a byte come in turn, so that one load serves both.
    const int i = kQuads == 8 ? step / 2 + step % 2 * 4 : half * 4 + step;
    typename Isa::Ints values[S];
#pragma GCC unroll 4
    for (int s = 0; s < S; ++s) values[s] = w[s].quad(part, i);
#pragma GCC unroll 16
    for (int r = 0; r < R; ++r) {
      const auto x = Isa::word(a[r].values[part] + 4 * i);
#pragma GCC unroll 4
      for (int s = 0; s < S; ++s) {
        if (step == 0) {
          dots[s][r] =
              kUnbiased<Isa, Block> ? typename Isa::Ints{} : Isa::word(a[r].offsets[part] + half);
        }
        dots[s][r] = Isa::dot(dots[s][r], values[s], x);
      }
    }
    if constexpr (R > 2 && requires { Isa::reload(); }) Isa::reload();  // if registers are few
  }
}

// An Isa may have faster dot products for some formats. Its results need no `total`.
template <class Isa, class W, int S, int R>
constexpr bool kHasSpecialisedDots = requires(const W* w, typename Isa::Ints (&dots)[S][R]) {
  Isa::specialised_dot_products(w, 0, 0, nullptr, dots);
};

template <class Isa, class W, int S, int R>
OUTRIDER_INLINE void best_dot_products(const W* w, int part, int half, const Activations* a,
                                       typename Isa::Ints (&dots)[S][R]) {
  if constexpr (kHasSpecialisedDots<Isa, W, S, R>) {
    Isa::specialised_dot_products(w, part, half, a, dots);
  } else {
    dot_products<Isa>(w, part, half, a, dots);
  }
}

// Calls use(s, r) for each column and row, in straight code, so that their sums stay in registers.
template <int S, int R, class Use>
OUTRIDER_INLINE void each_sum(Use use) {
#pragma GCC unroll 4
  for (int s = 0; s < S; ++s) {
#pragma GCC unroll 16
    for (int r = 0; r < R; ++r) use(s, r);
  }
}
#define OUTRIDER_EACH_SUM [&](int s, int r) __attribute__((always_inline))

template <class Isa>
OUTRIDER_INLINE float* sum_at(float* sums, int column, int row) {
  return sums + row * kPanelWidth + column * Isa::Floats::kLanes;
}

// Scales the dot product of one block, and adds it to `sum`.
template <class Isa, class W>
OUTRIDER_INLINE auto add_block(const W& w, int part, typename Isa::Ints dot, const Activations& a,
                               typename Isa::Floats sum) {
  using Floats = typename Isa::Floats;
  sum = Floats::fma(Isa::to_floats(dot), w.scale(part) * Floats::all(a.scales[part]), sum);
  if constexpr (W::Block::kMins > 0) {
    const Floats scale = w.min_scale(part) * Floats::all(-a.scales[part]);
    sum = Floats::fma(Floats::all(float(a.sums[part])), scale, sum);
  }
  return sum;
}

// Formats with a float scale for each block.
template <class Isa, int S, int R, class W>
OUTRIDER_INLINE void add_blocks(const W* w, const Sweep job) {
  using Floats = typename Isa::Floats;
  Floats sums[S][R];
  each_sum<S, R>(OUTRIDER_EACH_SUM { sums[s][r] = Floats::load(sum_at<Isa>(job.sums, s, r)); });
#pragma GCC unroll 1
  for (int part = 0; part < job.parts; ++part) {
    job.ahead.advance<kPanelTiles>(job.pace);
    typename Isa::Ints dots[S][R];
    best_dot_products<Isa>(w, part, 0, job.activations, dots);
    each_sum<S, R>(OUTRIDER_EACH_SUM {
      const auto dot = kHasSpecialisedDots<Isa, W, S, R> ? dots[s][r] : Isa::total(dots[s][r]);
      sums[s][r] = add_block<Isa>(w[s], part, dot, job.activations[r], sums[s][r]);
    });
  }
  each_sum<S, R>(OUTRIDER_EACH_SUM { sums[s][r].store(sum_at<Isa>(job.sums, s, r)); });
}

// What scales one column's whole-number sums, in a K format's superblock. It is unpacked once for
// all rows, as the compiler would read it again after every sum that is stored.
template <class Isa, class Block>
struct SuperblockScales {
  using Floats = typename Isa::Floats;
  Floats scale, negated_min_scale;
  typename Isa::Ints min_pairs[kParts];

  template <class W>
  OUTRIDER_INLINE explicit SuperblockScales(const W& w) : scale(w.scale(0)) {
    if constexpr (Block::kMins > 0) {
      negated_min_scale = w.min_scale(0) * Floats::all(-1);
#pragma GCC unroll 8
      for (int pair = 0; pair < kMinPairs<Block>; ++pair) min_pairs[pair] = w.min_pair(pair);
    }
  }

  OUTRIDER_INLINE void add(typename Isa::Ints total, const Activations& a, float* sum) const {
    const Floats own = Floats::all(a.scales[0]);
    Floats result = Floats::fma(Isa::to_floats(total), scale * own, Floats::load(sum));
    if constexpr (Block::kMins > 0) {
      typename Isa::Ints mins{};
#pragma GCC unroll 8
      for (int pair = 0; pair < kMinPairs<Block>; ++pair) {
        mins = Isa::dot_shorts(mins, min_pairs[pair], Isa::word(a.sums + 2 * pair));
      }
      result = Floats::fma(Isa::to_floats(mins), negated_min_scale * own, result);
    }
    result.store(sum);
  }
};

// K formats, whose superblock is summed in whole numbers.
template <class Isa, int S, int R, class W>
OUTRIDER_INLINE void add_superblock(const W* w, const Sweep job) {
  typename Isa::Ints totals[S][R];
  each_sum<S, R>(OUTRIDER_EACH_SUM { totals[s][r] = typename Isa::Ints{}; });
#pragma GCC unroll 1
  for (int part = 0; part < kParts; ++part) {
    job.ahead.advance<kPanelTiles>(job.pace);
#pragma GCC unroll 2
    for (int half = 0; half < W::Block::kHalves; ++half) {
      typename Isa::Ints dots[S][R];
      best_dot_products<Isa>(w, part, half, job.activations, dots);
      each_sum<S, R>(OUTRIDER_EACH_SUM {
        totals[s][r] = Isa::add_multiple(totals[s][r], dots[s][r], w[s].multiplier(part, half));
      });
    }
  }
#pragma GCC unroll 4
  for (int s = 0; s < S; ++s) {
    const SuperblockScales<Isa, typename W::Block> scales(w[s]);
#pragma GCC unroll 16
    for (int r = 0; r < R; ++r) {
      scales.add(totals[s][r], job.activations[r], sum_at<Isa>(job.sums, s, r));
    }
  }
}

template <class Isa, int S, int R, class W>
OUTRIDER_INLINE void add_floats(const W* w, const Sweep job) {
  using Floats = typename Isa::Floats;
  Floats sums[S][R];
  each_sum<S, R>(OUTRIDER_EACH_SUM { sums[s][r] = Floats::load(sum_at<Isa>(job.sums, s, r)); });
  for (int part = 0; part < job.parts; ++part) {
    job.ahead.advance<kPanelTiles>(job.pace);
#pragma GCC unroll 1
    for (int i = 0; i < kBlock; i += 2) {
      each_sum<S, R>(OUTRIDER_EACH_SUM {
        const float* x = job.in + r * job.in_stride + part * kBlock + i;
        Floats even, odd;
        w[s].block(part).template pair<Isa>(i, w[s].lane, even, odd);
        sums[s][r] = Floats::fma(even, Floats::all(x[0]), sums[s][r]);
        sums[s][r] = Floats::fma(odd, Floats::all(x[1]), sums[s][r]);
      });
    }
  }
  each_sum<S, R>(OUTRIDER_EACH_SUM { sums[s][r].store(sum_at<Isa>(job.sums, s, r)); });
}

template <class Isa, int S, int R, class W>
OUTRIDER_INLINE void add_columns(const W* w, const Sweep job) {
  if constexpr (W::Block::kFloats) {
    add_floats<Isa, S, R>(w, job);
  } else if constexpr (!W::Block::kOneScale) {
    add_blocks<Isa, S, R>(w, job);
  } else {
    add_superblock<Isa, S, R>(w, job);
  }
}

// All of a panel's columns times a group of R rows.
template <class Isa, class W, int R>
[[gnu::noinline]] void sweep(const W* columns, int count, const Sweep& given) {
  Sweep job = given;  // as an argument it would be copied in vectors, which stalls the core
  using Block = typename W::Block;
  constexpr int S = Isa::template kTogether<Block, R>;  // columns that share each broadcast
  constexpr int kLanes = Isa::Floats::kLanes;
  job.pace = (unsigned(job.pace) * S + count - 1) / count;
#pragma GCC unroll 1
  for (int first = 0; first < count; first += S, job.sums += S * kLanes) {
    asm("" : "+r"(job.activations));  // or the compiler hoists every broadcast, only to spill it
    if constexpr (std::is_same_v<W, Column<Isa, Block>> && S * kLanes % kTile == 0) {
      // These are whole tiles. With constant lanes, one register addresses all of a tile.
      W tiles[S];
      for (int s = 0; s < S; ++s) {
        const int lane = s * kLanes % kTile;
        tiles[s] = {columns[first + s - lane / kLanes].first, lane};
      }
      add_columns<Isa, S, R>(tiles, job);
    } else {
      add_columns<Isa, S, R>(columns + first, job);
    }
  }
}

template <class Isa, int Least, int R, class W>
OUTRIDER_INLINE void sweep_rows(int rows, const W* columns, int count, const Sweep& job) {
  if constexpr (R > Least) {
    if (rows < R) return sweep_rows<Isa, Least, R - 1>(rows, columns, count, job);
  }
  sweep<Isa, W, R>(columns, count, job);
}

// Takes the rows in groups of nearly equal size, from Least to Most.
template <class Isa, int Least, int Most, class W, class Step>
OUTRIDER_INLINE void sweep_groups(const Product& p, const W* columns, Step& step, PanelSums* sums) {
  constexpr int kUsual = Most < kGroupRows ? Most : kGroupRows;
  int groups = 1, size = p.rows, larger = 0;
  unsigned pace = Step::kBytes / kParts;
  if (p.rows > Most) {  // with few rows, these divisions would be felt
    groups = (p.rows + kUsual - 1) / kUsual;
    size = p.rows / groups, larger = p.rows % groups;
    pace = (pace + groups - 1) / groups;
  }
  for (int group = 0, first = 0; group < groups; ++group) {
    const int rows = size + (group < larger);
    const Activations* activations = W::Block::kFloats ? nullptr : step.activations + first;
    sweep_rows<Isa, Least, Most>(rows, columns, step.column_count,
                                 {step.parts, activations, step.in + first * p.in_stride,
                                  p.in_stride, sums[first], step.ahead, pace});
    first += rows;
  }
}

template <class Isa>
void multiply(const Product& p) {
  with_block(p.format, [&]<class Block>(const Block*) {
    using Step = PanelStep<Isa, Block>;
    for_each_superblock<Isa, Block>(p, [&](Step& step, PanelSums* sums) {
      if constexpr (!Block::kFloats && Isa::template kUnpacks<Block>) {
        if (p.rows >= kWorthUnpacking<Block>) {
          UnpackedColumn<Isa, Block> unpacked[Step::kMostColumns];
          const int even_count = (step.column_count + 1) / 2 * 2;
          for (int c = 0; c < even_count; ++c) unpacked[c].fill(step.columns[c], step.parts);
          return sweep_groups<Isa, kGroupRows - 1, kGroupRows>(p, unpacked, step, sums);
        }
      }
      sweep_groups<Isa, 1, Isa::template kMostRows<Block>>(p, step.columns, step, sums);
    });
  });
}

template <class Isa>
int64_t multiply_in_registers(int rounds) {
  constexpr int kSums = 12;  // enough that none has to wait for its last product
  using Ints = typename Isa::Ints;
  Ints sums[kSums], unknown[kSums] = {};
  asm volatile("" : "+m"(unknown));  // so that the compiler can neither skip nor merge products
  const Ints x = unknown[0];
  each_sum<1, kSums>(OUTRIDER_EACH_SUM { sums[s + r] = unknown[r]; });
  for (int round = 0; round < rounds; ++round) {
    each_sum<1, kSums>(OUTRIDER_EACH_SUM { sums[s + r] = Isa::dot(sums[r], sums[r], x); });
  }
  each_sum<1, kSums>(OUTRIDER_EACH_SUM { unknown[s + r] = sums[r]; });
  asm volatile("" : "+m"(unknown));
  return int64_t(rounds) * kSums * sizeof(Ints);
}

}  // namespace outrider
