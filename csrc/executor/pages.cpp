#include "executor/pages.h"

#include <atomic>
#include <cstdlib>
#include <cstring>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "require.h"

namespace outrider {

PageShape::PageShape(int layers, int kv_heads, int head_size)
    : layers(layers), kv_heads(kv_heads), head_size(head_size) {
  require(layers > 0 && layers <= 1024 && kv_heads > 0 && kv_heads <= 1024,
          "a model has from 1 to 1024 layers and KV heads");
  require(head_size > 0 && head_size <= 1024 && head_size % 8 == 0,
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
  data_ = static_cast<Half*>(allocation_) + stagger / sizeof(Half);
}

Page::~Page() { std::free(allocation_); }

void Page::copy_from(const Page& other) {
  require(shape_ == other.shape_, "pages differ in shape");
  std::memmove(data_, other.data_, shape_.bytes());
}

void gather_slots(const PageTable& pages, const std::vector<int>& path, int first) {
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
  if (path.empty()) return;

  const PageShape& shape = pages.back()->shape();
  const size_t size = shape.head_size, end = shape.offset(shape.layers, 0);
  for (size_t keys = 0; keys < end; keys += 2 * shape.block()) {
    for (size_t i = 0; i < path.size(); ++i) {
      const size_t from = path[i], to = first + i;
      if (from == to) continue;
      const Half* source = pages[from / kPageSlots]->data() + keys;
      Half* target = pages[to / kPageSlots]->data() + keys;
      for (size_t d = 0; d < size; ++d) {
        target[d * kPageSlots + to % kPageSlots] = source[d * kPageSlots + from % kPageSlots];
      }
      std::memmove(target + shape.block() + to % kPageSlots * size,
                   source + shape.block() + from % kPageSlots * size, size * sizeof(Half));
    }
  }
}

}  // namespace outrider
