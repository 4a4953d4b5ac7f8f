// A mixture of experts. Each expert's weights are read once, for all the rows that chose it, and
// all of a layer's experts share the threads at once.
#pragma once

#include <vector>

#include "ops/product.h"

namespace outrider {

struct Expert {
  Stack gate_and_up, down;
  std::vector<float> gate_and_up_bias, down_bias;  // either may be empty
  float scale;                                     // of its result
};

// How a row's experts and their weights follow from the router's logits.
struct Routing {
  int chosen;                      // by each row
  bool normalise;                  // whether the chosen experts' scores are scaled to a sum of 1
  bool sigmoid;                    // whether each score is a sigmoid, and not part of a softmax
  std::vector<float> preferences;  // none, or what is added to each score for choosing alone
};

struct Activation {
  bool gelu;           // or else SiLU
  float alpha, limit;  // those of Kernels::clamped_swiglu, which is used if the limit is not 0
};

struct Mixture {
  std::vector<Expert> experts;
  Routing routing;
  Activation activation;

  int inner() const { return experts[0].down[0].shape.inputs; }
  void check(int width) const;
};

class Mixer {
 public:
  Mixer(const Kernels& kernels, Pool& pool) : kernels_(kernels), multiplier_(kernels, pool) {}

  // Sums each row's experts in the order of their numbers, or with `accumulate`, adds them to
  // `out`. It first runs the work in `before`, which may be what makes its inputs.
  void run(RowQueue& before, const Mixture&, int rows, Rows in, Rows router_logits, Rows out,
           bool accumulate);

 private:
  struct Choice {
    int expert;
    float weight;
    int visit;  // its row in the experts' products, where those of one expert are neighbours
  };

  struct Visit {
    int row, expert;
  };

  void route(const Mixture&, const float* logits, Choice* choices) const;
  void sort_by_expert(const Mixture&);
  void activate(const Activation&, const float* gate, const float* up, int size, float* out) const;

  const Kernels& kernels_;
  Multiplier multiplier_;
  std::vector<Choice> choices_;  // (rows, chosen)
  std::vector<Visit> visits_;
  std::vector<RowGroup> gate_and_up_groups_, down_groups_;
  std::vector<float> inputs_and_results_, gates_and_ups_, gated_;  // a row for each visit
};

}  // namespace outrider
