// Tree attention, written once over `V` under the rules of kernels/elementwise.h.
//
// A query's scores are put in the order of their positions before anything is summed. So its result
// does not depend on the slots that its ancestors were stored in, nor on the other queries.
#pragma once

#include "kernels/elementwise.h"

namespace outrider {

// out (R, width) += factors (R, depth) x halves (depth, width), in the order of depth. Both halves
// of attention are this product: queries x keys, and probabilities x values.
struct HalfProduct {
  const float* factors[kQueriesAtOnce];
  float* out[kQueriesAtOnce];
  const Half* halves;
  const Half *upcoming, *later;  // other products' halves, to fetch meanwhile
  int depth, width;
  bool accumulate;
};

template <class V, int R, int W>
inline void multiply_columns(const HalfProduct& p, int column) {
  V sums[R][W];
#pragma GCC unroll 8
  for (int r = 0; r < R; ++r) {
#pragma GCC unroll 8
    for (int w = 0; w < W; ++w) {
      sums[r][w] = p.accumulate ? V::load(p.out[r] + column + V::kLanes * w) : V::all(0);
    }
  }
  for (ptrdiff_t i = 0, at = column; i < p.depth; ++i, at += p.width) {
#pragma GCC unroll 2
    for (int line = 0; line < V::kLanes * W; line += 32) {
      __builtin_prefetch(p.upcoming + at + line);
      __builtin_prefetch(p.later + at + line);
    }
    V halves[W];
#pragma GCC unroll 8
    for (int w = 0; w < W; ++w) halves[w] = V::load_halves(p.halves + at + V::kLanes * w);
#pragma GCC unroll 8
    for (int r = 0; r < R; ++r) {
      const V factor = V::all(p.factors[r][i]);
#pragma GCC unroll 8
      for (int w = 0; w < W; ++w) sums[r][w] = V::fma(factor, halves[w], sums[r][w]);
    }
  }
#pragma GCC unroll 8
  for (int r = 0; r < R; ++r) {
#pragma GCC unroll 8
    for (int w = 0; w < W; ++w) sums[r][w].store(p.out[r] + column + V::kLanes * w);
  }
}

// Lanes are outputs, so the widest vectors give the same bits as V does.
template <class V, int R>
void multiply_halves(const HalfProduct& p) {
  using Wide = typename V::Widest;
  constexpr int kWide = Wide::kLanes;
  int column = 0;
  if constexpr (R <= 3 || kWide > 8) {  // as many sums as the registers hold
    for (; column + 4 * kWide <= p.width; column += 4 * kWide) {
      multiply_columns<Wide, R, 4>(p, column);
    }
  }
  for (; column + 2 * kWide <= p.width; column += 2 * kWide)
    multiply_columns<Wide, R, 2>(p, column);
  for (; column < p.width; column += 8) multiply_columns<V, R, 1>(p, column);
}

// Scores R queries against every page that holds one of the slots [from, slots).
template <class V, int R>
void score_keys(const Attention& a, int from, int slots) {
  HalfProduct p{{}, {}, nullptr, nullptr, nullptr, a.head_size, kPageSlots, false};
  for (int page = from / kPageSlots, first = page * kPageSlots; first < slots;
       first += kPageSlots, ++page) {
    for (int r = 0; r < R; ++r) {
      p.factors[r] = a.queries[r].vector;
      p.out[r] = a.scores + size_t(r) * a.score_stride + first;
    }
    p.halves = a.pages[page] + a.offset;
    p.upcoming = a.pages[first + kPageSlots < slots ? page + 1 : page] + a.offset;
    p.later = p.halves + a.head_size * kPageSlots;  // this page's values
    multiply_halves<V, R>(p);
  }
}

// Adds the values in slots [slot, end) to R queries from `query` on, weighted by their scores from
// `position` on.
template <class V, int R>
void add_values(const Attention& a, int query, int position, int slot, int end) {
  const size_t values = a.offset + size_t(a.head_size) * kPageSlots;
  HalfProduct p{{}, {}, nullptr, nullptr, nullptr, 0, a.head_size, true};
  for (; slot < end; slot += p.depth, position += p.depth) {
    const int page = slot / kPageSlots, within = slot % kPageSlots;
    p.depth = end - slot < kPageSlots - within ? end - slot : kPageSlots - within;
    for (int r = 0; r < R; ++r) {
      p.factors[r] = a.scores + size_t(query + r) * a.score_stride + position;
      p.out[r] = a.queries[query + r].out;
    }
    p.halves = a.pages[page] + values + within * a.head_size;
    p.upcoming = p.later = slot + p.depth < end ? a.pages[page + 1] + values : p.halves;
    multiply_halves<V, R>(p);
  }
}

template <class V, int R = kQueriesAtOnce>
void attend(const Attention& a) {
  if constexpr (R > 1) {
    if (a.count < R) return attend<V, R - 1>(a);
  }
  const auto least = [](int x, int y) { return x < y ? x : y; };
  const auto most = [](int x, int y) { return x > y ? x : y; };
  // All the queries see the slots [shared, shared_end), and none sees any outside [from, slots).
  int from = a.queries[0].first, slots = 0, shared = 0, shared_end = a.queries[0].trunk;
  for (int r = 0; r < R; ++r) {
    const Query& q = a.queries[r];
    from = least(from, q.first);
    slots = most(slots, q.branch_size ? q.branch[q.branch_size - 1] + 1 : q.trunk);
    shared = most(shared, q.first);
    shared_end = least(shared_end, q.trunk);
  }
  shared = least(shared, shared_end);
  score_keys<V, R>(a, from, slots);

  float totals[R];
  for (int r = 0; r < R; ++r) {
    const Query& q = a.queries[r];
    float* scores = a.scores + size_t(r) * a.score_stride;
    for (int i = 0; i < q.branch_size; ++i) scores[q.trunk + i] = scores[q.branch[i]];
    const int seen = q.trunk + q.branch_size - q.first;
    if (a.cap) soft_cap<V>(scores + q.first, seen, a.scale, a.cap);
    totals[r] = exponentiate<V>(scores + q.first, seen, a.cap ? 1 : a.scale).total;
    for (int i = 0; i < a.head_size; i += 8) V::all(0).store(q.out + i);
    add_values<V, 1>(a, r, q.first, q.first, shared);
  }

  add_values<V, R>(a, 0, shared, shared, shared_end);
  for (int r = 0; r < R; ++r) {
    const Query& q = a.queries[r];
    add_values<V, 1>(a, r, most(shared_end, q.first), most(shared_end, q.first), q.trunk);
    for (int i = most(0, q.first - q.trunk); i < q.branch_size; ++i) {
      add_values<V, 1>(a, r, q.trunk + i, q.branch[i], q.branch[i] + 1);
    }
    for (int i = 0; i < a.head_size; i += 8) {
      (V::load(q.out + i) / V::all(totals[r])).store(q.out + i);
    }
  }
}

}  // namespace outrider
