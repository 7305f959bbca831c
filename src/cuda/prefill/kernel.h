// The prefill kernel's configuration, which is all that goes into a compile, and its launch.
#pragma once

#include "cuda/decode/kernel.h"
#include "cuda/prefill/params.h"

namespace ioattn::cuda::prefill {

struct Kernel {
  KernelTraits traits;
  Tile tile;

  /// Returns the traits with the dims of whole heads.
  [[nodiscard]] KernelTraits served() const;

  /// Counts the output's columns in a work tile.
  [[nodiscard]] int width() const {
    if (tile.latent != 0) return 2 * traits.v_dim;
    return tile.forward.blocks() > 1 ? 2 * kBlockColumns : traits.v_dim;
  }

  [[nodiscard]] decode::Shape shape() const {
    return {.rows = tile.rows(),
            .keys = tile.forward.keys,
            .width = width(),
            .resident = 1,
            .cluster_size = tile.blocks(),
            .persistent = true};
  }
};

/// With batch_invariant, no length enters the choice. If q has 8 bits, so do the MMAs.
Kernel kernel_of(const Problem& problem);

KernelSource source_of(const Kernel& kernel);

void add_launch(const Kernel& kernel, decode::AttendParams attend, decode::Caches caches,
                LaunchList& launches);

}  // namespace ioattn::cuda::prefill
