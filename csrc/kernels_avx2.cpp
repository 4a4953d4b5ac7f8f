// AVX2 with FMA and F16C. Only this file is compiled with those flags.
#include <immintrin.h>

#include "attention_kernel.h"

namespace outrider {
namespace {

struct Lanes {
  __m256 x;

  static Lanes all(float value) { return {_mm256_set1_ps(value)}; }
  static Lanes load(const float* p) { return {_mm256_loadu_ps(p)}; }
  static Lanes load_halves(const Half* p) {
    return {_mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(p)))};
  }
  static Lanes fma(Lanes a, Lanes b, Lanes c) { return {_mm256_fmadd_ps(a.x, b.x, c.x)}; }
  static Lanes max(Lanes a, Lanes b) { return {_mm256_max_ps(a.x, b.x)}; }
  static Lanes min(Lanes a, Lanes b) { return {_mm256_min_ps(a.x, b.x)}; }
  Lanes operator+(Lanes b) const { return {_mm256_add_ps(x, b.x)}; }
  Lanes operator-(Lanes b) const { return {_mm256_sub_ps(x, b.x)}; }
  Lanes operator*(Lanes b) const { return {_mm256_mul_ps(x, b.x)}; }
  Lanes operator/(Lanes b) const { return {_mm256_div_ps(x, b.x)}; }
  Lanes low_bits_as_exponent() const {
    return {_mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(x), 23))};
  }
  void store(float* p) const { _mm256_storeu_ps(p, x); }
  void store_halves(Half* p) const {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(p), _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
  }
};

float largest_lane(__m256 v) {
  __m128 m = _mm_max_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
  m = _mm_max_ps(m, _mm_movehl_ps(m, m));
  return _mm_cvtss_f32(_mm_max_ss(m, _mm_movehdup_ps(m)));
}

int32_t sum_of_lanes(__m256i v) {
  __m128i s = _mm_add_epi32(_mm256_castsi256_si128(v), _mm256_extracti128_si256(v, 1));
  s = _mm_add_epi32(s, _mm_unpackhi_epi64(s, s));
  return _mm_cvtsi128_si32(_mm_add_epi32(s, _mm_srli_epi64(s, 32)));
}

void quantize(const float* x, int blocks, ActivationBlock* first, int stride) {
  for (int b = 0; b < blocks; ++b, x += kBlock) {
    ActivationBlock* out = first + size_t(b) * stride;
    Lanes size[4];
    for (int i = 0; i < 4; ++i) {
      size[i].x = _mm256_andnot_ps(_mm256_set1_ps(-0.0f), _mm256_loadu_ps(x + 8 * i));
    }
    const Lanes values = Lanes::max(Lanes::max(size[0], size[1]), Lanes::max(size[2], size[3]));
    const Lanes groups = {_mm256_hadd_ps((size[0] + size[2]).x, (size[1] + size[3]).x)};
    const Lanes scales =
        Lanes::max(values * Lanes::all(1 / kLargestValue), groups * Lanes::all(1 / kLargestGroup));
    out->scale = largest_lane(Lanes::max(scales, Lanes::all(kSmallestScale)).x);

    const Lanes inverse = Lanes::all(1 / out->scale);
    __m256i q[4];
    for (int i = 0; i < 4; ++i) q[i] = _mm256_cvtps_epi32((Lanes::load(x + 8 * i) * inverse).x);
    const __m256i sum =
        _mm256_add_epi32(_mm256_add_epi32(q[0], q[1]), _mm256_add_epi32(q[2], q[3]));
    out->offset = sum_of_lanes(_mm256_mullo_epi32(sum, _mm256_set1_epi32(-8)));
    // Packing works within 128-bit halves, and the permutation restores the order.
    const __m256i bytes =
        _mm256_packs_epi16(_mm256_packs_epi32(q[0], q[1]), _mm256_packs_epi32(q[2], q[3]));
    const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(out->values),
                        _mm256_permutevar8x32_epi32(bytes, order));
  }
}

inline __m256i load(const void* p) { return _mm256_loadu_si256(static_cast<const __m256i*>(p)); }

// The float broadcast is a bare load; on some processors the integer one also takes a vector unit.
inline __m256i broadcast(const void* four_bytes) {
  return _mm256_castps_si256(_mm256_broadcast_ss(static_cast<const float*>(four_bytes)));
}

inline __m256i widen(__m256i pairs) { return _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)); }

// Makes the compiler finish a sum here. Left alone it reorders integer additions, and spills.
inline void settle(__m256i& sum) { asm volatile("" : "+x"(sum)); }

// Keeps weights out of registers from here on: loading them again is cheaper than spilling sums.
inline void reload() { asm volatile("" ::: "memory"); }

// How many stripes are multiplied together and share each broadcast: two, if the registers allow.
template <class Block, int R>
constexpr int kTogether = sizeof(Block) == sizeof(Q4Block) || R <= 4 ? 2 : 1;

// The integer dot products of S blocks of weights with R rows.
template <int R, int S>
inline void dot(const Q8Block* const (&w)[S], const ActivationBlock* a, __m256i (&dots)[S][R]) {
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    // maddubs wants one unsigned operand, so the weights' signs move to the activations.
    __m256i low_size[S], high_size[S];
#pragma GCC unroll 2
    for (int s = 0; s < S; ++s) {
      low_size[s] = _mm256_abs_epi8(load(w[s]->values[i]));
      high_size[s] = _mm256_abs_epi8(load(w[s]->values[i + 4]));
    }
#pragma GCC unroll 8
    for (int r = 0; r < R; ++r) {
      if constexpr (S > 1) reload();
      const __m256i low = broadcast(a[r].values + 4 * i),
                    high = broadcast(a[r].values + 4 * i + 16);
#pragma GCC unroll 2
      for (int s = 0; s < S; ++s) {
        const __m256i sum = widen(_mm256_add_epi16(  // cannot overflow: see ActivationBlock
            _mm256_maddubs_epi16(low_size[s], _mm256_sign_epi8(low, load(w[s]->values[i]))),
            _mm256_maddubs_epi16(high_size[s], _mm256_sign_epi8(high, load(w[s]->values[i + 4])))));
        dots[s][r] = i ? _mm256_add_epi32(dots[s][r], sum) : sum;
        settle(dots[s][r]);
      }
    }
  }
}

template <int R>
inline void dot(const Q4Block* const (&w)[2], const ActivationBlock* a, __m256i (&dots)[2][R]) {
  const auto nibbles = [](const Q4Block* block, int i) {
    const __m256i both = load(block->values[i % 4]);
    return _mm256_and_si256(i < 4 ? both : _mm256_srli_epi16(both, 4), _mm256_set1_epi8(15));
  };
#pragma GCC unroll 8
  for (int i = 0; i < 8; ++i) {
    const __m256i values[2] = {nibbles(w[0], i), nibbles(w[1], i)};
#pragma GCC unroll 8
    for (int r = 0; r < R; ++r) {
      const __m256i x = broadcast(a[r].values + 4 * i);
#pragma GCC unroll 2
      for (int s = 0; s < 2; ++s) {
        const __m256i sum = _mm256_maddubs_epi16(values[s], x);
        dots[s][r] = i ? _mm256_add_epi16(dots[s][r], sum) : sum;  // at most 16 * 15 * 127 < 2^15
        settle(dots[s][r]);
      }
    }
    reload();
  }
#pragma GCC unroll 8
  for (int r = 0; r < R; ++r) {
    const __m256i offset = broadcast(&a[r].offset);
    dots[0][r] = _mm256_add_epi32(widen(dots[0][r]), offset);
    dots[1][r] = _mm256_add_epi32(widen(dots[1][r]), offset);
  }
}

constexpr size_t kPrefetchDistance = 640;

// Where to prefetch, from the block being multiplied: `lead` bytes on, less `lag` for each block.
struct Prefetch {
  size_t lead, lag;
};

// One tile of each stripe, times one group of rows.
template <class Block, int R = kRowsAtOnce>
void sweep(const Product& p, int tile, RowGroup group, Prefetch ahead) {
  if constexpr (R > 1) {
    if (group.size < R) return sweep<Block, R - 1>(p, tile, group, ahead);
  }
  constexpr int S = kTogether<Block, R>;
  const Block* tiles[kStripes];  // a stripe that has ended repeats the first, and is not stored
  Lanes sums[kStripes][R] = {};
  for (int s = 0, t = tile; s < kStripes; ++s, t += p.stripe) {
    tiles[s] = static_cast<const Block*>(p.weights) + size_t(t < p.tiles ? t : tile) * p.blocks;
  }
  const ActivationBlock* a = p.activations + size_t(group.first) * p.blocks;
  for (size_t b = 0, blocks = p.blocks; b < blocks; ++b, a += R, ahead.lead -= ahead.lag) {
#pragma GCC unroll 1
    for (int first = 0; first < kStripes; first += S) {
      asm("" : "+r"(a) : "r"(first));  // or the compiler hoists every broadcast, only to spill it
      const Block* w[S];
#pragma GCC unroll 2
      for (int s = 0; s < S; ++s) {
        w[s] = tiles[first + s] + b;
#pragma GCC unroll 8
        for (size_t line = 0; line < sizeof(Block); line += 64) {
          __builtin_prefetch(reinterpret_cast<void*>(uintptr_t(w[s]) + ahead.lead + line));
        }
      }
      __m256i dots[S][R];
      dot<R>(w, a, dots);
#pragma GCC unroll 2
      for (int s = 0; s < S; ++s) {
        const Lanes scales = Lanes::load_halves(w[s]->scales);
#pragma GCC unroll 8
        for (int r = 0; r < R; ++r) {
          Lanes& sum = sums[first + s][r];
          sum = Lanes::fma({_mm256_cvtepi32_ps(dots[s][r])}, scales * Lanes::all(a[r].scale), sum);
        }
      }
    }
  }
  for (int s = 0, t = tile; s < kStripes && t < p.tiles; ++s, t += p.stripe) {
    for (int r = 0; r < R; ++r) {
      float* out = p.out + size_t(group.first + r) * p.out_stride + t * kTile;
      (p.accumulate ? Lanes::load(out) + sums[s][r] : sums[s][r]).store(out);
    }
  }
}

// Several groups take several sweeps over the same tiles while those are in cache. Each sweep
// fetches its share of the next tiles, so that memory never waits for arithmetic.
template <class Block>
void multiply(const Product& p) {
  const int sweeps = p.group_count;
  const size_t share = (sizeof(Block) + sweeps - 1) / sweeps;  // bytes per block
  for (int tile = p.first; tile < p.end; ++tile) {
    for (int i = 0; i < sweeps; ++i) {
      const size_t lead = sweeps == 1 ? kPrefetchDistance : p.blocks * (sizeof(Block) + i * share);
      sweep<Block>(p, tile, p.groups[i], {lead, sizeof(Block) - share});
    }
  }
}

}  // namespace

const Kernels kAvx2Kernels = {
    .name = "avx2",
    .quantize = quantize,
    .multiply_q8 = multiply<Q8Block>,
    .multiply_q4 = multiply<Q4Block>,
    .attend = attend<Lanes>,
    .rms_norm = rms_norm<Lanes>,
    .layer_norm = layer_norm<Lanes>,
    .gelu = gelu<Lanes>,
    .swiglu = swiglu<Lanes>,
    .to_halves = to_halves<Lanes>,
    .exponentiate = exponentiate<Lanes>,
};

}  // namespace outrider
