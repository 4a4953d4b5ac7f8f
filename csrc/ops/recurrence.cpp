#include "ops/recurrence.h"

#include <algorithm>

#include "require.h"
#include "scalar.h"

namespace outrider {
namespace {

float decay_of(float input, float log_rate, float bias) {
  const double x = double(input) + bias;
  const double softplus = x > 20 ? x : logarithm(1 + exponential(x));
  const double decay = exponential(-exponential(log_rate) * softplus);
  return decay < 1e-15 ? 0 : float(decay);  // which keeps the state clear of slow subnormals
}

}  // namespace

void TreeRecurrence::prepare(const Batch& batch) {
  if (!trees_.empty()) return;
  int row = 0, levels = 0;
  for (const Segment& segment : batch.segments) {
    require(segment.recurrent && segment.recurrent->shape() == shape_,
            "a recurrent state is missing, or belongs to another model");
    batch.claims.push_back(segment.recurrent->claim());
    segment.recurrent->reserve_records(segment.parents.size() - segment.settled);
    Tree& tree =
        trees_.emplace_back(Tree{&segment, std::vector<int>(segment.parents.size(), -1), {}});
    for (int node : segment.nodes) tree.rows[node] = row++;
    levels = std::max(levels, plan_walk(tree));
  }
  for (std::vector<float>& strips : scratch_) {
    strips.resize(std::max(strips.size(), size_t(levels) * shape_.strip_floats()));
  }
}

int TreeRecurrence::plan_walk(Tree& tree) const {
  const std::vector<int>& parents = tree.segment->parents;
  const int settled = tree.segment->settled;
  for (int node = 0; node < settled; ++node) {
    if (tree.rows[node] >= 0) tree.walk.push_back({node, kCommitted, kCommitted});
  }

  // Only the rows of this pass and their ancestors are visited.
  std::vector<std::vector<int>> children(parents.size());
  std::vector<Visit> stack;
  for (int node = int(parents.size()) - 1; node >= settled; --node) {
    if (tree.rows[node] < 0 && children[node].empty()) continue;
    if (parents[node] < settled) {
      stack.push_back({node, kCommitted, 0});
    } else {
      children[parents[node]].push_back(node);
    }
  }
  int levels = 0;
  while (!stack.empty()) {
    const Visit visit = tree.walk.emplace_back(stack.back());
    stack.pop_back();
    levels = std::max(levels, visit.to + 1);
    // The child that is pushed first is visited last, and so may overwrite its parent's strip.
    for (int child : children[visit.node]) {
      stack.push_back({child, visit.to, visit.to + (child != children[visit.node][0])});
    }
  }
  return levels;
}

// A node's inputs are its own, its ancestors', and then the committed tokens'.
void TreeRecurrence::find_inputs(const Tree& tree, int layer, int node, Rows in,
                                 const float** inputs) const {
  const Segment& segment = *tree.segment;
  for (int tap = shape_.taps - 1, back = 0; tap >= 0; --tap) {
    if (node < 0 || (node < segment.settled && tree.rows[node] < 0)) {
      inputs[tap] = segment.recurrent->earlier_input(layer, back++);
      continue;
    }
    inputs[tap] = tree.rows[node] >= 0
                      ? in[tree.rows[node]]
                      : segment.recurrent->record(node - segment.settled, layer).input;
    node = segment.parents[node];
  }
}

void TreeRecurrence::convolve(RowQueue& before, const Batch& batch, int layer,
                              std::span<const float> weights, Rows in, Rows out) {
  prepare(batch);
  const int rows = int(batch.rows.size());
  before.run(rows);  // as a row reads other rows
  const auto convolve_row = [&](int row, int first, int end) {
    const Tree& tree = trees_[batch.rows[row].segment];
    const Segment& segment = *tree.segment;
    const int node = batch.rows[row].slot - segment.committed;
    const float* inputs[kMostTaps];
    find_inputs(tree, layer, node, in, inputs);
    for (int tap = 0; tap < shape_.taps; ++tap) inputs[tap] += first;
    kernels_.convolve(inputs, &weights[first], shape_.channels, shape_.taps, end - first,
                      out[row] + first);
    if (node < segment.settled) return;
    float* recorded = segment.recurrent->record(node - segment.settled, layer).input;
    std::copy(in[row] + first, in[row] + end, recorded + first);
  };
  before.add({shape_.channels, true, convolve_row, shape_.taps});
  before.run(rows);

  for (const Tree& tree : trees_) {
    const int settled = tree.segment->settled;
    for (int node = std::max(0, settled + 1 - shape_.taps); node < settled; ++node) {
      if (tree.rows[node] >= 0) tree.segment->recurrent->append_input(layer, in[tree.rows[node]]);
    }
  }
}

void TreeRecurrence::delta_rule(RowQueue& before, const Batch& batch, int layer,
                                const DecayRule& rule, Rows qkv, Rows gates, Rows out) {
  prepare(batch);
  const int heads = shape_.value_heads, strips = shape_.strips();
  const auto open_gates = [&](int row, int, int) {
    float *betas = gates[row], *decays = betas + heads;
    for (int head = 0; head < heads; ++head) {
      betas[head] = float(1 / (1 + exponential(-betas[head])));
      decays[head] = decay_of(decays[head], rule.log_rates[head], rule.biases[head]);
    }
    const Segment& segment = batch.segments[batch.rows[row].segment];
    const int node = batch.rows[row].slot - segment.committed;
    if (node < segment.settled) return;
    const Record record = segment.recurrent->record(node - segment.settled, layer);
    std::copy_n(qkv[row] + shape_.key_width(), shape_.key_width(), record.keys);
    std::copy_n(decays, heads, record.decays);
  };
  before.add({shape_.key_width(), false, open_gates});
  before.run(int(batch.rows.size()));
  pool_.run(int(trees_.size()) * strips, [&](int task, int thread) {
    walk(trees_[task / strips], layer, task % strips, qkv, gates, out, scratch_[thread].data());
  });
}

void TreeRecurrence::walk(const Tree& tree, int layer, int strip, Rows qkv, Rows gates, Rows out,
                          float* levels) const {
  const RecurrentState& state = *tree.segment->recurrent;
  const int settled = tree.segment->settled, head = shape_.head_of(strip);
  const int column = strip * kStripWidth, key_start = shape_.key_head_of(strip) * shape_.key_size;
  const auto at = [&](int level) {
    return level == kCommitted ? state.strip(layer, strip)
                               : levels + size_t(level) * shape_.strip_floats();
  };
  for (const auto [node, from, to] : tree.walk) {
    const int row = tree.rows[node];
    if (row < 0) {
      if (from != to) std::copy_n(at(from), shape_.strip_floats(), at(to));
      kernels_.delta_replay(state.change(node - settled, layer, strip), at(to));
      continue;
    }
    const float *query = qkv[row] + key_start, *key = query + shape_.key_width();
    const float* value = qkv[row] + 2 * shape_.key_width() + column;
    const float beta = gates[row][head], decay = gates[row][shape_.value_heads + head];
    float unrecorded[kStripWidth];
    const DeltaChange change = node < settled ? DeltaChange{key, unrecorded, decay, shape_.key_size}
                                              : state.change(node - settled, layer, strip);
    kernels_.delta_step(change, at(from), query, value, beta, at(to), out[row] + column);
  }
}

}  // namespace outrider
