// Describes a call's tensors to the Hopper kernels, and appends their launches.
#pragma once

#include "cuda/sm90/kernels.h"

namespace ioattn::cuda::sm90 {

/// Launches a block on each multiprocessor that can have a work tile, which takes a `cluster` of
/// them. A tensor map holds its address, so `params` encodes the maps at each run.
template <class Kernel, class Params>
void add_persistent(const Kernel& kernel, i64 work_tiles, int threads, int cluster, Params params,
                    LaunchList& launches) {
  const i64 clusters = min<i64>(work_tiles, max(launches.gpu.multiprocessors / cluster, 1));
  const Launch shape = {.blocks = static_cast<unsigned>(clusters * cluster),
                        .threads = static_cast<unsigned>(threads),
                        .shared_bytes = kSharedBytes,
                        .programmatic = true,
                        .cluster = static_cast<unsigned>(cluster)};
  launches.add(kernel, shape, std::move(params), true);
}

void add_launch(const ForwardKernel& kernel, const Problem& problem, const Arrays& arrays,
                const CommonForward& common, LaunchList& launches);
void add_launch(const BackwardKernel& kernel, const Problem& problem, const Arrays& arrays,
                const CommonBackward& common, LaunchList& launches);
void add_launch(const BiasGradientKernel& kernel, const Problem& problem, const Arrays& arrays,
                const CommonBiasGradient& common, LaunchList& launches);

}  // namespace ioattn::cuda::sm90
