// Split-KV: divides the keys of a call that has too few queries and heads to occupy many threads.
//
// The splits depend on the call's shape and a cache's lengths alone, and their parts are combined
// in order, so the number of threads changes no bit. The size of the batch does, so a call that is
// batch-invariant is not split.
#pragma once

#include "cpu/schedule.h"
#include "cpu/scratch.h"
#include "problem/arena.h"

namespace ioattn::cpu {

class SplitKv {
 public:
  /// A part has `rows` numbers for each query. There is room for `spread` times the usual number of
  /// parts.
  SplitKv(Arena& arena, const Problem& problem, int rows, int spread = 1)
      : problem_(problem),
        shape_(shape_of(problem, rows, spread)),
        parts_(arena, on() ? problem.sequences.size() : 0,
               i64{problem.heads} * shape_.count * rows * shape_.stride * number_bytes(problem)) {}

  [[nodiscard]] bool on() const { return shape_.count > 1; }
  [[nodiscard]] int keys_per_split() const { return on() ? shape_.keys_per_split : 0; }
  [[nodiscard]] int max_splits() const { return shape_.count; }

  /// Those of sequence number `i`, if the split is on.
  [[nodiscard]] Parts parts_of(int i, const rules::Sequence& sequence) const {
    Parts parts = shape_;
    parts.data = parts_[i];
    if (problem_.cache.on) parts.keys_per_split = keys_in_split(sequence.key_rows, shape_.count);
    parts.count = ceil_div(sequence.key_rows, parts.keys_per_split);
    return parts;
  }

  friend void relocate(SplitKv& x, const Relocator& to) { to.update(x.parts_); }

 private:
  /// A shorter split would not repay its part.
  static constexpr int kLeastKeys = 512;
  /// Over all heads. It bounds the workspace.
  static constexpr int kMostParts = 128;

  static int keys_in_split(int keys, int max_splits) {
    const int splits = clamp(keys / kLeastKeys, 1, max_splits);
    return round_up(max(ceil_div(keys, splits), 1), kKeyTile);
  }

  static Parts shape_of(const Problem& problem, int rows, int spread) {
    const i64 heads = i64{problem.sequences.size()} * problem.heads;
    if (heads == 0 || problem.queries == 0 || problem.queries > kQueryTile) return {};
    const auto max_splits = static_cast<int>(max<i64>(i64{kMostParts} * spread / heads, 1));
    const int keys = keys_in_split(problem.keys, max_splits);
    if (keys >= problem.keys || problem.batch_invariant) return {};
    return {.rows = rows,
            .stride = round_up(problem.queries, kPadding),
            .keys_per_split = keys,
            .count = ceil_div(problem.keys, keys)};
  }

  const Problem& problem_;
  Parts shape_;
  Slots parts_;
};

}  // namespace ioattn::cpu
