#include "product.h"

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

void Multiplier::run(int rows, Rows in, const Matrix& matrix, Rows out, bool accumulate) {
  const MatrixShape& shape = matrix.shape;
  const size_t blocks = shape.blocks();
  const std::vector<RowGroup> groups = group_rows(rows);
  if (activations_.size() < rows * blocks) activations_.resize(rows * blocks);
  each_row(pool_, rows, shape.inputs, [&](int row) {
    const RowGroup group = *std::partition_point(
        groups.begin(), groups.end(), [&](RowGroup g) { return g.first + g.size <= row; });
    kernels_.quantize(in[row], shape.blocks(),
                      &activations_[group.first * blocks + (row - group.first)], group.size);
  });

  const auto kernel = shape.format == Format::q8 ? kernels_.multiply_q8 : kernels_.multiply_q4;
  // An odd number of tiles keeps the stripes from falling on the same cache sets.
  const int stripe = std::min(shape.tiles(), (shape.tiles() + kStripes - 1) / kStripes | 1);
  const int share = int(std::max<size_t>(1, kTaskBytes / kStripes / shape.tile_bytes()));
  pool_.run((stripe + share - 1) / share, [&](int task, int) {
    kernel({
        .weights = matrix.data.get(),
        .activations = activations_.data(),
        .groups = groups.data(),
        .out = out.values,
        .tiles = shape.tiles(),
        .blocks = shape.blocks(),
        .group_count = int(groups.size()),
        .out_stride = int(out.stride),
        .first = task * share,
        .end = std::min(stripe, (task + 1) * share),
        .stripe = stripe,
        .accumulate = accumulate,
    });
  });
}

}  // namespace outrider
