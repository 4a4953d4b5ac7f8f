#include "ops/rows.h"

#include <algorithm>

namespace outrider {
namespace {

constexpr int kWorthSharing = 12 << 10;  // floats, below which one thread is faster than several
constexpr int kLargestPiece = 4;         // superblocks

}  // namespace

void RowQueue::run(int rows) {
  if (queued_.empty()) return;
  const int width = queued_[0].width;
  int64_t floats = 0;
  bool divisible = true;
  for (const RowWork& work : queued_) {
    floats += int64_t(rows) * work.width * work.cost;
    divisible &= work.divisible && work.width == width;
  }
  const int64_t superblocks_per_thread = int64_t(rows) * width / kSuperblock / pool_.size();
  const int piece =
      kSuperblock * int(std::clamp<int64_t>(superblocks_per_thread, 1, kLargestPiece));
  const int pieces = divisible ? (width + piece - 1) / piece : 1;
  const auto run_task = [&](int task, int) {
    const int row = task % rows, first = task / rows * piece;
    for (const RowWork& work : queued_) {
      work.run(row, first, divisible ? std::min(width, first + piece) : work.width);
    }
  };
  if (floats >= kWorthSharing) {
    pool_.run(rows * pieces, run_task);
  } else {
    for (int task = 0; task < rows * pieces; ++task) run_task(task, 0);
  }
  clear();
}

}  // namespace outrider
