// Plans the pass that bounds mask_mod over each cell of a cache's keys.
#pragma once

#include "cuda/decode/kernel.h"

namespace ioattn::cuda::decode {

/// Appends the pass, if a kernel of that shape needs it. `arguments` are mask_mod's.
KeyBounds take_key_bounds(const Problem& problem, const Shape& shape, const u64* arguments,
                          LaunchList& launches);

}  // namespace ioattn::cuda::decode
