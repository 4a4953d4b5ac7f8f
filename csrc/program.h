// A model as a list of operations. Python lists them once, and `run` performs them all.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "attention.h"
#include "weights.h"

namespace outrider {

struct Output {
  std::vector<float> values;  // (rows, stride)
  size_t rows, width, stride;
};

// Operations read and write buffers, named by number, that hold a vector for each row of the pass.
// Every shape is checked as an operation is added.
class Program {
 public:
  Program(const Kernels& kernels, std::shared_ptr<Pool> pool, TreeAttention attention);

  int buffer(int width);

  void embed(const Matrix& table, int out);
  void add_positions(const Matrix& table, int out);  // past the table's end, its last row
  void rms_norm(int in, std::vector<float> weight, float epsilon, int out);
  void layer_norm(int in, std::vector<float> weight, float epsilon, int out);
  void multiply(int in, const Matrix& matrix, int out, bool accumulate);
  void add_bias(std::vector<float> bias, int out);
  void attend(int qkv, int layer, int out);
  void gelu(int buffer);
  void swiglu(int gate_and_up, int out);
  // From here on, only the rows whose results were asked for go on, and only in these buffers.
  void keep_output_rows(std::vector<int> buffers);

  Output run(const std::vector<Segment>& segments, int result);

 private:
  struct Buffer {
    int width;
    size_t stride;  // whole blocks, padded with zeros
    std::vector<float> values;
  };

  using Operation = std::function<void(const Batch&)>;

  Buffer& at(int buffer) const;
  float* rows_of(Buffer& buffer) const;
  void each_row(int width, const std::function<void(int row)>& work);
  void norm(decltype(Kernels::rms_norm) kernel, int in, std::vector<float> weight, float epsilon,
            int out);
  void run_product(Buffer& in, const Matrix& matrix, Buffer& out, bool accumulate);

  const Kernels& kernels_;
  std::shared_ptr<Pool> pool_;
  TreeAttention attention_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<Buffer>> buffers_;
  std::vector<Operation> operations_;
  bool narrowed_ = false;  // whether keep_output_rows has been listed

  // The state of the pass that is running.
  int rows_ = 0;
  std::vector<RowGroup> groups_;
  std::vector<ActivationBlock> activations_;
};

}  // namespace outrider
