#include "cuda/launch/mask_mod.h"
#include "cuda/launch/options.h"
#include "cuda/launch/score_mod.h"
#include "cuda/launch/staging.h"
#include "cuda/launch/unseen_keys.h"
#include "cuda/plan/calls.h"
#include "cuda/plan/family.h"

namespace ioattn::cuda {
namespace {

Schedule take_schedule(const Problem& problem, const Geometry& geometry, bool only_long,
                       LaunchList& launches) {
  const int blocks = geometry.at_once(launches.gpu.multiprocessors);
  const rules::Tiling tiling =
      take_balanced_tiling(problem, Side::queries, geometry.queries, blocks, launches.arena,
                           most_listed(problem, only_long));
  // A counter has to be zeroed first, which only pays if there is something to balance. That costs
  // a long call under 1%, and blocks that another kernel holds up could otherwise double its time.
  constexpr i64 kManyKeys = 16384;
  const bool is_long = i64{tiling.order.size()} * problem.keys >= kManyKeys * blocks;
  const bool dynamic =
      geometry.persistent && tiling.order.size() > blocks && (is_long || !has_equal_tiles(problem));
  return {.tiling = tiling, .counter = dynamic ? launches.arena.take<int>(1) : nullptr};
}

/// `eight_bits` takes the place of the call's inputs, if q has 8 bits.
void plan(const Problem& problem, const ForwardCall& call, const sm90::EightBitInputs& eight_bits,
          LaunchList& launches) {
  Arena& arena = launches.arena;
  const ForwardKernel kernel = choose_forward(problem, launches);
  const Geometry geometry = kernel.geometry();
  const std::vector short_kernels = sm80::short_forward_kernels(problem, launches.target);
  const bool packed = problem.sequences.packed();
  const bool has_short = !short_kernels.empty();
  const bool has_long = packed || !has_short;
  Staging staging(launches, geometry.has_tma && !has_short);
  Arrays arrays = {eight_bits.q, eight_bits.k, eight_bits.v};
  if (!problem.q_has_8_bits) {
    arrays = {staging.input(queries_of(call)), staging.input(per_key(problem, call.k, problem.dim)),
              staging.input(per_key(problem, call.v, problem.v_dim))};
  }
  arrays.out = staging.output(per_query(problem, call.out, problem.v_dim));
  int* key_counts = take_key_counts(problem, arena);
  int* served = take_served(problem, arena);
  const UnseenKeyParams unseen =
      take_unseen_keys(problem, {}, arrays.v, served, launches.gpu, arena);

  CommonForward params = {weighting_of(problem)};
  if (has_long && geometry.holds_bias)
    params.scores.bias = stage_bias(problem, geometry.has_tma, launches);
  params.prescale = take_prescale(params.scores);
  params.sequences = sequences_with(problem, key_counts);
  if (has_long) params.schedule = take_schedule(problem, geometry, has_short, launches);
  if (has_short) {
    params.runs = sm80::runs_for(problem, short_kernels.front(), launches.gpu);
    params.runs.served = served;
  }
  params.masks = take_masks(problem, Side::queries, arena);
  params.unseen = unseen.marks;
  params.scales = eight_bits.scales;
  params.sinks = problem.sinks;
  params.lse = statistic(problem, call.lse).as_rows();
  params.lse_rest = statistic(problem, call.lse_rest).as_rows();
  params.max_scores = statistic(problem, call.max_scores).as_rows();

  // Each of the next three kernels also zeroes the counter.
  int* counter = params.schedule.counter;
  if (packed) {
    Survey* surveys = has_short ? take_surveys(problem, arena) : nullptr;
    pack_tiles({problem.sequences, {params.schedule.tiling}, counter, served, surveys}, launches);
  }
  const bool classifies = problem.mask_mod != nullptr;
  const bool packs_mask = pack_mask(
      {params.masks.dense, key_counts, counter, classifies ? UnseenKeyParams{} : unseen}, launches);
  params.masks.function = classify(problem, Side::queries, served, {unseen, counter}, launches);
  if (counter != nullptr && !packed && !packs_mask && !classifies) launches.add_zeroing(counter);
  params.scores.function = tabulate(problem, served, launches);
  if (has_long) kernel.add_to(launches, problem, arrays, params);
  for (const sm80::ShortForward& own : short_kernels) add_launch(own, arrays, params, launches);
  staging.copy_outputs();
}

}  // namespace

void plan_forward(const ForwardCall& call, LaunchList& launches) {
  Problem problem = call.problem;
  problem.allow_fp8 = gains_by_quantising(problem, launches.target);
  if (problem.q_has_8_bits)
    return plan(problem, call, sm90::stage_float8(call, launches), launches);
  if (!problem.allow_fp8) return plan(problem, call, {}, launches);
  problem.q_has_8_bits = true;
  problem.kv_dtype = DType::float8_e4m3;
  plan(problem, call, sm90::quantise(call, launches), launches);
}

}  // namespace ioattn::cuda
