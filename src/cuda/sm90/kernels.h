// The Hopper kernels' configurations: all that goes into a compile, and so into the cache key.
#pragma once

#include "cuda/launch/family.h"
#include "cuda/sm90/params.h"

namespace ioattn::cuda::sm90 {

struct ForwardKernel {
  KernelTraits traits;
  ForwardTile tile;

  [[nodiscard]] Geometry geometry() const {
    return {.queries = tile.queries(),
            .keys = tile.keys,
            .persistent = true,
            .has_tma = true,
            .holds_bias = tile.holds_bias != 0};
  }
};

struct BackwardKernel {
  KernelTraits traits;
  BackwardTile tile;

  [[nodiscard]] Geometry geometry() const {
    return {.queries = tile.queries,
            .keys = BackwardTile::kWorkTileKeys,
            .cluster_size = tile.blocks(),
            .persistent = true,
            .has_tma = true,
            .holds_bias = tile.holds_bias != 0,
            .width = tile.width,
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
