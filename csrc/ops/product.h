// Rows times quantised matrices, shared among threads.
#pragma once

#include <span>
#include <vector>

#include "formats/matrix.h"
#include "kernels/kernels.h"
#include "ops/rows.h"

namespace outrider {

// Neighbouring rows that are multiplied by the same matrices, such as one expert's.
struct RowGroup {
  const Stack* stack;
  int first, count;
};

class Multiplier {
 public:
  Multiplier(const Kernels& kernels, Pool& pool) : kernels_(kernels), pool_(pool) {}

  // out = in x stack^T, or with `accumulate`, out += in x stack^T. It first runs the work in
  // `before`, which may be what makes `in`. Threads that are done go on to fetch `next`.
  void run(RowQueue& before, int rows, Rows in, const Stack& stack, Rows out, bool accumulate,
           Striped next = {});
  // The same for several groups, as one parallel operation.
  void run(RowQueue& before, int rows, Rows in, std::span<const RowGroup> groups, Rows out,
           bool accumulate, Striped next = {});

  Striped reading_of(const Matrix&) const;  // how the threads read it for a few rows

 private:
  // The input, as the formats of one coding read it.
  struct Quantized {
    Coding coding;
    std::vector<Activations> activations;  // (superblocks, rows), and kRowPadding more
    bool wanted;                           // by this product
  };

  // A task is one panel of a matrix, times some of the rows.
  struct TaskShape {
    int tiles, rows;
  };

  // The product with a whole matrix, and its tasks. It has `product.tile_step` panels.
  struct Whole {
    Product product;
    TaskShape shape;
    int first_task, row_groups;
  };

  void add_products(RowQueue& before, int rows, Rows in, RowGroup, Rows out, bool accumulate);
  TaskShape task_shape(int tiles, int rows) const;
  static Product part_of(const Whole&, int task);
  const Activations* queue_quantizing(RowQueue&, int rows, Rows in, const MatrixShape&);

  const Kernels& kernels_;
  Pool& pool_;
  std::vector<Quantized> inputs_;
  std::vector<Whole> wholes_;
};

}  // namespace outrider
