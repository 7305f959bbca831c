// What passes between the plan of a pass and the family whose kernel it runs.
#pragma once

#include "cuda/common/passes.h"
#include "cuda/launch/copy.h"

namespace ioattn::cuda {

/// Holds the tensors as Staging has passed them. The forward pass has only the first four.
struct Arrays {
  Array q, k, v, out, dout, dq, dk, dv;
};

inline void relocate(Arrays& x, const Relocator& to) {
  to.update(x.q, x.k, x.v, x.out, x.dout, x.dq, x.dk, x.dv);
}

/// Describes a kernel's tiles, as far as a plan must know them.
struct Geometry {
  int queries = 0;
  int keys = 0;
  int cluster_size = 1;     ///< This many blocks share one work tile.
  int resident = 1;         ///< A multiprocessor holds this many blocks.
  bool persistent = false;  ///< Its blocks stay, and fetch one work tile after another.
  bool has_tma = false;     ///< It loads and stores through tensor maps.
  bool holds_bias = false;  ///< The bias goes through shared memory, and so must be staged.
  int width = 0;            ///< A backward kernel's is a multiple of 64, and covers both dims.
  int dq_parts = 0;         ///< This many warps or groups add to different parts of a tile of dQ.

  /// Returns how many work tiles run at a time.
  [[nodiscard]] int at_once(int multiprocessors) const {
    return max(multiprocessors * resident / cluster_size, 1);
  }
};

}  // namespace ioattn::cuda
