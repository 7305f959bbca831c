// Warp specialisation: the roles of a block's warps, and the pipelines between them.
#pragma once

#include "cuda/ptx/cluster.cuh"
#include "cuda/ptx/tma.cuh"
#include "cuda/sm90/params.h"

namespace ioattn::cuda::sm90 {

/// Holds the mbarriers of a circular buffer. Invariant: a stage belongs to its producers from the
/// end of an `empty` phase to the end of the next `full` one, and otherwise to its consumers. Every
/// party visits every stage, in order, so none can be two phases ahead and one bit of phase is
/// enough.
template <int kStages>
struct Pipeline {
  ptx::Barrier full[kStages];
  ptx::Barrier empty[kStages];

  IOATTN_DEVICE void init(int producers, int consumers) {
    IOATTN_UNROLL for (int i = 0; i < kStages; ++i) {
      full[i].init(producers);
      empty[i].init(consumers);
    }
  }
};

/// Tracks one producer's or consumer's stage and phase.
template <int kStages>
class PipelineState {
 public:
  IOATTN_DEVICE explicit PipelineState(Pipeline<kStages>& pipeline) : pipeline_(&pipeline) {}

  [[nodiscard]] IOATTN_DEVICE u32 stage() const { return kStages == 1 ? 0 : count_ % kStages; }
  [[nodiscard]] IOATTN_DEVICE u32 phase() const { return count_ / kStages % 2; }
  [[nodiscard]] IOATTN_DEVICE ptx::Barrier& full() const { return pipeline_->full[stage()]; }
  [[nodiscard]] IOATTN_DEVICE ptx::Barrier& empty() const { return pipeline_->empty[stage()]; }

  IOATTN_DEVICE u32 producer_acquire() const {
    empty().wait(phase() ^ 1);
    return stage();
  }

  IOATTN_DEVICE u32 consumer_wait() const {
    full().wait(phase());
    return stage();
  }

  /// Returns zero, as grids have one axis, but the compiler must assume that every advance()
  /// changes it.
  [[nodiscard]] IOATTN_DEVICE u32 changing_zero() const { return count_ & (gridDim.y - 1); }

  /// Returns the same stage and phase in another pipeline.
  [[nodiscard]] IOATTN_DEVICE PipelineState in(Pipeline<kStages>& pipeline) const {
    PipelineState state(pipeline);
    state.count_ = count_;
    return state;
  }

  [[nodiscard]] IOATTN_DEVICE PipelineState next() const {
    PipelineState state = *this;
    state.advance();
    return state;
  }

  IOATTN_DEVICE void advance() {
    ++count_;
    if ((kStages & (kStages - 1)) != 0 && count_ == 2 * kStages) count_ = 0;
  }

  /// A whole warp calls this once its MMAs have read the stage. It counts as one arrival.
  IOATTN_DEVICE void consumer_release() {
    if (ptx::elect()) empty().arrive();
    advance();
  }

  /// Each thread arrives for itself. racecheck accepts no other release of data that threads read.
  IOATTN_DEVICE void consumer_release_thread() {
    empty().arrive();
    advance();
  }

 private:
  Pipeline<kStages>* pipeline_;
  u32 count_ = 0;
};

/// The ping-pong barrier makes the consumer groups issue their MMAs in rotation, so that one's
/// softmax runs under another's MMAs. Invariant: at most one group is between sync() and arrive().
/// Group g's named barrier counts its own threads and those of the group before, and the last group
/// starts the rotation. All groups must take equally many turns, even in steps that they sit out.
template <int kGroups, bool kOn>
class PingPong {
 public:
  IOATTN_DEVICE explicit PingPong(int group) : group_(group) {
    if (group == kGroups - 1) arrive();
  }

  IOATTN_DEVICE void sync() const {
    if constexpr (kOn) ptx::named_barrier_sync(1 + group_, 2 * kGroupThreads);
  }

  IOATTN_DEVICE void arrive() const {
    if constexpr (kOn)
      ptx::named_barrier_arrive(group_ == kGroups - 1 ? 1 : 2 + group_, 2 * kGroupThreads);
  }

 private:
  int group_;
};

/// Every thread calls this before it takes its role.
template <bool kClustered = false, class Shared>
IOATTN_DEVICE void start_block(Shared& shared) {
  static_assert(sizeof(Shared) <= kSharedBytes);
  if (threadIdx.x == 0) {
    shared.init();
    ptx::fence_shared_for_async();
  }
  kClustered ? ptx::cluster_sync() : ptx::sync_block();
  ptx::pdl_wait();
}

/// Says how a block's warps divide the work and the registers.
struct Roles {
  int groups;  ///< This many consumer groups follow the producers' group.
  bool clustered = false;
  int lone_warps = kGroupWarps;  ///< In the first so many producer warps, only one thread works.
  bool roomy_producers = false;  ///< Two consumer groups each give up eight more registers.
};

/// Runs produce(warp) in the first group's warps, and consume(warp) in the others, which get nearly
/// all the registers. Both count warps from zero.
template <Roles kRoles, class Shared, class Produce, class Consume>
IOATTN_DEVICE void run_warp_specialized(Shared& shared, Produce produce, Consume consume) {
  constexpr bool kClustered = kRoles.clustered;
  start_block<kClustered>(shared);
  const auto leave = [] {
    // Each block must outlive the other's last signal.
    if constexpr (kClustered) ptx::cluster_sync();
  };
  const int warp = ptx::warp();
  if (warp < kGroupWarps) {
    ptx::setmaxnreg_dec<kRoles.groups == 3 ? 32 : kRoles.roomy_producers ? 40 : 24>();
    if ((kRoles.lone_warps == kGroupWarps || warp < kRoles.lone_warps) && !ptx::elect()) return;
    produce(warp);
    leave();
  } else {
    ptx::setmaxnreg_inc<kRoles.groups == 3 ? 160 : kRoles.roomy_producers ? 232 : 240>();
    consume(warp - kGroupWarps);
    leave();
  }
}

}  // namespace ioattn::cuda::sm90
