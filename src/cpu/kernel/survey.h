// What the masks show of a tile, as far as that is known before its scores are.
#pragma once

#include "cpu/kernel/pairs.h"
#include "cpu/kernel/unseen.h"

namespace ioattn::cpu::IOATTN_ISA {

static_assert(kQueryTile == rules::kCell && kKeyTile == rules::kCell);

/// What the block mask and mask_mod say of a tile of queries, for one word's worth of key tiles.
struct TileWord : rules::Word {
  u32 all_by_function = ~0U;  ///< `cells.all` is the block mask's alone.
};

/// Of that word, only the cells that hold the tile's keys count.
inline TileWord word_of(const Tile& tile, int number) {
  const Problem& problem = tile.problem;
  const int row = tile.queries.begin / kQueryTile;
  TileWord word = {problem.block_mask.on() ? problem.block_mask.by_query.word(
                                                 tile.sequence.number, tile.head, row, number)
                                           : rules::Word::of_dense({~0U, ~0U}, number)};
  if (problem.full_blocks.on()) {
    word.all_by_function =
        problem.full_blocks.by_query.word(tile.sequence.number, tile.head, row, number).cells.all;
  }
  if (!summarizes_mask(problem)) return word;
  const Span seen = overlap(tile.keys, tile.sequence.visibility.keys_of_any(tile.queries));
  const Span bits = part_in(rules::tile_span(number, kWordCells), rules::tiles_of(seen, kKeyTile));
  const u32 wanted = bits.empty() ? 0 : word.cells.any & low_bits(bits.end) & ~low_bits(bits.begin);
  const rules::Cells shown =
      FunctionState(problem).cells(tile.sequence, tile.head, row, number, wanted);
  word.cells.any = shown.any;
  word.all_by_function = shown.all;
  return word;
}

/// The same for all of a block's tiles.
struct BlockCells {
  TileWord rows[kMaxBlockTiles];
  u32 any = 0;  ///< Over all rows, as is the next.
  int next = rules::kMaxLength;

  BlockCells(const Tile& block, int number) {
    for (int i = 0; i < block.query_tiles(); ++i) {
      const TileWord& word = rows[i] = word_of(block.query_tile(i), number);
      any |= word.cells.any;
      next = min(next, word.next);
    }
  }
};

/// Notes in a tile whether the boolean mask hides a part of it, and returns false if that hides it
/// all. If it `trims`, the tile first loses the last keys that none of its queries sees.
IOATTN_OUTLINE inline bool survey_mask(Tile& tile, bool trims) {
  const std::array<u64, kQueryTile> rows = mask_bits(tile);
  u64 any = 0;
  u64 all = ~u64{};
  for (int i = 0; i < tile.queries.size(); ++i) {
    any |= rows[i];
    all &= rows[i];
  }
  if (any == 0) return false;
  if (trims) tile.keys.end = tile.keys.begin + static_cast<int>(std::bit_width(any));
  tile.partly_masked = std::countr_one(all) < tile.keys.size();
  return true;
}

/// Notes in a tile, number `bit` in `word`, which masks hide a part of it. Returns false if one
/// hides it all.
inline bool survey(Tile& tile, const TileWord& word, int bit, bool trims) {
  if ((word.cells.any >> bit & 1) == 0) return false;
  tile.has_hidden_blocks = (word.cells.all >> bit & 1) == 0;
  tile.needs_mask_mod = (word.all_by_function >> bit & 1) == 0;
  return !tile.problem.mask.on() || survey_mask(tile, trims);
}

/// The keys of `tile` that any of its queries sees, from the start of a pair.
inline Span keys_seen(const Tile& tile) {
  const Span seen = overlap(tile.keys, tile.sequence.visibility.keys_of_any(tile.queries));
  return seen.empty() ? seen : Span{.begin = seen.begin / kTerms * kTerms, .end = seen.end};
}

}  // namespace ioattn::cpu::IOATTN_ISA
