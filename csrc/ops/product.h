// Rows times quantised matrices, shared among threads.
#pragma once

#include <vector>

#include "formats/matrix.h"
#include "kernels/kernels.h"
#include "ops/rows.h"

namespace outrider {

class Multiplier {
 public:
  Multiplier(const Kernels& kernels, Pool& pool) : kernels_(kernels), pool_(pool) {}

  // out = in x stack^T, or with `accumulate`, out += in x stack^T. It first runs the work in
  // `before`, which may be what makes `in`.
  void run(RowQueue& before, int rows, Rows in, const Stack& stack, Rows out, bool accumulate);

 private:
  // The input, as the formats of one coding read it.
  struct Quantized {
    Coding coding;
    std::vector<Activations> activations;  // (superblocks, rows), and kRowPadding more
    bool wanted;                           // by this product
  };

  const Activations* queue_quantizing(RowQueue&, int rows, Rows in, const MatrixShape&);

  const Kernels& kernels_;
  Pool& pool_;
  std::vector<Quantized> inputs_;
  std::vector<Product> products_;  // one for each whole matrix
};

}  // namespace outrider
