#include "attention.h"

#include <algorithm>
#include <cmath>

#include "require.h"
#include "scalar.h"

namespace outrider {

TreeAttention::TreeAttention(const PageShape& shape, int heads, std::vector<double> frequencies)
    : shape_(shape), heads_(heads), frequencies_(std::move(frequencies)) {
  require(heads > 0 && heads <= 1024 && heads % shape.kv_heads == 0,
          "the heads are a multiple of the KV heads, up to 1024");
  require(int(frequencies_.size()) == shape.head_size / 2, "one frequency per pair of dimensions");
  for (double frequency : frequencies_) {
    require(frequency >= 0 && frequency <= 1024, "a frequency is out of range");
  }
}

void TreeAttention::prepare(const Batch& batch, int threads) {
  const int rows = int(batch.rows.size()), half = shape_.head_size / 2;
  turns_.resize(size_t(rows) * shape_.head_size);
  for (int row = 0; row < rows; ++row) {
    for (int i = 0; i < half; ++i) {
      const Rotation turn = rotation(batch.rows[row].position() * frequencies_[i]);
      turns_[row * shape_.head_size + i] = turn.cos;
      turns_[row * shape_.head_size + half + i] = turn.sin;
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
  scores_.resize(size_t(threads) * kQueriesAtOnce * batch.most_slots);
}

void TreeAttention::rotate(float* head, int row) const {
  const int half = shape_.head_size / 2;
  const float *cos = &turns_[row * shape_.head_size], *sin = cos + half;
  for (int i = 0; i < half; ++i) {
    const float x = head[i], y = head[half + i];
    head[i] = x * cos[i] - y * sin[i];
    head[half + i] = y * cos[i] + x * sin[i];
  }
}

void TreeAttention::store(const Batch& batch, int layer, int kv_head, float* qkv, size_t stride,
                          const Kernels& kernels) const {
  const int size = shape_.head_size;
  for (int r = 0; r < int(batch.rows.size()); ++r, qkv += stride) {
    float* key = qkv + (heads_ + kv_head) * size;
    const float* value = key + shape_.kv_heads * size;
    for (int head = 0; head < group(); ++head) rotate(qkv + (kv_head * group() + head) * size, r);
    rotate(key, r);

    const Row& row = batch.rows[r];
    const int within = row.slot % kPageSlots;
    Half* keys = batch.pages[row.segment][row.slot / kPageSlots] + shape_.offset(layer, kv_head);
    Half rounded[1024];
    kernels.to_halves(key, size, rounded);
    for (int d = 0; d < size; ++d) keys[d * kPageSlots + within] = rounded[d];
    kernels.to_halves(value, size, keys + shape_.block() + within * size);
  }
}

void TreeAttention::run(const Batch& batch, int layer, float* qkv, size_t qkv_stride, float* out,
                        size_t out_stride, const Kernels& kernels, Pool& pool) {
  pool.run(shape_.kv_heads,
           [&](int kv_head, int) { store(batch, layer, kv_head, qkv, qkv_stride, kernels); });

  const int bundles = int(bundles_.size()), size = shape_.head_size;
  pool.run(shape_.kv_heads * bundles, [&](int task, int thread) {
    const int kv_head = task / bundles;
    const Bundle bundle = bundles_[task % bundles];
    Query queries[kQueriesAtOnce];
    for (int i = 0; i < bundle.count; ++i) {
      const int r = (bundle.first + i) / group();
      const int column = (kv_head * group() + (bundle.first + i) % group()) * size;
      const Row& row = batch.rows[r];
      queries[i] = {qkv + r * qkv_stride + column, out + r * out_stride + column, row.trunk,
                    row.branch.data(), int(row.branch.size())};
    }
    kernels.attend({
        .pages = batch.pages[batch.rows[bundle.first / group()].segment].data(),
        .offset = shape_.offset(layer, kv_head),
        .head_size = size,
        .scale = 1 / std::sqrt(float(size)),
        .queries = queries,
        .count = bundle.count,
        .scores = &scores_[size_t(thread) * kQueriesAtOnce * batch.most_slots],
        .score_stride = batch.most_slots,
    });
  });
}

}  // namespace outrider
