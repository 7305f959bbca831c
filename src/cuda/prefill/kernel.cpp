#include "cuda/prefill/kernel.h"

#include <numeric>

#include "cuda/decode/relocate.h"
#include "cuda/launch/options.h"
#include "cuda/sm90/kernels.h"
#include "cuda/sm90/launch.h"
#include "cuda/sm90/maps.h"

namespace ioattn::cuda::prefill {
namespace {

sm90::ForwardTile forward_tile(const KernelTraits& traits, bool eight_bits) {
  const int width = max(traits.dim, traits.v_dim);
  if (width > 192) return {.groups = 2, .keys = 64, .query_stages = 1, .key_stages = 2};
  if (width > 128) return {.groups = 2, .keys = 64, .query_stages = 1, .key_stages = 3};
  if (width > 64) return {.groups = 2, .keys = 128, .query_stages = 2, .key_stages = 2};
  // A third group has no registers to spare for a change of the scores, or for a function.
  const Features& on = traits.features;
  const bool three = !eight_bits && on.alibi == 0 && on.score_mod == 0 && on.mask_mod == 0;
  return {.groups = three ? 3 : 2,
          .keys = 128,
          .query_stages = 2,
          .key_stages = 4,
          .ping_pong = three ? 1 : 0};
}

/// A box is a whole number of the swizzle's groups of eight rows.
int box_rows_of(const rules::Cache& cache, int keys) {
  const int rows = std::gcd(cache.page_size, keys);
  return rows % 8 == 0 ? rows : 0;
}

}  // namespace

Kernel kernel_of(const Problem& problem) {
  KernelTraits traits = decode::traits_with_cache(problem);
  traits.features.max_scores = problem.has_max_scores ? 1 : 0;
  const bool eight_bits = problem.kv_dtype == DType::float8_e4m3;
  return {traits, {forward_tile(traits, eight_bits), eight_bits ? 1 : 0}};
}

KernelSource source_of(const Kernel& kernel) {
  const Tile& t = kernel.tile;
  const std::string tile = "Tile{" + to_source("sm90::ForwardTile", t.forward) + ", " +
                           std::to_string(t.eight_bits) + "}";
  return sm90::instance("prefill", kernel.traits, "prefill", "Params", ", " + tile, t.threads());
}

void add_launch(const Kernel& kernel, const decode::AttendParams& attend,
                const decode::Caches& caches, LaunchList& launches) {
  const int keys = kernel.tile.forward.keys;
  const int box_rows =
      caches.k.rows >= 8 && caches.k.batch > 0 ? box_rows_of(attend.cache, keys) : 0;
  const auto params = [=](const Relocator& to) {
    const auto map = [&](const Array& cache) {
      return box_rows > 0 ? sm90::map_cache(to(cache), box_rows) : sm90::TensorMap{};
    };
    return Params{to(attend), map(caches.k), map(caches.v), box_rows, 32 * box_rows / keys};
  };
  const i64 work_tiles = i64{attend.work_tile_count} * attend.blocks_per_work_tile.value;
  sm90::add_persistent(kernel, work_tiles, kernel.tile.threads(), 1, params, launches);
}

}  // namespace ioattn::cuda::prefill
