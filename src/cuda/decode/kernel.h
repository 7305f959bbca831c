// The decoding kernel's configuration, which is all that goes into a compile, and its launch.
#pragma once

#include "cuda/decode/params.h"
#include "cuda/launch/copy.h"
#include "cuda/sm80/kernels.h"

namespace ioattn::cuda::decode {

/// Describes the tiles of a kernel that takes these work tiles, as far as a plan must know them.
struct Shape {
  int rows;
  int keys;
  int width;
  int resident;          ///< A multiprocessor holds this many blocks.
  int cluster_size = 1;  ///< This many blocks count as one in the plan.
  bool persistent = false;
};

/// A cache's batch and rows are its first two axes.
struct Caches {
  Array k, v;
};

struct Kernel {
  sm80::Build build;
  Tile tile;

  [[nodiscard]] Shape shape() const {
    return {.rows = tile.rows(), .keys = tile.keys(), .width = tile.width, .resident = 2};
  }
};

/// Leaves out the options that cost these kernels nothing, so that one serves with and without
/// them.
KernelTraits traits_with_cache(const Problem& problem);

/// Tells whether one load of a key serves both products. A narrower latent cache takes the usual
/// tiles, which have twice the rows, and finds its values in the L2 cache.
inline bool shares_loads(const Problem& problem) {
  return problem.latent && problem.dim > kBlockColumns && problem.v_dim <= problem.dim;
}

/// Tells whether the smallest tile fits. On Turing it does not, for float32 keys wider than 512.
bool fits(const Problem& problem, const Target& target);

/// `aligned` tells whether the keys and the values can be moved 16 bytes at a time. With
/// `many_rows`, the tile is as tall as the registers allow, and otherwise it has 16 rows.
Kernel kernel_of(const Problem& problem, const Target& target, bool aligned, bool many_rows);

KernelSource source_of(const Kernel& kernel);

/// Returns a launch that may start under the kernel before it.
Launch dependent_launch(i64 blocks, int threads, int shared_bytes, const Target& target);

void add_launch(const Kernel& kernel, const AttendParams& attend, const Caches& caches,
                LaunchList& launches);

}  // namespace ioattn::cuda::decode
