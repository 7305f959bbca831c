// The prefill kernel's shared memory. prefill.cuh explains the barriers' arrival counts.
#pragma once

#include "cuda/decode/shown_tiles.cuh"
#include "cuda/prefill/gather.cuh"
#include "cuda/prefill/params.h"
#include "cuda/sm90/epilogue.cuh"
#include "cuda/sm90/float8_consumer.cuh"

namespace ioattn::cuda::prefill {

struct WorkTile : decode::Place {
  int steps;          ///< It is -1 after the last work tile.
  int idle_steps[3];  ///< Each group sits out this many first steps.
  int last_key;       ///< The last tile starts here. The steps go backwards from it.
  int read_once;
  rules::Span wanted;  ///< By its position, some row sees each of these keys.
  rules::Span boxed;   ///< TMA may load a tile that lies within these.
};

template <KernelTraits kTraits, Tile kTile>
using ShownTiles = decode::ShownTiles<kTraits.features.mask_mod != 0, kTile.forward.keys>;

/// This flag joins those of Masks if a key of the tile has no page.
inline constexpr int kLostKeys = 4;

/// Says where the keys and values of some steps lie. A producer's instructions hold up the softmax
/// of the consumer warps that share its scheduler, so one of these serves as many steps as it can.
template <int kKeys>
struct alignas(16) Run {
  union {
    /// With `has_boxes`, each is the first of a box. They go from the last keys to the first.
    alignas(8) rules::Slot slots[32];
    /// Otherwise there is one step, and K and V each have an address for every row.
    alignas(16) RowAddress addresses[2][kKeys];
  };
  int steps;  ///< It is 0 after the last run.
  int has_boxes;
  int key;            ///< The first step starts here.
  int until_request;  ///< The next work tile is requested after this many of the steps, if ever.
  rules::Span unmasked;
  int kv_head;
  int lost;       ///< It is kLostKeys or 0.
  int read_once;  ///< No other work tile reads these keys.
};

/// An 8-bit panel arrives in the first of the two panels that it is widened into.
IOATTN_RULE int panel_step(Tile tile) { return tile.widens() ? 2 : 1; }

/// Returns the first of a work tile's rows that the block has.
template <Tile kTile>
IOATTN_DEVICE int first_row_of_block() {
  return kTile.multicasts != 0 ? ptx::rank_in_cluster() * kTile.forward.queries() : 0;
}

/// Counts the bytes of a cache's row that come before the block's columns.
template <Tile kTile>
IOATTN_DEVICE int skipped_bytes() {
  return sm90::first_column_of_block<kTile.forward>() * (kTile.eight_bits != 0 ? 1 : 2);
}

template <KernelTraits kTraits, Tile kTile>
struct Shared {
  static constexpr sm90::ForwardTile kShape = kTile.forward;
  static constexpr int kThreads = kTile.threads();
  static constexpr int kWarps = kShape.groups * sm90::kGroupWarps;
  static constexpr int kWideningWarps = sm90::kGroupWarps / 2;  ///< K and V each have this many.
  static constexpr int kQueryColumns = kShape.filled_by(kTraits.dim) + kTile.latent * kTraits.v_dim;
  // The widest tiles leave 3 KB for all that follows them.
  static constexpr int kRunStages = kTile.is_wide() ? 2 : 3;
  static constexpr int kQueueStages = kTile.is_wide() ? 2 : 4;
  static constexpr bool kWidens = kTile.widens();
  static constexpr bool kTransposes = kShape.eight_bits != 0;
  using Queue = sm90::WorkQueue<WorkTile, (kTile.blocks() > 1), kQueueStages>;

  sm90::SharedTile<sm90::kGroupRows, kQueryColumns> q[kShape.groups][kShape.query_stages];
  sm90::SharedTile<kShape.keys, kShape.filled_by(kTraits.dim)> k[kShape.key_stages];
  sm90::ValueTile<kTransposes, kShape.keys, kTraits.v_dim> v[kShape.value_stages()];
  sm90::EpilogueBuffer<kShape.blocks()> epilogue_buffers[kWarps];
  Run<kShape.keys> runs[kRunStages];
  sm90::Pipeline<kRunStages> run_pipeline;
  sm90::KeyMetadata stage_metadata[kShape.key_stages];
  sm90::Pipeline<kShape.query_stages> q_pipelines[kShape.groups];
  sm90::Pipeline<kShape.key_stages> k_pipeline;
  sm90::Pipeline<kShape.value_stages()> v_pipeline;
  /// With 8 bits, these pass a stage from its loader to the warps that convert it, in step with
  /// "full".
  ptx::Barrier k_loaded[kShape.key_stages], v_loaded[kShape.value_stages()];
  Queue queue;
  sm90::PeerSumBarriers peer_barriers[kShape.groups];
  // With a latent cache, the epilogue buffers and these pass from the first group to the second.
  sm90::Pipeline<1> relay_pipeline;
  ptx::Float2 corrections[sm90::kGroupWarps][kWarpRows / 2];

  IOATTN_DEVICE void init() {
    constexpr int kFillers = kWidens ? 32 * kWideningWarps : 1;
    constexpr int kConverters =
        kTile.has_one_loader() ? 32 : (kTile.producer_groups() - 1) * sm90::kGroupThreads;
    constexpr int kPeerWarps = kTile.multicasts * kWarps;
    constexpr int kConsumerWarps = kTile.consumer_groups() * sm90::kGroupWarps;
    for (auto& pipeline : q_pipelines) pipeline.init(1, sm90::kGroupWarps);
    run_pipeline.init(32, kTile.has_one_loader() ? 32 : 64);
    k_pipeline.init(kFillers, 32 * kWarps + kPeerWarps);
    v_pipeline.init(kTransposes ? kConverters : kFillers, kWarps + kPeerWarps);
    if constexpr (kTile.eight_bits != 0) {
      for (auto& barrier : k_loaded) barrier.init(1);
      for (auto& barrier : v_loaded) barrier.init(1);
    }
    queue.init(32 * (kConsumerWarps + 1) + kConverters);
    if constexpr (kShape.divides_columns != 0) {
      for (auto& barriers : peer_barriers) barriers.init();
    }
    if constexpr (kTile.latent != 0) relay_pipeline.init(sm90::kGroupThreads, sm90::kGroupThreads);
  }
};

}  // namespace ioattn::cuda::prefill
