// The backward kernel's shared memory. backward.cuh explains the barriers' arrival counts.
#pragma once

#include "cuda/sm90/bias.cuh"
#include "cuda/sm90/epilogue.cuh"
#include "cuda/sm90/exchange.cuh"
#include "cuda/sm90/peer_sum.cuh"
#include "cuda/sm90/work_queue.cuh"

namespace ioattn::cuda::sm90 {

struct BackwardWorkTile : WorkTile {
  Share share;
};

/// Returns the block's rank in its cluster.
template <BackwardTile kTile>
IOATTN_DEVICE int block_rank() {
  return kTile.clustered() ? ptx::rank_in_cluster() : 0;
}

/// Returns the first of the keys that a work tile's block number `rank` keeps.
template <BackwardTile kTile>
IOATTN_DEVICE int first_key_of(const WorkTile& work, int rank = block_rank<kTile>()) {
  return work.tile * kTile.work_tile_keys() + (kTile.divides_keys() ? rank * kTile.keys() : 0);
}

/// Describes a step's contribution to its tile of dQ.
struct alignas(16) DqMetadata {
  int index;          ///< The tile has this index in QueryTiles.
  int wait_count;     ///< The semaphore must reach this before the step may add.
  short release_now;  ///< Another work tile may soon wait for this contribution.
  short is_first;     ///< The first contributor stores, as there are no sums yet.
  int is_last;        ///< The last contributor completes the sums, and writes dQ.
};

/// This stage metadata travels with a tile of Q, so that the consumer warps need not know which
/// tiles are visited.
struct alignas(16) QueryMetadata {
  int query;
  int head;
  int masks;  ///< It holds flags of type Masks.
  DqMetadata dq;
};

/// Says when a warp reads its queries' LSEs: before dP starts, once S has ended, or among the
/// exponentials. Most options leave no registers for the first or the last.
enum class LseTiming : char { early, between, late };

IOATTN_RULE LseTiming lse_timing(Features on, BackwardTile tile) {
  if (on.dropout != 0 || on.adds_to_scores()) return LseTiming::between;
  if (tile.queries > 64) return LseTiming::late;
  return on.nonlinear() || tile.has_third_panel() ? LseTiming::between : LseTiming::early;
}

template <KernelTraits kTraits, BackwardTile kTile>
struct BackwardShared {
  static_assert(kTile.holds_bias == 0 || !kTile.clustered());
  static constexpr int kPeerKeyTiles = kTile.divides_keys() ? 1 : 0;
  using Queue = WorkQueue<BackwardWorkTile, kTile.clustered()>;

  SharedTile<kTile.keys(), kTile.width> k[kTile.key_stages];
  SharedTile<kTile.keys(), kTile.v_width()> v;
  SharedTile<kTile.queries, kTile.width> q[kTile.query_stages];
  SharedTile<kTile.queries, kTile.v_width()> dout[kTile.dout_stages];
  ExchangeTiles<kTile> exchange;
  /// Each warp gets the peer's parts of its S and dP here.
  [[no_unique_address]] Tiles<typename PeerSum<kTile.queries / 2>::Buffer,
                              kTile.divides_columns * kTile.kWarps> peer_parts;
  EpilogueBuffer<(kTile.divides_keys() ? 1 : 2)> epilogue_buffers[kTile.kWarps];
  Tiles<BiasTile<bias_element(kTraits.element, kTraits.features), kTile.queries, kGroupRows>,
        kTile.holds_bias * kTile.kGroups>
      bias;
  /// Holds the peer's keys, in the columns of dQ that this block computes.
  [[no_unique_address]] Tiles<SharedTile<kTile.keys(), kTile.width / 2>, kPeerKeyTiles> peer_k;
  Statistics<kTraits.element, kTile.queries> statistics[kTile.query_stages];
  QueryMetadata stage_metadata[kTile.query_stages];
  alignas(
      16) float zeros[lse_timing(kTraits.features, kTile) == LseTiming::late ? kTile.queries : 1];
  Pipeline<kTile.key_stages> k_pipeline;
  Pipeline<1> v_pipeline;
  Pipeline<kTile.query_stages> q_pipeline;
  Pipeline<kTile.dout_stages> dout_pipeline;
  ExchangeBarriers<kTile> exchange_barriers;
  Pipeline<1> bias_pipelines[kTile.kGroups];
  /// A consumer group fills each, and its dQ store warp empties it.
  Pipeline<1> epilogue_pipelines[kTile.kGroups];
  /// Each is full once all earlier contributions are in the sums that its group is to complete.
  Pipeline<1> dq_ready_pipelines[kTile.kGroups];
  LoadBarrier keys_loaded, queries_loaded;
  Queue queue;
  [[no_unique_address]] Tiles<PeerSumBarriers, kTile.divides_columns * kTile.kGroups> peer_barriers;

  IOATTN_DEVICE void init() {
    for (float& zero : zeros) zero = 0;
    k_pipeline.init(1 + kPeerKeyTiles, kTile.kWarps);
    v_pipeline.init(1, kTile.kWarps);
    q_pipeline.init(1, 32 * kTile.kWarps + kTile.kGroups);
    dout_pipeline.init(1, kTile.kWarps);
    keys_loaded.init();
    queries_loaded.init();
    exchange_barriers.init();
    if constexpr (kTile.holds_bias != 0) {
      for (auto& pipeline : bias_pipelines) pipeline.init(1, kGroupThreads);
    }
    for (auto& pipeline : epilogue_pipelines) pipeline.init(kGroupThreads, 1);
    for (auto& pipeline : dq_ready_pipelines) pipeline.init(1, 1);
    if constexpr (kTile.divides_columns != 0) {
      for (auto& barriers : peer_barriers.at) barriers.init();
    }
    queue.init(32 * kTile.kWarps + 1 + kTile.kGroups);
  }
};

}  // namespace ioattn::cuda::sm90
