// Which tile shapes serve a problem. All tuning of the Hopper kernels is here.
#pragma once

#include "cuda/sm90/kernels.h"
#include "problem/problem.h"

namespace ioattn::cuda::sm90 {

/// Tells whether the heads are so wide that a cluster divides their columns.
bool divides_columns(const Problem& problem);

/// Replaces the dims by the columns that one block has of them.
KernelTraits of_block(KernelTraits traits, const Problem& problem);

/// Tells whether the sum of the weights as rounded to 8 bits would not do.
bool needs_exact_sum(const Problem& problem);

/// Rounds the dims up to those that 8-bit MMAs take.
KernelTraits with_8_bits(KernelTraits traits);

/// If q has 8 bits, `allow_fp8` says that it was quantised to int8.
ForwardKernel forward_kernel(const Problem& problem, int multiprocessors);
BackwardKernel backward_kernel(const Problem& problem);
BiasGradientKernel bias_gradient_kernel(const Problem& problem);

}  // namespace ioattn::cuda::sm90
