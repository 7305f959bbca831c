// The prefill kernel's configuration, which is all that goes into a compile, and its launch.
#pragma once

#include "cuda/decode/kernel.h"
#include "cuda/prefill/params.h"

namespace ioattn::cuda::prefill {

struct Kernel {
  KernelTraits traits;
  Tile tile;

  [[nodiscard]] decode::Shape shape() const {
    return {.rows = tile.forward.queries(),
            .keys = tile.forward.keys,
            .width = traits.v_dim,
            .resident = 1,
            .persistent = true};
  }
};

/// No length enters the choice.
Kernel kernel_of(const Problem& problem);

KernelSource source_of(const Kernel& kernel);

void add_launch(const Kernel& kernel, const decode::AttendParams& attend,
                const decode::Caches& caches, LaunchList& launches);

}  // namespace ioattn::cuda::prefill
