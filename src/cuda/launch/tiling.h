// Numbers a call's tiles for the kernels.
#pragma once

#include "cuda/launch/utility.h"
#include "problem/arena.h"
#include "problem/problem.h"
#include "rules/tiling.h"

namespace ioattn::cuda {

enum class Side : std::uint8_t { queries, keys };

/// Bounds the tiles of one head of one batch entry, whose `rows` may be those of several packed
/// sequences. Here and below, at most `listed` packed sequences have tiles.
i64 most_tiles(const Problem& problem, int rows, int tile_size, int listed = rules::kMaxLength);

/// Bounds the packed sequences that have tiles, which may be only the long ones.
int most_listed(const Problem& problem, bool only_long);

/// Throws if `copies` of `tiles` are too many to number.
void expect_few_tiles(i64 tiles, i64 copies, int tile_size);

/// Numbers the tiles head by head, each from its first tile to its last. Throws if there are too
/// many to number.
rules::Tiling take_tiling(const Problem& problem, Side side, int tile_size, Arena& arena,
                          int listed);

/// Numbers the tiles in an order that keeps all resident `blocks` busy to the end. Under a block
/// mask, ranks cover its strips, which may reach past the tensors' rows.
rules::Tiling take_balanced_tiling(const Problem& problem, Side side, int tile_size, int blocks,
                                   Arena& arena, int listed);

/// Tells whether all tiles are known to cost the same.
bool has_equal_tiles(const Problem& problem);

/// Tells whether a mask can hide different keys from different queries, and so make tiles very
/// unequal.
bool has_irregular_mask(const Problem& problem);

/// Takes room for PackParams::served, or null unless the sequences are packed.
inline int* take_served(const Problem& problem, Arena& arena) {
  return problem.sequences.packed() ? arena.take<int>(1) : nullptr;
}

/// Takes room for PackParams::surveys.
Survey* take_surveys(const Problem& problem, Arena& arena);

/// Fills in the lists of packed sequences. Either may be empty.
void pack_tiles(const PackParams& params, LaunchList& launches);

}  // namespace ioattn::cuda
