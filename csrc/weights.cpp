#include "weights.h"

#include <algorithm>
#include <cmath>

#include "require.h"
#include "scalar.h"

namespace outrider {
namespace {

float extreme_value(const float* x) {
  float extreme = 0, size = 0;
  bool finite = true;
  for (int i = 0; i < kBlock; ++i) {
    finite &= std::fabs(x[i]) < 5e5f;  // beyond that, a scale would not fit 16 bits
    extreme = std::fabs(x[i]) > size ? x[i] : extreme;
    size = std::max(size, std::fabs(x[i]));
  }
  require(finite, "a weight is infinite, huge or not a number");
  return extreme;
}

float invert(float scale) { return std::fabs(scale) > kSmallestScale ? 1 / scale : 0; }

void quantize(const float* x, int output, Q8Block& block) {
  const float scale = std::fabs(extreme_value(x)) / 127, inverse = invert(scale);
  block.scales[output] = to_half(scale);
  for (int i = 0; i < kBlock; ++i) {
    const float value = x[i] * inverse;  // rounded with halves away from zero
    block.values[i / 4][output][i % 4] = int8_t(value + std::copysign(0.49999997f, value));
  }
}

void quantize(const float* x, int output, Q4Block& block) {
  const float scale = extreme_value(x) / -8, inverse = invert(scale);
  block.scales[output] = to_half(scale);
  const auto nibble = [&](int i) { return std::min(15, int(x[i] * inverse + 8.5f)); };
  for (int i = 0; i < kBlock / 2; ++i) {
    block.values[i / 4][output][i % 4] = uint8_t(nibble(i) | nibble(i + kBlock / 2) << 4);
  }
}

template <class Block>
void pack_blocks(const MatrixShape& shape, const float* values, Block* out) {
  for (int output = 0; output < shape.tiles() * kTile; ++output) {
    Block* tile = out + size_t(output / kTile) * shape.blocks();
    for (int b = 0; b < shape.blocks(); ++b) {
      float x[kBlock] = {};
      if (output < shape.outputs) {
        const int size = std::min(kBlock, shape.inputs - b * kBlock);
        std::copy_n(values + size_t(output) * shape.inputs + b * kBlock, size, x);
      }
      quantize(x, output % kTile, tile[b]);
    }
  }
}

template <class Block>
void read_blocks(const Block* block, int output, int inputs, float* out) {
  for (int first = 0; first < inputs; first += kBlock, ++block) {
    int8_t values[kBlock];
    unpack(*block, output, values);
    const float scale = from_half(block->scales[output]);
    for (int i = 0; i < std::min(kBlock, inputs - first); ++i) out[first + i] = scale * values[i];
  }
}

}  // namespace

MatrixShape::MatrixShape(Format format, int64_t outputs, int64_t inputs)
    : format(format), outputs(int(outputs)), inputs(int(inputs)) {
  require(outputs > 0 && inputs > 0 && outputs <= kLargestSide && inputs <= kLargestSide,
          "a matrix has from 1 to 2^24 rows and columns");
}

void Matrix::read_row(int output, float* out) const {
  const uint8_t* tile = data.get() + output / kTile * shape.tile_bytes();
  if (shape.format == Format::q8) {
    read_blocks(reinterpret_cast<const Q8Block*>(tile), output % kTile, shape.inputs, out);
  } else {
    read_blocks(reinterpret_cast<const Q4Block*>(tile), output % kTile, shape.inputs, out);
  }
}

void pack(const MatrixShape& shape, const float* values, uint8_t* out) {
  if (shape.format == Format::q8) {
    pack_blocks(shape, values, reinterpret_cast<Q8Block*>(out));
  } else {
    pack_blocks(shape, values, reinterpret_cast<Q4Block*>(out));
  }
}

}  // namespace outrider
