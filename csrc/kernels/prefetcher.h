// Fetching the next piece of work from memory, at the pace at which this one is computed.
#pragma once

#include "formats/block.h"

namespace outrider {

// A core fetches much faster along several streams than along one, so they advance side by side.
struct Prefetcher {
  static constexpr int kMostStreams = 8;

  uintptr_t streams[kMostStreams];  // addresses, which need not be valid
  int count = 0;
  // More lines can be on their way to the second-level cache than to the first. So that is the
  // place to fetch to, unless arithmetic is the limit.
  bool nearest = false;
  size_t due = 0, done = 0;  // bytes of each stream

  OUTRIDER_INLINE void advance(size_t bytes) {
    for (due += bytes; done < due; done += 64) {
      for (int s = 0; s < count; ++s) {
        const void* line = reinterpret_cast<const void*>(streams[s] + done);
        nearest ? __builtin_prefetch(line, 0, 3) : __builtin_prefetch(line, 0, 2);
      }
    }
  }
};

}  // namespace outrider
