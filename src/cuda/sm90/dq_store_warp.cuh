// The dQ store warp. One thread for each consumer group sends the group's dQ from the epilogue
// buffers to the fp32 accumulator, by bulk copies. It also does all waiting for other blocks, whose
// round trips to the L2 cache would stall the MMAs.
//
// With the in-kernel reduction, a tile's first contributor stores, the next ones add, and the last
// reads the sums and writes dQ. The accumulator then needs no zeroing and no postprocess kernel,
// and seldom leaves the L2 cache.
//
// Each part of a tile has a dQ semaphore. Invariant: it counts contributions that are complete in
// global memory. A step waits until it reaches DqMetadata::wait_count:
//
//   Contributor                        Waits for
//   the first                          nothing
//   the last, or any if `ordered`      all earlier ones
//   any other                          one, which can only be the first one's store
//
// Bulk copies use the async proxy. A release therefore awaits the copies and fences that proxy
// before it increments, and an acquire fences it before the next copy. The last contributor reads
// by ordinary loads, so its acquire is passed on to the consumers through dq_ready.
//
// A release may be put off, but never past the end of the work tile. That cannot deadlock: it
// delays only work tiles with later keys, and this thread waits only for those with earlier ones.
#pragma once

#include "cuda/common/dq_accum.cuh"
#include "cuda/sm90/backward_shared.cuh"

namespace ioattn::cuda::sm90 {

/// Locates the part of a tile of dQ that a consumer group computes.
template <BackwardTile kTile>
struct DqPart {
  int group;

  [[nodiscard]] IOATTN_DEVICE int number() const {
    return block_rank<kTile>() * kTile.kGroups + group;
  }
  [[nodiscard]] IOATTN_DEVICE int row(int warp) const {
    return kTile.dq_row(number()) + warp * kWarpRows;
  }
  [[nodiscard]] IOATTN_DEVICE int column() const { return kTile.dq_column(number()); }

  /// Counts the accumulator's units in the panel from `column` on.
  static IOATTN_DEVICE int units(const QueryTiles& tiles, int column) {
    const int columns = kTile.divides_columns != 0          ? tiles.dq_columns - column
                        : kTile.columns.keys == kTile.width ? kPanelColumns
                                                            : kTile.columns.keys - column;
    return min(columns, int{kPanelColumns}) / DqUnit::kColumns;
  }

  /// Returns the sums of one of the group's warps from `column` on, in tile `index`.
  [[nodiscard]] IOATTN_DEVICE DqUnit* sums(const QueryTiles& tiles, int index, int warp,
                                           int column) const {
    return dq_accum<kTile.queries>(tiles, index, row(warp), column);
  }
};

template <KernelTraits kTraits, BackwardTile kTile>
class DqStoreWarp {
 public:
  IOATTN_DEVICE DqStoreWarp(const QueryTiles& tiles, BackwardShared<kTraits, kTile>& shared,
                            int group)
      : tiles_(tiles), shared_(shared), part_{group}, epilogue_(shared.epilogue_pipelines[group]) {}

  IOATTN_DEVICE void run() {
    PipelineState q(shared_.q_pipeline);
    shared_.queue.for_each_work_tile([&](const WorkTile& work) {
      IOATTN_NO_UNROLL for (int left = work.steps; left > 0; --left) {
        const DqMetadata meta = shared_.stage_metadata[q.consumer_wait()].dq;
        q.consumer_release_thread();
        // The previous step's copy is still in flight, so one poll before its release is free.
        bool ready = try_acquire(meta);
        if (release_due_) release_semaphores();
        while (!ready) ready = try_acquire(meta);
        deliver(meta);
      }
      if (pending_ != kNone) release_semaphores();
    });
  }

 private:
  static constexpr int kNone = -1;

  [[nodiscard]] IOATTN_DEVICE int* semaphore(int index) const {
    return tiles_.semaphore_of(index, part_.number());
  }

  /// Polls the semaphore once. On success the step may touch the tile's sums.
  IOATTN_DEVICE bool try_acquire(const DqMetadata& meta) const {
    if (meta.wait_count > 0 && ptx::load_acquire(semaphore(meta.index)) < meta.wait_count)
      return false;
    if (meta.is_last != 0) {
      shared_.dq_ready_pipelines[part_.group].full[0].arrive();
    } else if (meta.wait_count > 0) {
      ptx::fence_global_for_async();
    }
    return true;
  }

  /// Releases the pending tiles. The fence goes to every slice of the L2 cache, so two steps share
  /// one unless a release is due sooner.
  IOATTN_DEVICE void release_semaphores() {
    ptx::wait_stores_written();
    ptx::fence_global_for_async();
    if (pending_before_ == kNone) {
      ptx::add_release(semaphore(pending_), 1);
    } else {
      ptx::release_to_gpu();
      ptx::atomic_add(semaphore(pending_before_), 1);
      ptx::atomic_add(semaphore(pending_), 1);
    }
    pending_ = pending_before_ = kNone;
    release_due_ = false;
  }

  IOATTN_DEVICE void deliver(const DqMetadata& meta) {
    IOATTN_NO_UNROLL for (int subtile = 0; subtile < kTile.subtiles(part_.group); ++subtile) {
      epilogue_.consumer_wait();
      if (meta.is_last == 0) send(meta, subtile);
      epilogue_.consumer_release_thread();
    }
    if (meta.is_last == 0 && tiles_.dq_semaphores != nullptr) {
      release_due_ = meta.release_now != 0 || pending_ != kNone;
      pending_before_ = pending_;
      pending_ = meta.index;
    }
    if (meta.is_last != 0 && meta.is_first != 0)
      // A sole contributor has released nothing, and zero would tell the postprocess kernel that
      // the tile is unwritten.
      *semaphore(meta.index) = 1;
  }

  IOATTN_DEVICE void send(const DqMetadata& meta, int subtile) {
    constexpr int kUnits = sizeof shared_.epilogue_buffers[0] / sizeof(DqUnit);
    const int column = part_.column() + subtile * kUnits * DqUnit::kColumns;
    const int units = min(part_.units(tiles_, column), int{kUnits});
    if (units <= 0) return;
    ptx::fence_shared_for_async();
    IOATTN_UNROLL for (int warp = 0; warp < kGroupWarps; ++warp) {
      const u32 from = shared_.epilogue_buffers[part_.group * kGroupWarps + warp].address();
      DqUnit* sums = part_.sums(tiles_, meta.index, warp, column);
      if (meta.is_first != 0) {
        ptx::bulk_store(sums, from, units * sizeof(DqUnit));
      } else {
        ptx::bulk_reduce_add(sums, from, units * sizeof(DqUnit));
      }
    }
    ptx::commit_stores();
    ptx::wait_stores_read();
  }

  const QueryTiles& tiles_;
  BackwardShared<kTraits, kTile>& shared_;
  DqPart<kTile> part_;
  PipelineState<1> epilogue_;
  // pending_ and pending_before_ are the latest tile, and the one before it, whose copies have been
  // issued but whose semaphores are not released. release_due_ is set if there are two, or if
  // pending_ asked for release_now. The next step then releases them before it sends, so there is
  // never a third.
  int pending_ = kNone;
  int pending_before_ = kNone;
  bool release_due_ = false;
};

}  // namespace ioattn::cuda::sm90
