#include "ops/span.h"

#include <algorithm>
#include <climits>
#include <cstring>
#include <numbers>
#include <utility>

namespace outrider {

void SpanAttention::reserve(int nodes) {
  const size_t stride = (kSpanSlots + nodes) / kPageSlots * kPageSlots + 2 * kPageSlots;
  if (stride <= stride_) return;
  scores_.resize(kQueriesAtOnce * stride);
  weights_.resize(kQueriesAtOnce * stride);
  value_scales_.resize(stride);
  own_value_scales_.resize(stride);
  stride_ = stride;
}

void SpanAttention::attend(StoredHead head, int span, std::span<const Query> queries, float cap,
                           const SpanResult* results, Prefetcher& ahead, size_t pace) {
  // A node's slot is never before its position, so a branch may reach past the span's pages.
  const int start = span * kSpanSlots;
  int first = INT_MAX, end = 0;
  for (const Query& query : queries) {
    const int last = std::min(query.row->position(), start + kSpanSlots - 1);
    first = std::min(first, std::max(query.first - start, 0));
    end = std::max(end, query.row->slot_of(last) + 1 - start);
  }
  const int skipped = first / kPageSlots * kPageSlots;
  const int pages = (end - skipped + kPageSlots - 1) / kPageSlots;
  HeadProduct product{
      .layout = layout_,
      .pages = head.pages + (start + skipped) / kPageSlots,
      .offset = head.offset,
      .first = first - skipped,
      .end = end - skipped,
      .count = int(queries.size()),
      .in = {},
      .out = {},
      .ahead = &ahead,
      .pace = pace / 2 / pages,
  };
  for (int q = 0; q < product.count; ++q) {
    product.in[q] = queries[q].vector;
    product.out[q] = &scores_[q * stride_ + skipped];
  }
  kernels_->score_keys(product);

  for (int page = 0; page < pages; ++page) {
    std::memcpy(&value_scales_[skipped + page * kPageSlots],
                layout_.value_scales(product.pages[page] + head.offset),
                kPageSlots * sizeof(float));
  }
  for (int q = 0; q < product.count; ++q) {
    int16_t* weights = &weights_[q * stride_];
    *results[q].softmax =
        weigh(queries[q], span, cap, skipped, end, &scores_[q * stride_], weights);
    product.in[q] = weights + skipped;
    product.out[q] = results[q].values;
  }
  kernels_->add_values(product);
}

// Gives each slot of [first_slot, end_slot] its weight, which is 0 if the query does not see it.
PartialSoftmax SpanAttention::weigh(const Query& query, int span, float cap, int first_slot,
                                    int end_slot, float* scores, int16_t* weights) {
  const Row& row = *query.row;
  const int start = span * kSpanSlots, first = std::max(query.first - start, 0);
  const int end = std::min(row.position() + 1 - start, kSpanSlots);
  const int branch = std::max(first, row.trunk - start);  // the first position on its branch
  const auto slot_of = [&](int position) { return row.slot_of(start + position) - start; };

  const float* value_scales = value_scales_.data();
  if (branch < end) {
    std::copy(value_scales + first, value_scales + branch, &own_value_scales_[first]);
    for (int position = branch; position < end; ++position) {
      scores[position] = scores[slot_of(position)];
      own_value_scales_[position] = value_scales[slot_of(position)];
    }
    value_scales = own_value_scales_.data();
  }

  if (cap) kernels_->soft_cap(scores + first, end - first, query.scale, cap);
  const PartialSoftmax softmax = kernels_->weigh({
      .scores = scores + first,
      .value_scales = value_scales + first,
      .count = end - first,
      .factor = (cap ? 1 : query.scale) * std::numbers::log2e_v<float>,
      .weights = weights + first,
  });

  std::fill(weights + first_slot, weights + first, 0);
  std::fill(weights + end, weights + end_slot + 1, 0);
  for (int position = end - 1; position >= branch; --position) {
    weights[slot_of(position)] = std::exchange(weights[position], 0);
  }
  return softmax;
}

}  // namespace outrider
