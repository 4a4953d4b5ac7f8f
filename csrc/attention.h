// One layer's attention for a whole batch: rotate, store, and share the queries among threads.
#pragma once

#include <vector>

#include "batch.h"
#include "kernels.h"
#include "pool.h"

namespace outrider {

class TreeAttention {
 public:
  // `frequencies` are RoPE's, in radians per position, one for each pair of dimensions.
  TreeAttention(const PageShape& shape, int heads, std::vector<double> frequencies);

  const PageShape& shape() const { return shape_; }
  int query_width() const { return heads_ * shape_.head_size; }
  int qkv_width() const { return (heads_ + 2 * shape_.kv_heads) * shape_.head_size; }

  void prepare(const Batch& batch, int threads);  // the work that all layers share

  // qkv: (rows, qkv_stride), which is rotated in place. out: (rows, out_stride).
  void run(const Batch& batch, int layer, float* qkv, size_t qkv_stride, float* out,
           size_t out_stride, const Kernels& kernels, Pool& pool);

 private:
  // Consecutive queries of one segment. Query q is row q / group, at head q % group of a KV head.
  struct Bundle {
    int first, count;
  };

  int group() const { return heads_ / shape_.kv_heads; }
  void rotate(float* head, int row) const;
  void store(const Batch& batch, int layer, int kv_head, float* qkv, size_t stride,
             const Kernels& kernels) const;

  PageShape shape_;
  int heads_;
  std::vector<double> frequencies_;
  std::vector<float> turns_;  // (rows, head_size): cosines, then sines
  std::vector<Bundle> bundles_;
  std::vector<float> scores_;  // (threads, kQueriesAtOnce, slots)
};

}  // namespace outrider
