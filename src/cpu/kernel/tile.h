// Where a tile of scores lies, and the rows of the tensors that belong to it.
#pragma once

#include "cpu/kernel/pack.h"

namespace ioattn::cpu::IOATTN_ISA {

/// Its spans count from the start of the sequence. Its buffers have a row for each key and a
/// column for each query. A block of tiles is described in the same way.
struct Tile {
  const Problem& problem;
  const rules::Sequence& sequence;
  int head;
  int kv_head;
  Span queries;
  Span keys;
  int cache_row = sequence.batch;
  int heads = 1;  ///< A block may have several, which share a KV head.
  bool has_hidden_blocks = false;
  bool partly_masked = false;
  bool needs_mask_mod = false;

  [[nodiscard]] int query_tiles() const { return heads * ceil_div(queries.size(), kQueryTile); }

  /// A block's tiles are numbered head by head.
  [[nodiscard]] Tile query_tile(int index) const {
    const int per_head = ceil_div(queries.size(), kQueryTile);
    const Span own = chunk_of(queries, index % per_head, kQueryTile);
    return {problem, sequence, head + index / per_head, kv_head, own, keys, cache_row};
  }

  [[nodiscard]] Slice query_rows(const View& view, int columns) const {
    const Span rows = shifted(queries, sequence.first_query);
    return {view, problem.dtype, sequence.batch, head, rows, columns};
  }

  [[nodiscard]] Slice rows_of_q(const View& q) const {
    Slice rows = query_rows(q, problem.dim);
    rows.dtype = problem.q_dtype();
    return rows;
  }

  /// Those from key `first` on, as far as they lie in one page.
  [[nodiscard]] Slice key_rows(const View& view, int columns, int first) const {
    const rules::Cache& cache = problem.cache;
    const auto [page, index] = cache.slot(cache_row, sequence.first_key + first);
    const int end = index + keys.end - first;
    const Span rows = {.begin = index, .end = cache.paged() ? min(end, cache.page_size) : end};
    return {view, problem.kv_dtype, page, kv_head, rows, columns};
  }

  /// What a tensor such as the LSE holds for the tile's query number `i`.
  template <class T>
  [[nodiscard]] T statistic(const View& view, int i) const {
    if (problem.dtype == DType::float64) return static_cast<T>(element<double>(view, i));
    return element<float>(view, i);
  }

  /// Returns what was stored, which is `x` rounded.
  double set_statistic(const View& view, int i, double x) const {
    if (problem.dtype == DType::float64) return element<double>(view, i) = x;
    return element<float>(view, i) = static_cast<float>(x);
  }

  template <class Element>
  [[nodiscard]] Element& element(const View& view, int i) const {
    return *view.row<Element>(sequence.batch, sequence.first_query + queries.begin + i, head);
  }
};

/// One head of a forward task.
inline Tile block_of(const Problem& problem, const ForwardTask& task, int head) {
  const int kv_head = head / problem.group();
  return {problem, task.sequence, head, kv_head, task.queries, task.keys, task.sequence.row};
}

/// Packs a tile's keys or values. One that only fills a pair may lie in no page, and becomes zeros.
template <class T>
IOATTN_OUTLINE void pack_keys(const Tile& tile, const View& view, int columns, Matrix<T> to) {
  int key = max(tile.keys.begin, tile.sequence.visibility.keys_of(0).begin);
  clear(to, key - tile.keys.begin);
  while (key < tile.keys.end) {
    const Slice run = tile.key_rows(view, columns, key);
    pack(run, to.from(key - tile.keys.begin));
    key += run.rows.size();
  }
}

/// Calls visit(key, i) for each vector of a tile's buffers, where `i` is its first query.
template <class T, class Visit>
inline void for_each_vector(const Tile& tile, Visit visit) {
  const int keys = tile.keys.size();
  const int queries = tile.queries.size();
  for (int key = 0; key < keys; ++key) {
    for (int i = 0; i < queries; i += kLanes<T>) visit(key, i);
  }
}

}  // namespace ioattn::cpu::IOATTN_ISA
