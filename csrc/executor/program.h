// A model as a list of operations. Python lists them once, and `run` performs them all.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "executor/buffer.h"
#include "ops/attention.h"
#include "ops/experts.h"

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
  // `tables` gives each layer's page table, counted from 0. If it is empty, all share one.
  Program(const Kernels& kernels, std::shared_ptr<Pool> pool, const PageShape& shape, int heads,
          std::vector<int> tables = {});

  int buffer(int width);
  int stage();  // begins the next one; the first is 0

  void embed(const Matrix& table, int out);
  void add_positions(const Matrix& table, int out);  // past the table's end, its last row
  void rms_norm(int in, std::vector<float> weight, float epsilon, int out);
  void layer_norm(int in, std::vector<float> weight, float epsilon, int out);
  void multiply(int in, const Stack& matrices, int out, bool accumulate);
  void add(int in, int out);
  void scale(int buffer, float factor);
  void soft_cap(int buffer, float cap);
  void add_bias(std::vector<float> bias, int out);
  // Normalises each of the first heads on its own. `weight` covers as many as there are to do.
  void rms_norm_heads(int qkv, std::vector<float> weight, float epsilon);
  void attend(int qkv, int layer, const AttentionRule& rule, int out);
  void gelu(int buffer);
  void swiglu(int gate_and_up, int out);
  void geglu(int gate_and_up, int out);
  void mix(int in, int router_logits, Mixture mixture, int out);  // adds to `out`
  // From here on, only the rows whose results were asked for go on, and only in these buffers.
  // It does nothing if an earlier stage of the pass has done it.
  void keep_output_rows(std::vector<int> buffers);

  std::vector<Output> run(const std::vector<Segment>& segments, const std::vector<int>& stages,
                          const std::vector<Input>& given, const std::vector<Tap>& wanted);

 private:
  using Operation = std::function<void(const Batch&)>;
  // It makes `size` columns of y from column `first` on. Both pointers are to that column.
  using RowFunction = std::function<void(const float* x, float* y, int first, int size)>;

  Buffer& at(int buffer) const;
  void need_every_row() const;
  void gate(decltype(Kernels::swiglu) kernel, int gate_and_up, int out);
  void row_by_row(int in, int out, bool divisible, RowFunction work);
  void norm(decltype(Kernels::rms_norm) kernel, int in, std::vector<float> weight, float epsilon,
            int out);

  const Kernels& kernels_;
  std::shared_ptr<Pool> pool_;
  TreeAttention attention_;
  RowQueue queue_;
  Multiplier multiplier_;
  Mixer mixer_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<Buffer>> buffers_;
  std::vector<std::vector<Operation>> stages_{1};

  // The state of the pass that is running.
  int rows_ = 0;
  bool narrowed_ = false;  // whether only the output rows are left
};

}  // namespace outrider
