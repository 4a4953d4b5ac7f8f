#include "ops/product.h"

#include <algorithm>

namespace outrider {
namespace {

constexpr int kTasksPerThread = 8;   // so that the threads end together
constexpr int kFewestTaskRows = 48;  // of a task, if there are more: enough to repay the unpacking

int divided_up(int64_t count, int size) { return int((count + size - 1) / size); }

// A task is one panel of a matrix, times some of the rows.
struct TaskShape {
  int tiles, rows;
};

// Large tasks read the least memory, so they are halved only while they are too few.
TaskShape task_shape(int tiles, int rows, int threads) {
  TaskShape shape{kPanelTiles, divided_up(rows, divided_up(rows, kPanelRows))};
  const auto too_few = [&] {
    const int tasks = divided_up(tiles, shape.tiles) * divided_up(rows, shape.rows);
    return threads > 1 && tasks < threads * kTasksPerThread;
  };
  if (too_few()) shape.tiles /= 2;  // the kernels take at least two tiles at once
  while (too_few() && shape.rows >= 2 * kFewestTaskRows) shape.rows = divided_up(shape.rows, 2);
  return shape;
}

// Cuts one task out of the product with a whole matrix.
Product part_of(Product p, TaskShape shape, int panel, int first_row) {
  const int first_tile = panel * shape.tiles;
  p.weights += first_tile * p.tile_bytes;
  p.tiles = std::min(shape.tiles, p.tiles - first_tile);
  p.outputs = std::min(shape.tiles * kTile, p.outputs - first_tile * kTile);
  p.rows = std::min(shape.rows, p.rows - first_row);
  if (p.activations) p.activations += first_row;
  p.in += first_row * p.in_stride;
  p.out += first_row * p.out_stride + first_tile * kTile;
  return p;
}

}  // namespace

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

void Multiplier::run(RowQueue& before, int rows, Rows in, const Stack& stack, Rows out,
                     bool accumulate) {
  for (Quantized& input : inputs_) input.wanted = false;
  products_.clear();
  int tiles = 0;
  for (const auto& [shape, data] : stack) {
    products_.push_back({
        .format = shape.format,
        .weights = data.get(),
        .tile_bytes = shape.tile_bytes(),
        .tiles = shape.tiles(),
        .outputs = shape.outputs,
        .blocks = shape.blocks(),
        .rows = rows,
        .activations = queue_quantizing(before, rows, in, shape),
        .in = in.values,
        .out = out.values,
        .activation_stride = size_t(rows),
        .in_stride = in.stride,
        .out_stride = out.stride,
        .accumulate = accumulate,
    });
    out.values += shape.outputs;
    tiles += shape.tiles();
  }
  before.run(rows);

  const TaskShape shape = task_shape(tiles, rows, pool_.size());
  const int row_groups = divided_up(rows, shape.rows);
  const auto panels_of = [&](const Product& p) { return divided_up(p.tiles, shape.tiles); };
  int panels = 0;
  for (const Product& whole : products_) panels += panels_of(whole);
  pool_.run(panels * row_groups, [&](int task, int) {
    int panel = task / row_groups;
    const Product* whole = products_.data();
    for (; panel >= panels_of(*whole); ++whole) panel -= panels_of(*whole);
    kernels_.multiply(part_of(*whole, shape, panel, task % row_groups * shape.rows));
  });
}

}  // namespace outrider
