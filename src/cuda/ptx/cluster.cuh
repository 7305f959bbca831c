// Clusters of two blocks, each of which can reach the shared memory of the other, its peer.
#pragma once

#include "cuda/ptx/sync.cuh"

namespace ioattn::cuda::ptx {

/// Returns 0 or 1.
IOATTN_DEVICE int rank_in_cluster() { return static_cast<int>(blockIdx.x % 2); }

/// Waits for all threads of both blocks that have not exited.
IOATTN_DEVICE void cluster_sync() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

/// Returns the same address in the peer's shared memory.
IOATTN_DEVICE u32 at_peer(u32 address) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank_in_cluster() ^ 1));
  return address;
}

// These take the block's own addresses and barriers, and act on their counterparts in the peer.

IOATTN_DEVICE void arrive_at_peer(Barrier& barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(at_peer(barrier.address()))
               : "memory");
}

IOATTN_DEVICE void send_to_peer(int& to, int value, Barrier& done) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.s32 [%0], %1, [%2];" ::"r"(
          at_peer(shared_address(&to))),
      "r"(value), "r"(at_peer(done.address()))
      : "memory");
}

/// `to` and `done` are addresses that at_peer() gave.
IOATTN_DEVICE void send_to_peer(u32 to, const Float4& x, u32 done) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, "
      "[%5];" ::"r"(to),
      "f"(x.values[0]), "f"(x.values[1]), "f"(x.values[2]), "f"(x.values[3]), "r"(done)
      : "memory");
}

IOATTN_DEVICE void copy_to_peer(u32 to, u32 from, u32 bytes, Barrier& done) {
  asm volatile(
      "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, "
      "[%3];" ::"r"(at_peer(to)),
      "r"(from), "r"(bytes), "r"(at_peer(done.address()))
      : "memory");
}

}  // namespace ioattn::cuda::ptx
