#include "executor/buffer.h"

#include <utility>

namespace outrider {

Rows Buffer::rows(int count) {
  for (auto& lent : lent_) {
    if (!values_ && lent.use_count() == 1) values_ = std::move(lent);
  }
  if (!values_) values_ = std::make_shared<std::vector<float>>();
  const size_t stride = padded_width(width_);
  if (values_->size() < count * stride) values_->resize(count * stride);
  return {values_->data(), stride};
}

Output Buffer::copy(int count) {
  const Rows all = rows(count);
  return {std::make_shared<std::vector<float>>(all[0], all[count]), size_t(count), size_t(width_),
          all.stride};
}

Output Buffer::take(int count) {
  constexpr int kWide = 16 << 10;
  if (width_ < kWide || count == 0) return copy(count);
  const size_t stride = rows(count).stride;
  if (lent_[0]) lent_[1] = std::move(lent_[0]);
  lent_[0] = std::move(values_);
  return {lent_[0], size_t(count), size_t(width_), stride};
}

}  // namespace outrider
