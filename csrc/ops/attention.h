// One layer's attention for a whole batch: rotate, store, and share the queries among threads.
#pragma once

#include <vector>

#include "executor/batch.h"
#include "executor/pool.h"
#include "kernels/kernels.h"

namespace outrider {

// What may differ from layer to layer.
struct AttentionRule {
  std::vector<double> frequencies;  // RoPE's, in radians per position, for each pair that turns
  float magnitude;                  // of what has been turned
  float scale;                      // of the scores
  int window;                       // the positions that a row sees, with its own; 0 is all
  float cap;                        // that scores approach smoothly; 0 is none

  bool operator==(const AttentionRule&) const = default;
};

class TreeAttention {
 public:
  // `tables` gives each layer's page table, counted from 0. If it is empty, all share one.
  TreeAttention(const PageShape& shape, int heads, std::vector<int> tables = {});

  int add_rule(const AttentionRule& rule);  // returns its number

  const PageShape& shape() const { return shape_; }
  const std::vector<PageShape>& table_shapes() const { return table_shapes_; }
  int query_width() const { return heads_ * shape_.head_size; }
  int qkv_width() const { return (heads_ + 2 * shape_.kv_heads) * shape_.head_size; }

  void prepare(const Batch& batch, int threads);  // the work that all layers share

  // qkv: (rows, qkv_stride), which is rotated in place. out: (rows, out_stride).
  void run(const Batch& batch, int layer, int rule, float* qkv, size_t qkv_stride, float* out,
           size_t out_stride, const Kernels& kernels, Pool& pool);

 private:
  // Consecutive queries of one segment. Query q is row q / group, at head q % group of a KV head.
  struct Bundle {
    int first, count;
  };

  int group() const { return heads_ / shape_.kv_heads; }
  void store(const Batch& batch, int layer, int rule, int kv_head, float* qkv, size_t stride,
             const Kernels& kernels) const;

  PageShape shape_;
  int heads_;
  std::vector<int> tables_, places_;  // by layer: its table, and its place in that table's pages
  std::vector<PageShape> table_shapes_;
  std::vector<AttentionRule> rules_;
  std::vector<float> turns_;  // (rules, rows, head_size): cosines, then sines
  std::vector<Bundle> bundles_;
  std::vector<float> scores_;  // (threads, kQueriesAtOnce, slots + 8)
};

}  // namespace outrider
