// Fetching the next piece of work from memory, at the pace at which this one is computed.
#pragma once

#include "formats/block.h"

#ifndef HINT //TUNE
#define HINT 2 //TUNE
#endif //TUNE
#ifndef ROWS //TUNE
#define ROWS 8 //TUNE
#endif //TUNE
#ifndef UROWS //TUNE
#define UROWS 6 //TUNE
#endif //TUNE
#ifndef UNPACK //TUNE
#define UNPACK true //TUNE
#endif //TUNE
namespace outrider {

// A core fetches much faster along several streams than along one, so they advance side by side.
struct Prefetcher {
  static constexpr int kMostStreams = 8;

  uintptr_t streams[kMostStreams];  // addresses, which need not be valid
  int count = 0;
  size_t due = 0, done = 0;  // bytes of each stream

  OUTRIDER_INLINE void advance(size_t bytes) {
    for (due += bytes; done < due; done += 64) {
      for (int s = 0; s < count; ++s) {
        __builtin_prefetch(reinterpret_cast<const void*>(streams[s] + done), 0, HINT);
      }
    }
  }
};

}  // namespace outrider
