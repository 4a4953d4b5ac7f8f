// The rows of one pass: the trees of several sequences, checked and laid out for attention.
#pragma once

#include <array>
#include <vector>

#include "executor/pages.h"
#include "executor/recurrent_state.h"

namespace outrider {

constexpr int kMostRows = 4096;

// A row that stands for a part of an image, and so starts from a vector in place of a token.
struct ImageRow {
  int row;        // in its segment
  int following;  // the rows after it that belong to the same image
  std::vector<float> vector;
};

using Offsets = std::array<int, 3>;  // from a row's position to its time, height and width

// One sequence's part of a pass. Its first `committed` slots hold one token per position. Node i of
// its tree is stored in slot `committed + i`, whatever its position.
struct Segment {
  std::vector<PageList> tables;  // one for each kind of layer
  int committed;
  std::vector<int> parents;  // per node: an earlier node, or -1 to follow the committed tokens
  std::vector<int> nodes;    // one per row; the other nodes were stored by earlier passes
  std::vector<int> tokens;   // one per row
  int outputs;               // how many of the last rows return a result
  std::shared_ptr<RecurrentState> recurrent;  // if the model has such layers
  // Leading nodes that are sure to be committed, as a prompt's are. All other nodes follow them.
  // They change the recurrent state in the pass that runs them, and have no records.
  int settled;
  std::vector<ImageRow> image_rows = {};
  std::vector<Offsets> offsets = {};  // for RoPE: one per row, or none if all are 0
};

struct Row {
  int token, segment, slot;
  int trunk;                // it sees slots [0, trunk)...
  std::vector<int> branch;  // ...and then these, of which its own is the last
  const ImageRow* image = nullptr;
  Offsets offsets = {};
  int position() const { return trunk + int(branch.size()) - 1; }
  int slot_of(int position) const { return position < trunk ? position : branch[position - trunk]; }
};

struct Batch {
  Batch(const std::vector<Segment>& segments, const std::vector<PageShape>& shapes);
  void keep_output_rows();
  uint8_t* const* pages(int segment, int table) const {
    return segments[segment].tables[table].addresses();
  }

  const std::vector<Segment>& segments;
  std::vector<Row> rows;
  std::vector<int> output_rows;                       // ascending
  mutable std::vector<RecurrentState::Claim> claims;  // which last as long as the pass
};

}  // namespace outrider
