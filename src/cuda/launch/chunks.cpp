#include "cuda/launch/chunks.h"

#include "cuda/launch/staging.h"
#include "cuda/launch/tiling.h"
#include "cuda/launch/unseen_keys.h"

namespace ioattn::cuda {
namespace {

/// This leaves some of the bound to the call's small arrays.
constexpr double kRoomForEachByte = 2.45;
constexpr double kSpareRoom = 63 << 20;

int dq_columns_of(const Problem& problem) { return round_up(problem.dim, 8); }

double tile_bytes_of(const Problem& problem, const Geometry& tile) {
  const int words = tile.queries * (dq_columns_of(problem) + 1) + tile.queries / 32 + tile.dq_parts;
  return 4.0 * words + statistics_bytes(element_of(problem.dtype), tile.queries);
}

/// Makes equal cuts of at most so many.
Cuts evenly(int total, double most) {
  const int count = ceil_div(total, static_cast<int>(clamp<double>(most, 1, total)));
  return {total, ceil_div(total, count)};
}

}  // namespace

Chunks chunks_of(const Problem& problem, const Geometry& tile, Splits splits, bool only_long) {
  const double q_bytes = static_cast<double>(size_of(problem.dtype)) * problem.batch *
                         problem.queries * problem.heads * problem.dim;
  const double room = kRoomForEachByte * q_bytes + kSpareRoom;
  const int listed = most_listed(problem, only_long);
  const i64 tiles = most_tiles(problem, problem.queries, tile.queries, listed);
  expect_few_tiles(tiles, i64{problem.batch} * problem.heads, tile.queries);
  // These are for one KV head.
  const double tile_bytes = tile_bytes_of(problem, tile) * problem.group();
  const double split_bytes = splits.count() > 1 ? splits.count() * gradient_bytes(problem) : 0;
  const double heads = room / (static_cast<double>(tiles) * tile_bytes + split_bytes);
  Chunks chunks = {.kv_heads = evenly(problem.batch * problem.kv_heads, heads),
                   .positions = {listed, listed}};
  if (heads >= 1 || !problem.sequences.packed()) return chunks;
  // Any one sequence may have nearly all of the tokens. Where that alone fills the room, as at the
  // smallest dims, a chunk still needs many sequences.
  const int whole = problem.queries / tile.queries;
  chunks.positions =
      evenly(listed, max((room - split_bytes) / tile_bytes - whole - 2, whole / 16.0));
  return chunks;
}

QueryTiles take_query_tiles(const Problem& problem, const Geometry& tile, const Division& division,
                            const Chunks& chunks, Arena& arena) {
  const rules::Tiling tiling =
      take_tiling(problem, Side::queries, tile.queries, arena, chunks.listed());
  const i64 count = i64{chunks.kv_heads.each} * problem.group() * tiling.order.tiles;
  const bool has_semaphores = problem.deterministic || division.reduces_in_kernel;
  return {.statistics =
              arena.take<char>(count * statistics_bytes(element_of(problem.dtype), tile.queries)),
          .lse_rests = arena.take<float>(count * tile.queries),
          .dq = arena.take<float>(count * tile.queries * dq_columns_of(problem)),
          .dq_columns = dq_columns_of(problem),
          .blind = may_load_blind_queries(problem) ? arena.take<u32>(count * tile.queries / 32)
                                                   : nullptr,
          .dq_semaphores = has_semaphores ? arena.take<int>(count * tile.dq_parts) : nullptr,
          .semaphores_per_tile = tile.dq_parts,
          .ordered = problem.deterministic,
          .reduces_in_kernel = division.reduces_in_kernel,
          .release_every_step = division.release_every_step,
          .tiling = tiling};
}

Array take_splits(Array gradient, Splits splits, const Chunks& chunks, Arena& arena) {
  gradient.columns = round_up(gradient.columns, kAccessBytes / gradient.element_bytes);
  gradient.heads *= splits.count();
  const i64 head = i64{gradient.rows} * gradient.columns;
  const i64 elements = head * splits.count() * chunks.kv_heads.each;
  gradient.view = {.data = arena.take<char>(elements * gradient.element_bytes),
                   .batch_stride = head * gradient.heads,
                   .row_stride = gradient.columns,
                   .head_stride = head,
                   .column_stride = 1};
  return gradient;
}

}  // namespace ioattn::cuda
