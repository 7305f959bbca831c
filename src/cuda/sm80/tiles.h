// Which tile shapes serve a problem on a GPU. All tuning of the mma.sync kernels is here.
#pragma once

#include "cuda/sm80/kernels.h"

namespace ioattn::cuda::sm80 {

Build build_for(const Problem& problem, const Target& target, const KernelTraits& traits);

/// Returns the registers that a thread can spare for its sums and scores.
int register_budget(const Build& build);

ForwardKernel forward_kernel(const Problem& problem, const Target& target);
BackwardKernel backward_kernel(const Problem& problem, const Target& target);
BiasGradientKernel bias_gradient_kernel(const Problem& problem, const Target& target);

}  // namespace ioattn::cuda::sm80
