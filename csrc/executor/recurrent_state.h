// What the recurrent layers of a model keep of one sequence.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "executor/buffer.h"
#include "kernels/kernels.h"

namespace outrider {

constexpr int kMostTaps = 32;

// Each layer has a short convolution. If there are value heads, Gated DeltaNet follows it, and the
// channels are that one's queries, keys and values.
struct RecurrentShape {
  int layers, channels, taps;
  int key_heads, value_heads, key_size, value_size;
  bool tiled;  // whether value heads take the key heads in turn, as in GGUF, and not in groups

  RecurrentShape(int layers, int channels, int taps, int key_heads, int value_heads, int key_size,
                 int value_size, bool tiled);
  bool operator==(const RecurrentShape&) const = default;

  int key_width() const { return key_heads * key_size; }
  int value_width() const { return value_heads * value_size; }
  int strips() const { return value_width() / kStripWidth; }  // in a layer
  int strip_floats() const { return key_size * kStripWidth; }
  int head_of(int strip) const { return strip * kStripWidth / value_size; }
  int key_head_of(int strip) const {
    return tiled ? head_of(strip) % key_heads : head_of(strip) / (value_heads / key_heads);
  }
  size_t history_floats() const { return size_t(taps - 1) * channels; }
  size_t layer_floats() const { return history_floats() + size_t(strips()) * strip_floats(); }
  size_t record_floats() const {
    return size_t(channels) + key_width() + value_width() + value_heads;
  }
  size_t bytes() const { return layers * layer_floats() * sizeof(float); }
  size_t record_bytes() const { return layers * record_floats() * sizeof(float); }  // of one node
};

// What one node of a tree would change in one layer. It is far smaller than the state.
struct Record {
  float* input;    // (channels): the convolution's
  float* keys;     // (key_width)
  float* updates;  // (value_width)
  float* decays;   // (value_heads)
};

// The state after the committed tokens, and a record for each node of the tree that follows them.
// Verifying a tree leaves the state as it is, and `commit` replays the accepted nodes' records.
class RecurrentState {
 public:
  explicit RecurrentState(const RecurrentShape& shape);

  const RecurrentShape& shape() const { return shape_; }
  float* data() const { return values_.data(); }
  void copy_from(const RecurrentState& other);  // the records are not copied

  // Records come and go, so whoever uses them holds a claim. A second claim is refused.
  using Claim = std::unique_ptr<std::atomic_flag, void (*)(std::atomic_flag*)>;
  Claim claim();

  const float* earlier_input(int layer, int back) const;  // 0 is the latest
  void append_input(int layer, const float* input);
  float* strip(int layer, int number) const;

  void reserve_records(size_t count);
  void free_records();
  Record record(size_t number, int layer) const;
  DeltaChange change(size_t number, int layer, int strip) const;

  void commit(const std::vector<int>& records, const Kernels& kernels, Pool& pool);

 private:
  float* history(int layer) const { return values_.data() + layer * shape_.layer_floats(); }

  RecurrentShape shape_;
  ZeroedFloats values_;  // for each layer: its latest inputs, the oldest first, and then its strips
  std::vector<ZeroedFloats> records_;
  std::atomic_flag claimed_;
};

}  // namespace outrider
