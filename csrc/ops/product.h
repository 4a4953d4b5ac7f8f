// Rows times a quantised matrix, shared among threads.
#pragma once

#include <functional>
#include <vector>

#include "executor/pool.h"
#include "formats/matrix.h"
#include "kernels/kernels.h"

namespace outrider {

// A vector for each row. The stride is a whole number of blocks, and the padding holds zeros.
struct Rows {
  float* values;
  size_t stride;
  float* operator[](size_t row) const { return values + row * stride; }
};

inline size_t padded_width(size_t width) { return (width + kBlock - 1) / kBlock * kBlock; }

// Runs `work` for each row, on several threads if there is enough of it.
void each_row(Pool& pool, int rows, int width, const std::function<void(int row)>& work);

class Multiplier {
 public:
  Multiplier(const Kernels& kernels, Pool& pool) : kernels_(kernels), pool_(pool) {}

  // out = in x matrix^T, or with `accumulate`, out += in x matrix^T.
  void run(int rows, Rows in, const Matrix& matrix, Rows out, bool accumulate);
  void run(int rows, Rows in, const Stack& stack, Rows out, bool accumulate);

 private:
  const Kernels& kernels_;
  Pool& pool_;
  std::vector<ActivationBlock> activations_;
};

}  // namespace outrider
