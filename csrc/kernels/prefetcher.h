// Fetching the next piece of work from memory, at the pace at which this one is computed.
#pragma once

#include "formats/block.h"

namespace outrider {

// Most cores can have more lines on their way to the second-level cache than to the first. Those
// with a deep first level read memory faster through it, and from further ahead.
extern const bool kDeepFirstLevel;

// A core fetches much faster along several streams than along one, so they advance side by side.
struct Prefetcher {
  static constexpr int kMostStreams = 8;

  uintptr_t streams[kMostStreams];  // addresses, which need not be valid
  int count = 0;
  bool nearest = false;         // whether to fetch to the first-level cache, or else the second
  ptrdiff_t due = 0, done = 0;  // bytes of each stream

  // In an innermost loop, name `Count` in place of `count`: that saves a branch for each line.
  template <int Count = 0>
  OUTRIDER_INLINE void advance(size_t bytes) {
    for (due += bytes; done < due; done += 64) {
      nearest ? fetch<3>(Count ? Count : count) : fetch<2>(Count ? Count : count);
    }
  }

  template <int Locality>
  OUTRIDER_INLINE void fetch(int lines) const {
    for (int s = 0; s < lines; ++s) {
      __builtin_prefetch(reinterpret_cast<const void*>(streams[s] + done), 0, Locality);
    }
  }
};

}  // namespace outrider
