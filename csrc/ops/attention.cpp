#include "ops/attention.h"

#include <algorithm>
#include <climits>
#include <limits>
#include <numbers>
#include <utility>

#include "require.h"
#include "scalar.h"

namespace outrider {
namespace {

constexpr int kMostQueries = 16 * kQueriesAtOnce;  // that share one read of the keys from memory
constexpr int kPiecesPerThread = 4;
constexpr int kCostOfStoring = 4;  // a key is written across many lines that are not in the cache
constexpr size_t kMostUnmergedBytes = 32 << 20;

void clear(SpanResult result, int width) {
  *result.softmax = {-std::numeric_limits<float>::infinity(), 0, 1};
  std::fill_n(result.values, width, 0);
}

}  // namespace

TreeAttention::TreeAttention(const Kernels& kernels, Pool& pool, const PageShape& shape, int heads,
                             int table)
    : kernels_(kernels), pool_(pool), shape_(shape), heads_(heads), table_(table) {
  require(heads > 0 && heads <= 1024 && heads % shape.kv_heads == 0,
          "the heads are a multiple of the KV heads, up to 1024");
  Scratch scratch{{kernels, shape.head()}, {}, {}};
  scratch.latest.reserve(kQueriesAtOnce, shape.head().padded_size());
  scratch.merged.reserve(kMostQueries, shape.head().padded_size());
  scratch_.assign(pool.size(), scratch);
}

int TreeAttention::add_rule(const AttentionRule& rule) {
  require(rule.frequencies.size() <= size_t(shape_.head_size) / 2, "more frequencies than pairs");
  for (double frequency : rule.frequencies) {
    require(frequency >= 0 && frequency <= 1024, "a frequency is out of range");
  }
  require(rule.axes.empty() || rule.axes.size() == rule.frequencies.size(),
          "an axis for each pair");
  for (int axis : rule.axes) require(axis >= 0 && size_t(axis) < Offsets().size(), "no such axis");
  require(rule.scale > 0 && rule.window >= 0 && rule.cap >= 0 && rule.growth >= 0 &&
              rule.growth_period > 0 && rule.shift >= 0 && rule.shift <= kMostSlots,
          "a rule is out of range");
  const size_t number = std::find(rules_.begin(), rules_.end(), rule) - rules_.begin();
  if (number == rules_.size()) rules_.push_back(rule);
  return int(number);
}

void TreeAttention::Results::reserve(size_t count, int padded_size) {
  width = padded_size;
  if (values.size() < count * width) values.resize(count * width);
  if (softmaxes.size() < count) softmaxes.resize(count);
}

void TreeAttention::prepare(const Batch& batch) {
  const size_t rows = batch.rows.size(), size = shape_.head_size;
  turns_.resize(rules_.size() * rows * size);
  float* turns = turns_.data();
  for (const AttentionRule& rule : rules_) {
    const int half = int(rule.frequencies.size());
    for (const Row& row : batch.rows) {
      for (int i = 0; i < half; ++i) {
        const int offset = rule.shift + (rule.axes.empty() ? 0 : row.offsets[rule.axes[i]]);
        const Rotation turn = rotation(std::max(0, row.position() + offset) * rule.frequencies[i]);
        turns[i] = turn.cos * rule.magnitude;
        turns[half + i] = turn.sin * rule.magnitude;
      }
      turns += size;
    }
  }

  last_rows_.resize(batch.segments.size());
  for (size_t row = 0; row < rows; ++row) last_rows_[batch.rows[row].segment] = int(row);
  queries_ = int(rows) * group();
  spans_ = 0;
  int furthest = 0;  // that a slot lies past its position
  for (const Row& row : batch.rows) {
    spans_ = std::max(spans_, row.position() / kSpanSlots + 1);
    furthest = std::max(furthest, row.slot - row.position());
  }
  for (Scratch& scratch : scratch_) scratch.spans.reserve(furthest);
  vectors_.resize(rows * heads_ * size);
  scales_.resize(rows * heads_);
  divisions_.clear();
  for (const AttentionRule& rule : rules_) {
    if (divisions_.emplace_back(divide(batch, rule)).by_span) {
      by_span_.reserve(result_of(shape_.kv_heads, 0, 0), shape_.head().padded_size());
    }
  }
}

const Row& TreeAttention::furthest_seen(const Batch& batch, const AttentionRule& rule,
                                        int row) const {
  const Row& own = batch.rows[row];
  const int following = rule.whole_images && own.image ? own.image->following : 0;
  const Row& last = batch.rows[rule.causal ? row + following : last_rows_[own.segment]];
  return last.position() < own.position() ? own : last;
}

std::vector<TreeAttention::Piece> TreeAttention::pieces_of(const Batch& batch,
                                                           const AttentionRule& rule, int size,
                                                           bool by_span) const {
  const auto row_of = [&](int query) -> const Row& { return batch.rows[query / group()]; };
  std::vector<Piece> pieces;
  for (int query = 0; query < queries_;) {
    Piece piece{query, 0, INT_MAX, 0};
    for (; query < queries_ && piece.count < size; ++query, ++piece.count) {
      const Row& row = row_of(query);
      if (row.segment != row_of(piece.first).segment) break;
      piece.first_span = std::min(piece.first_span, rule.first_seen(row) / kSpanSlots);
      const int last = furthest_seen(batch, rule, query / group()).position();
      piece.end_span = std::max(piece.end_span, last / kSpanSlots + 1);
    }
    for (; by_span && piece.first_span + 1 < piece.end_span; ++piece.first_span) {
      pieces.push_back({piece.first, piece.count, piece.first_span, piece.first_span + 1});
    }
    pieces.push_back(piece);
  }
  return pieces;
}

// Where tasks are too few, dividing the spans comes first, as it reads no key twice.
TreeAttention::Division TreeAttention::divide(const Batch& batch, const AttentionRule& rule) const {
  Division division{pieces_of(batch, rule, kMostQueries, false), false};
  const auto tasks = [&] { return int64_t(division.pieces.size()) * shape_.kv_heads; };
  const auto too_few = [&] {
    return pool_.size() > 1 && tasks() < pool_.size() * kPiecesPerThread;
  };
  const size_t unmerged = result_of(shape_.kv_heads, 0, 0) * shape_.head_size * sizeof(float);
  division.by_span = too_few() && spans_ > 1 && unmerged <= kMostUnmergedBytes;
  for (int size = kMostQueries; too_few() && size >= kQueriesAtOnce; size /= 2) {
    division.pieces = pieces_of(batch, rule, size, division.by_span);
  }
  // Queries that share their keys are parted only for threads that would have nothing to do.
  for (int size = 2; size > 0 && tasks() < pool_.size(); --size) {
    division.pieces = pieces_of(batch, rule, size, division.by_span);
  }
  return division;
}

void TreeAttention::run(RowQueue& before, const Batch& batch, const AttentionLayer& own, Rows qkv,
                        Rows out) {
  if (!std::exchange(prepared_, true)) prepare(batch);
  const int rule = own.rule;
  const Layer layer{batch, rules_[rule], divisions_[rule], own.place, own.sinks, out};
  for (const Row& row : batch.rows) {
    require(batch.pages(row.segment, table_)[layer.rule.first_seen(row) / kPageSlots],
            "a page that a row sees is missing");
  }
  const int size = shape_.head_size, rows = int(batch.rows.size());
  const int first_head = own.has_queries ? 0 : heads_;
  const auto store_heads = [&](int row, int first, int end) {
    const float* turns = &turns_[(size_t(rule) * rows + row) * size];
    for (int at = first; at < end; at += size) {
      store(layer, turns, row, first_head + at / size, qkv[row] + at);
    }
  };
  const int width = own.has_queries * query_width() + own.stores * kv_width();
  before.add({width, kSuperblock % size == 0, store_heads, kCostOfStoring});
  before.run(rows);
  if (!own.has_queries) return;

  pool_.run(shape_.kv_heads * int(layer.division.pieces.size()),
            [&](int task, int thread) { attend(layer, task, scratch_[thread]); });
  if (!layer.division.by_span) return;
  pool_.run(shape_.kv_heads * queries_, [&](int task, int thread) {
    merge_spans(layer, task / queries_, task % queries_, scratch_[thread]);
  });
}

// `head` counts the heads of queries, then those of keys, and then those of values.
void TreeAttention::store(const Layer& layer, const float* turns, int r, int head, float* vector) {
  const int size = shape_.head_size;
  const Row& row = layer.batch.rows[r];
  const bool is_value = head >= heads_ + shape_.kv_heads;
  if (!is_value) kernels_.rotate(vector, turns, int(layer.rule.frequencies.size()));
  if (head < heads_) {
    const size_t at = size_t(r) * heads_ + head;
    scales_[at] = kernels_.round_head(vector, size, kKeyNorm, &vectors_[at * size]);
    if (layer.rule.growth) {
      const int periods = row.position() / layer.rule.growth_period;
      scales_[at] *= float(1 + layer.rule.growth * logarithm(1 + periods));
    }
    return;
  }
  int16_t rounded[kLargestHead];
  const float scale =
      shape_.bits == 8
          ? kernels_.round_head_to_bytes(vector, size, rounded)
          : kernels_.round_head(vector, size, is_value ? kValueNorm : kKeyNorm, rounded);
  uint8_t* place = layer.batch.pages(row.segment, table_)[row.slot / kPageSlots] +
                   shape_.offset(layer.place, (head - heads_) % shape_.kv_heads);
  const auto write = is_value ? &HeadLayout::write_value : &HeadLayout::write_key;
  (shape_.head().*write)(place, row.slot % kPageSlots, rounded, scale);
}

size_t TreeAttention::result_of(int kv_head, int query, int span) const {
  return (size_t(kv_head) * queries_ + query) * spans_ + span;
}

Query TreeAttention::query_at(const Layer& layer, int kv_head, int query) const {
  const Row& row = layer.batch.rows[query / group()];
  const size_t at = size_t(query / group()) * heads_ + head_of(kv_head, query);
  return {&vectors_[at * shape_.head_size], scales_[at] * layer.rule.scale,
          &furthest_seen(layer.batch, layer.rule, query / group()), layer.rule.first_seen(row)};
}

StoredHead TreeAttention::stored(const Layer& layer, int kv_head, const Piece& piece) const {
  const int segment = layer.batch.rows[piece.first / group()].segment;
  return {layer.batch.pages(segment, table_), shape_.offset(layer.place, kv_head)};
}

// For one span of a task. Past the task's last span comes the next task's first.
Prefetcher TreeAttention::prefetcher(const Layer& layer, int task, int span) const {
  const std::vector<Piece>& pieces = layer.division.pieces;
  const int count = int(pieces.size());
  Prefetcher ahead;
  if (span == pieces[task % count].end_span) span = pieces[++task % count].first_span;
  if (task / count == shape_.kv_heads) return ahead;

  const Piece& piece = pieces[task % count];
  const StoredHead head = stored(layer, task / count, piece);
  const int last = layer.batch.rows[(piece.first + piece.count - 1) / group()].slot / kPageSlots;
  for (int page = span * kSpanSlots / kPageSlots;
       page <= last && ahead.count < Prefetcher::kMostStreams; ++page) {
    if (head.pages[page]) ahead.streams[ahead.count++] = uintptr_t(head.pages[page] + head.offset);
  }
  return ahead;
}

void TreeAttention::attend(const Layer& layer, int task, Scratch& scratch) {
  const auto& [pieces, by_span] = layer.division;
  const int kv_head = task / int(pieces.size());
  const Piece& piece = pieces[task % pieces.size()];
  Query queries[kMostQueries];
  for (int i = 0; i < piece.count; ++i) {
    queries[i] = query_at(layer, kv_head, piece.first + i);
    if (!by_span) clear(scratch.merged[i], scratch.merged.width);
  }

  // With many threads, most tasks do not follow one that has fetched their first span.
  if (std::exchange(scratch.next_task, task + 1) != task || task == 0) {
    prefetcher(layer, task, piece.first_span).advance(shape_.head().bytes());
  }
  const int groups = (piece.count + kQueriesAtOnce - 1) / kQueriesAtOnce;
  for (int span = piece.first_span; span < piece.end_span; ++span) {
    Prefetcher ahead = prefetcher(layer, task, span + 1);
    for (int g = 0; g < groups; ++g) {
      Query seeing[kQueriesAtOnce];
      SpanResult results[kQueriesAtOnce];
      int numbers[kQueriesAtOnce];
      size_t count = 0;
      for (int i = piece.count * g / groups; i < piece.count * (g + 1) / groups; ++i) {
        if (!queries[i].sees(span)) continue;
        seeing[count] = queries[i];
        results[count] =
            by_span ? by_span_[result_of(kv_head, piece.first + i, span)] : scratch.latest[count];
        numbers[count++] = i;
      }
      if (count == 0) continue;
      scratch.spans.attend(stored(layer, kv_head, piece), span, {seeing, count}, layer.rule.cap,
                           results, ahead, shape_.head().bytes() / groups);
      for (size_t i = 0; i < count && !by_span; ++i) merge(results[i], scratch.merged[numbers[i]]);
    }
  }
  for (int i = 0; i < piece.count && !by_span; ++i) {
    write_out(layer, kv_head, piece.first + i, scratch.merged[i]);
  }
}

void TreeAttention::merge_spans(const Layer& layer, int kv_head, int number, Scratch& scratch) {
  const Query query = query_at(layer, kv_head, number);
  clear(scratch.merged[0], scratch.merged.width);
  for (int span = query.first / kSpanSlots; span <= query.last_span(); ++span) {
    merge(by_span_[result_of(kv_head, number, span)], scratch.merged[0]);
  }
  write_out(layer, kv_head, number, scratch.merged[0]);
}

void TreeAttention::merge(SpanResult next, SpanResult so_far) const {
  kernels_.merge(next.values, *next.softmax, shape_.head_size, so_far.values, *so_far.softmax);
}

void TreeAttention::write_out(const Layer& layer, int kv_head, int query, SpanResult merged) const {
  if (!layer.sinks.empty()) {
    const float score = layer.sinks[head_of(kv_head, query)] * std::numbers::log2e_v<float>;
    PartialSoftmax sink{.largest = score, .total = 1, .step = 0};
    merge({&sink, merged.values}, merged);
  }
  float* out = layer.out[query / group()] + head_of(kv_head, query) * shape_.head_size;
  const float inverse = 1 / merged.softmax->total;
  for (int i = 0; i < shape_.head_size; ++i) out[i] = merged.values[i] * inverse;
}

}  // namespace outrider
