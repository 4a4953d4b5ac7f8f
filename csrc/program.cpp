#include "program.h"

#include <algorithm>
#include <utility>

#include "require.h"

namespace outrider {

Program::Program(const Kernels& kernels, std::shared_ptr<Pool> pool, TreeAttention attention)
    : kernels_(kernels),
      pool_(std::move(pool)),
      attention_(std::move(attention)),
      multiplier_(kernels, *pool_) {}

int Program::stage() {
  std::lock_guard lock(mutex_);
  stages_.emplace_back();
  return int(stages_.size()) - 1;
}

int Program::buffer(int width) {
  std::lock_guard lock(mutex_);
  require(width > 0 && width <= kLargestSide, "a buffer's width is out of range");
  buffers_.push_back(std::make_unique<Buffer>(Buffer{width, padded_width(width), {}}));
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

void Program::embed(const Matrix& table, int out) {
  std::lock_guard lock(mutex_);
  require(at(out).width == table.shape.inputs, "embed: widths differ");
  stages_.back().push_back([this, table, &out = at(out)](const Batch& batch) {
    need_every_row();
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
  require(at(out).width == table.shape.inputs, "add_positions: widths differ");
  stages_.back().push_back([this, table, &out = at(out)](const Batch& batch) {
    need_every_row();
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
  stages_.back().push_back([=, this, &in = at(in), &out = at(out)](const Batch&) {
    float *x = rows_of(in), *y = rows_of(out);
    each_row(*pool_, rows_, width, [&](int row) {
      kernel(x + row * in.stride, weight.data(), width, epsilon, y + row * out.stride);
    });
  });
}

void Program::multiply(int in, const Matrix& matrix, int out, bool accumulate) {
  std::lock_guard lock(mutex_);
  require(at(in).width == matrix.shape.inputs && at(out).width == matrix.shape.outputs,
          "multiply: widths differ");
  stages_.back().push_back([=, this, &in = at(in), &out = at(out)](const Batch&) {
    multiplier_.run(rows_, {rows_of(in), in.stride}, matrix, {rows_of(out), out.stride},
                    accumulate);
  });
}

void Program::add_bias(std::vector<float> bias, int out) {
  std::lock_guard lock(mutex_);
  require(bias.size() == size_t(at(out).width), "add_bias: widths differ");
  stages_.back().push_back([this, bias, &out = at(out)](const Batch&) {
    float* y = rows_of(out);
    each_row(*pool_, rows_, out.width, [&](int row) {
      for (size_t i = 0; i < bias.size(); ++i) y[row * out.stride + i] += bias[i];
    });
  });
}

void Program::attend(int qkv, int layer, int out) {
  std::lock_guard lock(mutex_);
  require(layer >= 0 && layer < attention_.shape().layers, "no such layer");
  require(at(qkv).width == attention_.qkv_width() && at(out).width == attention_.query_width(),
          "attend: widths differ");
  stages_.back().push_back([this, layer, &qkv = at(qkv), &out = at(out)](const Batch& batch) {
    need_every_row();
    attention_.run(batch, layer, rows_of(qkv), qkv.stride, rows_of(out), out.stride, kernels_,
                   *pool_);
  });
}

void Program::gelu(int buffer) {
  std::lock_guard lock(mutex_);
  require(at(buffer).width % 8 == 0, "gelu: the width is a multiple of 8");
  stages_.back().push_back([this, &buffer = at(buffer)](const Batch&) {
    float* x = rows_of(buffer);
    each_row(*pool_, rows_, buffer.width,
             [&](int row) { kernels_.gelu(x + row * buffer.stride, buffer.width); });
  });
}

void Program::swiglu(int gate_and_up, int out) {
  std::lock_guard lock(mutex_);
  require(at(gate_and_up).width == 2 * at(out).width, "swiglu: widths differ");
  require(at(out).width % 8 == 0, "swiglu: the width is a multiple of 8");
  stages_.back().push_back([this, &in = at(gate_and_up), &out = at(out)](const Batch&) {
    float *x = rows_of(in), *y = rows_of(out);
    each_row(*pool_, rows_, in.width, [&](int row) {
      const float* gate = x + row * in.stride;
      kernels_.swiglu(gate, gate + out.width, out.width, y + row * out.stride);
    });
  });
}

void Program::keep_output_rows(std::vector<int> buffers) {
  std::lock_guard lock(mutex_);
  for (int buffer : buffers) at(buffer);
  stages_.back().push_back([this, buffers](const Batch& batch) {
    if (std::exchange(narrowed_, true)) return;
    const std::vector<int>& kept = batch.output_rows;
    for (int buffer : buffers) {
      const size_t stride = at(buffer).stride;
      float* x = rows_of(at(buffer));
      for (size_t i = 0; i < kept.size(); ++i) {
        if (size_t(kept[i]) != i) std::copy_n(x + kept[i] * stride, stride, x + i * stride);
      }
    }
    rows_ = int(kept.size());
  });
}

void Program::need_every_row() const {
  require(!narrowed_, "an operation needs every row, but only the output rows are left");
}

Output Program::copy_of(Buffer& buffer) const {
  const float* values = rows_of(buffer);
  return {
      {values, values + rows_ * buffer.stride}, size_t(rows_), size_t(buffer.width), buffer.stride};
}

std::vector<Output> Program::run(const std::vector<Segment>& segments,
                                 const std::vector<int>& stages, const std::vector<Input>& given,
                                 const std::vector<Tap>& wanted) {
  std::lock_guard lock(mutex_);
  const Batch batch(segments, attention_.shape());
  for (int stage : stages) require(stage >= 0 && size_t(stage) < stages_.size(), "no such stage");
  attention_.prepare(batch, pool_->size());
  rows_ = int(batch.rows.size());
  narrowed_ = false;
  for (const Input& input : given) {
    Buffer& buffer = at(input.buffer);
    require(input.rows == size_t(rows_) && input.width == size_t(buffer.width),
            "an input has the wrong shape");
    float* y = rows_of(buffer);
    for (size_t row = 0; row < input.rows; ++row) {
      std::copy_n(input.values + row * input.width, input.width, y + row * buffer.stride);
    }
  }

  std::vector<Output> outputs;
  for (int stage : stages) {
    for (const Operation& operation : stages_[stage]) {
      if (rows_ > 0) operation(batch);
    }
    while (outputs.size() < wanted.size() && wanted[outputs.size()].first == stage) {
      outputs.push_back(copy_of(at(wanted[outputs.size()].second)));
    }
  }
  require(outputs.size() == wanted.size(), "taps follow the order of the stages that are run");
  return outputs;
}

}  // namespace outrider
