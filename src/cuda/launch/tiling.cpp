#include "cuda/launch/tiling.h"

#include <stdexcept>

namespace ioattn::cuda {
namespace {

rules::TileOrder checked_order(i64 heads, i64 tiles, int tile_size) {
  expect_few_tiles(tiles, heads, tile_size);
  return {.heads = static_cast<int>(heads), .tiles = static_cast<int>(tiles)};
}

}  // namespace

i64 most_tiles(const Problem& problem, int rows, int tile_size, int listed) {
  if (!problem.sequences.packed()) return ceil_div(rows, tile_size);
  // Each packed sequence that has a row can end on a short tile.
  return i64{rows / tile_size} + min(min(rows, problem.sequences.size()), listed);
}

int most_listed(const Problem& problem, bool only_long) {
  const rules::Sequences& all = problem.sequences;
  return only_long ? long_sequences_before(all.queries, all.keys) + 2 : all.size();
}

void expect_few_tiles(i64 tiles, i64 copies, int tile_size) {
  if (copies <= rules::kMaxLength / tiles) return;
  throw std::invalid_argument("q and k have too many rows for one call on a GPU: at most " +
                              std::to_string(rules::kMaxLength) + " tiles of " +
                              std::to_string(tile_size) + " are allowed; split the batch");
}

rules::Tiling take_tiling(const Problem& problem, Side side, int tile_size, Arena& arena,
                          int listed) {
  const bool of_keys = side == Side::keys;
  const int heads = of_keys ? problem.kv_heads : problem.heads;
  const int rows = of_keys ? problem.keys : problem.queries;
  const bool packed = problem.sequences.packed();
  const i64 tiles = most_tiles(problem, rows, tile_size, listed);
  return {.order = checked_order(i64{problem.batch} * heads, tiles, tile_size),
          .heads = heads,
          .tile_size = tile_size,
          .of_keys = of_keys,
          .packed = packed ? arena.take<rules::PackedTile>(tiles) : nullptr};
}

rules::Tiling take_balanced_tiling(const Problem& problem, Side side, int tile_size, int blocks,
                                   Arena& arena, int listed) {
  rules::Tiling tiling = take_tiling(problem, side, tile_size, arena, listed);
  if (problem.sequences.packed()) return tiling;
  if (const rules::BlockMask& mask = problem.block_mask; mask.on()) {
    const int strips = (side == Side::keys ? mask.by_key : mask.by_query).strips;
    tiling.order =
        checked_order(tiling.order.heads, strips * (rules::kStrip / tile_size), tile_size);
  }
  tiling.order = rules::TileOrder::of(tiling.order.heads, tiling.order.tiles, blocks,
                                      has_equal_tiles(problem));
  // A head's bias outweighs its other tensors, and is read from memory once if its users coincide.
  const rules::Broadcast& bias = problem.changes.bias;
  tiling.batch_inside = bias.batch_stride == 0 && bias.head_stride != 0 && bias.row_stride != 0;
  return tiling;
}

bool has_equal_tiles(const Problem& problem) {
  const rules::Sequences& sequences = problem.sequences;
  return sequences.widest().uniform() && !sequences.packed() && !sequences.key_counts.given() &&
         !problem.block_mask.on() && !problem.mask.on() && problem.mask_mod == nullptr;
}

bool has_irregular_mask(const Problem& problem) {
  return problem.block_mask.on() || problem.mask_mod != nullptr ||
         (problem.mask.on() && problem.mask.row_stride != 0);
}

Survey* take_surveys(const Problem& problem, Arena& arena) {
  return arena.take<Survey>(PackParams{problem.sequences}.survey_count());
}

void pack_tiles(const PackParams& params, LaunchList& launches) {
  if (params.surveys != nullptr && params.chunk.begin == 0)
    add_utility(Utility::survey_offsets, i64{32} * params.survey_count(), params, launches);
  add_utility(Utility::pack_tiles, kUtilityThreads, params, launches);
}

}  // namespace ioattn::cuda
