// The persistent kernels' work queue. A block stays on its multiprocessor, and one thread fetches
// work tiles and publishes them to the other roles through a pipeline.
//
// Invariant: every reader sees every work tile in order, and last one whose `steps` is -1. The
// scheduler fetches work tile n + 1 only after request_next() for work tile n, which must therefore
// come exactly once from each block. In a cluster, block 0 fetches for both and sends the index to
// its peer. Its next_requested_ counts both blocks, so an index is never overwritten unread.
#pragma once

#include "cuda/common/scheduler.cuh"
#include "cuda/sm90/pipeline.cuh"

namespace ioattn::cuda::sm90 {

struct alignas(16) WorkTile : cuda::WorkTile {
  int steps;  ///< This many tiles stream past. It is -1 after the last work tile.
};

/// A work tile is fetched up to this many steps ahead. To fetch earlier would commit a block to
/// work that another could start sooner. Under a block mask or mask_mod, it takes longer to find a
/// work tile and its steps.
IOATTN_RULE int lookahead(Features on) { return on.block_mask != 0 || on.mask_mod != 0 ? 4 : 2; }

/// Each kernel has a WorkTile of its own, with `steps`.
template <class WorkTile, bool kClustered = false, int kStages = 4>
class WorkQueue {
 public:
  IOATTN_DEVICE void init(int reading_threads) {
    pipeline_.init(1, reading_threads);
    next_requested_.init(kClustered ? 2 : 1);
    index_received_.init(1);
  }

  /// The scheduler fills in each work tile between acquire() and publish().
  class Writer {
   public:
    IOATTN_DEVICE explicit Writer(WorkQueue& queue) : queue_(&queue), state_(queue.pipeline_) {}

    IOATTN_DEVICE WorkTile& acquire() const {
      return queue_->work_tiles_[state_.producer_acquire()];
    }

    /// One thread `arrives`.
    IOATTN_DEVICE void publish(bool arrives = true) {
      if (arrives) state_.full().arrive();
      state_.advance();
    }

    /// `fetched` counts the work tiles before the one that was published last.
    IOATTN_DEVICE void await_request(u32 fetched) const {
      if (!is_follower()) queue_->next_requested_.wait(fetched % 2);
    }

   private:
    WorkQueue* queue_;
    PipelineState<kStages> state_;
  };

  /// Fetches work tiles until none is left. Each is filled in by plan(place, work), published, and
  /// passed to start(work). Each head's first `heavy` tiles come before all others.
  template <class Plan, class Start>
  IOATTN_DEVICE void schedule_all(const Schedule& schedule, const rules::Sequences& sequences,
                                  int heavy, Plan plan, Start start) {
    Writer writer(*this);
    for (u32 fetched = 0;; ++fetched) {
      const int index = agree_on(fetched, [&] { return fetch_index(schedule, fetched); });
      WorkTile& work = writer.acquire();
      const rules::Tiling::Place place = schedule.tiling.at(sequences, index, heavy);
      work.sequence = place.sequence;
      work.head = place.head;
      work.steps = -1;
      if (place.rank >= 0) plan(place, work);
      writer.publish();
      if (place.rank < 0) return;
      start(work);
      writer.await_request(fetched);
    }
  }

  /// Each block's scheduler calls this for each work tile, and gets what fetch() gives in block 0.
  /// One of its threads `signals`.
  template <class Fetch>
  IOATTN_DEVICE int agree_on(u32 fetched, Fetch fetch, bool signals = true) {
    if (is_follower()) {
      if (signals) index_received_.arrive_expecting(sizeof index_);
      index_received_.wait(fetched % 2);
      return index_;
    }
    const int index = fetch();
    if (kClustered && signals) ptx::send_to_peer(index_, index, index_received_);
    return index;
  }

  /// Whoever takes work tiles, a block or a cluster, has this number among so many.
  static IOATTN_DEVICE u32 taker() { return blockIdx.x / (kClustered ? 2 : 1); }
  static IOATTN_DEVICE u32 takers() { return gridDim.x / (kClustered ? 2 : 1); }

  /// One producer calls this once for each work tile, with lookahead() steps to go.
  IOATTN_DEVICE void request_next() {
    is_follower() ? ptx::arrive_at_peer(next_requested_) : next_requested_.arrive();
  }

  /// A work tile stays in shared memory, rather than in scarce registers, until its readers release
  /// it.
  class Reader {
   public:
    IOATTN_DEVICE explicit Reader(WorkQueue& queue) : queue_(&queue), state_(queue.pipeline_) {}

    IOATTN_DEVICE const WorkTile& wait() const {
      return queue_->work_tiles_[state_.consumer_wait()];
    }
    [[nodiscard]] IOATTN_DEVICE const WorkTile& work() const {
      return queue_->work_tiles_[state_.stage()];
    }
    IOATTN_DEVICE void advance() { state_.advance(); }
    IOATTN_DEVICE void release() { state_.consumer_release_thread(); }

   private:
    WorkQueue* queue_;
    PipelineState<kStages> state_;
  };

  /// A producer or a dQ store warp reads the queue through this.
  template <class Visit>
  IOATTN_DEVICE void for_each_work_tile(Visit visit) {
    for (Reader reader(*this); reader.wait().steps >= 0; reader.release()) visit(reader.work());
  }

 private:
  static IOATTN_DEVICE bool is_follower() { return kClustered && ptx::rank_in_cluster() == 1; }

  static IOATTN_DEVICE int fetch_index(const Schedule& schedule, u32 fetched) {
    // Without a counter blocks move up a place each round, so that none gets only short tiles.
    const u32 in_rotation = fetched * takers() + (taker() + fetched) % takers();
    return schedule.counter != nullptr ? ptx::fetch_and_add(schedule.counter, 1)
                                       : static_cast<int>(in_rotation);
  }

  WorkTile work_tiles_[kStages];
  Pipeline<kStages> pipeline_;
  ptx::Barrier next_requested_;
  ptx::Barrier index_received_;
  int index_;
};

}  // namespace ioattn::cuda::sm90
