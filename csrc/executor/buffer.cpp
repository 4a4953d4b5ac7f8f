#include "executor/buffer.h"

#include <algorithm>
#include <cstdlib>
#include <new>
#include <utility>

namespace outrider {

ZeroedFloats::ZeroedFloats(size_t size)
    : values_(static_cast<float*>(std::calloc(size + kTile, sizeof(float))), std::free),
      size_(size) {
  if (!values_) throw std::bad_alloc();
  aligned_ = values_.get() + -uintptr_t(values_.get()) % 64 / sizeof(float);
}

Rows Buffer::rows(int count) {
  for (auto& lent : lent_) {
    if (!values_ && lent.use_count() == 1) values_ = std::move(lent);
  }
  const size_t stride = row_stride(width_);
  if (!values_ || values_->size() < count * stride) {
    values_ = std::make_shared<ZeroedFloats>(count * stride);
  }
  return {values_->data(), stride};
}

Output Buffer::copy(int count) {
  const Rows all = rows(count);
  auto values = std::make_shared<ZeroedFloats>(count * all.stride);
  std::copy(all[0], all[count], values->data());
  return {std::move(values), size_t(count), size_t(width_), all.stride};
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
