// The units of work. A tile is what one step of a kernel computes; a block is a run of query
// tiles, of one head or several of a group, that share each packed tile of K and V; a task is what
// a thread takes at a time.
//
// Tiles lie on a grid that starts with their sequence, and every sum runs over them in ascending
// order, so results do not depend on how a call is divided into blocks and tasks.
#pragma once

#include <cstdint>

#include "rules/cache.h"

namespace ioattn::cpu {

using rules::Span;

inline constexpr int kQueryTile = 64;
inline constexpr int kKeyTile = 64;
/// A sequence of up to this many queries takes the decode kernel.
inline constexpr int kFewQueries = 8;

inline bool has_few_queries(const rules::Sequence& sequence) {
  return sequence.visibility.queries <= kFewQueries;
}

constexpr Span overlap(Span a, Span b) {
  return {.begin = max(a.begin, b.begin), .end = min(a.end, b.end)};
}

constexpr Span shifted(Span span, int by) {
  return {.begin = span.begin + by, .end = span.end + by};
}

/// What `whole` shares with `other`, counted from the start of `whole`.
constexpr Span part_in(Span whole, Span other) {
  return shifted(overlap(whole, other), -whole.begin);
}

/// The part of `whole` in chunk number `chunk` of a grid that starts where it does.
constexpr Span chunk_of(Span whole, int chunk, int size) {
  const int begin = whole.begin + chunk * size;
  return {.begin = begin, .end = min(begin + size, whole.end)};
}

/// Where a sequence's keys are split (see split_kv.h), each split leaves a *part* for each head:
/// its sums for the one tile of queries. A later task combines a head's parts.
enum class Stage : std::uint8_t { whole, part, combine };

/// Those of one sequence. Each is a matrix with a column for each query, or in a forward pass of
/// few queries, that matrix's columns end to end.
struct Parts {
  void* data = nullptr;
  int rows = 0;
  int stride = 0;
  int keys_per_split = 0;
  int count = 0;  ///< For each head.
};

/// One block, against all keys or one split of them. With few queries, the heads may be of several
/// groups, and have no more than kQueryTile queries in all.
struct ForwardTask {
  rules::CachedSequence sequence;
  Span heads;
  Span queries;
  Span keys;
  Stage stage = Stage::whole;
  Parts parts;
};

/// Part of the work on one KV head of a sequence. A task that writes dq covers all keys, unless it
/// leaves a part; one that writes dk and dv covers all the group's heads and queries.
struct BackwardTask {
  rules::Sequence sequence;
  int kv_head = 0;
  Span heads;
  Span queries;
  Span keys;
  bool writes_dq = true;
  bool writes_dkv = true;
  Stage stage = Stage::whole;
  Parts parts;
};

/// One block of one head, against all keys.
struct TangentTask {
  rules::Sequence sequence;
  int head = 0;
  Span queries;
};

/// Up to a word's worth of a sequence's queries or keys, which mask_mod is to summarise.
struct SummaryTask {
  rules::Sequence sequence;
  int head = 0;
  bool of_keys = false;
  Span rows;
};

/// The most elements of a captured tensor's gradient that are written at once.
inline constexpr int kCapturedRun = 256;

/// A chunk of the bias's gradient, in that tensor's own indices. It starts on the grid of tiles,
/// and has no more rows than a block.
struct BiasTask {
  rules::Broadcast dbias;  ///< The call's, or a packed sequence's block of it.
  int batch = 0;
  int head = 0;
  Span rows;
  Span columns;
};

}  // namespace ioattn::cpu
