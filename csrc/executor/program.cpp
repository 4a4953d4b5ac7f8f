#include "executor/program.h"

#include <algorithm>
#include <utility>

#include "require.h"

namespace outrider {

Program::Program(const Kernels& kernels, std::shared_ptr<Pool> pool, std::vector<PageShape> tables,
                 int heads, const std::optional<RecurrentShape>& recurrent)
    : kernels_(kernels),
      pool_(std::move(pool)),
      tables_(std::move(tables)),
      queue_(*pool_),
      multiplier_(kernels, *pool_),
      mixer_(kernels, *pool_) {
  for (const PageShape& shape : tables_) {
    attentions_.emplace_back(kernels, *pool_, shape, heads, int(attentions_.size()));
  }
  if (recurrent) recurrence_.emplace(kernels, *pool_, *recurrent);
}

void Program::end_prologue() {
  std::lock_guard lock(mutex_);
  for (std::vector<Operation>& stage : stages_) {
    for (Operation& operation : std::exchange(stage, {})) prologue_.push_back(std::move(operation));
  }
}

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

void Program::place_images(float factor, int out) {
  std::lock_guard lock(mutex_);
  stages_.back().push_back([this, factor, &out = at(out)](const Batch& batch) {
    need_every_row();
    bool has_images = false;
    for (const Row& row : batch.rows) {
      if (!row.image) continue;
      require(row.image->vector.size() == size_t(out.width()), "an image has the wrong width");
      has_images = true;
    }
    if (!has_images) return;
    queue_.add({out.width(), false, [&, factor, y = out.rows(rows_)](int row, int, int) {
                  const ImageRow* image = batch.rows[row].image;
                  for (int i = 0; image && i < out.width(); ++i)
                    y[row][i] = image->vector[i] * factor;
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

void Program::rms_norm_heads(int buffer, int size, std::vector<float> weight, float epsilon) {
  std::lock_guard lock(mutex_);
  require(size > 0 && size % 8 == 0 && weight.size() <= size_t(at(buffer).width()) &&
              weight.size() % size == 0,
          "rms_norm_heads: widths differ");
  row_by_row(buffer, buffer, false, [=, this](const float* x, float* y, int, int) {
    for (size_t i = 0; i < weight.size(); i += size) {
      kernels_.rms_norm(x + i, &weight[i], size, epsilon, y + i);
    }
  });
}

void Program::multiply(int in, const Stack& matrices, int out, bool accumulate) {
  std::lock_guard lock(mutex_);
  check_stack(matrices, at(out).width(), at(in).width());
  for (const Matrix& matrix : matrices) pool_->place(multiplier_.reading_of(matrix));
  if (!next_weights_.empty() && matrices.size() == 1) {
    next_weights_.back() = multiplier_.reading_of(matrices[0]);
  }
  const Striped* next = &next_weights_.emplace_back();
  stages_.back().push_back([=, this, &in = at(in), &out = at(out)](const Batch&) {
    multiplier_.run(queue_, rows_, in.rows(rows_), matrices, out.rows(rows_), accumulate, *next);
  });
}

void Program::mix(int in, int router_logits, Mixture mixture, int out, bool accumulate) {
  std::lock_guard lock(mutex_);
  mixture.check(at(in).width());
  require(at(out).width() == at(in).width() &&
              size_t(at(router_logits).width()) == mixture.experts.size(),
          "mix: widths differ");
  stages_.back().push_back([=, this](const Batch&) {
    const auto rows = [&](int buffer) { return at(buffer).rows(rows_); };
    mixer_.run(queue_, mixture, rows_, rows(in), rows(router_logits), rows(out), accumulate);
  });
}

void Program::add(int in, int out) {
  std::lock_guard lock(mutex_);
  require(at(in).width() == at(out).width(), "add: widths differ");
  row_by_row(in, out, true, [](const float* x, float* y, int, int size) {
    for (int i = 0; i < size; ++i) y[i] += x[i];
  });
}

void Program::times(int in, int out) {
  std::lock_guard lock(mutex_);
  require(at(in).width() == at(out).width(), "times: widths differ");
  row_by_row(in, out, true, [](const float* x, float* y, int, int size) {
    for (int i = 0; i < size; ++i) y[i] *= x[i];
  });
}

void Program::times_sigmoid(int gates, int out) {
  std::lock_guard lock(mutex_);
  const int count = at(gates).width(), covered = at(out).width() / count;
  require(at(out).width() % count == 0, "times_sigmoid: widths differ");
  row_by_row(gates, out, false, [=, this](const float* x, float* y, int, int) {
    for (int first = 0; first < count; first += kBlock) {
      float factors[kBlock];
      kernels_.sigmoid(x + first, kBlock, factors);
      for (int gate = 0; gate < std::min(kBlock, count - first); ++gate) {
        for (int i = 0; i < covered; ++i) *y++ *= factors[gate];
      }
    }
  });
}

void Program::gather_columns(int in, const std::vector<int>& columns, int out) {
  std::lock_guard lock(mutex_);
  require(in != out && columns.size() == size_t(at(out).width()), "gather_columns: widths differ");
  std::vector<std::pair<int, int>> runs;  // of neighbouring columns: the first, and the end
  for (int column : columns) {
    require(column >= 0 && column < at(in).width(), "no such column");
    if (runs.empty() || runs.back().second != column) runs.emplace_back(column, column);
    ++runs.back().second;
  }
  row_by_row(in, out, false, [runs](const float* x, float* y, int, int) {
    for (const auto& [first, end] : runs) y = std::copy(x + first, x + end, y);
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

TreeAttention& Program::attention_of(int table, int layer) {
  require(
      table >= 0 && size_t(table) < tables_.size() && layer >= 0 && layer < tables_[table].layers,
      "no such layer");
  return attentions_[table];
}

void Program::attend(int qkv, int layer, const AttentionRule& rule, int out, int table,
                     std::vector<float> sinks) {
  std::lock_guard lock(mutex_);
  TreeAttention& attention = attention_of(table, layer);
  const int queries = attention.query_width();
  const bool stores = at(qkv).width() == queries + attention.kv_width();
  require((stores || at(qkv).width() == queries) && at(out).width() == queries,
          "attend: widths differ");
  require(sinks.empty() || sinks.size() == size_t(queries / tables_[table].head_size),
          "a sink for each head");
  const AttentionLayer own{layer, attention.add_rule(rule), true, stores, std::move(sinks)};
  stages_.back().push_back(
      [own, this, &attention, &qkv = at(qkv), &out = at(out)](const Batch& batch) {
        if (own.stores) need_every_row();
        attention.run(queue_, batch, own, qkv.rows(rows_), out.rows(rows_));
      });
}

void Program::store_keys(int kv, int layer, const AttentionRule& rule, int table) {
  std::lock_guard lock(mutex_);
  TreeAttention& attention = attention_of(table, layer);
  require(at(kv).width() == attention.kv_width(), "store_keys: widths differ");
  const AttentionLayer own{layer, attention.add_rule(rule), false, true, {}};
  stages_.back().push_back([own, this, &attention, &kv = at(kv)](const Batch& batch) {
    need_every_row();
    attention.run(queue_, batch, own, kv.rows(rows_), {});
  });
}

void Program::convolve_rows(int in, int deltas, std::vector<float> base, int out) {
  std::lock_guard lock(mutex_);
  const int width = at(in).width(), taps = int(base.size() / width);
  require(in != out && deltas != out && at(out).width() == width && taps > 0 &&
              base.size() % width == 0 && at(deltas).width() % taps == 0 &&
              width % (at(deltas).width() / taps) == 0,
          "convolve_rows: widths differ");
  const int groups = at(deltas).width() / taps, size = width / groups;
  stages_.back().push_back([=, this](const Batch& batch) {
    need_every_row();
    queue_.run(rows_);
    const Rows x = at(in).rows(rows_), own = at(deltas).rows(rows_), y = at(out).rows(rows_);
    pool_->run(rows_, [&](int row, int) {
      std::fill_n(y[row], width, 0);
      for (int tap = 0; tap < std::min(taps, row + 1); ++tap) {
        if (batch.rows[row - tap].segment != batch.rows[row].segment) break;
        for (int group = 0; group < groups; ++group) {
          const float delta = own[row][tap * groups + group];
          for (int i = group * size; i < (group + 1) * size; ++i) {
            y[row][i] += (base[tap * width + i] + delta) * x[row - tap][i];
          }
        }
      }
    });
  });
}

TreeRecurrence& Program::recurrence(int layer) {
  require(recurrence_ && layer >= 0 && layer < recurrence_->shape().layers, "no such layer");
  return *recurrence_;
}

void Program::convolve(int in, int layer, std::vector<float> weights, int out) {
  std::lock_guard lock(mutex_);
  const RecurrentShape& shape = recurrence(layer).shape();
  require(in != out && at(in).width() == shape.channels && at(out).width() == shape.channels &&
              weights.size() == size_t(shape.taps) * shape.channels,
          "convolve: widths differ");
  stages_.back().push_back([=, this, &in = at(in), &out = at(out)](const Batch& batch) {
    need_every_row();
    recurrence_->convolve(queue_, batch, layer, weights, in.rows(rows_), out.rows(rows_));
  });
}

void Program::delta_rule(int qkv, int gates, int layer, DecayRule rule, int out) {
  std::lock_guard lock(mutex_);
  const RecurrentShape& shape = recurrence(layer).shape();
  const size_t heads = shape.value_heads;
  require(at(qkv).width() == shape.channels && at(out).width() == shape.value_width() &&
              size_t(at(gates).width()) == 2 * heads && rule.log_rates.size() == heads &&
              rule.biases.size() == heads,
          "delta_rule: widths differ");
  stages_.back().push_back([=, this](const Batch& batch) {
    const auto rows = [&](int buffer) { return at(buffer).rows(rows_); };
    need_every_row();
    recurrence_->delta_rule(queue_, batch, layer, rule, rows(qkv), rows(gates), rows(out));
  });
}

void Program::gelu(int buffer) { activate(kernels_.gelu, buffer); }

void Program::silu(int buffer) { activate(kernels_.silu, buffer); }

void Program::activate(decltype(Kernels::gelu) kernel, int buffer) {
  std::lock_guard lock(mutex_);
  require(at(buffer).width() % 8 == 0, "an activation's width is a multiple of 8");
  row_by_row(buffer, buffer, true, [=](const float*, float* y, int, int size) { kernel(y, size); });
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
  stages_.back().push_back([this, buffers](Batch& batch) {
    if (!may_narrow_ || std::exchange(narrowed_, true)) return;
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
    batch.keep_output_rows();
    for (TreeAttention& attention : attentions_) attention.begin_pass();
  });
}

void Program::need_every_row() const {
  require(!narrowed_, "an operation needs every row, but only the output rows are left");
}

std::vector<Output> Program::run(const std::vector<Segment>& segments,
                                 const std::vector<int>& stages, const std::vector<Input>& given,
                                 const std::vector<Tap>& wanted) {
  std::lock_guard lock(mutex_);
  Batch batch(segments, tables_);
  for (int stage : stages) require(stage >= 0 && size_t(stage) < stages_.size(), "no such stage");
  for (TreeAttention& attention : attentions_) attention.begin_pass();
  if (recurrence_) recurrence_->begin_pass();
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
  may_narrow_ = false;
  for (const Operation& operation : prologue_) operation(batch);
  for (const int& stage : stages) {
    may_narrow_ = outputs.size() == wanted.size() || wanted[outputs.size()].first == stages.back();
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
