// The dS exchange. dQ sums over all of a work tile's keys, so each step's dS^T goes from the
// registers to every consumer group. In a cluster P^T too goes through shared memory, and where
// that divides the keys, dS^T is also copied to the peer.
//
// Invariant: no warp overwrites a tile that an MMA or the copy to the peer may still read. With two
// stages that takes no wait: a warp has gathered the step before, which each warp wrote only after
// its MMAs had read this stage. A cluster has one stage, whose empty barrier counts the warps of
// the blocks that read it. peer_ds_full takes one arrival, and the bytes of the peer's copy.
#pragma once

#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/tile.cuh"

namespace ioattn::cuda::sm90 {

template <BackwardTile kTile>
struct ExchangeBarriers {
  static constexpr int kStages = kTile.clustered() ? 1 : 2;

  Pipeline<kStages> pipeline;
  ptx::Barrier peer_ds_full;

  IOATTN_DEVICE void init() {
    pipeline.init(kTile.kWarps, kTile.kWarps * (kTile.divides_keys() ? 2 : 1));
    peer_ds_full.init(1);
  }
};

/// These are dS^T's two stages or, in a cluster, the block's dS^T, P^T, and any dS^T of the peer's.
template <BackwardTile kTile>
using ExchangeTiles = SharedTile<kTile.keys(), kTile.queries>[kTile.divides_keys() ? 3 : 2];

/// Each consumer warp has one of these.
template <BackwardTile kTile>
class Exchange {
 public:
  IOATTN_DEVICE Exchange(ExchangeTiles<kTile>& tiles, ExchangeBarriers<kTile>& barriers)
      : tiles_(tiles), peer_ds_full_(barriers.peer_ds_full), state_(barriers.pipeline) {}

  [[nodiscard]] IOATTN_DEVICE auto& ds() const { return tiles_[state_.stage()]; }
  [[nodiscard]] IOATTN_DEVICE auto& weights() const { return tiles_[1]; }

  template <int kQueries>
  IOATTN_DEVICE void write(const Packed<kQueries>& own_weights, const Packed<kQueries>& own_ds,
                           int key, int query) const {
    if constexpr (kTile.clustered()) state_.producer_acquire();
    ds().write(own_ds, key, query);
    if constexpr (kTile.clustered()) weights().write(own_weights, key, query);
    ptx::sync_warp();
    if (ptx::elect()) state_.full().arrive();
  }

  /// Waits for the block's other warps. One thread then sends dS to a peer that needs it.
  IOATTN_DEVICE void gather(int warp) const {
    state_.consumer_wait();
    // The reader fences, as a writer's fence would wait for its stores.
    ptx::fence_shared_for_async();
    if constexpr (kTile.divides_keys()) {
      if (warp != 0 || !ptx::elect()) return;
      peer_ds_full_.arrive_expecting(sizeof(ds()));
      ptx::copy_to_peer(tiles_[2].address(), ds().address(), sizeof(ds()), peer_ds_full_);
    }
  }

  IOATTN_DEVICE auto& wait_for_peer_ds() const {
    peer_ds_full_.wait(state_.phase());
    return tiles_[2];
  }

  IOATTN_DEVICE void release() {
    if constexpr (kTile.clustered()) {
      if (kTile.divides_keys() && ptx::elect()) ptx::arrive_at_peer(state_.empty());
      state_.consumer_release();
    } else {
      state_.advance();
    }
  }

 private:
  ExchangeTiles<kTile>& tiles_;
  ptx::Barrier& peer_ds_full_;
  PipelineState<ExchangeBarriers<kTile>::kStages> state_;
};

}  // namespace ioattn::cuda::sm90
