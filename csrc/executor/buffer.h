// A vector for each row of a pass.
#pragma once

#include <memory>
#include <vector>

#include "ops/rows.h"

namespace outrider {

struct Output {
  std::shared_ptr<std::vector<float>> values;  // (rows, stride), or more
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
  std::shared_ptr<std::vector<float>> values_, lent_[2];
};

}  // namespace outrider
