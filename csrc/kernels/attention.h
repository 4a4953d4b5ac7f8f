// The two products of attention, written once over the `Isa` of kernels/multiply.h.
#pragma once

#include "kernels/multiply.h"

namespace outrider {

template <class Isa>
OUTRIDER_INLINE auto load_pairs(const int16_t* numbers) {
  return Isa::words(numbers);
}

template <class Isa>
OUTRIDER_INLINE auto load_pairs(const int8_t* numbers) {
  return Isa::widened(numbers);
}

// sums (S vectors, R queries) += factors x matrix, over pairs [first, end) of whole numbers. A
// row of the matrix holds one pair for each of its `width` columns.
template <class Isa, int S, int R, class Number>
OUTRIDER_INLINE void add_pairs(const int16_t* const* factors, ptrdiff_t first, ptrdiff_t end,
                               const Number* matrix, ptrdiff_t width,
                               typename Isa::Ints (&sums)[S][R]) {
#pragma GCC unroll 1
  for (ptrdiff_t pair = first; pair < end; ++pair, matrix += 2 * width) {
    typename Isa::Ints row[S];
#pragma GCC unroll 4
    for (int s = 0; s < S; ++s) row[s] = load_pairs<Isa>(matrix + 2 * s * Isa::Floats::kLanes);
#pragma GCC unroll 8
    for (int r = 0; r < R; ++r) {
      const auto factor = Isa::word(factors[r] + 2 * pair);
#pragma GCC unroll 4
      for (int s = 0; s < S; ++s) sums[s][r] = Isa::dot_shorts(sums[s][r], row[s], factor);
    }
  }
}

template <class Isa, class Number, int R = kQueriesAtOnce>
void score_keys(const HeadProduct& p) {
  if constexpr (R > 1) {
    if (p.count < R) return score_keys<Isa, Number, R - 1>(p);
  }
  using Floats = typename Isa::Floats;
  constexpr int kLanes = Floats::kLanes, S = 2;
  const int16_t* queries[R];
  for (int r = 0; r < R; ++r) queries[r] = p.in[r];
  for (int slot = 0; slot < p.end; slot += S * kLanes) {
    uint8_t* head = p.pages[slot / kPageSlots] + p.offset;
    const int within = slot % kPageSlots;
    p.ahead->advance(p.pace * S * kLanes / kPageSlots);
    typename Isa::Ints sums[S][R];
    each_sum<S, R>(OUTRIDER_EACH_SUM { sums[s][r] = typename Isa::Ints{}; });
    add_pairs<Isa>(queries, 0, p.layout.size / 2, p.layout.keys<Number>(head) + 2 * within,
                   kPageSlots, sums);
    each_sum<S, R>(OUTRIDER_EACH_SUM {
      const Floats scales = Floats::load(p.layout.key_scales(head) + within + s * kLanes);
      (Isa::to_floats(sums[s][r]) * scales).store(p.out[r] + slot + s * kLanes);
    });
  }
}

// S vectors of dimensions, from `column` on.
template <class Isa, class Number, int S, int R>
void add_value_columns(const HeadProduct& p, int column) {
  constexpr int kLanes = Isa::Floats::kLanes, kPagePairs = kPageSlots / 2;
  const int width = p.layout.padded_size(), end = (p.end + 1) / 2;
  const size_t pace = p.pace * S * kLanes / width;
  const int16_t* weights[R];
  for (int r = 0; r < R; ++r) weights[r] = p.in[r];
  typename Isa::Ints sums[S][R];
  each_sum<S, R>(OUTRIDER_EACH_SUM { sums[s][r] = typename Isa::Ints{}; });
  for (int pair = p.first / 2, page = 0; pair < end; pair = ++page * kPagePairs) {
    p.ahead->advance(pace);
    const int page_end = (page + 1) * kPagePairs;
    const Number* values = p.layout.values<Number>(p.pages[page] + p.offset);
    add_pairs<Isa>(weights, pair, end < page_end ? end : page_end,
                   values + 2 * (pair % kPagePairs * width + column), width, sums);
  }
  each_sum<S, R>(
      OUTRIDER_EACH_SUM { Isa::to_floats(sums[s][r]).store(p.out[r] + column + s * kLanes); });
}

template <class Isa, class Number, int R = kQueriesAtOnce>
void add_values(const HeadProduct& p) {
  if constexpr (R > 1) {
    if (p.count < R) return add_values<Isa, Number, R - 1>(p);
  }
  constexpr int kLanes = Isa::Floats::kLanes;
  constexpr int kMost = kLanes == 16 || R <= 2 ? 4 : 2;  // as many sums as the registers hold
  const int width = p.layout.padded_size();
  int column = 0;
  for (; column + kMost * kLanes <= width; column += kMost * kLanes) {
    add_value_columns<Isa, Number, kMost, R>(p, column);
  }
  for (; column < width; column += kLanes) add_value_columns<Isa, Number, 1, R>(p, column);
}

}  // namespace outrider
