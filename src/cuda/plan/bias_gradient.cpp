#include "cuda/launch/mask_mod.h"
#include "cuda/launch/options.h"
#include "cuda/launch/score_mod.h"
#include "cuda/launch/staging.h"
#include "cuda/plan/calls.h"
#include "cuda/plan/family.h"

namespace ioattn::cuda {
namespace {

/// Decides into how many runs the sequences that share a bias are split, so that a small bias still
/// fills the GPU. Each run has sums of its own, which for a whole plane pay only after many steps.
int runs_of_sequences(int sequences, const BiasWorkTiles& work_tiles, const Gpu& gpu) {
  constexpr int kShortestRun = 16;
  constexpr int kWaves = 4;
  const bool linear = work_tiles.sums_rows || work_tiles.sums_columns;
  const i64 wanted = (linear ? kWaves : 1) * i64{gpu.multiprocessors} / work_tiles.count.count();
  return static_cast<int>(max<i64>(min<i64>(wanted, sequences / (linear ? 1 : kShortestRun)), 1));
}

/// A packed sequence's tiles are shared by a few work tiles, or by as many as an average one has
/// rows of them.
int work_rows(const Problem& problem, int tile_size) {
  const int rows = ceil_div(problem.queries, tile_size);
  if (!problem.sequences.packed()) return rows;
  return max(rows / max(problem.sequences.count, 1), min(rows, 16));
}

BiasWorkTiles take_work_tiles(const BackwardCall& call, int tile_size, const Gpu& gpu,
                              Arena& arena) {
  const Problem& problem = call.problem;
  const rules::Broadcast& dbias = call.dbias;
  BiasWorkTiles work_tiles = {.sums = dbias,
                              .sequences_each = 1,
                              .sums_rows = dbias.rows == 1 && problem.queries > 1,
                              .sums_columns = dbias.columns == 1 && problem.keys > 1};
  // Sums along queries or keys are small, and their work tiles long, so each head gets its own.
  const bool linear = work_tiles.sums_rows || work_tiles.sums_columns;
  work_tiles.count = {.batch = dbias.batches,
                      .row = ceil_div(dbias.rows, tile_size),
                      .head = linear ? problem.heads : dbias.heads,
                      .column = ceil_div(dbias.columns, tile_size)};
  if (call.dbias_by_token) {
    work_tiles.count = {problem.sequences.size(), work_rows(problem, tile_size), problem.heads, 1};
    return work_tiles;
  }
  if (dbias.batches == 1) {
    work_tiles.count.batch = runs_of_sequences(problem.sequences.count, work_tiles, gpu);
    work_tiles.sequences_each = ceil_div(problem.sequences.count, work_tiles.count.batch);
  }
  if (linear || work_tiles.count.batch > dbias.batches) {
    const int warps = ceil_div(min(tile_size, problem.queries), kWarpRows);
    const int rows = work_tiles.sums_rows ? warps : dbias.rows;
    work_tiles.sums =
        take_floats({work_tiles.count.batch, rows, work_tiles.count.head, dbias.columns}, arena);
  }
  return work_tiles;
}

CommonBiasGradient params_of(const BackwardCall& call, const RecomputationInputs& inputs,
                             const BiasWorkTiles& work_tiles) {
  const Problem& problem = call.problem;
  CommonBiasGradient params = {weighting_of(problem),
                               problem.heads,
                               work_tiles,
                               inputs.by_query,
                               statistic(problem, call.lse).as_rows(),
                               statistic(problem, call.lse_rest).as_rows(),
                               inputs.deltas,
                               inputs.served};
  params.scores.function = inputs.score_mod;
  return params;
}

SumOfScores sum_for_dbias(const BackwardCall& call) {
  return call.dbias_by_token ? SumOfScores::by_token : SumOfScores::bias;
}

/// launch(parameters) appends a kernel whose square tiles have `tile_size`.
template <class Launcher>
void sum_into_dbias(const BackwardCall& call, const RecomputationInputs& inputs, int tile_size,
                    LaunchList& launches, Launcher launch) {
  const BiasWorkTiles work_tiles = take_work_tiles(call, tile_size, launches.gpu, launches.arena);
  launch(params_of(call, inputs, work_tiles));
  if (work_tiles.sums.data != call.dbias.data)
    reduce(call.problem, work_tiles.sums, call.dbias, launches);
}

}  // namespace

void plan_bias_gradient(const BackwardCall& call, const RecomputationInputs& inputs,
                        LaunchList& launches) {
  const Problem& problem = call.problem;
  const BiasGradientKernel kernel = choose_bias_gradient(problem, sum_for_dbias(call), launches);
  sum_into_dbias(call, inputs, kernel.geometry().queries, launches,
                 [&](const CommonBiasGradient& params) {
                   kernel.add_to(launches, problem, inputs.arrays, params);
                 });
}

void plan_bias_tangent(const BackwardCall& call, const RecomputationInputs& inputs,
                       const tangent::Inputs& operands, LaunchList& launches) {
  const tangent::Kernel kernel = kernel_of(call.problem, tangent::Of::dbias, launches.target);
  sum_into_dbias(call, inputs, kernel.tile.columns, launches,
                 [&](const CommonBiasGradient& params) {
                   add_launch(kernel, tangent::BiasParams{params, operands}, launches);
                 });
}

void plan_captured_gradients(const BackwardCall& call, const RecomputationInputs& inputs,
                             LaunchList& launches) {
  const Problem& problem = call.problem;
  if (problem.deterministic) {
    throw std::invalid_argument(
        "score_mod captures a tensor that needs a gradient, which a GPU sums in no fixed order; "
        "that is not deterministic. Detach the tensor, or pass deterministic=False");
  }
  const BiasGradientKernel kernel = choose_bias_gradient(problem, SumOfScores::captured, launches);
  const Index count = {problem.sequences.count, work_rows(problem, kernel.geometry().queries),
                       problem.heads, 1};
  CommonBiasGradient params =
      params_of(call, inputs, {.count = count, .sequences_each = 1, .sums_columns = true});
  params.captured = take_captured_sums(call, inputs.score_mod, launches);
  kernel.add_to(launches, problem, inputs.arrays, params);
  finish_captured(call, {problem.sequences, inputs.served, inputs.score_mod, params.captured},
                  launches);
}

void plan_weights(const WeightsCall& call, LaunchList& launches) {
  const Problem& problem = call.problem;
  Staging staging(launches,
                  choose_bias_gradient(problem, sum_for_dbias(call), launches).geometry().has_tma);
  const Arrays arrays = {.q = staging.input(per_query(problem, call.q, problem.dim)),
                         .k = staging.input(per_key(problem, call.k, problem.dim)),
                         .v = per_key(problem, call.v, problem.v_dim),
                         .dout = per_query(problem, call.dout, problem.v_dim)};
  rules::SideMasks masks = take_masks(problem, Side::queries, launches.arena);
  int* served = take_served(problem, launches.arena);
  if (problem.sequences.packed())
    pack_tiles({.sequences = problem.sequences, .served = served}, launches);
  pack_mask({masks.dense}, launches);
  masks.function = classify(problem, Side::queries, served, {}, launches);
  plan_bias_gradient(call, {arrays, masks, tabulate(problem, served, launches), served}, launches);
}

}  // namespace ioattn::cuda
