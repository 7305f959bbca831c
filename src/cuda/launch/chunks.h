// Bounds the backward pass's workspace. The dQ accumulator has whole tiles, which can be many times
// the size of short sequences, and splits have a dK and a dV each. The pass then serves its work in
// chunks, one after another, that use the same memory.
#pragma once

#include "cuda/launch/division.h"

namespace ioattn::cuda {

struct Cuts {
  int total = 1;
  int each = 1;

  [[nodiscard]] int count() const { return ceil_div(total, each); }

  [[nodiscard]] rules::Span operator[](int i) const {
    return {i * each, min((i + 1) * each, total)};
  }
};

struct Chunks {
  Cuts kv_heads;  ///< They count over the whole batch.
  /// Packed sequences are cut by PackParams::chunk_position(), if even one KV head is too large.
  Cuts positions;

  /// Bounds a chunk's packed sequences, with the tokens before and after all of them.
  [[nodiscard]] int listed() const { return positions.each + 2; }
};

/// A chunk's arrays then take at most 2.5 times the size of q, and 64 MiB. With `only_long`, short
/// packed sequences have no tiles.
Chunks chunks_of(const Problem& problem, const Geometry& tile, Splits splits, bool only_long);

// These two take the arrays for one chunk, but describe them as if they had all of the heads.

QueryTiles take_query_tiles(const Problem& problem, const Geometry& tile, const Division& division,
                            const Chunks& chunks, Arena& arena);

/// Returns a stand-in for dK or dV that has a head for each split.
Array take_splits(Array gradient, Splits splits, const Chunks& chunks, Arena& arena);

}  // namespace ioattn::cuda
