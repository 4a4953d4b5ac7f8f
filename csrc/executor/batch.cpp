#include "executor/batch.h"

#include <algorithm>

#include "require.h"

namespace outrider {
namespace {

void check(const Segment& s, const std::vector<PageShape>& shapes) {
  require(!s.tokens.empty() && s.tokens.size() == s.nodes.size(), "every token needs a node");
  for (int node : s.nodes) require(node >= 0 && size_t(node) < s.parents.size(), "no such node");
  require(s.outputs >= 0 && size_t(s.outputs) <= s.tokens.size(), "more outputs than rows");
  require(s.committed >= 0 && s.tables.size() == shapes.size(),
          "a page table for each kind of layer");
  require(s.settled >= 0 && size_t(s.settled) <= s.parents.size(), "more settled nodes than nodes");
  for (size_t i = 0; i < shapes.size(); ++i)
    s.tables[i].check(shapes[i], s.committed + s.parents.size());
  for (int node = 0; node < int(s.parents.size()); ++node) {
    require(s.parents[node] >= -1 && s.parents[node] < node, "a parent comes before its child");
    const bool follows =
        node < s.settled ? s.parents[node] == node - 1 : s.parents[node] + 1 >= s.settled;
    require(follows, "every node follows the settled ones before it");
  }
  require(s.offsets.empty() || s.offsets.size() == s.tokens.size(), "offsets for every row");
  for (const Offsets& offsets : s.offsets) {
    for (int offset : offsets) require(offset >= -kMostSlots && offset <= 0, "no such offset");
  }
  for (const ImageRow& image : s.image_rows) {
    require(image.row >= 0 && image.following >= 0 &&
                size_t(image.row) + image.following < s.tokens.size(),
            "an image lies within its segment");
  }
}

}  // namespace

Batch::Batch(const std::vector<Segment>& segments, const std::vector<PageShape>& shapes)
    : segments(segments) {
  require(!segments.empty(), "a pass needs rows");
  for (const Segment& s : segments) {
    check(s, shapes);
    require(rows.size() + s.tokens.size() <= kMostRows, "a pass has at most 4096 rows");
    const int nodes = int(s.parents.size()), count = int(s.tokens.size());
    int chain = 0;  // leading nodes whose slots are their positions, as in a prompt
    while (chain < nodes && s.parents[chain] == chain - 1) ++chain;

    for (int i = 0; i < count; ++i) {
      Row row{s.tokens[i], int(&s - segments.data()), s.committed + s.nodes[i], 0, {}};
      int ancestor = s.nodes[i];
      for (; ancestor >= chain; ancestor = s.parents[ancestor]) {
        row.branch.push_back(s.committed + ancestor);
      }
      std::reverse(row.branch.begin(), row.branch.end());
      row.trunk = s.committed + ancestor + 1;
      if (i >= count - s.outputs) output_rows.push_back(int(rows.size()));
      if (!s.offsets.empty()) row.offsets = s.offsets[i];
      rows.push_back(std::move(row));
    }
    for (const ImageRow& image : s.image_rows) rows[rows.size() - count + image.row].image = &image;
  }
}

void Batch::keep_output_rows() {
  for (size_t i = 0; i < output_rows.size(); ++i) {
    std::swap(rows[i], rows[output_rows[i]]);
    output_rows[i] = int(i);
  }
  rows.resize(output_rows.size());
}

}  // namespace outrider
