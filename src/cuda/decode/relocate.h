// The members of the decoding kernels' parameters that can point into the workspace.
#pragma once

#include "cuda/decode/params.h"
#include "cuda/launch/relocate.h"

namespace ioattn::cuda::decode {

inline void relocate(Planning& x, const Relocator& to) {
  to.update(x.cascade.partials, x.found, x.work_tiles, x.unfinished, x.queues);
}
inline void relocate(PrepareParams& x, const Relocator& to) {
  to.update(static_cast<Planning&>(x), x.staged_q, x.k, x.v);
}
inline void relocate(Results& x, const Relocator& to) {
  to.update(static_cast<Planning&>(x), x.partials, x.out, x.lse, x.lse_rest);
}
inline void relocate(AttendParams& x, const Relocator& to) {
  to.update(static_cast<Results&>(x), x.q.rows, x.k, x.v, x.scores, x.mask_arguments,
            x.key_bounds.entries);
}
inline void relocate(BoundKeysParams& x, const Relocator& to) {
  to.update(x.arguments, x.bounds.entries);
}

}  // namespace ioattn::cuda::decode
