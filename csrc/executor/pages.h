// The KV store. Python decides which sequence holds which pages; a page only holds numbers.
#pragma once

#include <memory>
#include <vector>

#include "scalar.h"

namespace outrider {

// A page holds the keys and values of this many slots. For each layer and KV head in turn, it has
// keys as (dimension, slot) and then values as (slot, dimension). Either way, lanes are outputs.
constexpr int kPageSlots = 32;

struct PageShape {
  int layers, kv_heads, head_size;

  PageShape(int layers, int kv_heads, int head_size);
  bool operator==(const PageShape&) const = default;

  size_t block() const { return size_t(head_size) * kPageSlots; }  // one head's keys, or values
  size_t offset(int layer, int head) const {
    return (size_t(layer) * kv_heads + head) * 2 * block();
  }
  size_t bytes() const { return offset(layers, 0) * sizeof(Half); }
};

class Page {
 public:
  explicit Page(const PageShape& shape);
  Page(const Page&) = delete;
  ~Page();

  const PageShape& shape() const { return shape_; }
  Half* data() const { return data_; }
  void copy_from(const Page& other);

 private:
  PageShape shape_;
  void* allocation_;
  Half* data_;
};

// Slot s is in page s / kPageSlots. Pages behind a sliding window are null.
using PageTable = std::vector<std::shared_ptr<Page>>;

// Copies the slots of `path`, which ascend, to `first`, `first + 1` and so on.
void gather_slots(const PageTable& pages, const std::vector<int>& path, int first);

}  // namespace outrider
