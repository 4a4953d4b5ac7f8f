// The KV store. Python decides which sequence holds which pages; a page only holds numbers.
#pragma once

#include <memory>
#include <vector>

#include "formats/block.h"

namespace outrider {

constexpr int kPageSlots = 32;
constexpr int kMostSlots = 1 << 24;
constexpr int kLargestHead = 1024;

// Queries, keys and values are vectors of 16-bit whole numbers, each with a scale. Processors
// multiply those twice as fast as floats, and their sums are exact in any order. Each vector is
// scaled to a Euclidean norm, which bounds the sums within 32 bits.
constexpr float kKeyNorm = 32700;  // and a query's
constexpr float kValueNorm = 8000;
constexpr float kLargestWeightSum = 1 << 18;  // of the weights of values that are summed together

// A cache of 8 bits scales each key and value to its largest number instead.
constexpr float kLargestByte = 127;

// One layer's and KV head's part of a page. A lane holds two numbers that add to the same output.
// `Number` is int16_t or int8_t, as `bits` says.
struct HeadLayout {
  int size, bits;

  OUTRIDER_INLINE int padded_size() const { return (size + kTile - 1) / kTile * kTile; }
  OUTRIDER_INLINE size_t bytes() const {
    return kPageSlots * ((size + padded_size()) * bits / 8 + 2 * sizeof(float));
  }

  template <class Number>  // (size / 2, kPageSlots, 2)
  OUTRIDER_INLINE Number* keys(uint8_t* head) const {
    return reinterpret_cast<Number*>(head);
  }
  OUTRIDER_INLINE float* key_scales(uint8_t* head) const {
    return reinterpret_cast<float*>(head + size * bits * (kPageSlots / 8));
  }
  OUTRIDER_INLINE float* value_scales(uint8_t* head) const { return key_scales(head) + kPageSlots; }
  template <class Number>  // (kPageSlots / 2, padded_size, 2)
  OUTRIDER_INLINE Number* values(uint8_t* head) const {
    return reinterpret_cast<Number*>(value_scales(head) + kPageSlots);
  }

  // Calls `use<Number>()`.
  template <class Use>
  OUTRIDER_INLINE void with_number(Use use) const {
    bits == 8 ? use.template operator()<int8_t>() : use.template operator()<int16_t>();
  }

  void write_key(uint8_t* head, int slot, const int16_t* key, float scale) const;
  void write_value(uint8_t* head, int slot, const int16_t* value, float scale) const;
  void copy_slot(uint8_t* source, int from, uint8_t* target, int to) const;
};

struct PageShape {
  int layers, kv_heads, head_size, bits;

  PageShape(int layers, int kv_heads, int head_size, int bits = 16);
  bool operator==(const PageShape&) const = default;

  HeadLayout head() const { return {head_size, bits}; }
  size_t offset(int layer, int kv_head) const {
    return (size_t(layer) * kv_heads + kv_head) * head().bytes();
  }
  size_t bytes() const { return offset(layers, 0); }
};

// The keys and values of kPageSlots slots, for each layer and KV head in turn.
class Page {
 public:
  explicit Page(const PageShape& shape);
  Page(const Page&) = delete;
  ~Page();

  const PageShape& shape() const { return shape_; }
  uint8_t* data() const { return data_; }
  void copy_from(const Page& other);

 private:
  PageShape shape_;
  void* allocation_;
  uint8_t* data_;
};

// Slot s is in page s / kPageSlots. Pages behind a sliding window are null.
using PageTable = std::vector<std::shared_ptr<Page>>;

// A page table as passes read it. It is made when the table changes, and is cheap to copy.
class PageList {
 public:
  PageList(PageTable pages);

  void check(const PageShape& shape, size_t slots) const;
  uint8_t* const* addresses() const { return shared_->addresses.data(); }

 private:
  struct Shared {
    PageTable pages;
    std::vector<uint8_t*> addresses;
    bool has_gaps = false, has_one_shape = true;
  };
  std::shared_ptr<const Shared> shared_;
};

class Pool;

// Copies the slots of `path`, which ascend, to `first`, `first + 1` and so on.
void gather_slots(const PageTable& pages, const std::vector<int>& path, int first, Pool& pool);

}  // namespace outrider
