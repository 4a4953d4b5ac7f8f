// A vector for each row of a pass.
#pragma once

#include <memory>

#include "ops/rows.h"

namespace outrider {

// Floats from calloc. A vector would fill them on one thread, but here the system maps each page
// when a task first touches it, in parallel.
class ZeroedFloats {
 public:
  explicit ZeroedFloats(size_t size);

  float* data() const { return aligned_; }
  size_t size() const { return size_; }

 private:
  std::unique_ptr<float, void (*)(void*)> values_;
  float* aligned_;  // to a cache line, so that each tile of a product's outputs has its own
  size_t size_;
};

struct Output {
  std::shared_ptr<ZeroedFloats> values;  // (rows, stride), or more
  size_t rows, width, stride;
};

class Buffer {
 public:
  explicit Buffer(int width) : width_(width) {}

  int width() const { return width_; }
  Rows rows(int count);  // within a pass, `count` may only fall
  Output copy(int count);

  // As `copy`, for a buffer that the pass is done with. Wide ones, such as logits, are handed over
  // instead, and their memory is used again once the receiver has let go of it.
  Output take(int count);

 private:
  int width_;
  std::shared_ptr<ZeroedFloats> values_, lent_[2];
};

}  // namespace outrider
