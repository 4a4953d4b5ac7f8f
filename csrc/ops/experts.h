// A mixture of experts. Each expert's weights are read once, for all the rows that chose it.
#pragma once

#include <vector>

#include "ops/product.h"

namespace outrider {

struct Expert {
  Stack gate_and_up;
  Matrix down;
};

struct Mixture {
  std::vector<Expert> experts;
  int chosen;      // by each row
  bool normalise;  // whether the chosen experts' probabilities are scaled to a sum of 1

  void check(int width) const;
};

class Mixer {
 public:
  Mixer(const Kernels& kernels, Pool& pool)
      : kernels_(kernels), queue_(pool), multiplier_(kernels, pool) {}

  // Adds to each row of `out` its experts' results, in the order of their numbers.
  void run(const Mixture& mixture, int rows, Rows in, Rows router_logits, Rows out);

 private:
  struct Visit {
    int row;
    float weight;
  };

  std::vector<std::vector<Visit>> route(const Mixture& mixture, int rows, Rows logits) const;

  const Kernels& kernels_;
  RowQueue queue_;
  Multiplier multiplier_;
  std::vector<float> scratch_;
};

}  // namespace outrider
