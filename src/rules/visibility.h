// Which keys a query sees, and so which tiles a kernel visits and which of those it must mask.
#pragma once

#include "rules/portable.h"

namespace ioattn::rules {

/// Keeps the sum of two positions, plus a tile, within an int.
inline constexpr int kMaxLength = 1'000'000'000;

/// Covers the indices from `begin` up to, but without, `end`.
struct Span {
  int begin = 0;
  int end = 0;

  [[nodiscard]] IOATTN_RULE int size() const { return end - begin; }
  [[nodiscard]] IOATTN_RULE bool empty() const { return end <= begin; }
  [[nodiscard]] IOATTN_RULE bool contains(int i) const { return begin <= i && i < end; }
  [[nodiscard]] IOATTN_RULE bool holds(Span other) const {
    return begin <= other.begin && other.end <= end;
  }
  [[nodiscard]] IOATTN_RULE bool overlaps(Span other) const {
    return max(begin, other.begin) < min(end, other.end);
  }
};

/// Returns the indices in tile number `tile`.
IOATTN_RULE Span tile_span(int tile, int tile_size) {
  return {.begin = tile * tile_size, .end = (tile + 1) * tile_size};
}

/// Returns the numbers of the tiles that `span` touches.
IOATTN_RULE Span tiles_of(Span span, int tile_size) {
  if (span.empty()) return {};
  return {.begin = span.begin / tile_size, .end = ceil_div(span.end, tile_size)};
}

/// One sequence's visibility: query i sees key j if i + back <= j <= i + reach. Spans passed in may
/// run past the lengths, as a last tile does.
struct Visibility {
  int queries = 0;
  int keys = 0;
  int reach = 0;
  int back = 0;

  /// It needs back <= reach.
  static IOATTN_RULE Visibility band(int queries, int keys, i64 back, i64 reach) {
    return {.queries = queries,
            .keys = keys,
            .reach = static_cast<int>(clamp<i64>(reach, -queries, keys)),
            .back = static_cast<int>(clamp<i64>(back, -queries, keys))};
  }

  static IOATTN_RULE Visibility full(int queries, int keys) {
    return band(queries, keys, -queries, keys);
  }

  /// Tells whether every query sees every key.
  [[nodiscard]] IOATTN_RULE bool uniform() const {
    return reach >= keys - 1 && back <= 1 - queries;
  }

  [[nodiscard]] IOATTN_RULE Span keys_of(int query) const {
    return {.begin = clamp(query + back, 0, keys), .end = clamp(query + reach + 1, 0, keys)};
  }

  /// Keeps the first `length` of its keys. Those after the last one in sight become padding too.
  [[nodiscard]] IOATTN_RULE Visibility trimmed(int length) const {
    return {queries, min(length, queries + reach), reach, back};
  }

  [[nodiscard]] IOATTN_RULE Span queries_of(int key) const {
    if (key >= keys) return {.begin = queries, .end = queries};
    return {.begin = clamp(key - reach, 0, queries), .end = clamp(key - back + 1, 0, queries)};
  }

  /// Returns the keys that at least one of `rows` sees.
  [[nodiscard]] IOATTN_RULE Span keys_of_any(Span rows) const {
    if (rows.begin >= queries) return {};
    return {.begin = keys_of(rows.begin).begin, .end = keys_of(min(rows.end, queries) - 1).end};
  }

  /// Returns the queries that see at least one of `columns`.
  [[nodiscard]] IOATTN_RULE Span queries_of_any(Span columns) const {
    if (columns.begin >= keys) return {};
    return {.begin = queries_of(columns.begin).begin,
            .end = queries_of(min(columns.end, keys) - 1).end};
  }

  /// Tells whether the tile needs no mask. Rows past the last query do not count, columns past the
  /// last key do.
  [[nodiscard]] IOATTN_RULE bool sees_all(Span rows, Span columns) const {
    return columns.end <= keys_of(rows.begin).end &&
           columns.begin >= min(rows.end, queries) - 1 + back;
  }
};

}  // namespace ioattn::rules
