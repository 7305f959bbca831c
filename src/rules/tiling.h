// A numbering of the tiles of queries, or of keys, over all of a call's sequences and heads.
#pragma once

#include "rules/order.h"
#include "rules/sequences.h"

namespace ioattn::rules {

/// A list of these has one for each tile of a head, with a sequence's tiles side by side.
struct alignas(8) PackedTile {
  Sequence sequence;
  /// The sequence's entries start here. It is -1 in the unused entries at the list's end.
  int first;
  int first_of_queries;  ///< They start here in the list of query tiles.
};

struct Tiling {
  /// For packed sequences this is only a bound, whose tiles are the entries of the list.
  TileOrder order;
  int heads = 0;  ///< One sequence has this many.
  int tile_size = 0;
  bool of_keys = false;
  PackedTile* packed = nullptr;
  bool batch_inside = false;  ///< A head's sequences are adjacent, not a sequence's heads.
  int first_head = 0;         ///< The order leaves out so many of the whole batch's heads.

  struct Place {
    Sequence sequence;
    int head = 0;
    int rank = -1;             ///< It is -1 if the number is not in use.
    int first_of_queries = 0;  ///< Only packed sequences set this.
  };

  [[nodiscard]] IOATTN_RULE int tiles_in(const Sequence& sequence) const {
    return ceil_div(of_keys ? sequence.key_rows : sequence.visibility.queries, tile_size);
  }

  /// Keeps `some` of the whole batch's heads.
  [[nodiscard]] IOATTN_RULE Tiling with_heads(Span some) const {
    Tiling part = *this;
    part.order = {some.size(), order.tiles, min(order.interleaved, some.size()),
                  min(order.head_interleave, some.size())};
    if (packed != nullptr) part.heads = some.size();
    part.batch_inside = batch_inside && some.size() == order.heads;
    part.first_head = some.begin;
    return part;
  }

  /// Numbers in use come before all others. Each head's first `heavy` ranks lead.
  [[nodiscard]] IOATTN_FUNCTION Place at(const Sequences& sequences, int index,
                                         int heavy = 0) const {
    if (index >= order.size()) return {};
    if (packed == nullptr) {
      const auto [head, rank] = order.at(index, heavy);
      const int inside = batch_inside ? sequences.count : heads;
      const int outer = (first_head + head) / inside;
      const int inner = (first_head + head) % inside;
      return {.sequence = sequences.batch_entry(batch_inside ? inner : outer),
              .head = batch_inside ? outer : inner,
              .rank = rank};
    }
    const PackedTile entry = packed[index / heads];
    if (entry.first < 0) return {};
    const TileOrder within = {heads, tiles_in(entry.sequence), 0,
                              min(order.head_interleave, heads)};
    const auto [head, rank] = within.at(index - entry.first * heads);
    return {.sequence = entry.sequence,
            .head = first_head + head,
            .rank = rank,
            .first_of_queries = entry.first_of_queries};
  }
};

}  // namespace ioattn::rules
