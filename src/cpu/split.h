// Divides the keys of a call that has too few queries and heads to occupy many threads.
//
// The pieces depend on the call's shape alone, and their parts are joined in order, so the number
// of threads changes no bit.
#pragma once

#include "core/arena.h"
#include "cpu/schedule.h"
#include "cpu/scratch.h"

namespace ioattn::cpu {

class KeySplit {
 public:
  /// A part has `rows` numbers for each query.
  KeySplit(Arena& arena, const Problem& problem, int rows)
      : problem_(problem),
        shape_(shape_of(problem, rows)),
        parts_(arena, on() ? problem.sequences.size() : 0,
               i64{problem.heads} * shape_.count * rows * shape_.stride * number_bytes(problem)) {}

  [[nodiscard]] bool on() const { return shape_.count > 1; }
  [[nodiscard]] int piece_keys() const { return on() ? shape_.piece_keys : 0; }
  [[nodiscard]] int most_pieces() const { return shape_.count; }

  /// Calls run(worker, sequence, head, keys, parts) on at most `workers` threads: at Stage::part
  /// for each piece of each of `heads` heads, and at Stage::join once for each head.
  template <class Run>
  void share(Stage stage, i64 workers, int heads, const Run& run) const {
    with_workers(workers, [&](Worker& worker) {
      for (int i = 0; i < problem_.sequences.size(); ++i) {
        const rules::CachedSequence sequence = problem_.cache.sequence(problem_.sequences, i);
        const Pieces keys = {.length = sequence.key_rows, .size = shape_.piece_keys};
        Parts parts = shape_;
        parts.data = parts_[i];
        parts.count = static_cast<int>(keys.count());
        worker.share(heads * (stage == Stage::part ? keys.count() : 1), [&](i64 index) {
          run(worker, sequence, static_cast<int>(index % heads), keys.from_first(index / heads),
              parts);
        });
      }
    });
  }

 private:
  /// A shorter piece would not repay its part.
  static constexpr int kLeastKeys = 1024;
  /// Over all heads. It bounds the workspace.
  static constexpr int kMostParts = 128;

  static Parts shape_of(const Problem& problem, int rows) {
    const i64 heads = i64{problem.sequences.size()} * problem.heads;
    if (heads == 0 || problem.queries == 0 || problem.queries > kQueryTile || problem.cache.on)
      return {};
    const i64 even = ceil_div<i64>(problem.keys, greater<i64>(kMostParts / heads, 1));
    const i64 keys = round_up<i64>(greater<i64>(even, kLeastKeys), kKeyTile);
    if (keys >= problem.keys) return {};
    return {.rows = rows,
            .stride = round_up(problem.queries, kPadding),
            .piece_keys = static_cast<int>(keys),
            .count = static_cast<int>(ceil_div<i64>(problem.keys, keys))};
  }

  const Problem& problem_;
  Parts shape_;
  Slots parts_;
};

}  // namespace ioattn::cpu
