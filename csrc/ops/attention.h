// One layer's attention for a whole batch: rotate, store, and share the queries among threads.
#pragma once

#include <vector>

#include "ops/rows.h"
#include "ops/span.h"

namespace outrider {

// What may differ from layer to layer.
struct AttentionRule {
  std::vector<double> frequencies;  // RoPE's, in radians per position, for each pair that turns
  float magnitude;                  // of what has been turned
  float scale;                      // of the scores
  int window;                       // the positions that a row sees, with its own; 0 is all
  float cap;                        // that scores approach smoothly; 0 is none
  // Scores grow by a factor of 1 + growth * ln(1 + floor(position / growth_period)).
  float growth;
  int growth_period;
  bool causal;  // if not, a row sees all that the last row of its segment sees, within its window
  int shift;    // added to a row's position before it is turned
  bool whole_images;      // whether a row of an image also sees that image's later rows
  std::vector<int> axes;  // none, or for each frequency the one of a row's offsets that it adds

  bool operator==(const AttentionRule&) const = default;
  int first_seen(const Row& row) const {
    return window ? std::max(0, row.position() + 1 - window) : 0;
  }
};

// One layer, among those that share a page table.
struct AttentionLayer {
  int place;  // of its keys and values in the table's pages
  int rule;
  bool has_queries;          // if not, it only stores keys and values
  bool stores;               // if not, it reads what an earlier layer has stored there
  std::vector<float> sinks;  // none, or for each head one more score, which has no value
};

// For the layers of one page table.
class TreeAttention {
 public:
  TreeAttention(const Kernels&, Pool&, const PageShape&, int heads, int table);

  int add_rule(const AttentionRule& rule);  // returns its number

  const PageShape& shape() const { return shape_; }
  int query_width() const { return heads_ * shape_.head_size; }
  int kv_width() const { return 2 * shape_.kv_heads * shape_.head_size; }

  void begin_pass() { prepared_ = false; }  // also when the rows of a pass have changed

  // It first runs the work in `before`, which may be what makes `qkv`. That is rotated in place.
  void run(RowQueue& before, const Batch& batch, const AttentionLayer& layer, Rows qkv, Rows out);

 private:
  // What a task does for one KV head: consecutive queries of one segment, over some spans. Query q
  // is row q / group, at head q % group of that KV head.
  struct Piece {
    int first, count, first_span, end_span;
  };

  // How the layers of one rule divide their work in this pass.
  struct Division {
    std::vector<Piece> pieces;
    bool by_span;  // then each piece has one span, and its results are merged afterwards
  };

  // What the tasks of one layer share.
  struct Layer {
    const Batch& batch;
    const AttentionRule& rule;
    const Division& division;
    int place;
    const std::vector<float>& sinks;
    Rows out;
  };

  // Some queries' attention: a softmax and a vector of the padded head size for each.
  struct Results {
    std::vector<PartialSoftmax> softmaxes;
    std::vector<float> values;
    int width = 0;

    void reserve(size_t count, int padded_size);
    SpanResult operator[](size_t i) { return {&softmaxes[i], &values[i * width]}; }
  };

  struct Scratch {
    SpanAttention spans;
    Results latest, merged;
    int next_task = 0;  // after this thread's latest
  };

  int group() const { return heads_ / shape_.kv_heads; }
  int head_of(int kv_head, int query) const { return kv_head * group() + query % group(); }
  const Row& furthest_seen(const Batch&, const AttentionRule&, int row) const;
  size_t result_of(int kv_head, int query, int span) const;
  Query query_at(const Layer&, int kv_head, int query) const;
  StoredHead stored(const Layer&, int kv_head, const Piece&) const;
  Prefetcher prefetcher(const Layer&, int task, int span) const;

  void prepare(const Batch& batch);  // the work that all layers share
  std::vector<Piece> pieces_of(const Batch&, const AttentionRule&, int size, bool by_span) const;
  Division divide(const Batch&, const AttentionRule&) const;
  void store(const Layer&, const float* turns, int row, int head, float* vector);
  void attend(const Layer&, int task, Scratch&);
  void merge_spans(const Layer&, int kv_head, int query, Scratch&);
  void merge(SpanResult next, SpanResult so_far) const;
  void write_out(const Layer&, int kv_head, int query, SpanResult merged) const;

  const Kernels& kernels_;
  Pool& pool_;
  PageShape shape_;
  int heads_, table_;
  std::vector<AttentionRule> rules_;

  // Of the pass that is running.
  bool prepared_ = false;
  int queries_ = 0, spans_ = 0;      // for each KV head; up to the last position
  std::vector<int> last_rows_;       // by segment
  std::vector<float> turns_;         // (rules, rows, head_size): cosines, then sines
  std::vector<Division> divisions_;  // by rule
  std::vector<int16_t> vectors_;     // the queries: (rows, heads, head_size)
  std::vector<float> scales_;        // (rows, heads)
  Results by_span_;                  // (kv_heads, queries, spans)
  std::vector<Scratch> scratch_;     // by thread
};

}  // namespace outrider
