// Keeping memory busy between two products.
//
// A small model's product takes some 20 microseconds, and the work between two takes a few more on
// one thread. Meanwhile the waiting threads fetch the start of their share of the next weights.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>

namespace outrider {

// Memory that is read in `streams` equal parts, each of which the threads share in their order.
struct Striped {
  const uint8_t* data = nullptr;
  size_t bytes = 0;
  int streams = 1;
};

// What the next operation will read. It is only a hint: an address that is stale, or pieced
// together from two hints, costs a useless prefetch and nothing else.
class Upcoming {
 public:
  void set(Striped memory) {
    stream_bytes_.store(memory.bytes / memory.streams, std::memory_order_relaxed);
    streams_.store(memory.streams, std::memory_order_relaxed);
    start_.store(uintptr_t(memory.data), std::memory_order_release);
  }

  // One thread's progress.
  class Fetcher {
   public:
    Fetcher(const Upcoming& upcoming, int thread, int threads)
        : upcoming_(upcoming), thread_(thread), threads_(threads) {}

    // Fetches one more line of each stream into the second-level cache, or returns false.
    bool step() {
      if (const uintptr_t start = upcoming_.start_.load(std::memory_order_acquire);
          start != seen_) {
        seen_ = start;
        stream_bytes_ = upcoming_.stream_bytes_.load(std::memory_order_relaxed);
        streams_ = upcoming_.streams_.load(std::memory_order_relaxed);
        const size_t share = stream_bytes_ / threads_;
        next_ = start + share * thread_;
        end_ = next_ + std::min(share, kMostBytes / streams_);
      }
      if (next_ >= end_) return false;
      for (int s = 0; s < streams_; ++s) {
        __builtin_prefetch(reinterpret_cast<const void*>(next_ + s * stream_bytes_), 0, 2);
      }
      next_ += 64;
      return true;
    }

   private:
    static constexpr size_t kMostBytes = 256 << 10;  // half of a small second-level cache

    const Upcoming& upcoming_;
    int thread_, threads_, streams_ = 0;
    size_t stream_bytes_ = 0;
    uintptr_t seen_ = 0, next_ = 0, end_ = 0;
  };

 private:
  std::atomic<uintptr_t> start_{0};
  std::atomic<size_t> stream_bytes_{0};
  std::atomic<int> streams_{1};
};

}  // namespace outrider
