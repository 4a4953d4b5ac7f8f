#include "executor/recurrent_state.h"

#include <algorithm>

#include "require.h"

namespace outrider {

RecurrentShape::RecurrentShape(int layers, int channels, int taps, int key_heads, int value_heads,
                               int key_size, int value_size, bool tiled)
    : layers(layers),
      channels(channels),
      taps(taps),
      key_heads(key_heads),
      value_heads(value_heads),
      key_size(key_size),
      value_size(value_size),
      tiled(tiled) {
  const auto within = [](int value, int low, int high) { return low <= value && value <= high; };
  require(within(layers, 1, 1024) && within(taps, 2, kMostTaps) && within(channels, 8, 1 << 22) &&
              channels % 8 == 0,
          "a convolution's shape is out of range");
  if (!key_heads && !value_heads && !key_size && !value_size) return;
  require(
      within(key_heads, 1, 1024) && within(value_heads, 1, 1024) && value_heads % key_heads == 0,
      "the value heads are a multiple of the key heads, up to 1024");
  require(within(key_size, 1, kLargestHead) && key_size % 8 == 0 &&
              within(value_size, 1, kLargestHead) && value_size % kStripWidth == 0,
          "a key's size is a multiple of 8 and a value's of 16, up to 1024");
  require(channels == 2 * key_width() + value_width(),
          "the channels are the queries, keys and values");
}

RecurrentState::RecurrentState(const RecurrentShape& shape)
    : shape_(shape), values_(shape.layers * shape.layer_floats()) {}

void RecurrentState::copy_from(const RecurrentState& other) {
  require(shape_ == other.shape_ && this != &other, "states differ in shape, or are the same one");
  std::copy_n(other.values_.data(), values_.size(), values_.data());
}

RecurrentState::Claim RecurrentState::claim() {
  require(!claimed_.test_and_set(), "a recurrent state is in use");
  return {&claimed_, [](std::atomic_flag* claimed) { claimed->clear(); }};
}

void RecurrentState::free_records() {
  const Claim own = claim();
  records_.clear();
}

const float* RecurrentState::earlier_input(int layer, int back) const {
  return history(layer) + size_t(shape_.taps - 2 - back) * shape_.channels;
}

void RecurrentState::append_input(int layer, const float* input) {
  float* inputs = history(layer);
  float* latest = std::copy(inputs + shape_.channels, inputs + shape_.history_floats(), inputs);
  std::copy_n(input, shape_.channels, latest);
}

float* RecurrentState::strip(int layer, int number) const {
  return history(layer) + shape_.history_floats() + size_t(number) * shape_.strip_floats();
}

void RecurrentState::reserve_records(size_t count) {
  while (records_.size() < count) records_.emplace_back(shape_.layers * shape_.record_floats());
}

Record RecurrentState::record(size_t number, int layer) const {
  float* input = records_[number].data() + layer * shape_.record_floats();
  float *keys = input + shape_.channels, *updates = keys + shape_.key_width();
  return {input, keys, updates, updates + shape_.value_width()};
}

DeltaChange RecurrentState::change(size_t number, int layer, int strip) const {
  const Record own = record(number, layer);
  return {own.keys + shape_.key_head_of(strip) * shape_.key_size, own.updates + strip * kStripWidth,
          own.decays[shape_.head_of(strip)], shape_.key_size};
}

void RecurrentState::commit(const std::vector<int>& records, const Kernels& kernels, Pool& pool) {
  const Claim own = claim();
  for (int number : records)
    require(number >= 0 && size_t(number) < records_.size(), "no such node");
  if (records.empty()) return;
  const int heads = std::max(shape_.value_heads, 1), strips = shape_.strips() / heads;
  pool.run(shape_.layers * heads, [&](int task, int) {
    const int layer = task / heads, head = task % heads;
    if (head == 0) {
      for (int number : records) append_input(layer, record(number, layer).input);
    }
    for (int s = head * strips; s < (head + 1) * strips; ++s) {
      for (int number : records) kernels.delta_replay(change(number, layer, s), strip(layer, s));
    }
  });
}

}  // namespace outrider
