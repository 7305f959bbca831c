#include "cuda/hopper/forward.h"

#include <utility>

#include "cuda/hopper/launch.h"
#include "cuda/hopper/tiles.h"
#include "cuda/options.h"

namespace ioattn::cuda::hopper {

ForwardPlan::ForwardPlan(const ForwardCall& call, const Gpu& gpu, Arena& arena)
    : problem_(call.problem),
      kernel_(forward_kernel(problem_)),
      staging_(arena),
      q_(staging_.input(per_query(problem_, call.q, problem_.dim))),
      k_(staging_.input(per_key(problem_, call.k, problem_.dim))),
      v_(staging_.input(per_key(problem_, call.v, problem_.v_dim))),
      out_(staging_.output(per_query(problem_, call.out, problem_.v_dim))),
      lse_(statistic(problem_, call.lse)),
      lse_rest_(statistic(problem_, call.lse_rest)),
      masks_(take_masks(problem_, Side::queries, arena)),
      key_counts_(take_key_counts(problem_, arena)),
      schedule_{.tiling = take_balanced_tiling(problem_, Side::queries, kernel_.tile.queries(), gpu,
                                               arena)} {
  // A counter has to be zeroed first, which only pays if there is something to balance.
  if (!has_equal_tiles(problem_) && schedule_.tiling.order.size() > gpu.multiprocessors) {
    schedule_.counter = arena.take<int>(1);
  }
}

void ForwardPlan::run(const Queue& queue) const {
  // The kernel takes the maximum before it scales, which needs a rate that is surely positive.
  ScoreParams scores = score_params(problem_);
  float prescale = 1;
  if (scores.scale < 1e-30F) {
    prescale = std::exchange(scores.scale, 1);
    scores.rate = static_cast<float>(kLog2E);
  }
  const ForwardParams params = {
      .q = map_tensor(q_, kGroupRows),
      .k = map_tensor(k_, kernel_.tile.keys),
      .v = map_tensor(v_, kernel_.tile.keys),
      .out = map_tensor(out_, kStoreRows),
      .bias = kernel_.tile.holds_bias != 0 ? map_bias(problem_, kGroupRows) : MappedTensor{},
      .lse = lse_.as_rows(),
      .lse_rest = lse_rest_.as_rows(),
      .schedule = schedule_,
      .sequences = sequences_with(problem_, key_counts_),
      .masks = masks_,
      .scores = scores,
      .sinks = problem_.sinks,
      .dropout = problem_.dropout,
      .dropout_gain = static_cast<float>(problem_.dropout_gain),
      .group = problem_.group(),
      .prescale = prescale};
  CUfunction kernel = kernel_for(queue.gpu, kernel_);

  staging_.copy_inputs(queue);
  pack_mask({masks_.dense, key_counts_, schedule_.counter}, queue);
  if (problem_.sequences.packed()) {
    pack_tiles(problem_, schedule_.tiling, {}, schedule_.counter, queue);
  } else if (schedule_.counter != nullptr && !problem_.mask.on()) {
    check(driver().cuMemsetD32Async(reinterpret_cast<CUdeviceptr>(schedule_.counter), 0, 1,
                                    queue.stream),
          "zero the workspace");
  }
  launch(kernel, persistent(schedule_.tiling.order.size(), kernel_.tile.threads(), queue), &params);
  staging_.copy_outputs(queue);
}

}  // namespace ioattn::cuda::hopper
