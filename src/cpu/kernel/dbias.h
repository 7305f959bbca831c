// One chunk of the bias's gradient. The task rebuilds every tile of dscores that falls on the
// chunk, and so shares no sum with another, however the bias broadcasts.
#pragma once

#include "cpu/kernel/dscores.h"
#include "cpu/kernel/walk.h"

namespace ioattn::cpu::IOATTN_ISA {

/// Along an axis on which the bias broadcasts, all tiles add to one, which is folded at the end.
template <class T>
class BiasGradient {
 public:
  BiasGradient(const BackwardCall& call, const BiasTask& task, Arena& arena, void* sums)
      : call_(call),
        problem_(call.problem),
        dbias_(task.dbias),
        task_(task),
        scratch_(arena, problem_),
        sums_t_{.data = static_cast<T*>(sums), .stride = kQueryTile},
        gradients_(call, scratch_) {}

  void run() {
    const int row_tiles = ceil_div(task_.rows.size(), kQueryTile);
    clear(sums_t_, row_tiles * padded_columns());
    const Span sequences = served(task_.batch, dbias_.batches, problem_.sequences.count);
    const Span heads = served(task_.head, dbias_.heads, problem_.heads);
    for (int i = sequences.begin; i < sequences.end; ++i) {
      const rules::Sequence sequence = problem_.sequences[i];
      for (int head = heads.begin; head < heads.end; ++head) add_head(sequence, head);
    }
    if (dbias_.columns == 1) fold_keys(row_tiles);
    if (dbias_.rows == 1) fold_queries();
    for (int i = 0; i < row_tiles; ++i) write(i);
  }

  void prepare_keys(const Tile& tile, int /*first_key*/) { gradients_.prepare_keys(tile); }

  void step(const Tile& tile, int index, int first_key) {
    if (call_.dbias_is_weights) {
      gradients_.compute_after_score_mod(tile, index, first_key);
    } else {
      gradients_.compute(tile, index, first_key, BackTo::bias);
    }
    const int column = dbias_.columns == 1 ? 0 : tile.keys.begin - task_.columns.begin;
    const Matrix<T> sums_t = sums_of(dbias_.rows == 1 ? 0 : index).from(column);
    const Matrix<T> dscores_t = scratch_.dscores_t;
    for_each_vector<T>(tile, [=](int key, int i) {
      store(sums_t[key] + i, load(sums_t[key] + i) + load(dscores_t[key] + i));
    });
  }

 private:
  /// The indices, below `count`, that `some` of an axis of the bias stand for.
  static Span served(Span some, int extent, int count) {
    const Span all = {.begin = 0, .end = count};
    return extent == 1 ? all : overlap(some, all);
  }

  static Span served(int index, int extent, int count) {
    return served(rules::tile_span(index, 1), extent, count);
  }

  [[nodiscard]] int padded_columns() const { return round_up(task_.columns.size(), kKeyTile); }
  [[nodiscard]] Matrix<T> sums_of(int row_tile) const {
    return sums_t_.from(row_tile * padded_columns());
  }

  void add_head(const rules::Sequence& sequence, int head) {
    const Span queries = served(task_.rows, dbias_.rows, sequence.visibility.queries);
    const Span keys = served(task_.columns, dbias_.columns, sequence.visibility.keys);
    const int kv_head = head / problem_.group();
    const int block_size = backward_block_tiles(problem_) * kQueryTile;
    for (int i = 0; i * block_size < queries.size(); ++i) {
      const Tile block = {problem_, sequence, head, kv_head, chunk_of(queries, i, block_size),
                          keys};
      gradients_.begin_block();
      for_each_tile(call_, block, scratch_, *this);
    }
  }

  /// Adds in pairs, which gathers the least error. The total lands in the first.
  static void fold(T* first, int count, int stride) {
    for (int half = count / 2; half > 0; half /= 2) {
      for (int i = 0; i < half; ++i) first[i * stride] += first[(i + half) * stride];
    }
  }

  void fold_keys(int row_tiles) {
    for (int tile = 0; tile < row_tiles; ++tile) {
      for (int i = 0; i < kQueryTile; ++i) fold(sums_of(tile)[0] + i, kKeyTile, kQueryTile);
    }
  }

  void fold_queries() {
    for (int key = 0; key < task_.columns.size(); ++key) fold(sums_t_[key], kQueryTile, 1);
  }

  void write(int row_tile) {
    const DType dtype = dtype_of(dbias_, problem_);
    const Span rows = chunk_of(task_.rows, row_tile, kQueryTile);
    for (int i = 0; i * kKeyTile < task_.columns.size(); ++i) {
      const Span columns = chunk_of(task_.columns, i, kKeyTile);
      unpack_transposed(sums_of(row_tile).from(i * kKeyTile), T{1}, scratch_.staging,
                        slice_of(dbias_, dtype, task_.batch, task_.head, rows, columns));
    }
  }

  const BackwardCall& call_;
  const Problem& problem_;
  const rules::Broadcast& dbias_;
  const BiasTask& task_;
  const BackwardScratch<T> scratch_;
  const Matrix<T> sums_t_;
  ScoreGradients<T> gradients_;
};

}  // namespace ioattn::cpu::IOATTN_ISA
