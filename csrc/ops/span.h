// Attention over one span of positions, for a few queries that share a KV head.
//
// A query's attention is the merge of its spans, in order. Spans are fixed by position, and scores
// are put in the order of their positions before any float is summed. So the result does not depend
// on the slots that a node's ancestors are stored in, on the other queries, or on the threads.
#pragma once

#include <span>
#include <vector>

#include "executor/batch.h"
#include "kernels/kernels.h"

namespace outrider {

constexpr int kSpanSlots = 256;

// One head of one row.
struct Query {
  const int16_t* vector;  // (head_size)
  float scale;            // which turns its products with keys into scores
  const Row* row;         // it sees up to this one, which is its own unless attention is not causal
  int first;              // the first position that it sees

  bool sees(int span) const { return first / kSpanSlots <= span && span <= last_span(); }
  int last_span() const { return row->position() / kSpanSlots; }
};

// One layer's KV head, in the pages of one sequence.
struct StoredHead {
  uint8_t* const* pages;
  size_t offset;
};

// What one span adds to one query's attention.
struct SpanResult {
  PartialSoftmax* softmax;
  float* values;  // (padded head size)
};

// Attends to spans, with one thread's scratch memory.
class SpanAttention {
 public:
  SpanAttention(const Kernels& kernels, HeadLayout layout) : kernels_(&kernels), layout_(layout) {}

  void reserve(int nodes);  // for trees of up to so many

  // At most kQueriesAtOnce queries, which all see the span. `ahead` is advanced by `pace` in all.
  void attend(StoredHead head, int span, std::span<const Query> queries, float cap,
              const SpanResult* results, Prefetcher& ahead, size_t pace);

 private:
  PartialSoftmax weigh(const Query& query, int span, float cap, int first_slot, int end_slot,
                       float* scores, int16_t* weights);

  const Kernels* kernels_;
  HeadLayout layout_;
  // Each is indexed by slot, from the span's start.
  size_t stride_ = 0;
  std::vector<float> scores_;     // (kQueriesAtOnce, stride)
  std::vector<int16_t> weights_;  // (kQueriesAtOnce, stride)
  std::vector<float> value_scales_, own_value_scales_;
};

}  // namespace outrider
