// Recurrent layers on the trees of a whole batch.
//
// Every token goes through one step function, in prefill, decoding, verifying and replay. So a
// node gets the bits that it would get in a chain, whatever else is in its tree.
#pragma once

#include <span>
#include <vector>

#include "executor/batch.h"
#include "ops/rows.h"

namespace outrider {

// Gated DeltaNet's two parameters for each value head, from which a token's decay follows.
struct DecayRule {
  std::vector<float> log_rates, biases;  // A_log and dt_bias
};

class TreeRecurrence {
 public:
  TreeRecurrence(const Kernels& kernels, Pool& pool, const RecurrentShape& shape)
      : kernels_(kernels), pool_(pool), shape_(shape), scratch_(pool.size()) {}

  const RecurrentShape& shape() const { return shape_; }
  void begin_pass() { trees_.clear(); }

  // Both first run the work in `before`. `weights` is (taps, channels), the current token's last.
  void convolve(RowQueue& before, const Batch&, int layer, std::span<const float> weights, Rows in,
                Rows out);
  // A row of `gates` has each head's logit of beta, and then each head's input to its decay. They
  // are overwritten.
  void delta_rule(RowQueue& before, const Batch&, int layer, const DecayRule&, Rows qkv, Rows gates,
                  Rows out);

 private:
  static constexpr int kCommitted = -1;

  // One node on a depth-first walk. It takes the strip at level `from`, and leaves its own at
  // level `to`. Only a fork needs a further level.
  struct Visit {
    int node, from, to;
  };

  struct Tree {
    const Segment* segment;
    std::vector<int> rows;  // by node; -1 if an earlier pass has run it
    std::vector<Visit> walk;
  };

  void prepare(const Batch&);
  int plan_walk(Tree&) const;  // returns the levels that it needs
  void find_inputs(const Tree&, int layer, int node, Rows in, const float** inputs) const;
  void walk(const Tree&, int layer, int strip, Rows qkv, Rows gates, Rows out, float* levels) const;

  const Kernels& kernels_;
  Pool& pool_;
  RecurrentShape shape_;
  std::vector<Tree> trees_;                  // by segment
  std::vector<std::vector<float>> scratch_;  // by thread: a strip for each level
};

}  // namespace outrider
