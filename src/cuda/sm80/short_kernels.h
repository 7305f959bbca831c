// Chooses and launches the kernels for short sequences. They serve every GPU, since memory sets the
// speed where one small tile holds a sequence.
#pragma once

#include <vector>

#include "cuda/launch/launch_list.h"
#include "cuda/sm80/kernels.h"

namespace ioattn::cuda::sm80 {

template <class Tile>
struct ShortKernel {
  Build build;
  Tile tile;
  ShortPass pass;
};

using ShortForward = ShortKernel<ForwardTile>;
using ShortBackward = ShortKernel<BackwardTile>;

/// These return no kernel unless the sequences are short, and then one. If they are packed, and
/// many of them may be short, there is one for each size of tile, and others must serve the rest.
std::vector<ShortForward> short_forward_kernels(const Problem& problem, const Target& target);
/// With `sums_bias`, the kernel also sums the bias's gradient.
std::vector<ShortBackward> short_backward_kernels(const Problem& problem, const Target& target,
                                                  bool sums_bias);

/// These divide the sequences among the kernel's blocks.
SequenceRuns runs_for(const Problem& problem, const ShortForward& kernel, const Gpu& gpu);
SequenceRuns runs_for(const Problem& problem, const ShortBackward& kernel, const Gpu& gpu);

KernelSource source_of(const ShortForward& kernel);
KernelSource source_of(const ShortBackward& kernel);

void add_launch(const ShortForward& kernel, const Arrays& arrays, const CommonForward& common,
                LaunchList& launches);
void add_launch(const ShortBackward& kernel, const Arrays& arrays, const CommonBackward& common,
                const ShortInputs& inputs, LaunchList& launches);

}  // namespace ioattn::cuda::sm80
