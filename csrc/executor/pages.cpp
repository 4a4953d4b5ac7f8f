#include "executor/pages.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "executor/pool.h"
#include "require.h"

namespace outrider {

void HeadLayout::write_key(uint8_t* head, int slot, const int16_t* key, float scale) const {
  with_number([&]<class Number>() {
    Number* pairs = keys<Number>(head) + 2 * slot;
    for (int i = 0; i < size; i += 2) {
      const Number pair[2] = {Number(key[i]), Number(key[i + 1])};
      std::memcpy(pairs + i * kPageSlots, pair, sizeof pair);
    }
  });
  key_scales(head)[slot] = scale;
}

void HeadLayout::write_value(uint8_t* head, int slot, const int16_t* value, float scale) const {
  with_number([&]<class Number>() {
    Number* own = values<Number>(head) + slot / 2 * 2 * padded_size() + slot % 2;
    for (int i = 0, end = size; i < end; ++i) own[2 * i] = Number(value[i]);
  });
  value_scales(head)[slot] = scale;
}

void HeadLayout::copy_slot(uint8_t* source, int from, uint8_t* target, int to) const {
  int16_t key[kLargestHead], value[kLargestHead];
  with_number([&]<class Number>() {
    const Number* pairs = keys<Number>(source) + 2 * from;
    for (int i = 0; i < size; i += 2) std::copy_n(pairs + i * kPageSlots, 2, key + i);
    const Number* own = values<Number>(source) + from / 2 * 2 * padded_size() + from % 2;
    for (int i = 0; i < size; ++i) value[i] = own[2 * i];
  });
  write_key(target, to, key, key_scales(source)[from]);
  write_value(target, to, value, value_scales(source)[from]);
}

PageShape::PageShape(int layers, int kv_heads, int head_size, int bits)
    : layers(layers), kv_heads(kv_heads), head_size(head_size), bits(bits) {
  require(bits == 8 || bits == 16, "keys and values have 8 or 16 bits");
  require(layers > 0 && layers <= 1024 && kv_heads > 0 && kv_heads <= 1024,
          "a model has from 1 to 1024 layers and KV heads");
  require(head_size > 0 && head_size <= kLargestHead && head_size % 8 == 0,
          "the head size is a multiple of 8, up to 1024");
}

Page::Page(const PageShape& shape) : shape_(shape) {
  constexpr size_t kHuge = 2 << 20;
  const bool huge = shape.bytes() >= kHuge;
  // Attention reads the same offset of every page. Staggered starts spread those over the cache.
  static std::atomic<unsigned> made{0};
  const size_t stagger = huge ? made++ % 16 * 8192 : 0;
  if (posix_memalign(&allocation_, huge ? kHuge : 64, stagger + shape.bytes())) {
    throw std::bad_alloc();
  }
#ifdef __linux__
  if (huge) madvise(allocation_, (stagger + shape.bytes()) / kHuge * kHuge, MADV_HUGEPAGE);
#endif
  data_ = static_cast<uint8_t*>(allocation_) + stagger;
}

Page::~Page() { std::free(allocation_); }

void Page::copy_from(const Page& other) {
  require(shape_ == other.shape_, "pages differ in shape");
  std::memmove(data_, other.data_, shape_.bytes());
}

PageList::PageList(PageTable pages) {
  Shared made;
  const Page* previous = nullptr;
  for (const auto& page : pages) {
    made.addresses.push_back(page ? page->data() : nullptr);
    made.has_gaps |= previous && !page;
    made.has_one_shape &= !previous || !page || page->shape() == previous->shape();
    previous = page.get();
  }
  made.pages = std::move(pages);
  shared_ = std::make_shared<const Shared>(std::move(made));
}

void PageList::check(const PageShape& shape, size_t slots) const {
  const PageTable& pages = shared_->pages;
  require(pages.size() <= kMostSlots / kPageSlots, "too many pages");
  require(slots <= pages.size() * kPageSlots, "the pages are too few for the nodes");
  require(!shared_->has_gaps, "only the first pages may be missing");
  const bool has_none = pages.empty() || !pages.back();
  require(has_none || (shared_->has_one_shape && pages.back()->shape() == shape),
          "a page belongs to another model");
}

void gather_slots(const PageTable& pages, const std::vector<int>& path, int first, Pool& pool) {
  require(first >= 0, "a slot is out of range");
  for (size_t i = first / kPageSlots; i < pages.size(); ++i) {
    require(pages[i] && pages.back() && pages[i]->shape() == pages.back()->shape(),
            "pages differ in shape");
  }
  int previous = first - 1;
  for (int slot : path) {
    require(slot > previous && size_t(slot) < pages.size() * kPageSlots, "a slot is out of range");
    previous = slot;
  }
  if (previous == first + int(path.size()) - 1) return;  // the path already lies in place

  const PageShape& shape = pages.back()->shape();
  pool.run(shape.layers * shape.kv_heads, [&](int head, int) {
    const auto place = [&](int slot) {
      return pages[slot / kPageSlots]->data() + head * shape.head().bytes();
    };
    for (int to = first; const int from : path) {
      if (from != to) {
        shape.head().copy_slot(place(from), from % kPageSlots, place(to), to % kPageSlots);
      }
      ++to;
    }
  });
}

}  // namespace outrider
