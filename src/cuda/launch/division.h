// Chooses how a backward pass is divided into work tiles, and how those sum dQ.
#pragma once

#include "cuda/launch/family.h"

namespace ioattn::cuda {

struct Division {
  Splits splits;
  /// A tile's last contributor writes dQ, so the accumulator needs no zeroing.
  bool reduces_in_kernel = false;
  /// dQ semaphores are released after every step, rather than every second one.
  bool release_every_step = false;
  int head_interleave = 1;  ///< The work tiles of this many heads alternate in the schedule.
  int blocks = 0;           ///< The schedule is to end evenly for this many blocks.
};

/// Returns the size of one KV head's dK and dV in one batch entry, which each split has.
double gradient_bytes(const Problem& problem);

Division divide_backward(const Problem& problem, const Geometry& tile, int multiprocessors);

}  // namespace ioattn::cuda
