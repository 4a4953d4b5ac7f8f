// A matrix of weights in any format, and making one.
#pragma once

#include <memory>
#include <vector>

#include "formats/activations.h"
#include "formats/formats.h"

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
  bool has_floats() const;
  size_t bytes() const { return tiles() * tile_bytes(); }
};

struct Matrix {
  MatrixShape shape;
  std::shared_ptr<const uint8_t> data;  // (tiles, blocks / kSpan) of the format's struct

  void read_row(int output, float* out) const;  // out: (inputs)
  Matrix rows(int first, int end) const;        // which share its data; `first` begins a tile
};

// Matrices that read the same input, with their outputs end to end. Their formats may differ.
using Stack = std::vector<Matrix>;
void check_stack(const Stack& stack, int outputs, int inputs);

// Rounds `values` (outputs, inputs) into `out` (shape.bytes()), which holds zeros.
void pack(const MatrixShape& shape, const float* values, uint8_t* out);

// Replaces one output of a q8 matrix with `values`, which has whole blocks.
void replace_row(const MatrixShape& shape, int output, const float* values, uint8_t* packed);

// As `pack`, from `size` bytes of GGUF's blocks, with no value changed. Returns false if it cannot.
bool repack(const MatrixShape& shape, const uint8_t* blocks, size_t size, uint8_t* out);

}  // namespace outrider
