// The arithmetic of a pass. There is one kernel set per instruction set, and all give the same
// bits: each output is reduced in one fixed order, whatever the row count, the thread or the lane
// width.
#pragma once

#include <string>
#include <vector>

#include "executor/pages.h"
#include "formats/activations.h"
#include "formats/formats.h"
#include "kernels/prefetcher.h"

namespace outrider {

// A release that changes the bits of any result raises this.
constexpr int kArithmetic = 2;

// A panel is a few tiles of a matrix, one from each quarter, and the next panel has the tile after
// each. So a thread that takes panels in order reads four long streams. Memory delivers those up to
// half again as fast as short streams, or as a single long one.
constexpr int kPanelTiles = 4, kPanelRows = 256;
constexpr int kRowPadding = 16;  // a kernel may read so many more rows of activations than it has

// out = activations x panel^T.
struct Product {
  Format format;
  const uint8_t* weights;  // of the first tile
  size_t tile_bytes;
  int tile_step;       // from one of the panel's tiles to the next, in tiles of the matrix
  int tiles, outputs;  // at most kPanelTiles; the last tile may have fewer outputs than it holds
  int blocks, rows;    // at most kPanelRows
  const Activations* activations;  // (superblocks, activation_stride)
  const float* in;                 // (rows, in_stride): what a format of floats reads instead
  float* out;                      // (rows, out_stride)
  size_t activation_stride, in_stride, out_stride;
  bool accumulate;  // add to `out` instead of replacing it

  OUTRIDER_INLINE const uint8_t* tile(int n) const { return weights + n * tile_bytes * tile_step; }
  OUTRIDER_INLINE float* result(int row, int output) const {
    return out + row * out_stride + output / kTile * kTile * tile_step + output % kTile;
  }
};

constexpr int kQueriesAtOnce = 6;

// Either product of attention, for queries that share one KV head: queries x keys, or
// weights x values. Both are sums of whole numbers, and so exact in any order.
struct HeadProduct {
  HeadLayout layout;
  uint8_t* const* pages;  // from the first that holds a slot of [first, end)
  size_t offset;          // of this layer's and head's part of a page
  int first, end;         // slots, counted from the start of that page
  int count;              // of queries, at most kQueriesAtOnce
  const int16_t* in[kQueriesAtOnce];
  float* out[kQueriesAtOnce];
  Prefetcher* ahead;
  size_t pace;  // by which to advance `ahead` for each page
};

// Attention over some of a query's keys. Weights are powers of 2, relative to the largest score.
struct PartialSoftmax {
  float largest, total;
  float step;  // the worth of 1 in the sum of the weighted values
};

// The attention weights of one query's keys, from their scores.
struct Weighing {
  float* scores;  // (count), with room for kPadding more. They are overwritten.
  const float* value_scales;
  int count;
  float factor;      // which turns a score into the exponent of a power of 2
  int16_t* weights;  // (count), with the same room, which gets zeros

  static constexpr int kPadding = 16;
};

struct Softmax {
  float largest, total;
};

// Gated DeltaNet keeps a matrix for each head. Its columns are independent, and a strip is 16 of
// them: (key size, kStripWidth).
constexpr int kStripWidth = 16;

// One token's change to a strip: state = decay * state + key update^T.
struct DeltaChange {
  const float* key;  // (size)
  float* update;     // (kStripWidth)
  float decay;
  int size;
};

// Sizes are multiples of 8 unless noted.
struct Kernels {
  const char* name;
  void (*quantize)(const float* x, int blocks, Coding, Activations& out);  // at most kParts blocks
  void (*multiply)(const Product&);
  // Multiplies bytes in vector registers and nothing else, to time the processor's limit. Returns
  // the number of pairs.
  int64_t (*multiply_in_registers)(int rounds);

  void (*rotate)(float* head, const float* turns, int pairs);  // turns: cosines, then sines
  // Rounds a vector to whole numbers whose Euclidean norm is about `norm`, and returns their scale.
  float (*round_head)(const float* x, int size, float norm, int16_t* out);
  float (*round_head_to_bytes)(const float* x, int size, int16_t* out);  // so that each fits 8 bits
  void (*score_keys)(const HeadProduct&);  // with the keys' scales; it may fill whole pages
  PartialSoftmax (*weigh)(const Weighing&);
  void (*add_values)(const HeadProduct&);
  // Merges the next part of a query's attention into `sum` and `so_far`, whose step is 1.
  void (*merge)(const float* part, PartialSoftmax, int size, float* sum, PartialSoftmax& so_far);

  // out = the sum of inputs[t] * weights[t * stride], over the taps in order.
  void (*convolve)(const float* const* inputs, const float* weights, size_t stride, int taps,
                   int size, float* out);
  // Finds the update, rate * (value - decay * state^T key), and puts the changed strip in `next`,
  // which may be `state`. Then out = next^T query.
  void (*delta_step)(const DeltaChange&, const float* state, const float* query, const float* value,
                     float rate, float* next, float* out);
  void (*delta_replay)(const DeltaChange&, float* state);  // the same change, with its update known

  void (*rms_norm)(const float* x, const float* weight, int size, float epsilon, float* out);
  void (*layer_norm)(const float* x, const float* weight, int size, float epsilon, float* out);
  void (*gelu)(float* x, int size);
  void (*swiglu)(const float* gate, const float* up, int size, float* out);
  void (*geglu)(const float* gate, const float* up, int size, float* out);
  void (*silu)(float* x, int size);
  void (*sigmoid)(const float* x, int size, float* out);
  // gpt-oss's: with g = min(gate, limit) and `up` within the limit, g sigmoid(alpha g) (up + 1).
  void (*clamped_swiglu)(const float* gate, const float* up, int size, float alpha, float limit,
                         float* out);
  void (*soft_cap)(float* x, int size, float scale, float cap);  // cap * tanh(x * scale / cap)
  // x = exp((x - largest) * scale). Any size, but `x` needs room up to the next multiple of 8.
  Softmax (*exponentiate)(float* x, int size, float scale);
};

extern const Kernels kPortableKernels, kAvx2Kernels, kAvxVnniKernels, kAvx512BwKernels,
    kAvx512Kernels, kNeonKernels;

// Two more sets are another set with a product of their own.
void multiply_with_amx(const Product&);
void multiply_with_i8mm(const Product&);

const std::vector<Kernels>& usable_kernels();  // on this processor, the widest first
const Kernels& sampling_kernels();             // the narrowest tuned set, which needs no trial
const Kernels& find_kernels(const std::string& name);

}  // namespace outrider
