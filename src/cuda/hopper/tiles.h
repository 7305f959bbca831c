// Which tile shapes serve a problem. All tuning of the Hopper kernels is here.
#pragma once

#include "core/problem.h"
#include "cuda/hopper/kernels.h"

namespace ioattn::cuda::hopper {

ForwardKernel forward_kernel(const Problem& problem, int multiprocessors);
BackwardKernel backward_kernel(const Problem& problem);
BiasGradientKernel bias_gradient_kernel(const Problem& problem);

}  // namespace ioattn::cuda::hopper
