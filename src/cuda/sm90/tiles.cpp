#include "cuda/sm90/tiles.h"

#include <cmath>

#include "cuda/launch/options.h"
#include "cuda/sm90/maps.h"

namespace ioattn::cuda::sm90 {
namespace {

int width_of(const Problem& problem) { return max(problem.dim, problem.v_dim); }

/// Returns the bytes of an element of a bias that can go through shared memory, or else 0. The
/// widest tiles leave no room for one.
int held_bias(const Problem& problem, int widest) {
  return can_map_bias(problem) && width_of(problem) <= widest ? features_of(problem).bias : 0;
}

/// Estimates the forward pass's time, in units that a warp group takes for a work tile of average
/// cost.
double forward_time(const Problem& problem, int length, int groups, int blocks) {
  const int tiles = ceil_div(length, groups * kGroupRows);
  const double waves =
      static_cast<double>(tiles) * problem.sequences.count * problem.heads / blocks;
  // The longest of unequal work tiles takes two units. A short last tile leaves groups idle.
  if (!problem.sequences.widest().uniform()) return groups * max(waves, 2.0);
  return groups + (std::ceil(waves) - 1) * ceil_div(length, kGroupRows) / tiles;
}

/// Up to dim 64 the softmax takes as long as the MMAs, so a third group fills gaps. Its taller
/// tiles waste more than that gains where the visible keys change from row to row, but are few.
bool suits_three_groups(const Problem& problem, int blocks) {
  // Three groups have room for a 16-bit bias, and registers for little beside it.
  const bool bias_fits =
      !problem.changes.bias.on() ||
      (held_bias(problem, 64) == 2 && !problem.mask.on() && !problem.changes.slopes.on());
  // Under a softcap the unit for tanh and exp is the limit, and two groups keep it as busy.
  const Features on = features_of(problem);
  if (has_irregular_mask(problem) || !bias_fits || on.softcap != 0 ||
      (on.score_mod & Features::kCostly) != 0)
    return false;
  const rules::Sequences& sequences = problem.sequences;
  const rules::Visibility widest = sequences.widest();
  const int length = problem.queries / (sequences.packed() ? max(sequences.count, 1) : 1);
  const bool long_enough =
      widest.uniform() ? length > 256 : min(length, widest.reach - widest.back + 1) > 2048;
  // Fewer, longer work tiles may also fill the GPU worse.
  constexpr double kGain = 1.1;
  return long_enough && forward_time(problem, length, 3, blocks) <
                            kGain * forward_time(problem, length, 2, blocks);
}

ForwardTile forward_tile(const Problem& problem, int blocks) {
  const int width = width_of(problem);
  const int bias = held_bias(problem, 192);
  ForwardTile tile = {.groups = 2, .keys = 128, .query_stages = 2, .key_stages = 2};
  tile.holds_bias = bias != 0 ? 1 : 0;
  if (width <= 64) {
    tile.groups = suits_three_groups(problem, blocks) ? 3 : 2;
    tile.key_stages = 3;
    // Two groups leave the tensor cores half idle, so ping-pong would only delay them, unless
    // mask_mod's many partial tiles give one group work to do meanwhile.
    tile.ping_pong = tile.groups == 3 || problem.mask_mod != nullptr ? 1 : 0;
  } else if (width <= 128) {
    if (bias == 2) tile.query_stages = 1;
    if (bias == 4) tile.keys = 64;
  } else {
    // Masks need tiles of whole cells.
    tile.keys = width <= 192 && bias == 0 && !features_of(problem).skips_cells() ? 96 : 64;
    tile.query_stages = 1;
  }
  return tile;
}

BackwardTile backward_tile(const Problem& problem) {
  const int width = width_of(problem);
  const int bias = held_bias(problem, 128);
  if (width > 128)
    return {.width = 256, .queries = 64, .query_stages = 2, .dout_stages = 1, .key_stages = 1};
  // A bias takes the place of K's second stage, which holds 128 queries' worth only at 16 bits.
  const bool bias_fits = bias != 4;
  // With these three together, 128 queries' scores would spill.
  const Features on = features_of(problem);
  const bool crowded = on.dropout != 0 && on.nonlinear() && on.bias != 0;
  const bool narrow = width <= 64 && bias_fits && !crowded;
  return {.width = narrow ? 64 : 128,
          .queries = narrow ? 128 : 64,
          .query_stages = 2,
          .dout_stages = 2,
          .key_stages = bias != 0 ? 1 : 2,
          .holds_bias = bias != 0 ? 1 : 0};
}

}  // namespace

ForwardKernel forward_kernel(const Problem& problem, int multiprocessors) {
  KernelTraits traits = traits_of(problem, 16);
  // Wider kernels lose nothing to the code for long sums.
  if (width_of(problem) <= 64 && problem.keys <= run_terms(traits.element))
    traits.features.guards = 0;
  return {.traits = traits, .tile = forward_tile(problem, multiprocessors)};
}

BackwardKernel backward_kernel(const Problem& problem) {
  return {.traits = backward_traits_of(problem, 16), .tile = backward_tile(problem)};
}

BiasGradientKernel bias_gradient_kernel(const Problem& problem) {
  return {.traits = bias_gradient_traits_of(problem, kPanelColumns)};
}

}  // namespace ioattn::cuda::sm90
