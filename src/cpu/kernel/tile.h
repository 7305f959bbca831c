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
  bool has_hidden_blocks = false;
  bool partly_masked = false;

  [[nodiscard]] int query_tiles() const { return ceil_div(queries.size(), kQueryTile); }

  [[nodiscard]] Tile query_tile(int index) const {
    return {problem, sequence, head, kv_head, piece_of(queries, index, kQueryTile), keys};
  }

  [[nodiscard]] Slice query_rows(const View& view, int columns) const {
    const Span rows = shifted(queries, sequence.first_query);
    return {view, problem.dtype, sequence.batch, head, rows, columns};
  }

  [[nodiscard]] Slice key_rows(const View& view, int columns) const {
    const Span rows = shifted(keys, sequence.first_key);
    return {view, problem.dtype, sequence.batch, kv_head, rows, columns};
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
