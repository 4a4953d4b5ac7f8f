#include "formats/matrix.h"

#include <algorithm>

#include "require.h"

namespace outrider {
namespace {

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
      tile[b].quantize(x, output % kTile);
    }
  }
}

template <class Block>
bool repack_blocks(const MatrixShape& shape, const uint8_t* stored, size_t size, Block* out) {
  const size_t count = shape.blocks() / Block::kSpan;  // in one output
  require(size == shape.outputs * count * Block::kGgufBytes,
          "the bytes do not match the matrix's shape");
  for (int output = 0; output < shape.outputs; ++output) {
    Block* tile = out + output / kTile * count;
    for (size_t b = 0; b < count; ++b, stored += Block::kGgufBytes) {
      if (!tile[b].from_gguf(stored, output % kTile)) return false;
    }
  }
  return true;
}

template <class Block>
void read_blocks(const Block* tile, int output, int inputs, float* out) {
  for (int b = 0; b * kBlock < inputs; ++b, out += kBlock) {
    const int size = std::min(kBlock, inputs - b * kBlock);
    if constexpr (Block::kFloats) {
      for (int i = 0; i < size; ++i) out[i] = tile[b].weight(output, i);
    } else {
      const Unpacked w = tile[b / Block::kSpan].unpack(b % Block::kSpan, output);
      for (int i = 0; i < size; ++i) {
        out[i] = w.scale * w.multipliers[i / 16] * w.values[i] - w.min_scale * w.mins[i / 16];
      }
    }
  }
}

}  // namespace

MatrixShape::MatrixShape(Format format, int64_t outputs, int64_t inputs)
    : format(format), outputs(int(outputs)), inputs(int(inputs)) {
  require(outputs > 0 && inputs > 0 && outputs <= kLargestSide && inputs <= kLargestSide,
          "a matrix has from 1 to 2^24 rows and columns");
  const int span = with_block(format, []<class Block>(const Block*) { return Block::kSpan; });
  require(span == 1 || inputs % (span * kBlock) == 0, "this format needs a multiple of 256 inputs");
}

size_t MatrixShape::tile_bytes() const {
  return blocks() *
         with_block(format, []<class Block>(const Block*) { return sizeof(Block) / Block::kSpan; });
}

Coding MatrixShape::coding() const {
  return with_block(format, []<class Block>(const Block*) { return kCodingOf<Block>; });
}

bool MatrixShape::has_floats() const {
  return with_block(format, []<class Block>(const Block*) { return Block::kFloats; });
}

void Matrix::read_row(int output, float* out) const {
  const uint8_t* tile = data.get() + output / kTile * shape.tile_bytes();
  with_block(shape.format, [&]<class Block>(const Block*) {
    read_blocks(reinterpret_cast<const Block*>(tile), output % kTile, shape.inputs, out);
  });
}

Matrix Matrix::rows(int first, int end) const {
  require(first >= 0 && first % kTile == 0 && first < end && end <= shape.outputs, "no such rows");
  return {{shape.format, end - first, shape.inputs},
          {data, data.get() + first / kTile * shape.tile_bytes()}};
}

void check_stack(const Stack& stack, int outputs, int inputs) {
  int64_t total = 0;
  for (const Matrix& matrix : stack) {
    require(matrix.shape.inputs == inputs, "multiply: widths differ");
    total += matrix.shape.outputs;
  }
  require(total == outputs, "multiply: widths differ");
}

void pack(const MatrixShape& shape, const float* values, uint8_t* out) {
  with_block(shape.format, [&]<class Block>(const Block*) {
    constexpr bool kMade = requires { &Block::quantize; };
    require(kMade, "this format is only read, never made");
    if constexpr (kMade) pack_blocks(shape, values, reinterpret_cast<Block*>(out));
  });
}

void replace_row(const MatrixShape& shape, int output, const float* values, uint8_t* packed) {
  Q8Block* tile = reinterpret_cast<Q8Block*>(packed) + size_t(output / kTile) * shape.blocks();
  for (int b = 0; b < shape.blocks(); ++b) tile[b].quantize(values + b * kBlock, output % kTile);
}

bool repack(const MatrixShape& shape, const uint8_t* blocks, size_t size, uint8_t* out) {
  return with_block(shape.format, [&]<class Block>(const Block*) {
    if constexpr (requires { &Block::from_gguf; }) {
      return repack_blocks(shape, blocks, size, reinterpret_cast<Block*>(out));
    }
    return false;
  });
}

}  // namespace outrider
