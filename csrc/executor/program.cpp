#include "executor/program.h"

#include <algorithm>
#include <utility>

#include "require.h"

namespace outrider {

Program::Program(const Kernels& kernels, std::shared_ptr<Pool> pool, TreeAttention attention)
    : kernels_(kernels),
      pool_(std::move(pool)),
      attention_(std::move(attention)),
      multiplier_(kernels, *pool_),
      mixer_(kernels, *pool_) {}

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
  row_by_row(in, out,
             [=](const float* x, float* y) { kernel(x, weight.data(), width, epsilon, y); });
}

void Program::rms_norm_heads(int qkv, std::vector<float> weight, float epsilon) {
  std::lock_guard lock(mutex_);
  const size_t size = attention_.shape().head_size;
  require(weight.size() <= size_t(at(qkv).width) && weight.size() % size == 0,
          "rms_norm_heads: widths differ");
  row_by_row(qkv, qkv, [=, this](const float* x, float* y) {
    for (size_t i = 0; i < weight.size(); i += size) {
      kernels_.rms_norm(x + i, &weight[i], int(size), epsilon, y + i);
    }
  });
}

void Program::multiply(int in, const Stack& matrices, int out, bool accumulate) {
  std::lock_guard lock(mutex_);
  check_stack(matrices, at(out).width, at(in).width);
  stages_.back().push_back([=, this, &in = at(in), &out = at(out)](const Batch&) {
    multiplier_.run(rows_, {rows_of(in), in.stride}, matrices, {rows_of(out), out.stride},
                    accumulate);
  });
}

void Program::mix(int in, int router_logits, Mixture mixture, int out) {
  std::lock_guard lock(mutex_);
  mixture.check(at(in).width);
  require(
      at(out).width == at(in).width && size_t(at(router_logits).width) == mixture.experts.size(),
      "mix: widths differ");
  stages_.back().push_back([=, this](const Batch&) {
    const auto rows = [&](int buffer) { return Rows{rows_of(at(buffer)), at(buffer).stride}; };
    mixer_.run(mixture, rows_, rows(in), rows(router_logits), rows(out));
  });
}

void Program::add(int in, int out) {
  std::lock_guard lock(mutex_);
  require(at(in).width == at(out).width, "add: widths differ");
  row_by_row(in, out, [width = at(in).width](const float* x, float* y) {
    for (int i = 0; i < width; ++i) y[i] += x[i];
  });
}

void Program::add_bias(std::vector<float> bias, int out) {
  std::lock_guard lock(mutex_);
  require(bias.size() == size_t(at(out).width), "add_bias: widths differ");
  row_by_row(out, out, [bias](const float*, float* y) {
    for (size_t i = 0; i < bias.size(); ++i) y[i] += bias[i];
  });
}

void Program::scale(int buffer, float factor) {
  std::lock_guard lock(mutex_);
  row_by_row(buffer, buffer, [factor, width = at(buffer).width](const float*, float* y) {
    for (int i = 0; i < width; ++i) y[i] *= factor;
  });
}

void Program::soft_cap(int buffer, float cap) {
  std::lock_guard lock(mutex_);
  require(cap > 0, "soft_cap: the cap is positive");
  row_by_row(buffer, buffer, [=, this, width = at(buffer).width](const float*, float* y) {
    kernels_.soft_cap(y, width, 1, cap);  // the padding stays 0
  });
}

void Program::attend(int qkv, int layer, const AttentionRule& rule, int out) {
  std::lock_guard lock(mutex_);
  require(layer >= 0 && layer < attention_.shape().layers, "no such layer");
  require(at(qkv).width == attention_.qkv_width() && at(out).width == attention_.query_width(),
          "attend: widths differ");
  const int number = attention_.add_rule(rule);
  stages_.back().push_back([=, this, &qkv = at(qkv), &out = at(out)](const Batch& batch) {
    need_every_row();
    attention_.run(batch, layer, number, rows_of(qkv), qkv.stride, rows_of(out), out.stride,
                   kernels_, *pool_);
  });
}

void Program::gelu(int buffer) {
  std::lock_guard lock(mutex_);
  const int width = at(buffer).width;
  require(width % 8 == 0, "gelu: the width is a multiple of 8");
  row_by_row(buffer, buffer, [=, this](const float*, float* y) { kernels_.gelu(y, width); });
}

void Program::swiglu(int gate_and_up, int out) { gate(kernels_.swiglu, gate_and_up, out); }

void Program::geglu(int gate_and_up, int out) { gate(kernels_.geglu, gate_and_up, out); }

void Program::gate(decltype(Kernels::swiglu) kernel, int gate_and_up, int out) {
  std::lock_guard lock(mutex_);
  const int width = at(out).width;
  require(at(gate_and_up).width == 2 * width && width % 8 == 0, "a gate's widths differ");
  row_by_row(gate_and_up, out, [=](const float* x, float* y) { kernel(x, x + width, width, y); });
}

void Program::row_by_row(int in, int out, std::function<void(const float* x, float* y)> work) {
  stages_.back().push_back([this, work, &in = at(in), &out = at(out)](const Batch&) {
    const Rows x{rows_of(in), in.stride}, y{rows_of(out), out.stride};
    each_row(*pool_, rows_, in.width, [&](int row) { work(x[row], y[row]); });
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
  const Batch batch(segments, attention_.table_shapes());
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
