// Truncation sampling: the tokens that top-k, top-p and min-p leave to choose from.
#pragma once

#include "executor/pool.h"
#include "kernels/kernels.h"

namespace outrider {

struct Truncation {
  double temperature;
  int top_k;     // 0 keeps all
  double top_p;  // 1 keeps all
  double min_p;  // 0 keeps all
};

// Copies the logits to `out`, with -inf for each token that is ruled out. Top-p and min-p apply to
// what top-k leaves. Equal logits stay or go together. With a `pool`, its threads share the work.
void truncate(const Kernels& kernels, const float* logits, int size, Truncation, Pool* pool,
              float* out);

}  // namespace outrider
