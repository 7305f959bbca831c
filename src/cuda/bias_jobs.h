// Divides the bias's gradient into jobs.
#pragma once

#include "cuda/copy.h"

namespace ioattn::cuda {

/// If the jobs' sums are not `dbias` itself, they lie in the workspace and need a reduction.
BiasJobs take_bias_jobs(const Problem& problem, const rules::Broadcast& dbias, int tile_size,
                        const Gpu& gpu, Arena& arena);

}  // namespace ioattn::cuda
