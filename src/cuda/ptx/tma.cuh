// Asynchronous copies by the tensor memory accelerator (TMA). One thread issues each.
#pragma once

#include "cuda/ptx/sync.cuh"

namespace ioattn::cuda::ptx {

/// Holds a box's corner in a tensor map, innermost axis first.
struct Corner {
  int axis[4];
};

/// Orders this thread's writes to shared memory before reads by TMA and wgmma.
IOATTN_DEVICE void fence_shared_for_async() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/// Orders this thread's accesses to global memory with those of its copies.
IOATTN_DEVICE void fence_global_for_async() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

IOATTN_DEVICE void prefetch_map(const void* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map));
}

/// Tells the L2 cache what to do with the lines of a copy.
struct Eviction {
  u64 policy;

  static IOATTN_DEVICE Eviction normal() {
    Eviction eviction;
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(eviction.policy));
    return eviction;
  }

  /// This policy suits lines that are not needed again.
  static IOATTN_DEVICE Eviction first() {
    Eviction eviction;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(eviction.policy));
    return eviction;
  }
};

/// What lies outside the tensor arrives as zeros.
IOATTN_DEVICE void tma_load(u32 to, const void* map, Corner at, Barrier& done,
                            Eviction eviction = Eviction::normal()) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(to),
      "l"(map), "r"(at.axis[0]), "r"(at.axis[1]), "r"(at.axis[2]), "r"(at.axis[3]),
      "r"(done.address()), "l"(eviction.policy)
      : "memory");
}

/// Both blocks of a cluster get the box at `to`, and its bytes on `done`.
IOATTN_DEVICE void tma_multicast(u32 to, const void* map, Corner at, Barrier& done,
                                 Eviction eviction) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3, %4, %5}], [%6], %7, %8;" ::"r"(to),
      "l"(map), "r"(at.axis[0]), "r"(at.axis[1]), "r"(at.axis[2]), "r"(at.axis[3]),
      "r"(done.address()), "h"(static_cast<unsigned short>(3)), "l"(eviction.policy)
      : "memory");
}

/// Brings a box into the L2 cache.
IOATTN_DEVICE void tma_prefetch(const void* map, Corner at, Eviction eviction) {
  asm volatile(
      "cp.async.bulk.prefetch.tensor.4d.L2.global.L2::cache_hint [%0, {%1, %2, %3, %4}], %5;" ::"l"(
          map),
      "r"(at.axis[0]), "r"(at.axis[1]), "r"(at.axis[2]), "r"(at.axis[3]), "l"(eviction.policy));
}

/// What lies outside the tensor is not written.
IOATTN_DEVICE void tma_store(const void* map, Corner at, u32 from, Eviction eviction) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group.L2::cache_hint"
      " [%0, {%1, %2, %3, %4}], [%5], %6;" ::"l"(map),
      "r"(at.axis[0]), "r"(at.axis[1]), "r"(at.axis[2]), "r"(at.axis[3]), "r"(from),
      "l"(eviction.policy)
      : "memory");
}

IOATTN_DEVICE void bulk_store(void* to, u32 from, u32 bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to), "r"(from),
               "r"(bytes)
               : "memory");
}

IOATTN_DEVICE void bulk_reduce_add(void* sum, u32 from, u32 bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(sum),
      "r"(from), "r"(bytes)
      : "memory");
}

IOATTN_DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

/// Waits until this thread's committed stores have read their sources.
IOATTN_DEVICE void wait_stores_read() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

IOATTN_DEVICE void wait_stores_written() {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

}  // namespace ioattn::cuda::ptx
