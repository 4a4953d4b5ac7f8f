#include "ops/product.h"

#include <algorithm>

namespace outrider {
namespace {

constexpr size_t kTaskBytes = 64 << 10;  // of weights: small enough for threads to end together
constexpr int kWorthSharing = 16 << 10;  // floats, below which one thread is faster than several

}  // namespace

void each_row(Pool& pool, int rows, int width, const std::function<void(int row)>& work) {
  if (int64_t(rows) * width >= kWorthSharing) {
    return pool.run(rows, [&](int row, int) { work(row); });
  }
  for (int row = 0; row < rows; ++row) work(row);
}

void Multiplier::run(int rows, Rows in, const Stack& stack, Rows out, bool accumulate) {
  for (const Matrix& matrix : stack) {
    run(rows, in, matrix, out, accumulate);
    out.values += matrix.shape.outputs;
  }
}

void Multiplier::run(int rows, Rows in, const Matrix& matrix, Rows out, bool accumulate) {
  const MatrixShape& shape = matrix.shape;
  const size_t blocks = shape.blocks();
  const std::vector<RowGroup> groups = group_rows(rows, kernels_.rows_at_once);
  if (activations_.size() < rows * blocks) activations_.resize(rows * blocks);
  const Coding coding = shape.coding();
  each_row(pool_, shape.has_floats() ? 0 : rows, shape.inputs, [&](int row) {
    const RowGroup group = *std::partition_point(
        groups.begin(), groups.end(), [&](RowGroup g) { return g.first + g.size <= row; });
    kernels_.quantize(in[row], shape.blocks(), coding,
                      &activations_[group.first * blocks + (row - group.first)], group.size);
  });

  // An odd number of tiles keeps the stripes from falling on the same cache sets.
  const int stripe = std::min(shape.tiles(), (shape.tiles() + kStripes - 1) / kStripes | 1);
  const int share = int(std::max<size_t>(1, kTaskBytes / kStripes / shape.tile_bytes()));
  pool_.run((stripe + share - 1) / share, [&](int task, int) {
    kernels_.multiply({
        .format = shape.format,
        .weights = matrix.data.get(),
        .activations = activations_.data(),
        .in = in.values,
        .groups = groups.data(),
        .out = out.values,
        .tiles = shape.tiles(),
        .blocks = shape.blocks(),
        .group_count = int(groups.size()),
        .in_stride = int(in.stride),
        .out_stride = int(out.stride),
        .first = task * share,
        .end = std::min(stripe, (task + 1) * share),
        .stripe = stripe,
        .accumulate = accumulate,
    });
  });
}

}  // namespace outrider
