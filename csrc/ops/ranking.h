// The likeliest tokens, with or without the noise that makes the first of them a sample.
#pragma once

#include <cstdint>
#include <vector>

#include "executor/pool.h"

namespace outrider {

struct Ranked {
  int token;
  double score;
};

// The `count` tokens with the highest `logit + temperature * gumbel(seed, position, token)`, best
// first, with ties to the lowest token. A logit of -inf or NaN is never ranked.
//
// `noise_ids`, if given, names the token whose noise each logit takes. With a `pool`, its threads
// share the work.
std::vector<Ranked> rank(const float* logits, int size, int count, double temperature,
                         uint64_t seed, uint64_t position, const int32_t* noise_ids, Pool* pool);

}  // namespace outrider
