#pragma once

#include <stdexcept>

namespace outrider {

// Checks what came from Python, where a failure surfaces as a ValueError.
inline void require(bool condition, const char* rule) {
  if (!condition) throw std::invalid_argument(rule);
}

}  // namespace outrider
