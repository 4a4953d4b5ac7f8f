#include "ops/product.h"

#include <algorithm>

namespace outrider {
namespace {

constexpr int kTasksPerThread = 8;   // so that the threads end together
constexpr int kFewestTaskRows = 48;  // of a task, if there are more: enough to repay the unpacking

int divided_up(int count, int size) { return (count + size - 1) / size; }

}  // namespace

// Large tasks read the least memory, so they are halved only while they are too few.
Multiplier::TaskShape Multiplier::task_shape(int tiles, int rows) const {
  const int threads = pool_.size();
  TaskShape shape{kPanelTiles, divided_up(rows, divided_up(rows, kPanelRows))};
  const auto tasks = [&] { return divided_up(tiles, shape.tiles) * divided_up(rows, shape.rows); };
  const auto too_few = [&] { return threads > 1 && tasks() < threads * kTasksPerThread; };
  if (too_few()) shape.tiles = 2;
  while (too_few() && shape.rows >= 2 * kFewestTaskRows) shape.rows = divided_up(shape.rows, 2);
  if (tasks() < threads) shape.tiles = 1;  // only then, as wide kernels take two tiles at once
  return shape;
}

Striped Multiplier::reading_of(const Matrix& matrix) const {
  return {matrix.data.get(), matrix.shape.bytes(), task_shape(matrix.shape.tiles(), 1).tiles};
}

Product Multiplier::part_of(const Whole& whole, int task) {
  auto [p, shape, first_task, row_groups] = whole;
  const int first_tile = (task - first_task) / row_groups;
  const int first_row = (task - first_task) % row_groups * shape.rows;
  p.weights += first_tile * p.tile_bytes;
  p.tiles = divided_up(p.tiles - first_tile, p.tile_step);
  const int last_tile = first_tile + (p.tiles - 1) * p.tile_step;
  p.outputs = (p.tiles - 1) * kTile + std::min(kTile, p.outputs - last_tile * kTile);
  p.rows = std::min(shape.rows, p.rows - first_row);
  if (p.activations) p.activations += first_row;
  p.in += first_row * p.in_stride;
  p.out += first_row * p.out_stride + first_tile * kTile;
  return p;
}

const Activations* Multiplier::queue_quantizing(RowQueue& queue, int rows, Rows in,
                                                const MatrixShape& shape) {
  if (shape.has_floats()) return nullptr;
  const Coding coding = shape.coding();
  auto input = std::find_if(inputs_.begin(), inputs_.end(),
                            [&](const Quantized& each) { return each.coding == coding; });
  if (input == inputs_.end()) input = inputs_.insert(input, {coding, {}, false});
  if (input->wanted) return input->activations.data();

  input->wanted = true;
  const size_t size = size_t(divided_up(shape.inputs, kSuperblock)) * rows + kRowPadding;
  if (input->activations.size() < size) input->activations.resize(size);
  Activations* out = input->activations.data();
  queue.add({shape.inputs, true, [=, this](int row, int first, int end) {
               for (int at = first; at < end; at += kSuperblock) {
                 kernels_.quantize(in[row] + at, std::min(kParts, divided_up(end - at, kBlock)),
                                   coding, out[size_t(at / kSuperblock) * rows + row]);
               }
             }});
  return out;
}

void Multiplier::add_products(RowQueue& before, int rows, Rows in, RowGroup group, Rows out,
                              bool accumulate) {
  for (const auto& [shape, data] : *group.stack) {
    const Activations* activations = queue_quantizing(before, rows, in, shape);
    wholes_.emplace_back().product = {
        .format = shape.format,
        .weights = data.get(),
        .tile_bytes = shape.tile_bytes(),
        .tile_step = 1,
        .tiles = shape.tiles(),
        .outputs = shape.outputs,
        .blocks = shape.blocks(),
        .rows = group.count,
        .activations = activations ? activations + group.first : nullptr,
        .in = in[group.first],
        .out = out[group.first],
        .activation_stride = size_t(rows),
        .in_stride = in.stride,
        .out_stride = out.stride,
        .accumulate = accumulate,
    };
    out.values += shape.outputs;
  }
}

void Multiplier::run(RowQueue& before, int rows, Rows in, const Stack& stack, Rows out,
                     bool accumulate, Striped next) {
  const RowGroup all{&stack, 0, rows};
  run(before, rows, in, {&all, 1}, out, accumulate, next);
}

void Multiplier::run(RowQueue& before, int rows, Rows in, std::span<const RowGroup> groups,
                     Rows out, bool accumulate, Striped next) {
  for (Quantized& input : inputs_) input.wanted = false;
  wholes_.clear();
  for (const RowGroup& group : groups) add_products(before, rows, in, group, out, accumulate);
  before.run(rows);

  int tiles = 0, tasks = 0;
  for (const Whole& whole : wholes_) tiles += whole.product.tiles;
  for (auto& [product, shape, first_task, row_groups] : wholes_) {
    shape = task_shape(tiles, product.rows);
    first_task = tasks;
    product.tile_step = divided_up(product.tiles, shape.tiles);
    row_groups = divided_up(product.rows, shape.rows);
    tasks += product.tile_step * row_groups;
  }
  pool_.expect(next);
  pool_.run(tasks, [&](int task, int) {
    const auto begun = [task](const Whole& whole) { return whole.first_task <= task; };
    kernels_.multiply(
        part_of(std::partition_point(wholes_.begin(), wholes_.end(), begun)[-1], task));
  });
}

}  // namespace outrider
