// Matrices with the values of GGUF's formats, in the tiles of formats/blocks.h.
#pragma once

#include <bit>
#include <memory>
#include <vector>

#include "scalar.h"

namespace outrider {

constexpr int kLargestSide = 1 << 24;

struct MatrixShape {
  Format format;
  int outputs, inputs;  // stored with zeros up to whole tiles and whole blocks

  MatrixShape(Format format, int64_t outputs, int64_t inputs);
  int tiles() const { return (outputs + kTile - 1) / kTile; }
  int blocks() const { return (inputs + kBlock - 1) / kBlock; }
  size_t tile_bytes() const;
  Coding coding() const;
  size_t bytes() const { return tiles() * tile_bytes(); }
};

struct Matrix {
  MatrixShape shape;
  std::shared_ptr<const uint8_t> data;  // (tiles, blocks / kSpan) of the format's struct

  void read_row(int output, float* out) const;  // out: (inputs)
};

// Matrices that read the same input, with their outputs end to end. Their formats may differ.
using Stack = std::vector<Matrix>;
void check_stack(const Stack& stack, int outputs, int inputs);

// Rounds `values` (outputs, inputs) to q8, q4 or bf16, into `out` (shape.bytes()).
void pack(const MatrixShape& shape, const float* values, uint8_t* out);

// One block of one output. A weight is scale * value - min.
struct Unpacked {
  int8_t values[kBlock];
  float scales[2], min = 0;
};

inline int nibble(const Quads (&quads)[4], int output, int i) {
  return quads[i / 4 % 4][output][i % 4] >> i / 16 * 4 & 15;
}

template <class Block>
Unpacked unpack(const Block& block, int part, int output) {
  Unpacked w;
  if constexpr (Block::kSpan == 1) {
    w.scales[0] = w.scales[1] = from_half(block.scales[output]);
    for (int i = 0; i < kBlock; ++i) {
      if constexpr (sizeof(Block) == sizeof(Q8Block)) {
        w.values[i] = int8_t(block.values[i / 4][output][i % 4]);
      } else {
        w.values[i] = int8_t(nibble(block.values, output, i) - 8);
      }
    }
  } else {
    const auto& p = block.parts[part];
    for (int half = 0; half < 2; ++half) {
      w.scales[half] =
          from_half(block.unit[output]) * p.scales[half % Block::kCoding.halves][output];
    }
    if constexpr (kHasMins<Block>) w.min = from_half(block.min_unit[output]) * p.mins[output];
    for (int i = 0; i < kBlock; ++i) {
      int high = 0;
      if constexpr (Block::kCoding.halves == 2) {
        high = p.high[i / 16][output][i % 4] >> i / 4 % 4 * 2 & 3;
      } else if constexpr (requires { p.high; }) {
        high = p.high[output][i % 4] >> i / 4 & 1;
      }
      w.values[i] = int8_t((high << 4 | nibble(p.values, output, i)) - Block::kCoding.zero);
    }
  }
  return w;
}

inline float weight(const Bf16Block& block, int output, int i) {
  return std::bit_cast<float>(uint32_t(block.values[i / 2][output][i % 2]) << 16);
}

}  // namespace outrider
