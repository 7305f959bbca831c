// Describes a call's tensors to the mma.sync kernels, and appends their launches.
#pragma once

#include "cuda/sm80/kernels.h"

namespace ioattn::cuda::sm80 {

Matrix matrix(const Array& tensor);
BackwardParams backward_params(const CommonBackward& common, const Arrays& x);

void add_launch(const ForwardKernel& kernel, const Problem& problem, const Arrays& arrays,
                const CommonForward& common, LaunchList& launches);
void add_launch(const BackwardKernel& kernel, const Problem& problem, const Arrays& arrays,
                const CommonBackward& common, LaunchList& launches);
void add_launch(const BiasGradientKernel& kernel, const Problem& problem, const Arrays& arrays,
                const CommonBiasGradient& common, LaunchList& launches);

}  // namespace ioattn::cuda::sm80
