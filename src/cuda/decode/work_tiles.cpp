#include "cuda/decode/work_tiles.h"

#include <algorithm>
#include <random>

#include "cuda/decode/relocate.h"
#include "cuda/launch/tiling.h"

namespace ioattn::cuda::decode {
namespace {

constexpr int kCombineRows = 32;  // The combine kernel has a block for each so many rows.

SplitKv split_kv_of(const Problem& problem, const Shape& shape, i64 at_once) {
  SplitKv split_kv = {
      .cost_fraction = 1 / static_cast<float>(max<i64>(at_once, 1)),
      .least_keys = shape.rows <= kWarpRows || shape.width > kBlockColumns ? 128 : 256,
      .max_splits = kMaxSplits,
      .most_rows = rules::kMaxLength,
      .rounds_down = shape.persistent};
  // The workspace must provide for every sequence's splits here, so both splits and rows are few.
  if (problem.batch_invariant) {
    split_kv = {.least_keys = 512,
                .max_splits = 16,
                .most_rows = clamp(problem.group(), kWarpRows, shape.keys)};
  }
  split_kv.max_splits = split_kv.num_splits(0, problem.keys, 0);
  return split_kv;
}

bool has_single_tiles(const Problem& problem, const Shape& shape) {
  return (has_single_tokens(problem) ? 1 : problem.queries) * problem.group() <= shape.rows;
}

/// A list costs a launch. In return it orders the work tiles, and splits them to fill whole waves.
bool needs_list(const Problem& problem, const Shape& shape, i64 tiles, i64 at_once) {
  if (problem.sequences.size() > 32) return true;
  // A multiprocessor that is left alone with memory's bandwidth makes up for much imbalance.
  if (has_single_tiles(problem, shape)) return shape.persistent && tiles > at_once;
  if (tiles > at_once) return true;
  constexpr i64 kKeysPerLaunch = 768;
  const i64 splits = at_once / tiles;
  const i64 idle = problem.sequences.count > 1 ? at_once / 2 : at_once - splits * tiles;
  return problem.keys / splits * idle > kKeysPerLaunch * at_once;
}

/// Bounds the work tiles that are splits.
i64 most_splits(const Problem& problem, const Planning& p, i64 tiles) {
  if (problem.batch_invariant) {
    const i64 sequences = min<i64>(problem.sequences.size(), i64{problem.batch} * problem.queries);
    return p.split_kv.max_split_work_tiles(sequences);
  }
  if (!p.balances) return p.split_kv.max_split_work_tiles(tiles);
  const i64 all = p.split_kv.max_splits > 1 ? tiles * p.split_kv.max_splits : 0;
  return min<i64>(all, Balance::max_split_work_tiles(p.at_once()));
}

/// One block combines a row for each of its warps at a time, where the combine kernel takes all at
/// once. A launch costs as much as two more rounds. More are risked if only uneven lengths lead to
/// splits. In a cascade most work tiles leave partials, and each would be slowed.
bool combines_itself(const Problem& problem, const Shape& shape, const Results& p, i64 at_once) {
  if (shape.rows > kWarpRows || !has_single_tiles(problem, shape)) return false;
  if (p.cascade.pass != Cascade::Pass::none) return false;
  const i64 rounds = ceil_div<i64>(min<i64>(p.split_kv.max_splits, at_once), kSplitsAtOnce);
  const i64 more_rounds = (ceil_div(p.partial_rows, shape.keys / kWarpRows) - 1) * rounds;
  return more_rounds <= (i64{2} * problem.sequences.count > at_once ? 6 : 2);
}

u64 counter_tag() {
  static const u64 kTag = [] {
    std::random_device source;
    return std::uniform_int_distribution<u64>(1, ~u64{0} >> 8)(source) << 8;
  }();
  return kTag;
}

}  // namespace

bool has_single_tokens(const Problem& problem) {
  return problem.sequences.packed() && problem.queries <= problem.sequences.count;
}

void take_work_tiles(const Problem& problem, const Shape& shape, Results& results,
                     LaunchList& launches) {
  const int slices = ceil_div(problem.v_dim, shape.width);
  const i64 blocks_per_work_tile = i64{problem.kv_heads} * slices;
  const int rows = problem.queries * problem.group();
  const i64 tiles = problem.batch * most_tiles(problem, rows, shape.rows);
  expect_few_tiles(tiles, blocks_per_work_tile, shape.rows);
  const bool cascades = results.cascade.pass != Cascade::Pass::none;
  results.resident_blocks =
      max(launches.gpu.multiprocessors * shape.resident / shape.cluster_size, 1);
  const i64 at_once = results.resident_blocks / blocks_per_work_tile;
  const bool listed = cascades || needs_list(problem, shape, tiles, at_once);
  results.balances = listed && !problem.batch_invariant;
  results.split_kv = split_kv_of(problem, shape, at_once);
  results.group = rules::Divisor::of(problem.group());
  results.tile_rows = rules::Divisor::of(shape.rows);
  results.blocks_per_work_tile = rules::Divisor::of(static_cast<int>(blocks_per_work_tile));
  results.slices = rules::Divisor::of(slices);
  results.width = shape.width;
  results.partial_rows = std::min({rows, shape.rows, results.split_kv.most_rows});
  results.combine_parts = rules::Divisor::of(ceil_div(results.partial_rows, kCombineRows));

  results.counter_tag = combines_itself(problem, shape, results, at_once) ? counter_tag() : 0;

  const i64 splits = most_splits(problem, results, tiles);
  const i64 work_tiles =
      min(tiles + splits, results.balances ? tiles * results.split_kv.max_splits
                                           : results.split_kv.max_work_tiles(tiles));
  expect_few_tiles(work_tiles, blocks_per_work_tile, shape.rows);
  // Without a list, each work tile keeps its place among the unfinished ones.
  const i64 unfinished = cascades || (!listed && splits > 0) ? work_tiles : splits;
  const i64 partial_rows = (cascades ? splits : unfinished) * results.partial_rows +
                           (cascades ? i64{problem.batch} * rows : 0);
  const i64 partials = partial_rows * blocks_per_work_tile * ceil_div(shape.width, kPartialWidth);

  Arena& arena = launches.arena;
  results.work_tile_count = static_cast<int>(work_tiles);
  results.unfinished_count = results.counter_tag != 0 ? 0 : static_cast<int>(unfinished);
  results.work_tiles = listed ? arena.take<WorkTile>(work_tiles) : nullptr;
  results.found = listed ? arena.take<FoundTile>(tiles + problem.sequences.size()) : nullptr;
  results.unfinished = arena.take<WorkTile>(results.unfinished_count);
  results.queues = shape.persistent && listed ? arena.take<Queues>(1) : nullptr;
  results.partials = arena.take<float>(partials * partial_floats(kPartialWidth));
}

void add_combine(const Results& results, Element element, LaunchList& launches) {
  // With few rows, the time goes to the loads of their many splits. The two forms round
  // differently, so splits that must not depend on the batch always take the first.
  const bool few_rows = results.split_kv.is_invariant() ||
                        (results.work_tiles == nullptr && results.partial_rows <= kWarpRows);
  const i64 wanted = i64{results.unfinished_count} * results.blocks_per_work_tile.value *
                     results.combine_parts.value;
  const i64 blocks = min(wanted, i64{launches.gpu.multiprocessors} * (few_rows ? 2 : 8));
  launches.add(UtilityKernel{few_rows ? Utility::combine_splits : Utility::combine_rows,
                             launches.target.architecture, static_cast<int>(element)},
               dependent_launch(blocks, kCombineThreads, 0, launches.target), relocated(results));
}

}  // namespace ioattn::cuda::decode
