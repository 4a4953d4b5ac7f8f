#include "ops/attention.h"

#include <algorithm>

#include "require.h"
#include "scalar.h"

namespace outrider {

TreeAttention::TreeAttention(const PageShape& shape, int heads, std::vector<int> tables)
    : shape_(shape), heads_(heads), tables_(std::move(tables)) {
  require(heads > 0 && heads <= 1024 && heads % shape.kv_heads == 0,
          "the heads are a multiple of the KV heads, up to 1024");
  if (tables_.empty()) tables_.resize(shape.layers);
  require(tables_.size() == size_t(shape.layers), "every layer needs a page table");
  for (int table : tables_) {
    require(table >= 0 && size_t(table) <= table_shapes_.size(), "tables are numbered in order");
    if (size_t(table) == table_shapes_.size()) table_shapes_.emplace_back(shape).layers = 0;
    places_.push_back(table_shapes_[table].layers++);
  }
}

int TreeAttention::add_rule(const AttentionRule& rule) {
  require(rule.frequencies.size() <= size_t(shape_.head_size) / 2, "more frequencies than pairs");
  for (double frequency : rule.frequencies) {
    require(frequency >= 0 && frequency <= 1024, "a frequency is out of range");
  }
  require(rule.scale > 0 && rule.window >= 0 && rule.cap >= 0, "a rule is out of range");
  const size_t number = std::find(rules_.begin(), rules_.end(), rule) - rules_.begin();
  if (number == rules_.size()) rules_.push_back(rule);
  return int(number);
}

void TreeAttention::prepare(const Batch& batch, int threads) {
  const int rows = int(batch.rows.size());
  turns_.resize(rules_.size() * rows * shape_.head_size);
  float* turns = turns_.data();
  for (const AttentionRule& rule : rules_) {
    const int half = int(rule.frequencies.size());
    for (const Row& row : batch.rows) {
      for (int i = 0; i < half; ++i) {
        const Rotation turn = rotation(row.position() * rule.frequencies[i]);
        turns[i] = turn.cos * rule.magnitude;
        turns[half + i] = turn.sin * rule.magnitude;
      }
      turns += shape_.head_size;
    }
  }

  bundles_.clear();
  for (int query = 0; query < rows * group(); ++query) {
    const auto segment = [&](int q) { return batch.rows[q / group()].segment; };
    if (query == 0 || bundles_.back().count == kQueriesAtOnce ||
        segment(query) != segment(query - 1)) {
      bundles_.push_back({query, 0});
    }
    ++bundles_.back().count;
  }
  scores_.resize(size_t(threads) * kQueriesAtOnce * (batch.most_slots + 8));
}

static void rotate(float* head, const float* turns, int half) {
  const float *cos = turns, *sin = cos + half;
  for (int i = 0; i < half; ++i) {
    const float x = head[i], y = head[half + i];
    head[i] = x * cos[i] - y * sin[i];
    head[half + i] = y * cos[i] + x * sin[i];
  }
}

void TreeAttention::store(const Batch& batch, int layer, int rule, int kv_head, float* qkv,
                          size_t stride, const Kernels& kernels) const {
  const int size = shape_.head_size, half = int(rules_[rule].frequencies.size());
  for (int r = 0; r < int(batch.rows.size()); ++r, qkv += stride) {
    float* key = qkv + (heads_ + kv_head) * size;
    const float* value = key + shape_.kv_heads * size;
    const float* turns = &turns_[(rule * batch.rows.size() + r) * size];
    for (int i = 0; i < group(); ++i) rotate(qkv + (kv_head * group() + i) * size, turns, half);
    rotate(key, turns, half);

    const Row& row = batch.rows[r];
    const int within = row.slot % kPageSlots;
    Half* keys = batch.pages[row.segment][tables_[layer]][row.slot / kPageSlots] +
                 shape_.offset(places_[layer], kv_head);
    Half rounded[1024];
    kernels.to_halves(key, size, rounded);
    for (int d = 0; d < size; ++d) keys[d * kPageSlots + within] = rounded[d];
    kernels.to_halves(value, size, keys + shape_.block() + within * size);
  }
}

void TreeAttention::run(const Batch& batch, int layer, int rule, float* qkv, size_t qkv_stride,
                        float* out, size_t out_stride, const Kernels& kernels, Pool& pool) {
  const int table = tables_[layer], window = rules_[rule].window;
  const auto first_seen = [&](const Row& row) {
    return window ? std::max(0, row.position() + 1 - window) : 0;
  };
  for (const Row& row : batch.rows) {
    require(batch.pages[row.segment][table][first_seen(row) / kPageSlots],
            "a page that a row sees is missing");
  }
  pool.run(shape_.kv_heads,
           [&](int kv_head, int) { store(batch, layer, rule, kv_head, qkv, qkv_stride, kernels); });

  const int bundles = int(bundles_.size()), size = shape_.head_size;
  const int score_stride = batch.most_slots + 8;
  pool.run(shape_.kv_heads * bundles, [&](int task, int thread) {
    const int kv_head = task / bundles;
    const Bundle bundle = bundles_[task % bundles];
    Query queries[kQueriesAtOnce];
    for (int i = 0; i < bundle.count; ++i) {
      const int r = (bundle.first + i) / group();
      const int column = (kv_head * group() + (bundle.first + i) % group()) * size;
      const Row& row = batch.rows[r];
      queries[i] = {qkv + r * qkv_stride + column,
                    out + r * out_stride + column,
                    first_seen(row),
                    row.trunk,
                    row.branch.data(),
                    int(row.branch.size())};
    }
    kernels.attend({
        .pages = batch.pages[batch.rows[bundle.first / group()].segment][table].data(),
        .offset = shape_.offset(places_[layer], kv_head),
        .head_size = size,
        .scale = rules_[rule].scale,
        .cap = rules_[rule].cap,
        .queries = queries,
        .count = bundle.count,
        .scores = &scores_[size_t(thread) * kQueriesAtOnce * score_stride],
        .score_stride = score_stride,
    });
  });
}

}  // namespace outrider
