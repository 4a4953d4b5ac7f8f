#include "ops/ranking.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "require.h"
#include "scalar.h"

namespace outrider {
namespace {

constexpr uint64_t kGolden = 0x9e3779b97f4a7c15;
constexpr double kLn2 = 0.6931471805599454;  // rounded up
constexpr int kNoiseBits = 40;
constexpr double kLargestNoise = (kNoiseBits + 2) * kLn2;
constexpr int kRun = 32;
constexpr int kRareOnes = 7;         // one hash in 128 begins with so many
constexpr int kFewestShared = 4096;  // logits for one thread

// SplitMix64's finaliser (Steele, Lea and Flood, 2014). A seed means one text, so this and the
// functions below must never change.
uint64_t mix(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

double gumbel(uint64_t hash) {
  const double uniform = (double(hash >> (64 - kNoiseBits)) + 0.5) / double(1ull << kNoiseBits);
  return -logarithm(-logarithm(uniform));
}

// -log(-log u) < -log(1 - u), and the leading ones of u bound that without a logarithm.
double gumbel_at_most(uint64_t hash) { return (std::countl_one(hash) + 1) * kLn2; }

// Most logits are hopeless, and this rules them out a run at a time, in vector instructions.
bool none_reaches(const float* logits, double level) {
  if (!(level < 1e38)) return false;
  const float rounded = level > -1e38 ? float(level) : std::numeric_limits<float>::lowest();
  int reaching = 0;
#pragma GCC unroll 1
  for (int i = 0; i < kRun; ++i) reaching |= logits[i] >= rounded;
  return !reaching;
}

struct Noise {
  double temperature;
  uint64_t stream;
  const int32_t* ids;

  uint64_t hash(int token) const {
    return mix(stream + uint64_t(ids ? ids[token] : token) * kGolden);
  }
};

// Ranks tokens [first, size) into `best`, which has room for one more than `count`.
void rank_some(const float* logits, int first, int size, int count, Noise noise,
               std::vector<Ranked>& best) {
  const double temperature = noise.temperature;
  double threshold = -std::numeric_limits<double>::infinity();  // the score to beat
  const auto consider = [&](int token) {
    double score = logits[token];
    if (temperature > 0) {
      const uint64_t hash = noise.hash(token);
      if (!(score + temperature * gumbel_at_most(hash) > threshold)) return;
      score += temperature * gumbel(hash);
    }
    if (!(score > threshold)) return;
    const auto worse = [&](const Ranked& other) { return other.score < score; };
    best.insert(std::find_if(best.begin(), best.end(), worse), {token, score});
    if (int(best.size()) > count) best.pop_back();
    if (int(best.size()) == count) threshold = best.back().score;
  };
  for (int start = first; start < size; start += kRun) {
    const int end = std::min(size, start + kRun);
    const auto all_lose_with = [&](double largest_noise) {
      return end - start == kRun &&
             none_reaches(logits + start, threshold - temperature * largest_noise);
    };
    if (all_lose_with(kLargestNoise)) continue;
    const bool needs_rare_noise = temperature > 0 && all_lose_with(kRareOnes * kLn2);
    for (int token = start; token < end; ++token) {
      if (!needs_rare_noise || ~noise.hash(token) >> (64 - kRareOnes) == 0) consider(token);
    }
  }
}

}  // namespace

std::vector<Ranked> rank(const float* logits, int size, int count, double temperature,
                         uint64_t seed, uint64_t position, const int32_t* noise_ids, Pool* pool) {
  require(count > 0, "rank at least one token");
  require(temperature >= 0 && temperature <= 1e30, "the temperature is out of range");
  const Noise noise{temperature, mix(mix(seed + kGolden) + position * kGolden), noise_ids};
  const int runs = (size + kRun - 1) / kRun;
  const int parts = pool ? std::clamp(size / kFewestShared, 1, pool->size()) : 1;
  const auto start_of = [&](int part) {
    return std::min(size, int(int64_t(runs) * part / parts) * kRun);
  };
  std::vector<std::vector<Ranked>> found(parts);
  for (int part = 0; part < parts; ++part) {
    found[part].reserve(std::min(count, start_of(part + 1) - start_of(part)) + 1);
  }
  const auto rank_part = [&](int part, int) {
    rank_some(logits, start_of(part), start_of(part + 1), count, noise, found[part]);
  };
  pool ? pool->run(parts, rank_part) : rank_part(0, 0);

  std::vector<Ranked> best;
  for (const std::vector<Ranked>& part : found) best.insert(best.end(), part.begin(), part.end());
  std::stable_sort(best.begin(), best.end(), [](Ranked a, Ranked b) { return a.score > b.score; });
  best.resize(std::min<size_t>(count, best.size()));
  return best;
}

}  // namespace outrider
