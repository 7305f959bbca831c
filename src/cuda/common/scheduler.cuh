// The tile schedulers. A work tile is a tile of queries (forward) or of keys (backward). A
// scheduler tells which one a place in the schedule stands for, and which tiles stream past it.
#pragma once

#include "cuda/common/mask.cuh"

namespace ioattn::cuda {

struct WorkTile {
  rules::Sequence sequence;
  int head;  ///< In the backward pass, this is a KV head or one of its splits.
  int tile;
};

/// Says what a work tile of the backward pass reads.
struct Share {
  int kv_head;
  int first_head;     ///< It is the first of the query heads.
  int first_index;    ///< The sequence's head 0 would start here in QueryTiles.
  rules::Span tiles;  ///< Only these tiles of queries can see the keys.
};

/// Returns the key tiles that a tile of queries visits, from `begin` and up to `end` if these are
/// given.
template <Features kOn, int kQueries, int kKeys>
IOATTN_DEVICE auto key_tiles_of(const rules::SideMasks& by_query, const rules::Sequence& sequence,
                                int head, int tile, int begin = -1, int end = -1) {
  const rules::Span keys = sequence.visibility.keys_of_any(rules::tile_span(tile, kQueries));
  const rules::Span tiles = rules::tiles_of(keys, kKeys);
  const rules::Span within = {begin < 0 ? tiles.begin : clamp(begin, tiles.begin, tiles.end),
                              end < 0 ? tiles.end : end};
  return visited_tiles<kOn, kQueries, kKeys>(by_query, sequence, head, tile, within);
}

/// Returns the marks of the sequence's tile of keys that starts at `key`.
template <Features kOn, int kKeys>
IOATTN_DEVICE RowMarks marks_of(const UnseenKeys& unseen, const rules::Sequence& sequence,
                                int kv_head, int key) {
  if (!kOn.loads_unseen_keys() || unseen.words == nullptr) return {};
  const RowMarks marks = {unseen.of_head(sequence.batch, kv_head), sequence.first_key + key,
                          sequence.first_key + sequence.visibility.keys};
  return marks.of_tile(kKeys);
}

/// Under a block mask, tiles go in the order of their costs.
template <int kRows>
struct CostOrder {
  const rules::MaskSide& mask;
  bool on;

  /// Returns how many of each head's tiles are so costly that they must start before all others.
  [[nodiscard]] IOATTN_DEVICE int heavy() const {
    return on ? *mask.heavy * (rules::kStrip / kRows) : 0;
  }

  [[nodiscard]] IOATTN_DEVICE int tile_at(const rules::Tiling::Place& place, int head,
                                          int otherwise) const {
    return on ? mask.tile_at(mask.plane(place.sequence.number, head), place.rank, kRows)
              : otherwise;
  }
};

template <Features kOn, int kQueries, int kKeys>
class ForwardScheduler {
 public:
  IOATTN_DEVICE explicit ForwardScheduler(const CommonForward& p) : p_(p) {}

  [[nodiscard]] IOATTN_DEVICE int heavy() const { return order().heavy(); }

  /// The last queries go first, since under a causal mask they cost most.
  [[nodiscard]] IOATTN_DEVICE int tile_at(const rules::Tiling::Place& place) const {
    const int tiles = ceil_div(place.sequence.visibility.queries, kQueries);
    return order().tile_at(place, place.head, tiles - 1 - place.rank);
  }

  [[nodiscard]] IOATTN_DEVICE auto key_tiles(const WorkTile& work, int begin = -1) const {
    return key_tiles_of<kOn, kQueries, kKeys>(p_.masks, work.sequence, work.head, work.tile, begin);
  }

 private:
  static_assert(kOn.block_mask == 0 || rules::kStrip % kQueries == 0);

  [[nodiscard]] IOATTN_DEVICE CostOrder<kQueries> order() const {
    return {p_.masks.blocks, kOn.block_mask != 0 && !p_.sequences.packed()};
  }

  const CommonForward& p_;
};

/// If they use dQ semaphores, a head's work tiles come in the order of their keys.
template <Features kOn, int kQueries, int kKeys>
class BackwardScheduler {
 public:
  IOATTN_DEVICE explicit BackwardScheduler(const CommonBackward& p) : p_(p) {}

  [[nodiscard]] IOATTN_DEVICE int heavy() const { return order().heavy(); }

  [[nodiscard]] IOATTN_DEVICE int tile_at(const rules::Tiling::Place& place) const {
    return order().tile_at(place, first_head(place), place.rank);
  }

  /// A split takes the same queries with every tile of keys, so all contributors to a tile of dQ
  /// belong to one head of the schedule.
  [[nodiscard]] IOATTN_DEVICE Share share_of(const rules::Tiling::Place& place, int tile) const {
    const rules::Tiling& all = p_.query_tiles.tiling;
    const int count = ceil_div(place.sequence.visibility.queries, kQueries);
    const int earlier =
        p_.sequences.packed() ? place.first_of_queries : place.sequence.batch * count;
    const rules::Span own =
        rules::tile_span(place.head % p_.splits.queries, ceil_div(count, p_.splits.queries));
    const rules::Span seeing = tiles_seeing(place.sequence, tile);
    return {
        .kv_head = place.head / p_.splits.count(),
        .first_head = first_head(place),
        .first_index = all.heads * earlier - all.first_head * count,
        .tiles = {clamp(seeing.begin, own.begin, own.end), clamp(seeing.end, own.begin, own.end)}};
  }

  /// Returns the tiles of queries that see a tile of keys, if only positions count.
  static IOATTN_DEVICE rules::Span tiles_seeing(const rules::Sequence& sequence, int tile) {
    return rules::tiles_of(sequence.visibility.queries_of_any(rules::tile_span(tile, kKeys)),
                           kQueries);
  }

  /// Returns a query tile's index in QueryTiles.
  static IOATTN_DEVICE int index_of(const auto& work, int head, int tile) {
    return work.share.first_index + head * ceil_div(work.sequence.visibility.queries, kQueries) +
           tile;
  }

  [[nodiscard]] IOATTN_DEVICE auto query_tiles(const auto& work, int head) const {
    return visited_tiles<kOn, kKeys, kQueries, true>(p_.by_key, work.sequence, head, work.tile,
                                                     work.share.tiles);
  }

  /// Returns the key tiles that contribute to a tile of dQ.
  [[nodiscard]] IOATTN_DEVICE auto key_tiles(const WorkTile& work, int head, int tile) const {
    return key_tiles_of<kOn, kQueries, kKeys>(p_.by_query, work.sequence, head, tile);
  }

  /// Returns the contributors that come before this work tile.
  [[nodiscard]] IOATTN_DEVICE auto earlier_key_tiles(const WorkTile& work, int head,
                                                     int tile) const {
    return key_tiles_of<kOn, kQueries, kKeys>(p_.by_query, work.sequence, head, tile, -1,
                                              work.tile);
  }

 private:
  static_assert(kOn.block_mask == 0 || rules::kStrip % kKeys == 0);

  [[nodiscard]] IOATTN_DEVICE int first_head(const rules::Tiling::Place& place) const {
    return place.head / p_.splits.queries * p_.group;
  }

  [[nodiscard]] IOATTN_DEVICE CostOrder<kKeys> order() const {
    const bool any_order = p_.query_tiles.dq_semaphores == nullptr && !p_.sequences.packed();
    return {p_.by_key.blocks, kOn.block_mask != 0 && any_order};
  }

  const CommonBackward& p_;
};

}  // namespace ioattn::cuda
