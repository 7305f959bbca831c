// Hides keys within a tile. It overwrites their scores rather than adding to them, so that a NaN in
// a hidden key or in its bias goes no further.
#pragma once

#include "cpu/kernel/broadcast.h"

namespace ioattn::cpu::IOATTN_ISA {

template <class T>
void hide_unseen(const Tile& tile, Matrix<T> scores_t) {
  const int count = tile.queries.size();
  for (int key = 0; key < tile.keys.size(); ++key) {
    const Span seeing = tile.sequence.visibility.queries_of(tile.keys.begin + key);
    const auto begin = static_cast<T>(seeing.begin - tile.queries.begin);
    const auto end = static_cast<T>(seeing.end - tile.queries.begin);
    for (int i = 0; i < count; i += kLanes<T>) {
      const Vec<T> query = lane_numbers<T>() + static_cast<T>(i);
      const Vec<T> hidden = splat(-kInfinity<T>);
      const Vec<T> score = query >= begin ? load(scores_t[key] + i) : hidden;
      store(scores_t[key] + i, query < end ? score : hidden);
    }
  }
}

template <class T>
void hide_blocks(const Tile& tile, Matrix<T> scores_t) {
  const rules::Layout& layout = tile.problem.block_mask.by_query.layout;
  const Span rows = rules::tiles_of(tile.queries, layout.row_size);
  const Span columns = rules::tiles_of(tile.keys, layout.column_size);
  for (int column = columns.begin; column < columns.end; ++column) {
    T sees[kQueryTile] = {};
    for (int row = rows.begin; row < rows.end; ++row) {
      if (!layout.has_block(tile.sequence.number, tile.head, row, column)) continue;
      const Span queries = part_in(tile.queries, rules::tile_span(row, layout.row_size));
      for (int i = queries.begin; i < queries.end; ++i) sees[i] = 1;
    }
    const Span keys = part_in(tile.keys, rules::tile_span(column, layout.column_size));
    for (int i = 0; i < tile.queries.size(); i += kLanes<T>) {
      const auto visible = load(sees + i) != 0;
      for (int key = keys.begin; key < keys.end; ++key) {
        store(scores_t[key] + i, visible ? load(scores_t[key] + i) : splat(-kInfinity<T>));
      }
    }
  }
}

template <class T>
void hide_masked(const Tile& tile, Matrix<T> scores_t) {
  constexpr int kBits = 8 * sizeof(T);
  const std::array<u64, kQueryTile> rows = mask_bits(tile);
  for (int first = 0; first < tile.keys.size(); first += kBits) {
    const int count = min(kBits, tile.keys.size() - first);
    Bits<T> words[kQueryTile];
    for (int i = 0; i < kQueryTile; ++i) words[i] = static_cast<Bits<T>>(rows[i] >> first);
    for (int i = 0; i < tile.queries.size(); i += kLanes<T>) {
      Vec<Bits<T>> word = load(words + i);
      for (int key = first; key < first + count; ++key, word >>= 1)
        store(scores_t[key] + i, (word & 1) != 0 ? load(scores_t[key] + i) : splat(-kInfinity<T>));
    }
  }
}

/// Whether a draft mask governs some of the tile's keys.
inline bool has_drafts(const Tile& tile) {
  return tile.problem.cache.draft_mask.on() &&
         tile.keys.end > rules::Cache::first_draft(tile.sequence);
}

template <class T>
IOATTN_OUTLINE void hide_drafts(const Tile& tile, Matrix<T> scores_t) {
  const rules::Cache& cache = tile.problem.cache;
  const int first = max(tile.keys.begin, rules::Cache::first_draft(tile.sequence));
  for (int key = first; key < tile.keys.end; ++key) {
    T* scores = scores_t[key - tile.keys.begin];
    for (int i = 0; i < tile.queries.size(); ++i) {
      if (!cache.draft_mask_shows(tile.sequence, tile.queries.begin + i, key))
        scores[i] = -kInfinity<T>;
    }
  }
}

}  // namespace ioattn::cpu::IOATTN_ISA
