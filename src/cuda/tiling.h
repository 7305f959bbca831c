// Numbers a call's tiles for the kernels.
#pragma once

#include "core/arena.h"
#include "core/problem.h"
#include "cuda/utility.h"
#include "rules/tiling.h"

namespace ioattn::cuda {

enum class Side : std::uint8_t { queries, keys };

/// Head by head, each from its first tile to its last. Throws if there are too many to number.
rules::Tiling take_tiling(const Problem& problem, Side side, int tile_size, Arena& arena);

/// The same in an order that keeps all resident `blocks` busy to the end. Under a block mask, ranks
/// cover its strips, which may reach past the tensors' rows.
rules::Tiling take_balanced_tiling(const Problem& problem, Side side, int tile_size, int blocks,
                                   Arena& arena);

/// Whether all tiles are known to cost the same.
bool has_equal_tiles(const Problem& problem);

/// Fills in the lists of packed sequences. `keys` may be empty. Zeroes `counter` unless it is null.
void pack_tiles(const Problem& problem, const rules::Tiling& queries, const rules::Tiling& keys,
                int* counter, const Queue& queue);

}  // namespace ioattn::cuda
