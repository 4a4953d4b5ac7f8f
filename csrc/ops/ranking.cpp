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
  if (!(std::fabs(level) < 1e38)) return false;
  const float rounded = float(level);
  int reaching = 0;
#pragma GCC unroll 1
  for (int i = 0; i < kRun; ++i) reaching |= logits[i] >= rounded;
  return !reaching;
}

struct Noise {
  double temperature;
  uint64_t stream;
  const int32_t* ids;
};

// Ranks tokens [first, size) into `best`, which has room for one more than `count`.
void rank_some(const float* logits, int first, int size, int count, Noise noise,
               std::vector<Ranked>& best) {
  const auto [temperature, stream, noise_ids] = noise;
  double threshold = -std::numeric_limits<double>::infinity();  // the score to beat
  for (int token = first; token < size; ++token) {
    if (token % kRun == 0 && token + kRun <= size &&
        none_reaches(logits + token, threshold - temperature * kLargestNoise)) {
      token += kRun - 1;
      continue;
    }
    double score = logits[token];
    if (temperature > 0) {
      const uint64_t hash = mix(stream + uint64_t(noise_ids ? noise_ids[token] : token) * kGolden);
      if (!(score + temperature * gumbel_at_most(hash) > threshold)) continue;
      score += temperature * gumbel(hash);
    }
    if (!(score > threshold)) continue;
    const auto worse = [&](const Ranked& other) { return other.score < score; };
    best.insert(std::find_if(best.begin(), best.end(), worse), {token, score});
    if (int(best.size()) > count) best.pop_back();
    if (int(best.size()) == count) threshold = best.back().score;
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
