#include "cuda/tangent/kernel.h"

#include <array>

#include "cuda/launch/options.h"
#include "cuda/sm80/tiles.h"

namespace ioattn::cuda::tangent {

// These are not in an unnamed namespace, where Relocator would not find them.
static void relocate(Inputs& x, const Relocator& to) {
  for (Matrix& operand : x.of_queries) to.update(operand.rows);
  for (Matrix& operand : x.of_keys) to.update(operand.rows);
  to.update(x.numbers);
}

static void relocate(Params& x, const Relocator& to) {
  to.update(x.scores, x.inputs, x.per_query.out.rows, x.per_query.out_tangent.rows, x.tiling,
            x.masks, x.result.rows, x.statistic);
}

static void relocate(BiasParams& x, const Relocator& to) {
  to.update(static_cast<CommonBiasGradient&>(x), x.inputs);
}

namespace {

constexpr int kNarrowest = 64;
/// Beside the first-order kernels, these hold more of each query's numbers, and more addresses.
constexpr int kOtherRegisters = 32;

struct Shape {
  int warps;
  int columns;
  int blocks;  ///< So many must fit a multiprocessor.
};

/// The fastest come first. A block's warps go in step, so only two blocks overlap one's
/// exponentials with the other's MMAs, but they read the streamed operands twice as often.
constexpr auto kShapes =
    std::to_array<Shape>({{4, 64, 2}, {8, 64, 1}, {8, 32, 1}, {4, 64, 1}, {4, 32, 1}, {4, 16, 1}});

/// Counts the registers that hold a warp's tiles.
int registers_of(const Tile& tile, const KernelTraits& traits) {
  const Features& on = traits.features;
  const int slopes = on.softcap + ((on.score_mod & Features::kHasSlope) != 0 ? 2 : 0);
  return (min(tile.result_dim(traits), tile.width) + (tile.products() + slopes) * tile.columns) / 2;
}

/// Each slice of the result computes all the scores anew, so wide slices pay even if they spill.
Tile sliced_tile(Of of, int width, const KernelTraits& traits, const Target& target, bool hopper) {
  const Tile narrow = {.of = of,
                       .warps = of == Of::dbias ? 2 : 4,
                       .columns = 32,
                       .width = min(width, 2 * kNarrowest),
                       .sliced = 1,
                       .sums_as_cluster = hopper ? 1 : 0};
  Tile wide = narrow;
  wide.warps = 8;
  wide.width = kBlockColumns;
  const Features& on = traits.features;
  const bool has_registers = traits.element != Element::fp32 && of != Of::out_tangent &&
                             on.dropout == 0 && !on.skips_cells() && !on.changes_scores();
  const bool suits = of != Of::dbias && width > narrow.width && has_registers &&
                     target.blocks_with(wide.shared_bytes(traits.element)) > 0;
  return suits ? wide : narrow;
}

unsigned shared_bytes(const Kernel& kernel) {
  return kernel.tile.shared_bytes(kernel.build.traits.element);
}

}  // namespace

Kernel kernel_of(const Problem& problem, Of of, const Target& target) {
  KernelTraits traits = traits_of(problem, 16);
  traits.features.sinks = traits.features.max_scores = traits.features.lse_rest = 0;
  const sm80::Build build = sm80::build_for(problem, target, traits);
  const bool hopper = target.has_hopper_family && traits.element != Element::fp32;
  const int width = round_up(max(traits.dim, traits.v_dim), kNarrowest);
  const int rows = Tile{of}.keeps_keys() ? problem.keys : problem.queries;
  for (const auto& [warps, columns, blocks] : kShapes) {
    if (of == Of::dbias || width > kBlockColumns) break;
    const Tile tile = {of, warps, columns, width, 0, hopper ? 1 : 0, 0};
    if ((warps == 4 || rows > tile.rows() / 2) &&
        registers_of(tile, traits) + kOtherRegisters <= sm80::register_budget(build) &&
        target.blocks_with(tile.shared_bytes(traits.element)) >= blocks) {
      return {build, tile};
    }
  }
  return {build, sliced_tile(of, width, traits, target, hopper)};
}

KernelSource source_of(const Kernel& kernel) {
  const auto& [of, warps, columns, width, sliced, wgmma, sums_as_cluster] = kernel.tile;
  std::string tile = "Tile{Of{" + std::to_string(static_cast<int>(of)) + "}";
  for (const int field : {warps, columns, width, sliced, wgmma, sums_as_cluster})
    tile += ", " + std::to_string(field);
  const std::string function = of == Of::dbias ? "bias_tangent" : "tangent";
  KernelSource source =
      source_of(Stub{.header = "tangent/" + function + ".cuh",
                     .scope = "ioattn::cuda::tangent",
                     .function = function,
                     .template_arguments = template_arguments_of(kernel.build) + ", " + tile + "}",
                     .params = of == Of::dbias ? "BiasParams" : "Params",
                     .threads = kernel.tile.threads(),
                     .resident = 1,
                     .architecture = kernel.build.architecture,
                     .definitions = definitions_of(kernel.build.traits)});
  if (wgmma != 0) source.architecture += "a";
  return source;
}

std::string purpose_of(const Kernel& kernel) { return cuda::purpose_of(kernel.build); }

void add_launch(const Kernel& kernel, const Params& params, LaunchList& launches) {
  const unsigned tiles = params.tiling.order.size();
  launches.add(kernel,
               {.blocks = tiles * kernel.tile.slices(kernel.build.traits),
                .threads = static_cast<unsigned>(kernel.tile.threads()),
                .shared_bytes = shared_bytes(kernel)},
               relocated(params));
}

void add_launch(const Kernel& kernel, const BiasParams& params, LaunchList& launches) {
  launches.add(kernel,
               {.blocks = params.work_tiles.blocks(),
                .threads = static_cast<unsigned>(kernel.tile.threads()),
                .shared_bytes = shared_bytes(kernel)},
               relocated(params));
}

}  // namespace ioattn::cuda::tangent
