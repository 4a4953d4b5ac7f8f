// The arithmetic of a pass. There is one kernel set per instruction set, and all give the same
// bits: each output is reduced in one fixed order, whatever the row count, the thread or the lane
// width.
#pragma once

#include <string>
#include <vector>

#include "executor/pages.h"
#include "formats/activations.h"
#include "formats/formats.h"

namespace outrider {

// Rows are multiplied in groups of nearly equal size. A group's activations lie together as
// (blocks, size), so that a kernel reaches them all through one pointer.
struct RowGroup {
  int first, size;
};
std::vector<RowGroup> group_rows(int rows, int largest);

// A core fetches from memory much faster along several streams than along one. So a matrix is read
// as this many stripes of tiles, side by side.
constexpr int kStripes = 4;

// out = activations x weights^T, for tiles [first, end) of each stripe.
struct Product {
  Format format;
  const void* weights;                 // (tiles, blocks / kSpan) of the format's struct
  const ActivationBlock* activations;  // (rows * blocks), group after group
  const float* in;                     // (rows, in_stride): what a format of floats reads instead
  const RowGroup* groups;
  float* out;  // (rows, out_stride)
  int tiles, blocks, group_count, in_stride, out_stride;
  int first, end, stripe;  // in tiles; the last stripe may be shorter
  bool accumulate;         // add to `out` instead of replacing it
};

// One head of one row. It sees slots [0, trunk), and then the slots of `branch` in order, but
// none whose position is below `first`.
struct Query {
  const float* vector;  // (head_size)
  float* out;           // (head_size)
  int first, trunk;
  const int* branch;  // (branch_size), ascending
  int branch_size;
};

constexpr int kQueriesAtOnce = 6;

// Queries that share one KV head of one sequence, so that its keys and values are read once.
struct Attention {
  Half* const* pages;
  size_t offset;  // of this layer's and head's keys in a page
  int head_size;
  float scale, cap;  // a cap of 0 is none
  const Query* queries;
  int count;      // at most kQueriesAtOnce
  float* scores;  // scratch: (count, score_stride)
  int score_stride;
};

struct Softmax {
  float largest, total;
};

// Sizes are multiples of 8 unless noted.
struct Kernels {
  const char* name;
  int rows_at_once;  // as many as the registers hold sums for
  void (*quantize)(const float* x, int blocks, Coding, ActivationBlock* out, int out_stride);
  void (*multiply)(const Product&);
  void (*attend)(const Attention&);
  void (*rms_norm)(const float* x, const float* weight, int size, float epsilon, float* out);
  void (*layer_norm)(const float* x, const float* weight, int size, float epsilon, float* out);
  void (*gelu)(float* x, int size);
  void (*swiglu)(const float* gate, const float* up, int size, float* out);
  void (*geglu)(const float* gate, const float* up, int size, float* out);
  void (*soft_cap)(float* x, int size, float scale, float cap);  // cap * tanh(x * scale / cap)
  void (*to_halves)(const float* x, int size, Half* out);
  // x = exp((x - largest) * scale). Any size, but `x` needs room up to the next multiple of 8.
  Softmax (*exponentiate)(float* x, int size, float scale);
};

extern const Kernels kPortableKernels, kAvx2Kernels, kAvxVnniKernels, kAvx512Kernels, kNeonKernels;

std::vector<const Kernels*> usable_kernels();  // on this processor, the default first
const Kernels& find_kernels(const std::string& name);

}  // namespace outrider
