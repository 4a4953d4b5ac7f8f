// Quantised matrices: the values of GGUF's Q8_0 and Q4_0, in the tiles of blocks.h.
#pragma once

#include <memory>

#include "blocks.h"

namespace outrider {

constexpr int kLargestSide = 1 << 24;

struct MatrixShape {
  Format format;
  int outputs, inputs;  // stored with zeros up to whole tiles and whole blocks

  MatrixShape(Format format, int64_t outputs, int64_t inputs);
  int tiles() const { return (outputs + kTile - 1) / kTile; }
  int blocks() const { return (inputs + kBlock - 1) / kBlock; }
  size_t tile_bytes() const {
    return blocks() * (format == Format::q8 ? sizeof(Q8Block) : sizeof(Q4Block));
  }
  size_t bytes() const { return tiles() * tile_bytes(); }
};

struct Matrix {
  MatrixShape shape;
  std::shared_ptr<const uint8_t> data;  // (tiles, blocks) of Q8Block or Q4Block

  void read_row(int output, float* out) const;  // out: (inputs)
};

// Quantises `values` (outputs, inputs) into `out` (shape.bytes()).
void pack(const MatrixShape& shape, const float* values, uint8_t* out);

inline void unpack(const Q8Block& block, int output, int8_t* values) {
  for (int i = 0; i < kBlock; ++i) values[i] = block.values[i / 4][output][i % 4];
}

inline void unpack(const Q4Block& block, int output, int8_t* values) {
  for (int i = 0; i < kBlock / 2; ++i) {
    const uint8_t both = block.values[i / 4][output][i % 4];
    values[i] = int8_t((both & 15) - 8);
    values[i + kBlock / 2] = int8_t((both >> 4) - 8);
  }
}

}  // namespace outrider
