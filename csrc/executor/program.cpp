#include "executor/program.h"

#include <algorithm>
#include <utility>

#include "require.h"

namespace outrider {

Program::Program(const Kernels& kernels, std::shared_ptr<Pool> pool, const PageShape& shape,
                 int heads, std::vector<int> tables)
    : kernels_(kernels),
      pool_(std::move(pool)),
      attention_(kernels, *pool_, shape, heads, std::move(tables)),
      queue_(*pool_),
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
  buffers_.push_back(std::make_unique<Buffer>(width));
  return int(buffers_.size()) - 1;
}

Buffer& Program::at(int buffer) const {
  require(buffer >= 0 && size_t(buffer) < buffers_.size(), "no such buffer");
  return *buffers_[buffer];
}

void Program::embed(const Matrix& table, int out) {
  std::lock_guard lock(mutex_);
  require(at(out).width() == table.shape.inputs, "embed: widths differ");
  stages_.back().push_back([this, table, &out = at(out)](const Batch& batch) {
    need_every_row();
    for (const Row& row : batch.rows) {
      require(row.token >= 0 && row.token < table.shape.outputs, "a token is out of range");
    }
    queue_.add({out.width(), false, [&, y = out.rows(rows_)](int row, int, int) {
                  table.read_row(batch.rows[row].token, y[row]);
                }});
  });
}

void Program::add_positions(const Matrix& table, int out) {
  std::lock_guard lock(mutex_);
  require(at(out).width() == table.shape.inputs, "add_positions: widths differ");
  stages_.back().push_back([this, table, &out = at(out)](const Batch& batch) {
    need_every_row();
    queue_.run(rows_);
    std::vector<float> position(out.width());
    for (int row = 0; row < rows_; ++row) {
      const int last = table.shape.outputs - 1;
      table.read_row(std::min(batch.rows[row].position(), last), position.data());
      float* y = out.rows(rows_)[row];
      for (int i = 0; i < out.width(); ++i) y[i] += position[i];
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
  const int width = at(in).width();
  require(at(out).width() == width && weight.size() == size_t(width), "norm: widths differ");
  require(width % 8 == 0, "norm: the width is a multiple of 8");
  row_by_row(in, out, false, [=](const float* x, float* y, int, int) {
    kernel(x, weight.data(), width, epsilon, y);
  });
}

void Program::rms_norm_heads(int qkv, std::vector<float> weight, float epsilon) {
  std::lock_guard lock(mutex_);
  const size_t size = attention_.shape().head_size;
  require(weight.size() <= size_t(at(qkv).width()) && weight.size() % size == 0,
          "rms_norm_heads: widths differ");
  row_by_row(qkv, qkv, false, [=, this](const float* x, float* y, int, int) {
    for (size_t i = 0; i < weight.size(); i += size) {
      kernels_.rms_norm(x + i, &weight[i], int(size), epsilon, y + i);
    }
  });
}

void Program::multiply(int in, const Stack& matrices, int out, bool accumulate) {
  std::lock_guard lock(mutex_);
  check_stack(matrices, at(out).width(), at(in).width());
  for (const Matrix& matrix : matrices) pool_->place(matrix.data.get(), matrix.shape.bytes());
  stages_.back().push_back([=, this, &in = at(in), &out = at(out)](const Batch&) {
    multiplier_.run(queue_, rows_, in.rows(rows_), matrices, out.rows(rows_), accumulate);
  });
}

void Program::mix(int in, int router_logits, Mixture mixture, int out) {
  std::lock_guard lock(mutex_);
  mixture.check(at(in).width());
  require(at(out).width() == at(in).width() &&
              size_t(at(router_logits).width()) == mixture.experts.size(),
          "mix: widths differ");
  stages_.back().push_back([=, this](const Batch&) {
    const auto rows = [&](int buffer) { return at(buffer).rows(rows_); };
    queue_.run(rows_);
    mixer_.run(mixture, rows_, rows(in), rows(router_logits), rows(out));
  });
}

void Program::add(int in, int out) {
  std::lock_guard lock(mutex_);
  require(at(in).width() == at(out).width(), "add: widths differ");
  row_by_row(in, out, true, [](const float* x, float* y, int, int size) {
    for (int i = 0; i < size; ++i) y[i] += x[i];
  });
}

void Program::add_bias(std::vector<float> bias, int out) {
  std::lock_guard lock(mutex_);
  require(bias.size() == size_t(at(out).width()), "add_bias: widths differ");
  row_by_row(out, out, true, [bias](const float*, float* y, int first, int size) {
    for (int i = 0; i < size; ++i) y[i] += bias[first + i];
  });
}

void Program::scale(int buffer, float factor) {
  std::lock_guard lock(mutex_);
  row_by_row(buffer, buffer, true, [factor](const float*, float* y, int, int size) {
    for (int i = 0; i < size; ++i) y[i] *= factor;
  });
}

void Program::soft_cap(int buffer, float cap) {
  std::lock_guard lock(mutex_);
  require(cap > 0, "soft_cap: the cap is positive");
  row_by_row(buffer, buffer, true, [=, this](const float*, float* y, int, int size) {
    kernels_.soft_cap(y, size, 1, cap);  // the padding stays 0
  });
}

void Program::attend(int qkv, int layer, const AttentionRule& rule, int out) {
  std::lock_guard lock(mutex_);
  require(layer >= 0 && layer < attention_.shape().layers, "no such layer");
  require(at(qkv).width() == attention_.qkv_width() && at(out).width() == attention_.query_width(),
          "attend: widths differ");
  const int number = attention_.add_rule(rule);
  stages_.back().push_back([=, this, &qkv = at(qkv), &out = at(out)](const Batch& batch) {
    need_every_row();
    attention_.run(queue_, batch, layer, number, qkv.rows(rows_), out.rows(rows_));
  });
}

void Program::gelu(int buffer) {
  std::lock_guard lock(mutex_);
  require(at(buffer).width() % 8 == 0, "gelu: the width is a multiple of 8");
  row_by_row(buffer, buffer, true,
             [this](const float*, float* y, int, int size) { kernels_.gelu(y, size); });
}

void Program::swiglu(int gate_and_up, int out) { gate(kernels_.swiglu, gate_and_up, out); }

void Program::geglu(int gate_and_up, int out) { gate(kernels_.geglu, gate_and_up, out); }

void Program::gate(decltype(Kernels::swiglu) kernel, int gate_and_up, int out) {
  std::lock_guard lock(mutex_);
  const int width = at(out).width();
  require(at(gate_and_up).width() == 2 * width && width % 8 == 0, "a gate's widths differ");
  row_by_row(gate_and_up, out, true,
             [=](const float* x, float* y, int, int size) { kernel(x, x + width, size, y); });
}

void Program::row_by_row(int in, int out, bool divisible, RowFunction work) {
  stages_.back().push_back([=, this, &in = at(in), &out = at(out)](const Batch&) {
    const Rows x = in.rows(rows_), y = out.rows(rows_);
    queue_.add({out.width(), divisible, [&work, x, y](int row, int first, int end) {
                  work(x[row] + first, y[row] + first, first, end - first);
                }});
  });
}

void Program::keep_output_rows(std::vector<int> buffers) {
  std::lock_guard lock(mutex_);
  for (int buffer : buffers) at(buffer);
  stages_.back().push_back([this, buffers](const Batch& batch) {
    if (std::exchange(narrowed_, true)) return;
    if (batch.output_rows.size() == size_t(rows_)) return;
    queue_.run(rows_);
    const std::vector<int>& kept = batch.output_rows;
    for (int buffer : buffers) {
      const Rows x = at(buffer).rows(rows_);
      for (size_t i = 0; i < kept.size(); ++i) {
        if (size_t(kept[i]) != i) std::copy_n(x[kept[i]], x.stride, x[i]);
      }
    }
    rows_ = int(kept.size());
  });
}

void Program::need_every_row() const {
  require(!narrowed_, "an operation needs every row, but only the output rows are left");
}

std::vector<Output> Program::run(const std::vector<Segment>& segments,
                                 const std::vector<int>& stages, const std::vector<Input>& given,
                                 const std::vector<Tap>& wanted) {
  std::lock_guard lock(mutex_);
  const Batch batch(segments, attention_.table_shapes());
  for (int stage : stages) require(stage >= 0 && size_t(stage) < stages_.size(), "no such stage");
  attention_.prepare(batch);
  queue_.clear();  // of what a pass that failed has left
  rows_ = int(batch.rows.size());
  narrowed_ = false;
  for (const Input& input : given) {
    Buffer& buffer = at(input.buffer);
    require(input.rows == size_t(rows_) && input.width == size_t(buffer.width()),
            "an input has the wrong shape");
    for (size_t row = 0; row < input.rows; ++row) {
      std::copy_n(input.values + row * input.width, input.width, buffer.rows(rows_)[row]);
    }
  }

  std::vector<Output> outputs;
  for (const int& stage : stages) {
    for (const Operation& operation : stages_[stage]) {
      if (rows_ > 0) operation(batch);
    }
    while (outputs.size() < wanted.size() && wanted[outputs.size()].first == stage) {
      queue_.run(rows_);
      Buffer& buffer = at(wanted[outputs.size()].second);
      const bool last = outputs.size() + 1 == wanted.size() && &stage == &stages.back();
      outputs.push_back(last ? buffer.take(rows_) : buffer.copy(rows_));
    }
  }
  queue_.run(rows_);
  require(outputs.size() == wanted.size(), "taps follow the order of the stages that are run");
  return outputs;
}

}  // namespace outrider
