#include "cuda/hopper/backward.h"

#include "cuda/hopper/bias_jobs.h"
#include "cuda/hopper/launch.h"
#include "cuda/hopper/tiles.h"
#include "cuda/options.h"

namespace ioattn::cuda::hopper {
namespace {

QueryTiles take_query_tiles(const Problem& problem, const BackwardKernel& kernel, Arena& arena) {
  const BackwardTile& tile = kernel.tile;
  const rules::Tiling tiling = take_tiling(problem, Side::queries, tile.queries, arena);
  const i64 count = tiling.order.size();
  return {.statistics = arena.take<char>(count * statistics_bytes(tile.queries)),
          .lse_rests = arena.take<float>(count * tile.queries),
          .dq = arena.take<float>(count * tile.queries * tile.width),
          .turns = kernel.ordered != 0 ? arena.take<int>(count * BackwardTile::kWarps) : nullptr,
          .tiling = tiling};
}

}  // namespace

BackwardPlan::BackwardPlan(const BackwardCall& call, const Gpu& gpu, Arena& arena)
    : call_(call),
      problem_(call.problem),
      kernel_(backward_kernel(problem_)),
      staging_(arena),
      q_(staging_.input(per_query(problem_, call.q, problem_.dim))),
      k_(staging_.input(per_key(problem_, call.k, problem_.dim))),
      v_(staging_.input(per_key(problem_, call.v, problem_.v_dim))),
      out_(staging_.input(per_query(problem_, call.out, problem_.v_dim))),
      lse_(statistic(problem_, call.lse)),
      lse_rest_(statistic(problem_, call.lse_rest)),
      dout_(staging_.input(per_query(problem_, call.dout, problem_.v_dim))),
      dlse_(statistic(problem_, call.dlse)),
      dq_(staging_.output(per_query(problem_, call.dq, problem_.dim))),
      dk_(staging_.output(per_key(problem_, call.dk, problem_.dim))),
      dv_(staging_.output(per_key(problem_, call.dv, problem_.v_dim))),
      schedule_{.tiling = take_balanced_tiling(problem_, Side::keys, kernel_.tile.keys, gpu, arena),
                .counter = arena.take<int>(1)},
      query_tiles_(take_query_tiles(problem_, kernel_, arena)),
      by_key_(take_masks(problem_, Side::keys, arena)) {
  const rules::Broadcast& dbias = call.dbias;
  if (problem_.deterministic || dbias.on()) by_query_ = take_masks(problem_, Side::queries, arena);
  const Index per_row = {problem_.batch, problem_.queries, problem_.heads, 1};
  if (call.dsinks.on()) sink_terms_ = take_floats(per_row, arena);
  if (!dbias.on()) return;
  deltas_ = take_floats(per_row, arena);
  bias_jobs_ = take_bias_jobs(problem_, dbias, gpu, arena);
}

void BackwardPlan::run(const Queue& queue) const {
  staging_.copy_inputs(queue);
  if (problem_.sequences.packed()) {
    pack_tiles(problem_, query_tiles_.tiling, schedule_.tiling, nullptr, queue);
  }
  pack_mask({by_query_.dense}, queue);
  pack_mask({by_key_.dense}, queue);
  prepare(queue);
  sweep(queue);
  finish(queue);
  if (call_.dbias.on()) sum_bias_gradient(queue);
  if (call_.dsinks.on()) reduce(problem_, sink_terms_, call_.dsinks, queue);
  staging_.copy_outputs(queue);
}

void BackwardPlan::prepare(const Queue& queue) const {
  const PrepareParams params = {.out = out_.as_rows(),
                                .dout = dout_.as_rows(),
                                .lse = lse_.as_rows(),
                                .dlse = dlse_.as_rows(),
                                .lse_rest = lse_rest_.as_rows(),
                                .deltas = rows_of(deltas_),
                                .sink_terms = rows_of(sink_terms_),
                                .sinks = problem_.sinks,
                                .query_tiles = query_tiles_,
                                .sequences = problem_.sequences,
                                .counter = schedule_.counter,
                                .v_dim = problem_.v_dim,
                                .delta_scale = static_cast<float>(1 / problem_.dropout_gain)};
  launch_side(SideKernel::Side::prepare, &params, queue);
}

void BackwardPlan::sweep(const Queue& queue) const {
  const BackwardParams params = {
      .q = map_tensor(q_, kernel_.tile.queries),
      .k = map_tensor(k_, kernel_.tile.keys),
      .v = map_tensor(v_, kernel_.tile.keys),
      .dout = map_tensor(dout_, kernel_.tile.queries),
      .dk = map_tensor(dk_, kStoreRows),
      .dv = map_tensor(dv_, kStoreRows),
      .bias =
          kernel_.tile.holds_bias != 0 ? map_bias(problem_, kernel_.tile.queries) : MappedTensor{},
      .statistics = record_map(query_tiles_.statistics, query_tiles_.tiling.order.size(),
                               statistics_bytes(kernel_.tile.queries)),
      .query_tiles = query_tiles_,
      .schedule = schedule_,
      .sequences = problem_.sequences,
      .by_query = by_query_,
      .by_key = by_key_,
      .scores = score_params(problem_),
      .dropout = problem_.dropout,
      .dropout_gain = static_cast<float>(problem_.dropout_gain),
      .group = problem_.group(),
      .scale = static_cast<float>(problem_.scale)};
  launch(kernel_for(queue.gpu, kernel_),
         persistent(schedule_.tiling.order.size(), BackwardTile::threads(), queue), &params);
}

void BackwardPlan::finish(const Queue& queue) const {
  const FinishParams params = {.dq = dq_.as_rows(),
                               .query_tiles = query_tiles_,
                               .sequences = problem_.sequences,
                               .dim = problem_.dim,
                               .scale = static_cast<float>(problem_.scale * problem_.dropout_gain)};
  launch_side(SideKernel::Side::finish, &params, queue);
}

void BackwardPlan::sum_bias_gradient(const Queue& queue) const {
  constexpr int kSize = BiasGradientTile::kSize;
  const BiasGradientParams params = {.q = map_tensor(q_, kSize),
                                     .k = map_tensor(k_, kSize),
                                     .v = map_tensor(v_, kSize),
                                     .dout = map_tensor(dout_, kSize),
                                     .lse = lse_.as_rows(),
                                     .lse_rest = lse_rest_.as_rows(),
                                     .deltas = rows_of(deltas_),
                                     .sequences = problem_.sequences,
                                     .masks = by_query_,
                                     .scores = score_params(problem_),
                                     .dropout = problem_.dropout,
                                     .dropout_gain = static_cast<float>(problem_.dropout_gain),
                                     .heads = problem_.heads,
                                     .group = problem_.group(),
                                     .jobs = bias_jobs_};
  launch(kernel_for(queue.gpu, bias_gradient_kernel(problem_)),
         persistent(bias_jobs_.count.count(), BiasGradientTile::kThreads, queue), &params);
  if (bias_jobs_.sums.data != call_.dbias.data)
    reduce(problem_, bias_jobs_.sums, call_.dbias, queue);
}

Rows BackwardPlan::rows_of(const rules::Broadcast& floats) const {
  return array_of(problem_, floats).as_rows();
}

void BackwardPlan::launch_side(SideKernel::Side side, const void* params,
                               const Queue& queue) const {
  const SideKernel kernel = {
      .side = side, .element = kernel_.operands.element, .tile = kernel_.tile};
  const auto blocks = static_cast<unsigned>(query_tiles_.tiling.order.size());
  launch(kernel_for(queue.gpu, kernel),
         {.blocks = blocks, .threads = kSideThreads, .stream = queue.stream}, params);
}

}  // namespace ioattn::cuda::hopper
