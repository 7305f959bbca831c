// Sizes the lists of work tiles, and their partials, for any lengths that a call can have.
#pragma once

#include "cuda/decode/kernel.h"

namespace ioattn::cuda::decode {

/// Tells whether packed sequences are no fewer than their tokens, and so most likely have one each.
/// A plan may be suited to that, but must serve any lengths.
bool has_single_tokens(const Problem& problem);

/// Fills in all that `results` says of work tiles and partials. Its cascade must be set. The
/// problem has queries.
void take_work_tiles(const Problem& problem, const Shape& shape, Results& results,
                     LaunchList& launches);

/// Appends the combine kernel, if any work tile can leave partials for it.
void add_combine(const Results& results, Element element, LaunchList& launches);

}  // namespace ioattn::cuda::decode
