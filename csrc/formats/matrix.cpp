#include "formats/matrix.h"

#include <algorithm>
#include <cmath>

#include "require.h"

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
    block.values[i / 4][output][i % 4] = uint8_t(int(value + std::copysign(0.49999997f, value)));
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

void quantize(const float* x, int output, Bf16Block& block) {
  for (int i = 0; i < kBlock; ++i) {
    const uint32_t bits = std::bit_cast<uint32_t>(x[i]);  // rounded with ties to even
    block.values[i / 2][output][i % 2] = uint16_t((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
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
void read_blocks(const Block* tile, int output, int inputs, float* out) {
  for (int b = 0; b * kBlock < inputs; ++b, out += kBlock) {
    const Unpacked w = unpack(tile[b / Block::kSpan], b % Block::kSpan, output);
    for (int i = 0; i < std::min(kBlock, inputs - b * kBlock); ++i) {
      out[i] = w.scales[i / 16] * w.values[i] - w.min;
    }
  }
}

void read_blocks(const Bf16Block* tile, int output, int inputs, float* out) {
  for (int i = 0; i < inputs; ++i) out[i] = weight(tile[i / kBlock], output, i % kBlock);
}

}  // namespace

MatrixShape::MatrixShape(Format format, int64_t outputs, int64_t inputs)
    : format(format), outputs(int(outputs)), inputs(int(inputs)) {
  require(outputs > 0 && inputs > 0 && outputs <= kLargestSide && inputs <= kLargestSide,
          "a matrix has from 1 to 2^24 rows and columns");
  const int span = with_block(format, []<class Block>(const Block*) { return Block::kSpan; });
  require(span == 1 || inputs % (span * kBlock) == 0, "a K format needs a multiple of 256 inputs");
}

size_t MatrixShape::tile_bytes() const {
  return blocks() *
         with_block(format, []<class Block>(const Block*) { return sizeof(Block) / Block::kSpan; });
}

Coding MatrixShape::coding() const {
  return with_block(format, []<class Block>(const Block*) { return Block::kCoding; });
}

void Matrix::read_row(int output, float* out) const {
  const uint8_t* tile = data.get() + output / kTile * shape.tile_bytes();
  with_block(shape.format, [&]<class Block>(const Block*) {
    read_blocks(reinterpret_cast<const Block*>(tile), output % kTile, shape.inputs, out);
  });
}

void check_stack(const Stack& stack, int outputs, int inputs) {
  int64_t total = 0;
  for (const Matrix& matrix : stack) {
    require(total % kTile == 0 && matrix.shape.inputs == inputs, "multiply: widths differ");
    total += matrix.shape.outputs;
  }
  require(total == outputs, "multiply: widths differ");
}

void pack(const MatrixShape& shape, const float* values, uint8_t* out) {
  with_block(shape.format, [&]<class Block>(const Block*) {
    require(Block::kSpan == 1, "the K formats are only read, never made");
    if constexpr (Block::kSpan == 1) pack_blocks(shape, values, reinterpret_cast<Block*>(out));
  });
}

}  // namespace outrider
