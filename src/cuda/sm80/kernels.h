// The mma.sync kernels' configurations: all that goes into a compile, and so into the cache key.
#pragma once

#include "cuda/launch/family.h"
#include "cuda/sm80/params.h"

namespace ioattn::cuda::sm80 {

/// The kernels take up to 255 registers a thread, which leaves room for this many warps.
inline constexpr int kResidentWarps = 8;

struct Build {
  Architecture architecture;
  KernelTraits traits;
  Method method;
};

struct ForwardKernel {
  Build build;
  ForwardTile tile;

  [[nodiscard]] Geometry geometry() const {
    return {.queries = tile.queries(),
            .keys = tile.keys,
            .resident = kResidentWarps / tile.warps,
            .holds_bias = tile.bias != 0};
  }
};

/// Prepares the backward pass for fp32 inputs, in place of a SideKernel.
struct PrepareKernel {
  Architecture architecture;
  Method method;
  int queries;
  int width;
};

struct BackwardKernel {
  Build build;
  BackwardTile tile;
  int ordered;

  [[nodiscard]] Geometry geometry() const {
    const int slices = tile.slices(build.traits);
    return {.queries = tile.queries,
            .keys = tile.keys,
            .resident = kResidentWarps / tile.warps,
            .holds_bias = tile.bias != 0,
            .width = slices * tile.width,
            .dq_parts = slices * tile.warps};
  }
  [[nodiscard]] PrepareKernel prepare() const {
    return {build.architecture, build.method, tile.queries, geometry().width};
  }
};

struct BiasGradientKernel {
  Build build;
  SumOfScores sum = SumOfScores::bias;

  [[nodiscard]] static Geometry geometry() {
    return {.queries = BiasGradientTile::kSize, .keys = BiasGradientTile::kSize};
  }
};

std::string template_arguments_of(const Build& build);

KernelSource source_of(const PrepareKernel& kernel);
KernelSource source_of(const ForwardKernel& kernel);
KernelSource source_of(const BackwardKernel& kernel);
KernelSource source_of(const BiasGradientKernel& kernel);

}  // namespace ioattn::cuda::sm80
