#include "cuda/prefill/kernel.h"

#include <numeric>

#include "cuda/decode/relocate.h"
#include "cuda/launch/options.h"
#include "cuda/sm90/kernels.h"
#include "cuda/sm90/launch.h"
#include "cuda/sm90/maps.h"
#include "cuda/sm90/tiles.h"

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

Kernel float8_kernel(const Problem& problem, const KernelTraits& traits) {
  const bool wide = max(traits.dim, traits.v_dim) > 128;
  const bool three = !wide && !traits.features.changes_scores() && traits.features.mask_mod == 0;
  const sm90::ForwardTile forward = {.groups = three ? 3 : 2,
                                     .keys = sm90::kFloat8Keys,
                                     .query_stages = wide ? 1 : 2,
                                     .key_stages = wide ? 2 : 4,
                                     .eight_bits = sm90::ForwardTile::kFloat8,
                                     .exact_sum = sm90::needs_exact_sum(problem) ? 1 : 0};
  return {sm90::with_8_bits(traits), {forward, 1}};
}

/// Each group takes whole partials of the output's columns.
Kernel latent_kernel(const Problem& problem, KernelTraits traits, int eight_bits) {
  const int half = round_up(traits.v_dim / 2, decode::kPartialWidth);
  traits.dim = max(traits.dim - half, half);
  traits.v_dim = half;
  const i64 queries =
      problem.batch_invariant ? 1 : max(problem.queries / problem.sequences.per_entry(), 1);
  const bool has_boxes = box_rows_of(problem.cache, sm90::kGroupRows) > 0;
  const int multicasts = has_boxes && queries * problem.group() > sm90::kGroupRows ? 1 : 0;
  return {
      traits,
      {{.groups = 1, .keys = 64, .query_stages = 1, .key_stages = 2}, eight_bits, 1, multicasts}};
}

/// Divides a latent cache's channels between the kernel's two pipelines.
decode::Caches in_two_parts(const Array& cache, int first) {
  decode::Caches parts = {cache, cache};
  parts.v.columns = first;
  parts.k.columns -= first;
  parts.k.view.data = static_cast<char*>(cache.view.data) + i64{first} * cache.element_bytes;
  return parts;
}

}  // namespace

Kernel kernel_of(const Problem& problem) {
  KernelTraits traits = decode::traits_with_cache(problem);
  traits.features.max_scores = problem.has_max_scores ? 1 : 0;
  const int eight_bits = problem.kv_dtype == DType::float8_e4m3 ? 1 : 0;
  if (problem.q_has_8_bits) return float8_kernel(problem, traits);
  if (decode::shares_loads(problem)) return latent_kernel(problem, traits, eight_bits);
  traits = sm90::of_block(traits, problem);
  sm90::ForwardTile forward = forward_tile(traits, eight_bits != 0);
  forward.divides_columns = sm90::divides_columns(problem) ? 1 : 0;
  return {traits, {forward, eight_bits}};
}

KernelTraits Kernel::served() const {
  if (tile.latent == 0) return sm90::of_cluster(traits, tile.forward);
  KernelTraits all = traits;
  all.dim += traits.v_dim;
  all.v_dim = width();
  return all;
}

KernelSource source_of(const Kernel& kernel) {
  const Tile& t = kernel.tile;
  const std::string tile = "Tile{" + to_source("sm90::ForwardTile", t.forward) + ", " +
                           std::to_string(t.eight_bits) + ", " + std::to_string(t.latent) + ", " +
                           std::to_string(t.multicasts) + "}";
  return sm90::instance("prefill", kernel.traits, "prefill", "Params", ", " + tile, t.threads());
}

void add_launch(const Kernel& kernel, decode::AttendParams attend, decode::Caches caches,
                LaunchList& launches) {
  if (kernel.tile.latent != 0) {
    caches = in_two_parts(caches.k, kernel.traits.v_dim);
    attend.k = caches.k.as_elements();
    attend.v = caches.v.as_elements();
  }
  const int keys = kernel.tile.forward.keys;
  const int box_rows =
      caches.k.rows >= 8 && caches.k.batch > 0 ? box_rows_of(attend.cache, keys) : 0;
  const auto params = [=](const Relocator& to) {
    const auto map = [&](const Array& cache) {
      return box_rows > 0 ? sm90::map_cache(to(cache), box_rows) : sm90::TensorMap{};
    };
    return Params{to(attend),
                  map(caches.k),
                  map(caches.v),
                  box_rows,
                  box_rows > 0 ? keys / box_rows : 0,
                  32 * box_rows / keys};
  };
  const i64 work_tiles = i64{attend.work_tile_count} * attend.blocks_per_work_tile.value;
  sm90::add_persistent(kernel, work_tiles, kernel.tile.threads(), kernel.tile.blocks(), params,
                       launches);
}

}  // namespace ioattn::cuda::prefill
