// Chooses and launches the kernels that differentiate along a direction.
#pragma once

#include "cuda/sm80/kernels.h"
#include "cuda/tangent/params.h"

namespace ioattn::cuda::tangent {

struct Kernel {
  sm80::Build build;
  Tile tile;
};

Kernel kernel_of(const Problem& problem, Of of, const Target& target);

KernelSource source_of(const Kernel& kernel);
std::string purpose_of(const Kernel& kernel);

void add_launch(const Kernel& kernel, const Params& params, LaunchList& launches);
void add_launch(const Kernel& kernel, const BiasParams& params, LaunchList& launches);

}  // namespace ioattn::cuda::tangent
