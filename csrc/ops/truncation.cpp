#include "ops/truncation.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>
#include <span>
#include <vector>

#include "ops/ranking.h"
#include "require.h"

namespace outrider {
namespace {

constexpr float kRuledOut = -std::numeric_limits<float>::infinity();
constexpr int kChunk = 2048;      // logits in a task
constexpr int kMostRanked = 256;  // above this top-k, selecting is faster than ranking

// Weights are summed as whole numbers, which have the same total in any order, and so on any
// machine. The likeliest token weighs 2^38, so that 2^24 tokens fit 63 bits.
int64_t units(float weight) { return int64_t(weight * 0x1p38f); }

int chunks_in(size_t size) { return int((size + kChunk - 1) / kChunk); }

// Calls work(chunk, first, end) for each chunk of `size` logits.
template <class Work>
void each_chunk(size_t size, Pool* pool, Work work) {
  const auto task = [&](int chunk, int) {
    work(chunk, chunk * kChunk, int(std::min(size, size_t(chunk + 1) * kChunk)));
  };
  if (pool) return pool->run(chunks_in(size), task);
  for (int chunk = 0; chunk < chunks_in(size); ++chunk) task(chunk, 0);
}

std::vector<float> at_least(std::span<const float> logits, float floor) {
  std::vector<float> kept;
  for (float logit : logits) {
    if (logit >= floor) kept.push_back(logit);
  }
  return kept;
}

float kth_largest(std::span<const float> logits, int k, Pool* pool) {
  if (k <= kMostRanked) {
    const auto best = rank(logits.data(), int(logits.size()), k, 0, 0, 0, nullptr, pool);
    return int(best.size()) == k ? float(best.back().score) : kRuledOut;
  }
  std::vector<float> numbers = at_least(logits, kRuledOut);  // without NaN, which has no order
  if (int(numbers.size()) < k) return kRuledOut;
  std::nth_element(numbers.begin(), numbers.begin() + k - 1, numbers.end(), std::greater());
  return numbers[k - 1];
}

// Fills `weights` with each token's probability against the likeliest's. Returns their units.
int64_t weigh(const Kernels& kernels, std::span<const float> logits, float largest, float scale,
              Pool* pool, float* weights) {
  std::vector<int64_t> totals(chunks_in(logits.size()));
  each_chunk(logits.size(), pool, [&](int chunk, int first, int end) {
    float own[kChunk + 8];
    std::copy(logits.data() + first, logits.data() + end, own);
    own[end - first] = largest;  // the kernel divides by the largest that it is given
    kernels.exponentiate(own, end - first + 1, scale);
    int64_t total = 0;
    for (int i = 0; i < end - first; ++i) total += units(own[i]);
    totals[chunk] = total;
    std::copy_n(own, end - first, weights + first);
  });
  return std::reduce(totals.begin(), totals.end());
}

// The lowest logit among the fewest tokens that have `top_p` of the total weight.
float nucleus_floor(std::span<const float> logits, const float* weights, int64_t total,
                    double top_p) {
  // Most nuclei are a few heavy tokens, so those are tried first. All the tokens below the last
  // bound together miss the nucleus, and never need sorting.
  const double least = (1 - top_p) * double(total) / double(logits.size()) / 2;
  float floor = kRuledOut;
  for (const double bound : {std::max(least, (1 - top_p) * double(total) / 256), least}) {
    std::vector<std::pair<float, int64_t>> heavy;
    const float lightest = float(bound * 0x1p-38);
    for (size_t i = 0; i < logits.size(); ++i) {
      if (weights[i] >= lightest && logits[i] > kRuledOut) {
        heavy.emplace_back(logits[i], units(weights[i]));
      }
    }
    std::sort(heavy.begin(), heavy.end(), std::greater());
    int64_t sum = 0;
    for (const auto& [logit, weight] : heavy) {
      floor = logit;
      if (double(sum += weight) >= top_p * double(total)) return floor;
    }
  }
  return floor;
}

// The lowest logit that top-p and min-p keep. `weights` has room for a number for each logit.
float probability_floor(const Kernels& kernels, std::span<const float> logits, Truncation rule,
                        Pool* pool, float* weights) {
  const float largest = kth_largest(logits, 1, pool);
  if (!std::isfinite(largest)) return largest;
  const float scale = float(1 / std::max(rule.temperature, 1e-30));
  const int64_t total = weigh(kernels, logits, largest, scale, pool, weights);
  float floor = rule.top_p < 1 ? nucleus_floor(logits, weights, total, rule.top_p) : kRuledOut;
  if (rule.min_p > 0) {
    float lowest = largest;
    for (size_t i = 0; i < logits.size(); ++i) {
      if (weights[i] >= float(rule.min_p)) lowest = std::min(lowest, logits[i]);
    }
    floor = std::max(floor, lowest);
  }
  return floor;
}

}  // namespace

void truncate(const Kernels& kernels, const float* logits, int size, Truncation rule, Pool* pool,
              float* out) {
  require(rule.temperature >= 0 && rule.top_k >= 0 && rule.top_p >= 0 && rule.top_p <= 1 &&
              rule.min_p >= 0 && rule.min_p <= 1,
          "a truncation is out of range");
  const std::span all(logits, size);
  const bool has_top_k = rule.top_k > 0 && rule.top_k < size;
  float floor = has_top_k ? kth_largest(all, rule.top_k, pool) : kRuledOut;
  if (rule.top_p < 1 || rule.min_p > 0) {
    const std::vector<float> top = has_top_k ? at_least(all, floor) : std::vector<float>();
    const std::span<const float> left = has_top_k ? top : all;
    floor = std::max(floor, probability_floor(kernels, left, rule, pool, out));
  }
  each_chunk(size, pool, [=](int, int first, int end) {
    for (int i = first; i < end; ++i) out[i] = logits[i] >= floor ? logits[i] : kRuledOut;
  });
}

}  // namespace outrider
