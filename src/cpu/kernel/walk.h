// Which tiles a pass visits.
#pragma once

#include "cpu/kernel/amx.h"
#include "cpu/kernel/survey.h"

namespace ioattn::cpu::IOATTN_ISA {

/// The caller's poll may have used the matrix unit in its own way, and released it.
inline bool must_stop() {
  const bool stops = interrupted();
  MatrixUnit::configure();
  return stops;
}

/// Gives the pass the keys and values of `column`, at `place` in the panel, for a step on `tile`.
/// Returns whether they also serve the column's other tiles.
template <class Call, class T, class Pass>
bool load_column(const Call& call, const Tile& column, const Tile& tile, int place,
                 const StepScratch<T>& scratch, Pass& pass) {
  if constexpr (requires { pass.read_in_place(column); }) {
    if (pass.read_in_place(column)) return true;
  }
  pack_keys(column, call.k, call.problem.dim, scratch.k);
  pack_keys(column, call.v, call.problem.v_dim, scratch.v);
  const bool reusable = is_harmless(column, scratch.k, scratch.v);
  if (!reusable) clear_unseen_keys(tile, column.keys, scratch);
  pass.prepare_keys(column, place);
  return reusable;
}

template <class Call>
void prefetch_keys(const Call& call, Tile block, Span keys) {
  if (keys.empty()) return;
  block.keys = keys;
  prefetch(block.key_rows(call.k, call.problem.dim, keys.begin));
  prefetch(block.key_rows(call.v, call.problem.v_dim, keys.begin));
}

/// Whether the tile holds the last key that positions let its queries see.
inline bool is_last_step(const Tile& tile) {
  return tile.keys.end == tile.sequence.visibility.keys_of_any(tile.queries).end;
}

/// Whether one step can take both. No option works on more than a tile of keys.
inline bool joins(const Tile& step, const Tile& next) {
  return step.keys.begin % kKeyTile == 0 && step.keys.end == next.keys.begin &&
         !step.problem.dropout.on() && products_are_scores(step) && products_are_scores(next);
}

/// The steps of a panel, which is a run of key tiles that are packed side by side. They are the
/// `bits` of word number `word`. Each tile of queries meets the whole panel before the next does,
/// and prefetches its share of `next_keys`.
template <class Call, class T, class Pass>
void visit_panel(const Call& call, const Tile& block, const BlockCells& cells, int word, Span bits,
                 Span next_keys, const StepScratch<T>& scratch, Pass& pass) {
  u32 loaded = 0;
  const int share = ceil_div(next_keys.size(), block.query_tiles());
  for (int index = 0; index < block.query_tiles(); ++index) {
    prefetch_keys(call, block, chunk_of(next_keys, index, share));
    std::optional<Tile> step;
    int first_key = 0;
    for (int bit = bits.begin; bit < bits.end; ++bit) {
      Tile column = block;
      column.keys = overlap(rules::tile_span(word * kWordCells + bit, kKeyTile), block.keys);
      Tile tile = column.query_tile(index);
      tile.keys = keys_seen(tile);
      if (tile.keys.empty() || !survey(tile, cells.rows[index], bit, true)) continue;
      if (tile.needs_mask_mod && shown_by_function<T>(tile, scratch.interpreter).any == 0) continue;
      const int place = (bit - bits.begin) * kKeyTile;
      if ((loaded >> bit & 1) == 0)
        loaded |= u32{load_column(call, column, tile, place, scratch, pass)} << bit;
      if (step && joins(*step, tile)) {
        step->keys.end = tile.keys.end;
        continue;
      }
      if (step) pass.step(*step, index, first_key);
      step.emplace(tile);
      first_key = place + tile.keys.begin - column.keys.begin;
    }
    if (step) pass.step(*step, index, first_key);
  }
}

/// Calls pass.step(tile, index, first_key) for each tile of `block` that no mask hides wholly,
/// after packing its keys and values and calling pass.prepare_keys(column, first_key). `index`
/// counts the block's query tiles, and `first_key` is a place in the panel. Padding and hidden
/// cells are never packed.
///
/// scratch.k and scratch.v hold one tile, so only a pass that moves them on may have panels of
/// several. Its steps may then be as long as a panel.
template <class Call, class T, class Pass>
void for_each_tile(const Call& call, Tile block, const StepScratch<T>& scratch, Pass& pass,
                   int panel_tiles = 1) {
  block.keys = keys_seen(block);
  const Span words = rules::tiles_of(rules::tiles_of(block.keys, kKeyTile), kWordCells);
  for (int word = words.begin; word < words.end && !must_stop();) {
    const BlockCells cells(block, word);
    const Span seen =
        part_in(rules::tile_span(word, kWordCells), rules::tiles_of(block.keys, kKeyTile));
    for (u32 left = cells.any & low_bits(seen.end) & ~low_bits(seen.begin); left != 0;) {
      const Span bits = rules::tile_span(std::countr_zero(left) / panel_tiles, panel_tiles);
      left &= ~low_bits(bits.end);
      const int next = (word * kWordCells + std::countr_zero(left)) / panel_tiles;
      const Span next_keys = overlap(rules::tile_span(next, panel_tiles * kKeyTile), block.keys);
      visit_panel(call, block, cells, word, bits, next_keys, scratch, pass);
    }
    word = cells.next;
  }
}

/// On a causal diagonal, calls visit(strip) for strips of the tile's queries, each of which stops
/// at the last key that it sees. Without `kAlways`, any other tile is one strip.
template <class T, bool kAlways = false, class Visit>
void for_each_strip(const Tile& tile, Visit visit) {
  // As narrow as a product runs at full speed, and as dropout's patches allow.
  constexpr int kStrip = max(2 * kLanes<T>, 16);
  const rules::Visibility& visibility = tile.sequence.visibility;
  const bool ragged = visibility.keys_of_any(chunk_of(tile.queries, 0, kStrip)).end < tile.keys.end;
  const int width = kAlways || ragged ? kStrip : kQueryTile;
  for (int i = 0; i * width < tile.queries.size(); ++i) {
    Tile strip = tile;
    strip.queries = chunk_of(tile.queries, i, width);
    strip.keys.end = min(tile.keys.end, visibility.keys_of_any(strip.queries).end);
    if (!strip.keys.empty()) visit(strip);
  }
}

}  // namespace ioattn::cpu::IOATTN_ISA
