// The Hopper kernels' configurations: all that goes into a compile, and so into the cache key.
#pragma once

#include "cuda/launch/family.h"
#include "cuda/sm90/params.h"

namespace ioattn::cuda::sm90 {

/// Takes a block's traits, and returns them with the widest dims that its kernel serves.
KernelTraits of_cluster(KernelTraits traits, const auto& tile) {
  for (int* dim : {&traits.dim, &traits.v_dim}) {
    if (tile.divides_columns != 0 && *dim == kBlockColumns) *dim *= 2;
  }
  return traits;
}

struct ForwardKernel {
  KernelTraits traits;
  ForwardTile tile;

  [[nodiscard]] KernelTraits served() const { return of_cluster(traits, tile); }

  [[nodiscard]] Geometry geometry() const {
    return {.queries = tile.queries(),
            .keys = tile.keys,
            .cluster_size = tile.blocks(),
            .persistent = true,
            .has_tma = true,
            .holds_bias = tile.holds_bias != 0};
  }
};

struct BackwardKernel {
  KernelTraits traits;
  BackwardTile tile;

  [[nodiscard]] KernelTraits served() const { return of_cluster(traits, tile); }

  [[nodiscard]] Geometry geometry() const {
    return {.queries = tile.queries,
            .keys = tile.work_tile_keys(),
            .cluster_size = tile.blocks(),
            .persistent = true,
            .has_tma = true,
            .holds_bias = tile.holds_bias != 0,
            .width = tile.divides_columns != 0 ? 2 * tile.width : tile.width,
            .dq_parts = BackwardTile::kGroups * tile.blocks()};
  }
};

struct BiasGradientKernel {
  KernelTraits traits;
  SumOfScores sum = SumOfScores::bias;

  [[nodiscard]] static Geometry geometry() {
    return {.queries = BiasGradientTile::kSize, .keys = BiasGradientTile::kSize, .has_tma = true};
  }
};

/// Instantiates a warp-specialised kernel, whose header and namespace are named after `function`
/// and `folder`.
KernelSource instance(const std::string& folder, const KernelTraits& traits,
                      const std::string& function, const char* params,
                      const std::string& more_arguments, int threads);

KernelSource source_of(const ForwardKernel& kernel);
KernelSource source_of(const BackwardKernel& kernel);
KernelSource source_of(const BiasGradientKernel& kernel);

}  // namespace ioattn::cuda::sm90
