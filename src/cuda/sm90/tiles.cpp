#include "cuda/sm90/tiles.h"

#include <cmath>

#include "cuda/launch/options.h"
#include "cuda/launch/staging.h"

namespace ioattn::cuda::sm90 {
namespace {

int width_of(const Problem& problem) { return max(problem.dim, problem.v_dim); }

/// The blocks of a cluster run the same code, on whole panels.
int columns_of_block(const Problem& problem, int dim, int multiple) {
  return min(round_up(dim, divides_columns(problem) ? kPanelColumns : multiple), kBlockColumns);
}

template <class Tile>
Tile with_columns(Tile tile, const Problem& problem) {
  tile.columns = {columns_of_block(problem, problem.dim, 8),
                  columns_of_block(problem, problem.v_dim, 8)};
  tile.divides_columns = divides_columns(problem) ? 1 : 0;
  return tile;
}

/// Returns the bytes of an element of a bias that can go through shared memory, or else 0. The
/// widest tiles leave no room for one.
int held_bias(const Problem& problem, int widest) {
  return has_tiled_bias(problem) && width_of(problem) <= widest ? features_of(problem).bias : 0;
}

bool has_plain_scores(const Problem& problem) {
  const Features on = features_of(problem);
  return on.dropout == 0 && !on.nonlinear() && !on.adds_to_scores();
}

/// At small dims the softmax takes as long as the MMAs, so a third group fills gaps. Its taller
/// tiles waste more than that gains where the visible keys change from row to row, but are few.
bool suits_three_groups(const Problem& problem) {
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
  const int length = problem.queries / sequences.per_entry();
  const bool long_enough =
      widest.uniform() ? length > 256 : min(length, widest.reach - widest.back + 1) > 2048;
  const bool fits_one_tile =
      !sequences.packed() && 2 * kGroupRows < length && length <= 3 * kGroupRows;
  return long_enough || fits_one_tile;
}

ForwardTile with_two_groups(ForwardTile tile, const Problem& problem) {
  tile.groups = 2;
  tile.query_stages = 2;
  // Up to dim 64, two groups leave the tensor cores half idle, so ping-pong would only delay them,
  // unless mask_mod's many partial tiles give one group work to do meanwhile.
  if (width_of(problem) <= 64 && problem.mask_mod == nullptr) tile.ping_pong = 0;
  return tile;
}

ForwardTile usual_forward_tile(const Problem& problem) {
  const int width = width_of(problem);
  const int bias = held_bias(problem, 192);
  ForwardTile tile = {.groups = 2, .keys = 128, .query_stages = 2, .key_stages = 2};
  tile.holds_bias = bias != 0 ? 1 : 0;
  if (width <= 64) {
    tile.groups = 3;
    tile.key_stages = 3;
    if (!suits_three_groups(problem)) return with_two_groups(tile, problem);
  } else if (width <= 96 && suits_three_groups(problem)) {
    const bool plain = has_plain_scores(problem) && !features_of(problem).skips_cells();
    tile = {.groups = 3, .keys = plain ? 96 : 64, .query_stages = 1, .key_stages = plain ? 2 : 3};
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

/// Estimates the forward pass's time, in units that a warp group takes for a work tile of average
/// cost.
double forward_time(const Problem& problem, const ForwardTile& tile, double heads_per_block) {
  const int length = problem.queries / problem.sequences.per_entry();
  const int tiles = ceil_div(length, tile.queries());
  const double waves = tiles * heads_per_block;
  // The longest of unequal work tiles takes two units. A short last tile leaves groups idle.
  if (!problem.sequences.widest().uniform()) return tile.groups * max(waves, 2.0);
  return tile.groups + (std::ceil(waves) - 1) * ceil_div(length, kGroupRows) / tiles;
}

/// Estimates the forward pass's time over few keys, in units that a warp group takes for one key.
double brief_forward_time(const Problem& problem, const ForwardTile& tile, double heads_per_block) {
  constexpr double kWorkTileOverhead = 380;
  constexpr double kIdleGroup = 0.8;  // It saves little, as the others' MMAs then overlap less.
  constexpr double kWithoutPingPong = 1.18;
  const rules::Visibility all = problem.sequences.widest();
  const int tiles = ceil_div(problem.queries, tile.queries());
  const double busy = static_cast<double>(ceil_div(problem.queries, kGroupRows)) / tiles;
  const double pace =
      (busy + kIdleGroup * (tile.groups - busy)) * (tile.ping_pong != 0 ? 1 : kWithoutPingPong);
  const auto time_of = [&](int number) {
    const rules::Span keys = all.keys_of_any(rules::tile_span(number, tile.queries()));
    return kWorkTileOverhead + pace * tile.keys * rules::tiles_of(keys, tile.keys).size();
  };
  const double waves = tiles * heads_per_block;
  if (all.uniform()) return std::ceil(waves) * time_of(0);
  return max(waves * (time_of(0) + time_of(tiles - 1)) / 2, time_of(tiles - 1));
}

/// Masks and the options that change scores need tiles of whole cells.
bool may_take_80_keys(const Problem& problem) {
  constexpr int kManyKeys = 2048;
  return width_of(problem) <= 128 && problem.keys < kManyKeys && !problem.sequences.packed() &&
         has_plain_scores(problem) && !features_of(problem).skips_cells();
}

ForwardTile eight_bit_tile(const Problem& problem) {
  if (width_of(problem) > 128)
    return {.groups = 2, .keys = kFloat8Keys, .query_stages = 1, .key_stages = 2};
  const bool three = has_plain_scores(problem) && suits_three_groups(problem);
  return {.groups = three ? 3 : 2, .keys = kFloat8Keys, .query_stages = 2, .key_stages = 4};
}

/// A tile's keys decide how sums are rounded, so the batch and the heads change only its groups.
ForwardTile forward_tile(const Problem& problem, int blocks) {
  const double heads = static_cast<double>(problem.sequences.count) * problem.heads / blocks;
  // Fewer, longer work tiles may fill the GPU worse.
  const auto with_best_groups = [&](const ForwardTile& three, const auto& time, double gain) {
    const ForwardTile two = with_two_groups(three, problem);
    return time(problem, three, heads) < gain * time(problem, two, heads) ? three : two;
  };
  if (problem.q_has_8_bits) {
    const ForwardTile tile = eight_bit_tile(problem);
    return tile.groups == 3 ? with_best_groups(tile, forward_time, 1.2) : tile;
  }
  const ForwardTile usual = usual_forward_tile(problem);
  // Tiles of 192 x 80 fit many lengths that those of 128 x 128 fit badly.
  const ForwardTile tall = {
      .groups = 3, .keys = 80, .query_stages = 2, .key_stages = width_of(problem) <= 64 ? 3 : 2};
  if (may_take_80_keys(problem) &&
      brief_forward_time(problem, tall, 1) < 0.95 * brief_forward_time(problem, usual, 1))
    return with_best_groups(tall, brief_forward_time, 1);
  return usual.groups == 3 ? with_best_groups(usual, forward_time, 1.1) : usual;
}

BackwardTile backward_tile(const Problem& problem) {
  const int width = width_of(problem);
  const int bias = held_bias(problem, 128);
  const Features on = features_of(problem);
  if (128 < width && width <= 192 && problem.v_dim <= 128 && has_plain_scores(problem) &&
      !has_long_gradients(problem))
    return {.width = 192, .queries = 64, .query_stages = 2, .dout_stages = 2, .key_stages = 1};
  if (width > 128)
    return {.width = kBlockColumns,
            .queries = 64,
            .query_stages = 2,
            .dout_stages = 1,
            .key_stages = 1};
  // A bias takes the place of K's second stage, which holds 128 queries' worth only at 16 bits.
  const bool bias_fits = bias != 4;
  // With these three together, 128 queries' scores would spill.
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

bool divides_columns(const Problem& problem) { return width_of(problem) > kBlockColumns; }

KernelTraits of_block(KernelTraits traits, const Problem& problem) {
  traits.dim = columns_of_block(problem, problem.dim, 16);
  traits.v_dim = columns_of_block(problem, problem.v_dim, 16);
  return traits;
}

bool needs_exact_sum(const Problem& problem) {
  return problem.has_lse || problem.sinks.on() || problem.dropout.on();
}

KernelTraits with_8_bits(KernelTraits traits) {
  traits.dim = round_up(traits.dim, 32);
  traits.v_dim = round_up(traits.v_dim, kPanelColumns);
  traits.features.guards = 0;
  return traits;
}

ForwardKernel forward_kernel(const Problem& problem, int multiprocessors) {
  if (problem.q_has_8_bits) {
    ForwardTile tile = forward_tile(problem, multiprocessors);
    tile.columns = {round_up(problem.dim, 16) / 2, round_up(problem.v_dim, 16) / 2};
    tile.eight_bits = problem.allow_fp8 ? ForwardTile::kInt8 : ForwardTile::kFloat8;
    tile.exact_sum = needs_exact_sum(problem) ? 1 : 0;
    return {with_8_bits(traits_of(problem, 16)), tile};
  }
  KernelTraits traits = of_block(traits_of(problem, 16), problem);
  // Wider kernels lose nothing to the code for long sums.
  if (width_of(problem) <= 64 && problem.keys <= run_terms(traits.element))
    traits.features.guards = 0;
  return {.traits = traits, .tile = with_columns(forward_tile(problem, multiprocessors), problem)};
}

BackwardKernel backward_kernel(const Problem& problem) {
  return {.traits = of_block(backward_traits_of(problem, 16), problem),
          .tile = with_columns(backward_tile(problem), problem)};
}

BiasGradientKernel bias_gradient_kernel(const Problem& problem) {
  return {.traits = bias_gradient_traits_of(problem, kPanelColumns)};
}

}  // namespace ioattn::cuda::sm90
