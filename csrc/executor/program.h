// A model as a list of operations. Python lists them once, and `run` performs them all.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "executor/buffer.h"
#include "ops/attention.h"
#include "ops/experts.h"
#include "ops/recurrence.h"

namespace outrider {

struct Input {
  int buffer;
  const float* values;  // (rows, width)
  size_t rows, width;
};

using Tap = std::pair<int, int>;  // a stage, and the buffer to return as it is after that stage

// Operations read and write buffers, named by number, that hold a vector for each row of the pass.
// Every shape is checked as an operation is added. They are listed in stages, such as layers, and a
// pass may run any of those.
class Program {
 public:
  // Attention layers keep their keys and values in `tables`, one for each kind of layer.
  Program(const Kernels& kernels, std::shared_ptr<Pool> pool, std::vector<PageShape> tables,
          int heads, const std::optional<RecurrentShape>& recurrent = {});

  int buffer(int width);
  int stage();          // begins the next one; the first is 0
  void end_prologue();  // from now on, what has been listed so far runs first in every pass

  void embed(const Matrix& table, int out);
  void place_images(float factor, int out);  // overwrites their rows with their scaled vectors
  void add_positions(const Matrix& table, int out);  // past the table's end, its last row
  void rms_norm(int in, std::vector<float> weight, float epsilon, int out);
  void layer_norm(int in, std::vector<float> weight, float epsilon, int out);
  void multiply(int in, const Stack& matrices, int out, bool accumulate);
  void add(int in, int out);
  void times(int in, int out);
  // Multiplies `out` by sigmoids. If the gates are fewer, each covers as many neighbouring columns.
  void times_sigmoid(int gates, int out);
  void gather_columns(int in, const std::vector<int>& columns, int out);
  void scale(int buffer, float factor);
  void soft_cap(int buffer, float cap);
  void add_bias(std::vector<float> bias, int out);
  // Normalises each of the first heads on its own. `weight` covers as many as there are to do.
  void rms_norm_heads(int buffer, int head_size, std::vector<float> weight, float epsilon);
  // Layers are counted within their table. `qkv` may hold only queries: see AttentionLayer.
  void attend(int qkv, int layer, const AttentionRule& rule, int out, int table,
              std::vector<float> sinks);
  void store_keys(int kv, int layer, const AttentionRule& rule, int table);  // and values
  // Adds up each row and those before it in its segment. Tap t of the row t places back has the
  // weights `base[t]` (taps, width), plus the row's own `deltas` (taps, groups of columns).
  void convolve_rows(int in, int deltas, std::vector<float> base, int out);
  // Here layers are counted among the recurrent ones. See TreeRecurrence for the arguments.
  void convolve(int in, int layer, std::vector<float> weights, int out);
  void delta_rule(int qkv, int gates, int layer, DecayRule rule, int out);
  void silu(int buffer);
  void gelu(int buffer);
  void swiglu(int gate_and_up, int out);
  void geglu(int gate_and_up, int out);
  void mix(int in, int router_logits, Mixture mixture, int out, bool accumulate);
  // From here on, only the rows whose results were asked for go on, and only in these buffers.
  // It does nothing if an earlier stage of the pass has done it, or if a tap is yet to come before
  // the last stage.
  void keep_output_rows(std::vector<int> buffers);

  std::vector<Output> run(const std::vector<Segment>& segments, const std::vector<int>& stages,
                          const std::vector<Input>& given, const std::vector<Tap>& wanted);

 private:
  using Operation = std::function<void(Batch&)>;
  // It makes `size` columns of y from column `first` on. Both pointers are to that column.
  using RowFunction = std::function<void(const float* x, float* y, int first, int size)>;

  Buffer& at(int buffer) const;
  void need_every_row() const;
  TreeAttention& attention_of(int table, int layer);
  TreeRecurrence& recurrence(int layer);
  void activate(decltype(Kernels::gelu) kernel, int buffer);
  void gate(decltype(Kernels::swiglu) kernel, int gate_and_up, int out);
  void row_by_row(int in, int out, bool divisible, RowFunction work);
  void norm(decltype(Kernels::rms_norm) kernel, int in, std::vector<float> weight, float epsilon,
            int out);

  const Kernels& kernels_;
  std::shared_ptr<Pool> pool_;
  std::vector<PageShape> tables_;
  std::vector<TreeAttention> attentions_;  // by table
  std::optional<TreeRecurrence> recurrence_;
  RowQueue queue_;
  Multiplier multiplier_;
  Mixer mixer_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<Buffer>> buffers_;
  std::deque<Striped> next_weights_;  // for each product, those of the one that is listed after it
  std::vector<Operation> prologue_;
  std::vector<std::vector<Operation>> stages_{1};

  // The state of the pass that is running.
  int rows_ = 0;
  bool may_narrow_ = false;
  bool narrowed_ = false;  // whether only the output rows are left
};

}  // namespace outrider
