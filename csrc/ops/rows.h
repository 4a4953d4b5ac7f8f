// Work on each row alone, such as what lies between two products.
#pragma once

#include <functional>
#include <vector>

#include "executor/pool.h"
#include "formats/block.h"

namespace outrider {

// A vector for each row. The stride is a whole number of blocks, and the padding holds zeros.
struct Rows {
  float* values;
  size_t stride;
  float* operator[](size_t row) const { return values + row * stride; }
};

inline size_t padded_width(size_t width) { return (width + kBlock - 1) / kBlock * kBlock; }

// A product writes the same few outputs of every row. At a stride that is a multiple of 1 KiB they
// would all compete for a few sets of the cache.
inline size_t row_stride(size_t width) {
  const size_t padded = padded_width(width);
  return padded % 256 ? padded : padded + kBlock;
}

struct RowWork {
  int width;
  bool divisible;  // whether it can be done in pieces of whole superblocks, in any order
  std::function<void(int row, int first, int end)> run;  // on columns [first, end)
  int cost = 1;  // of a column, against that of a norm or a gate
};

// Collects such work, so that the threads meet once for all of it, and a row stays in one cache.
class RowQueue {
 public:
  explicit RowQueue(Pool& pool) : pool_(pool) {}

  void add(RowWork work) { queued_.push_back(std::move(work)); }
  void run(int rows);
  void clear() { queued_.clear(); }

 private:
  Pool& pool_;
  std::vector<RowWork> queued_;
};

}  // namespace outrider
