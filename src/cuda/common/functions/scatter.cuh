// Adds a warp's terms to the sums of a captured tensor's gradient.
#pragma once

#include "cuda/common/passes.h"
#include "cuda/ptx/memory.cuh"

namespace ioattn::cuda {

IOATTN_DEVICE void add_unless_zero(double* sum, float term) {
  if (term != 0) ptx::atomic_add(sum, static_cast<double>(term));
}

/// The whole warp calls this. Lanes that have the same element first sum their terms in a tree:
/// each round, every second one of them passes its sum to the one before.
struct Scatter {
  const CapturedSums& sums;

  IOATTN_DEVICE void operator()(int slot, i64 element, float term) const {
    if (!ptx::any_lane(term != 0)) return;
    const int lane = ptx::lane();
    const u32 peers = ptx::lanes_with(element);
    const int rank = count_bits(peers & low_bits(lane));
    u32 later = peers & ~low_bits(lane + 1);
    IOATTN_NO_UNROLL for (int bit = 1; ptx::any_lane(later != 0); bit *= 2) {
      const float other = ptx::shuffle(term, lowest_bit(later));
      if (later != 0) term += other;
      later &= ~ptx::ballot((rank & bit) != 0);
    }
    const CapturedSums::Tensor& tensor = sums.tensors[slot];
    const u32 copy = blockIdx.x & (tensor.copies - 1);
    if (rank == 0) add_unless_zero(tensor.data + copy * tensor.elements + element, term);
  }
};

}  // namespace ioattn::cuda
