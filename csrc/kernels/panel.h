// Walking through a panel of weights, under the rules of kernels/elementwise.h.
//
// A panel is multiplied one superblock at a time, by all the rows. So those weights stay in the
// first-level cache, while the activations stream past in the order in which they are stored.
#pragma once

#include <type_traits>

#include "kernels/kernels.h"

namespace outrider {

constexpr int kPanelWidth = kPanelTiles * kTile;
constexpr int kMemoryBoundRows = 6;    // up to which a product mostly waits for memory
using PanelSums = float[kPanelWidth];  // of one row

// One superblock of the outputs that share a vector, as it is stored.
template <class Isa, class Format>
struct Column {
  using Block = Format;
  const Block* first;
  int lane;

  OUTRIDER_INLINE const Block& block(int part) const { return first[Block::kSpan == 1 ? part : 0]; }
  // Inputs 4i to 4i + 3 of one block, as bytes.
  OUTRIDER_INLINE auto quad(int part, int i) const {
    return block(part).template quad<Isa>(part, i, lane);
  }
  OUTRIDER_INLINE auto scale(int part) const { return block(part).template scale<Isa>(part, lane); }
  OUTRIDER_INLINE auto multiplier(int part, int half) const {
    return first->template multiplier<Isa>(part, half, lane);
  }
  OUTRIDER_INLINE auto min_scale(int part) const {
    return block(part).template min_scale<Isa>(lane);
  }
  OUTRIDER_INLINE auto min_pair(int pair) const {
    return first->template min_pair<Isa>(pair, lane);
  }
};

template <class Block>
constexpr int kMinPairs = Block::kMins * kParts / 2;  // in a superblock with one scale

// The same as whole vectors. For many rows, unpacking once is cheaper than in every sweep.
template <class Isa, class Format>
struct UnpackedColumn {
  using Block = Format;
  static constexpr int kScales = Block::kOneScale ? 1 : kParts;
  typename Isa::Ints quads[kParts][8], multipliers[kParts][Block::kHalves], mins[kParts];
  typename Isa::Floats scales[kScales], min_scales[kScales];

  OUTRIDER_INLINE void fill(const Column<Isa, Block> w, int parts) {
    for (int part = 0; part < parts; ++part) {
#pragma GCC unroll 8
      for (int i = 0; i < 8; ++i) quads[part][i] = w.quad(part, i);
      if (part < kScales) {
        scales[part] = w.scale(part);
        if constexpr (Block::kMins > 0) min_scales[part] = w.min_scale(part);
      }
      if constexpr (Block::kOneScale) {
        for (int h = 0; h < Block::kHalves; ++h) multipliers[part][h] = w.multiplier(part, h);
      }
    }
    if constexpr (Block::kOneScale && Block::kMins > 0) {
      for (int pair = 0; pair < kMinPairs<Block>; ++pair) mins[pair] = w.min_pair(pair);
    }
  }

  OUTRIDER_INLINE auto quad(int part, int i) const { return quads[part][i]; }
  OUTRIDER_INLINE auto scale(int part) const { return scales[part]; }
  OUTRIDER_INLINE auto multiplier(int part, int half) const { return multipliers[part][half]; }
  OUTRIDER_INLINE auto min_scale(int part) const { return min_scales[part]; }
  OUTRIDER_INLINE auto min_pair(int pair) const { return mins[pair]; }
};

// Whether a format's values are stored as the bytes that are multiplied.
template <class Block>
constexpr bool kPlainBytes = std::is_same_v<Block, Q8Block>;

// One superblock of a panel, and of the rows that it is multiplied by.
template <class Isa, class Block>
struct PanelStep {
  static constexpr int kLanes = Isa::Floats::kLanes, kMostColumns = kPanelWidth / kLanes;
  static constexpr size_t kBytes = sizeof(Block) * kParts / Block::kSpan;  // of one tile

  Column<Isa, Block> columns[kMostColumns];  // past the panel's end, they repeat its first tile
  int column_count, parts;
  const Activations* activations;  // (rows)
  const float* in;                 // (rows, in_stride)
  Prefetcher ahead;                // to be advanced by kBytes / kParts for each block
};

// The streams are fetched side by side, but each superblock's tiles are multiplied in turn. So the
// first tile's stream needs the longest lead. Where memory is the limit, a longer lead than needed
// slows it by a tenth. A tile's end is the start of one in the next panel, which is usually this
// thread's next.
template <class Step>
OUTRIDER_INLINE void aim_prefetcher(const Product& p, bool is_memory_bound, Step& step) {
  constexpr int kTilesAtOnce = 2 * Step::kLanes / kTile;
  const size_t latency_bytes = kDeepFirstLevel ? 2048 : 192 * kTilesAtOnce;
  const size_t per_tile = p.tiles > 2 ? Step::kBytes / kPanelTiles : Step::kBytes / 2;
  Prefetcher& ahead = step.ahead;
  ahead.count = p.tiles;
  ahead.nearest = kDeepFirstLevel || p.rows > kMemoryBoundRows;
  for (int stream = 0; stream < kPanelTiles; ++stream) {
    const int tile = stream < p.tiles ? stream : 0;  // a narrow panel repeats its first stream
    const int later = p.tiles - (tile / kTilesAtOnce + 1) * kTilesAtOnce;
    const size_t lead = (later > 0 ? later * per_tile : 0) + latency_bytes;
    ahead.streams[stream] = uintptr_t(p.tile(tile)) + (is_memory_bound ? lead : Step::kBytes);
  }
}

// Calls `add(step, sums)` for each superblock, and then stores the sums.
template <class Isa, class Block, int RowsAtOnce = 1, class Add>
OUTRIDER_INLINE void for_each_superblock(const Product& p, Add add) {
  using Step = PanelStep<Isa, Block>;
  using Floats = typename Isa::Floats;
  alignas(64) PanelSums sums[kPanelRows];
  __builtin_memset(sums, 0,
                   (p.rows + RowsAtOnce - 1) / RowsAtOnce * RowsAtOnce * sizeof(PanelSums));

  // Another core may have the outputs in its cache, and is asked for them now.
  for (int r = 0; r < p.rows && r < kMemoryBoundRows; ++r) {
    for (int tile = 0; tile < p.tiles; ++tile) __builtin_prefetch(p.result(r, tile * kTile), 1);
  }

  Step step;
  step.column_count = p.tiles * kTile / Step::kLanes;
  for (int c = 0; c < Step::kMostColumns; ++c) {
    const int tile = c < step.column_count ? c * Step::kLanes / kTile : 0;
    step.columns[c] = {reinterpret_cast<const Block*>(p.tile(tile)), c * Step::kLanes % kTile};
  }
  const bool is_one_sweep = RowsAtOnce == 1 && p.rows <= Isa::template kMostRows<Block>;
  aim_prefetcher(p, is_one_sweep && p.rows <= kMemoryBoundRows, step);

  for (int done = 0; done * kParts < p.blocks; ++done) {
    const int left = p.blocks - done * kParts;
    step.parts = left < kParts ? left : kParts;
    step.activations = Block::kFloats ? nullptr : p.activations + done * p.activation_stride;
    step.in = p.in + done * kSuperblock;
    add(step, sums);
    for (auto& column : step.columns) column.first += step.parts / Block::kSpan;
  }

  for (int r = 0; r < p.rows; ++r) {
    int i = 0;
    for (; i + Step::kLanes <= p.outputs; i += Step::kLanes) {
      float* out = p.result(r, i);
      const Floats sum = Floats::load(sums[r] + i);
      (p.accumulate ? Floats::load(out) + sum : sum).store(out);
    }
    for (; i < p.outputs; ++i) {
      float& out = *p.result(r, i);
      out = p.accumulate ? out + sums[r][i] : sums[r][i];
    }
  }
}

}  // namespace outrider
