#include "cuda/decode/kernel.h"

#include <bit>
#include <optional>
#include <stdexcept>

#include "cuda/decode/relocate.h"
#include "cuda/launch/options.h"
#include "cuda/sm80/tiles.h"

namespace ioattn::cuda::decode {
namespace {

// With two blocks on each multiprocessor this hides an H100's latency. Twice as much was 2% slower.
constexpr int kPipelineBytes = 48 * 1024;
constexpr int kMaxStages = 6;
constexpr int kNarrowestSlice = 64;

/// Prefers the most warps, then two blocks on a multiprocessor, and then the deepest pipeline.
std::optional<Tile> fit(Tile tile, const KernelTraits& traits, const Target& target) {
  const bool asynchronous = target.architecture.code_path >= 80 && tile.gathers == 0;
  for (tile.warps = 4; tile.warps > 0; tile.warps /= 2) {
    const int deepest =
        asynchronous ? clamp(kPipelineBytes / tile.stage_bytes(traits), 3, kMaxStages) : 1;
    for (const int blocks : {2, 1}) {
      for (tile.stages = deepest; tile.stages >= min(deepest, 2); --tile.stages) {
        if (target.blocks_with(tile.shared_bytes(traits)) >= blocks) return tile;
      }
    }
  }
  return std::nullopt;
}

/// A second band halves the reads of K and V from shared memory.
Tile taller(const Tile& tile, const sm80::Build& build, const Target& target) {
  Tile tall = tile;
  tall.bands = 2;
  const std::optional<Tile> found = fit(tall, build.traits, target);
  const bool suits = found && found->warps == tile.warps &&
                     tile.width + tile.keys() <= sm80::register_budget(build);
  return suits ? *found : tile;
}

/// The gathering tile keeps the shape, and so the order of the sums.
Tile gathering(Tile tile) {
  tile.gathers = tile.stages = 1;
  return tile;
}

}  // namespace

KernelTraits traits_with_cache(const Problem& problem) {
  KernelTraits traits = traits_of(problem, 16);
  Features& on = traits.features;
  on.window = on.sinks = on.lse_rest = on.max_scores = 0;
  return traits;
}

bool fits(const Problem& problem, const Target& target) {
  const int least = sm80::tile_bytes(element_of(problem.dtype), 2 * kWarpRows, problem.dim);
  return target.blocks_with(least) > 0;
}

Kernel kernel_of(const Problem& problem, const Target& target, bool aligned, bool many_rows) {
  const KernelTraits traits = traits_with_cache(problem);
  const sm80::Build build = sm80::build_for(problem, target, traits);
  const int widest = min(traits.v_dim, build.method == sm80::Method::halves ? 256 : 128);
  const bool halves = build.method == sm80::Method::halves;
  Tile tile = {.bands = many_rows ? 1 : 0,
               .eight_bits = problem.kv_dtype == DType::float8_e4m3 ? 1 : 0,
               .latent = shares_loads(problem) ? 1 : 0};
  // Gathering needs the least memory, and so is also the last resort.
  for (tile.gathers = 0; tile.gathers < 2; ++tile.gathers) {
    for (tile.width = widest;; tile.width = static_cast<int>(std::bit_ceil<u32>(tile.width) / 2)) {
      if (std::optional<Tile> found = fit(tile, traits, target)) {
        if (halves && many_rows) found = taller(*found, build, target);
        return {build, aligned ? *found : gathering(*found)};
      }
      if (tile.width <= kNarrowestSlice) break;
    }
  }
  throw std::invalid_argument(
      "q has dim " + std::to_string(problem.dim) +
      " in float32, for which this GPU has too little shared memory; use float16");
}

KernelSource source_of(const Kernel& kernel) {
  const Tile& t = kernel.tile;
  const std::string tile = to_source("Tile", t);
  return source_of(Stub{.header = "decode/attend.cuh",
                        .scope = "ioattn::cuda::decode",
                        .function = "attend",
                        .template_arguments = template_arguments_of(kernel.build) + ", " + tile,
                        .params = "AttendParams",
                        .threads = t.threads(),
                        .resident = 1,
                        .architecture = kernel.build.architecture,
                        .definitions = definitions_of(kernel.build.traits)});
}

Launch dependent_launch(i64 blocks, int threads, int shared_bytes, const Target& target) {
  return {.blocks = static_cast<unsigned>(blocks),
          .threads = static_cast<unsigned>(threads),
          .shared_bytes = static_cast<unsigned>(shared_bytes),
          .programmatic = target.architecture.code_path >= kHopper};
}

void add_launch(const Kernel& kernel, const AttendParams& attend, const Caches& /*caches*/,
                LaunchList& launches) {
  const i64 blocks = i64{attend.work_tile_count} * attend.blocks_per_work_tile.value;
  // Without a list there is work for two blocks on each multiprocessor. If a third could start
  // under the kernel before, others would be left idle.
  const int least_bytes =
      attend.work_tiles == nullptr ? launches.target.shared_bytes / 3 + 1024 : 0;
  const int bytes = max(kernel.tile.shared_bytes(kernel.build.traits), least_bytes);
  launches.add(kernel, dependent_launch(blocks, kernel.tile.threads(), bytes, launches.target),
               relocated(attend));
}

}  // namespace ioattn::cuda::decode
