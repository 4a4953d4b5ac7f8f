// The registry of weight formats.
#pragma once

#include <tuple>
#include <type_traits>

#include "formats/bf16.h"
#include "formats/iq4.h"
#include "formats/mxfp4.h"
#include "formats/q2k.h"
#include "formats/q3k_q6k.h"
#include "formats/q4_q5.h"
#include "formats/q4k_q5k.h"
#include "formats/q8.h"

namespace outrider {

using Formats =
    std::tuple<Q8Block, Q4Block, Q4KBlock, Q5KBlock, Q6KBlock, Bf16Block, Q5Block, Q41Block,
               Q51Block, Q2KBlock, Q3KBlock, Iq4NlBlock, Iq4XsBlock, Mxfp4Block>;
constexpr int kFormats = std::tuple_size_v<Formats>;

enum class Format : int {};  // a place in Formats
constexpr Format kQ8{0};
static_assert(std::is_same_v<std::tuple_element_t<int(kQ8), Formats>, Q8Block>);

// Calls `use` with a null pointer to the format's struct.
template <int Place = 0, class Use>
auto with_block(Format format, Use use) {
  if constexpr (Place + 1 < kFormats) {
    if (int(format) != Place) return with_block<Place + 1>(format, use);
  }
  return use(static_cast<const std::tuple_element_t<Place, Formats>*>(nullptr));
}

}  // namespace outrider
