#include "program.h"

#include <algorithm>

#include "require.h"

namespace outrider {
namespace {

constexpr size_t kTaskBytes = 64 << 10;  // of weights: small enough for threads to end together
constexpr int kWorthSharing = 16 << 10;  // floats, below which one thread is faster than several

}  // namespace

Program::Program(const Kernels& kernels, std::shared_ptr<Pool> pool, TreeAttention attention)
    : kernels_(kernels), pool_(std::move(pool)), attention_(std::move(attention)) {
  require(pool_ != nullptr, "a program needs a pool");
}

int Program::buffer(int width) {
  std::lock_guard lock(mutex_);
  require(width > 0 && width <= kLargestSide, "a buffer's width is out of range");
  const size_t stride = (width + kBlock - 1) / kBlock * kBlock;
  buffers_.push_back(std::make_unique<Buffer>(Buffer{width, stride, {}}));
  return int(buffers_.size()) - 1;
}

Program::Buffer& Program::at(int buffer) const {
  require(buffer >= 0 && size_t(buffer) < buffers_.size(), "no such buffer");
  return *buffers_[buffer];
}

float* Program::rows_of(Buffer& buffer) const {
  if (buffer.values.size() < rows_ * buffer.stride) buffer.values.resize(rows_ * buffer.stride);
  return buffer.values.data();
}

void Program::each_row(int width, const std::function<void(int row)>& work) {
  if (int64_t(rows_) * width >= kWorthSharing) {
    return pool_->run(rows_, [&](int row, int) { work(row); });
  }
  for (int row = 0; row < rows_; ++row) work(row);
}

void Program::embed(const Matrix& table, int out) {
  std::lock_guard lock(mutex_);
  require(!narrowed_, "embed needs every row");
  require(at(out).width == table.shape.inputs, "embed: widths differ");
  operations_.push_back([this, table, &out = at(out)](const Batch& batch) {
    float* y = rows_of(out);
    for (const Row& row : batch.rows) {
      require(row.token >= 0 && row.token < table.shape.outputs, "a token is out of range");
      table.read_row(row.token, y);
      y += out.stride;
    }
  });
}

void Program::add_positions(const Matrix& table, int out) {
  std::lock_guard lock(mutex_);
  require(!narrowed_, "add_positions needs every row");
  require(at(out).width == table.shape.inputs, "add_positions: widths differ");
  operations_.push_back([this, table, &out = at(out)](const Batch& batch) {
    std::vector<float> position(out.width);
    float* y = rows_of(out);
    for (const Row& row : batch.rows) {
      table.read_row(std::min(row.position(), table.shape.outputs - 1), position.data());
      for (int i = 0; i < out.width; ++i) y[i] += position[i];
      y += out.stride;
    }
  });
}

void Program::rms_norm(int in, std::vector<float> weight, float epsilon, int out) {
  norm(kernels_.rms_norm, in, std::move(weight), epsilon, out);
}

void Program::layer_norm(int in, std::vector<float> weight, float epsilon, int out) {
  norm(kernels_.layer_norm, in, std::move(weight), epsilon, out);
}

void Program::norm(decltype(Kernels::rms_norm) kernel, int in, std::vector<float> weight,
                   float epsilon, int out) {
  std::lock_guard lock(mutex_);
  const int width = at(in).width;
  require(at(out).width == width && weight.size() == size_t(width), "norm: widths differ");
  require(width % 8 == 0, "norm: the width is a multiple of 8");
  operations_.push_back([=, this, &in = at(in), &out = at(out)](const Batch&) {
    float *x = rows_of(in), *y = rows_of(out);
    each_row(width, [&](int row) {
      kernel(x + row * in.stride, weight.data(), width, epsilon, y + row * out.stride);
    });
  });
}

void Program::multiply(int in, const Matrix& matrix, int out, bool accumulate) {
  std::lock_guard lock(mutex_);
  require(at(in).width == matrix.shape.inputs && at(out).width == matrix.shape.outputs,
          "multiply: widths differ");
  operations_.push_back([=, this, &in = at(in), &out = at(out)](const Batch&) {
    run_product(in, matrix, out, accumulate);
  });
}

void Program::run_product(Buffer& in, const Matrix& matrix, Buffer& out, bool accumulate) {
  const MatrixShape& shape = matrix.shape;
  const size_t blocks = shape.blocks();
  float *x = rows_of(in), *y = rows_of(out);
  if (activations_.size() < rows_ * blocks) activations_.resize(rows_ * blocks);
  each_row(in.width, [&](int row) {
    const RowGroup group = *std::partition_point(
        groups_.begin(), groups_.end(), [&](RowGroup g) { return g.first + g.size <= row; });
    kernels_.quantize(x + row * in.stride, shape.blocks(),
                      &activations_[group.first * blocks + (row - group.first)], group.size);
  });

  const auto kernel = shape.format == Format::q8 ? kernels_.multiply_q8 : kernels_.multiply_q4;
  // An odd number of tiles keeps the stripes from falling on the same cache sets.
  const int stripe = std::min(shape.tiles(), (shape.tiles() + kStripes - 1) / kStripes | 1);
  const int share = int(std::max<size_t>(1, kTaskBytes / kStripes / shape.tile_bytes()));
  pool_->run((stripe + share - 1) / share, [&](int task, int) {
    kernel({
        .weights = matrix.data.get(),
        .activations = activations_.data(),
        .groups = groups_.data(),
        .out = y,
        .tiles = shape.tiles(),
        .blocks = shape.blocks(),
        .group_count = int(groups_.size()),
        .out_stride = int(out.stride),
        .first = task * share,
        .end = std::min(stripe, (task + 1) * share),
        .stripe = stripe,
        .accumulate = accumulate,
    });
  });
}

void Program::add_bias(std::vector<float> bias, int out) {
  std::lock_guard lock(mutex_);
  require(bias.size() == size_t(at(out).width), "add_bias: widths differ");
  operations_.push_back([this, bias, &out = at(out)](const Batch&) {
    float* y = rows_of(out);
    each_row(out.width, [&](int row) {
      for (size_t i = 0; i < bias.size(); ++i) y[row * out.stride + i] += bias[i];
    });
  });
}

void Program::attend(int qkv, int layer, int out) {
  std::lock_guard lock(mutex_);
  require(!narrowed_, "attend needs every row");
  require(layer >= 0 && layer < attention_.shape().layers, "no such layer");
  require(at(qkv).width == attention_.qkv_width() && at(out).width == attention_.query_width(),
          "attend: widths differ");
  operations_.push_back([this, layer, &qkv = at(qkv), &out = at(out)](const Batch& batch) {
    attention_.run(batch, layer, rows_of(qkv), qkv.stride, rows_of(out), out.stride, kernels_,
                   *pool_);
  });
}

void Program::gelu(int buffer) {
  std::lock_guard lock(mutex_);
  require(at(buffer).width % 8 == 0, "gelu: the width is a multiple of 8");
  operations_.push_back([this, &buffer = at(buffer)](const Batch&) {
    float* x = rows_of(buffer);
    each_row(buffer.width, [&](int row) { kernels_.gelu(x + row * buffer.stride, buffer.width); });
  });
}

void Program::swiglu(int gate_and_up, int out) {
  std::lock_guard lock(mutex_);
  require(at(gate_and_up).width == 2 * at(out).width, "swiglu: widths differ");
  require(at(out).width % 8 == 0, "swiglu: the width is a multiple of 8");
  operations_.push_back([this, &in = at(gate_and_up), &out = at(out)](const Batch&) {
    float *x = rows_of(in), *y = rows_of(out);
    each_row(in.width, [&](int row) {
      const float* gate = x + row * in.stride;
      kernels_.swiglu(gate, gate + out.width, out.width, y + row * out.stride);
    });
  });
}

void Program::keep_output_rows(std::vector<int> buffers) {
  std::lock_guard lock(mutex_);
  require(!narrowed_, "the output rows are already kept");
  for (int buffer : buffers) at(buffer);
  narrowed_ = true;
  operations_.push_back([this, buffers](const Batch& batch) {
    const std::vector<int>& kept = batch.output_rows;
    for (int buffer : buffers) {
      const size_t stride = at(buffer).stride;
      float* x = rows_of(at(buffer));
      for (size_t i = 0; i < kept.size(); ++i) {
        if (size_t(kept[i]) != i) std::copy_n(x + kept[i] * stride, stride, x + i * stride);
      }
    }
    rows_ = int(kept.size());
    groups_ = group_rows(rows_);
  });
}

Output Program::run(const std::vector<Segment>& segments, int result) {
  std::lock_guard lock(mutex_);
  Buffer& out = at(result);
  const Batch batch(segments, attention_.shape());
  attention_.prepare(batch, pool_->size());
  rows_ = int(batch.rows.size());
  groups_ = group_rows(rows_);
  for (const Operation& operation : operations_) {
    if (rows_ > 0) operation(batch);
  }
  const float* values = rows_of(out);
  return {{values, values + rows_ * out.stride}, size_t(rows_), size_t(out.width), out.stride};
}

}  // namespace outrider
